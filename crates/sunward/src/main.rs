//! The `sunward` command.

#[macro_use]
mod terminal;

mod agents;
mod audit;
mod connect;
mod dashboard;
mod demo;
mod doctor;
mod environment;
mod events;
mod examples;
mod fleet;
mod forecast;
mod format;
mod help;
mod import;
mod init;
mod jobs;
mod logging;
mod output;
mod plan;
mod record;
mod replay_forecaster;
mod reserve;
mod schema;
mod simulate;
mod slurm_hints;
mod stop;
mod up;
mod usage;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// The allocator. The state machines pass many small messages, and a replay is much slower with the
/// system's allocator. With mimalloc, a busy region's memory fragments and keeps growing.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// The exit code of `run`, `wait` and `exec` when the command itself fails, chosen so that it is
/// not mistaken for the job's.
const OWN_FAILURE: u8 = 125;

/// A multi-region GPU scheduler that follows the sun.
///
/// Commands connect with the client file that SUNWARD_CLIENT names. If it is unset, they connect to
/// a running `sunward up`.
#[derive(Parser)]
#[command(
    version,
    after_help = "Start with `sunward up`, and in another terminal `sunward run -- hostname`."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Jobs(Box<jobs::Command>),
    #[command(flatten)]
    Fleet(fleet::Command),
    /// Show the planner's 72-hour plan, each region's marginal GPU price and the spend, or pause
    /// the planner
    Plan(plan::Options),
    /// Show recent moves, waits and rentals, with the expected saving of each
    Events(events::Options),
    /// Report GPU-hours, cost, carbon, waits and deadlines by team, user, region or purchase type
    Usage(usage::Options),
    /// Print the link to your dashboard, and serve the dashboard if it is not already running
    Dashboard(dashboard::Options),
    /// Recommend how many GPUs to reserve in each region, based on past jobs
    Reserve(reserve::Options),
    /// Run a whole fleet on this machine, with emulated GPUs
    Up(up::Options),
    /// Watch a training job move between regions, on a local fleet whose day lasts under a minute
    Demo(demo::Options),
    /// Convert Slurm accounting data, an SWF log or a CSV file into a jobs file
    Import(import::Options),
    /// Replay several sites' job histories to estimate what Sunward would have saved
    Assess(import::assess::Options),
    /// Replay jobs and spot markets through the scheduler, on virtual time
    Simulate(simulate::Options),
    /// Forecast GPU demand from a file, or show a running region's forecast
    #[command(subcommand)]
    Forecast(Box<forecast::Command>),
    /// Generate each site's configuration, certificates, logins and systemd units
    Init(init::Options),
    /// Check a site, a node or your client file, and suggest how to fix any problems
    Doctor(doctor::Options),
    /// Back up, check, compact or restore a region's state database
    #[command(subcommand)]
    Record(record::Command),
    /// Show your region's audit log
    Audit(audit::Options),
    #[command(flatten)]
    Agent(agents::Command),
    /// Print the JSON Schema of a file, request or reply
    Schema(schema::Options),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let first = std::env::args_os().nth(1).unwrap_or_default();
    if first == sunward_executor::COMMAND {
        return assist();
    }
    let passes_on_a_code = ["run", "wait", "exec"].iter().any(|command| first == *command);
    let outcome = match help::parse() {
        Ok(Cli { command }) => run(command),
        Err(usage) => {
            help::print(&usage);
            let is_own_failure = passes_on_a_code && usage.use_stderr();
            return ExitCode::from(if is_own_failure { OWN_FAILURE } else { usage.exit_code() as u8 });
        }
    };
    outcome.unwrap_or_else(|error| {
        let causes = terminal::plain_lines(&format!("{error:#}"));
        // Convert only a region's times. A time quoted from a file must stay as the file has it.
        let is_from_a_region = error.is::<sunward_client::Error>();
        note!("error: {}", if is_from_a_region { terminal::with_local_times(&causes) } else { causes });
        if passes_on_a_code { OWN_FAILURE.into() } else { ExitCode::FAILURE }
    })
}

/// Runs the executor's hidden helper command. It bypasses the argument parser, because its
/// arguments belong to a job.
fn assist() -> ExitCode {
    let code = sunward_executor::assist(&std::env::args().skip(2).collect::<Vec<_>>());
    code.inspect_err(|error| note!("sunward: {error}")).unwrap_or(OWN_FAILURE).into()
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let site = match &command {
        Command::Agent(agent) => Some(agent.site()),
        Command::Doctor(options) => options.site.as_deref(),
        Command::Record(command) => command.site(),
        _ => None,
    };
    let defaults: &[_] = match command {
        Command::Forecast(_) | Command::Simulate(_) | Command::Assess(_) | Command::Reserve(_) => {
            &[environment::ONE_THREAD]
        }
        Command::Agent(agents::Command::Region { .. }) => {
            &[environment::ONE_THREAD, environment::PROMPT_PURGE]
        }
        _ => &[],
    };
    environment::reexec_if_missing(site, defaults)?;
    match command {
        Command::Jobs(command) => return block_on(command.run()),
        Command::Fleet(command) => block_on(command.run())?,
        Command::Plan(options) => block_on(plan::run(options))?,
        Command::Events(options) => block_on(events::run(options))?,
        Command::Usage(options) => block_on(usage::run(options))?,
        Command::Dashboard(options) => block_on(dashboard::run(options))?,
        Command::Reserve(options) => reserve::run(&options)?,
        Command::Up(options) => block_on(up::run(options))?,
        Command::Demo(options) => block_on(demo::run(options))?,
        Command::Import(options) => import::run(&options)?,
        Command::Assess(options) => import::assess::run(&options)?,
        Command::Simulate(options) => simulate::run(&options)?,
        Command::Forecast(command) => command.run()?,
        Command::Init(options) => init::run(options)?,
        Command::Doctor(options) => return block_on(doctor::run(options)),
        Command::Record(command) => return block_on(command.run()),
        Command::Audit(options) => block_on(audit::run(options))?,
        Command::Agent(command) => command.run()?,
        Command::Schema(options) => schema::run(&options)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sunward", &mut script);
            terminal::write(&String::from_utf8_lossy(&script));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    actix::System::new().block_on(work)
}
