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
mod help;
mod import;
mod init;
mod jobs;
mod logging;
mod output;
mod plan;
mod record;
mod reserve;
mod schema;
mod simulate;
mod slurm_habits;
mod stop;
mod up;
mod usage;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// The machines pass many small messages, and the system's allocator makes a replay a good deal slower.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What `run`, `wait` and `exec` exit with when they fail themselves, so that it is not taken for the job's code.
const OWN_FAILURE: u8 = 125;

/// A multi-region GPU scheduler that follows the sun.
///
/// Commands about jobs use the client file that SUNWARD_CLIENT names, or else a running `sunward up`.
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
    /// Show the next 72 hours, the price of one more GPU in each region and the spend; or pause the planner
    Plan(plan::Options),
    /// Show the latest moves, waits and rentals, with what each was expected to save
    Events(events::Options),
    /// Show GPU-hours, cost, carbon, waits and deadlines by team, user, region or kind of purchase
    Usage(usage::Options),
    /// Print the link to your dashboard, and serve that unless it runs already
    Dashboard(dashboard::Options),
    /// Advise from past jobs how many GPUs to reserve in each region
    Reserve(reserve::Options),
    /// Run a whole fleet on this machine, with emulated GPUs
    Up(up::Options),
    /// Watch a training job follow the sun, on a fleet whose day takes under a minute
    Demo(demo::Options),
    /// Turn Slurm's accounting, an SWF log or a CSV into a jobs file
    Import(import::Options),
    /// Replay several sites' histories, to see what Sunward would have saved
    Assess(import::assess::Options),
    /// Replay jobs and markets through the scheduler, on virtual time
    Simulate(simulate::Options),
    /// Forecast GPU demand, from a file or in a running region
    #[command(subcommand)]
    Forecast(Box<forecast::Command>),
    /// Write every site's configuration, certificates, logins and services
    Init(init::Options),
    /// Check a site, a node or your own client file, and say how to mend what is wrong
    Doctor(doctor::Options),
    /// Back up, check, compact or restore a region's record
    #[command(subcommand)]
    Record(record::Command),
    /// Show who did what in your region
    Audit(audit::Options),
    #[command(flatten)]
    Agent(agents::Command),
    /// Print the JSON Schema of a file, request or reply
    Schema(schema::Options),
    /// Print the script that completes these commands in a shell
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
        // A time that is quoted from a file must stay as the file has it.
        let is_from_a_region = error.is::<sunward_client::Error>();
        note!("error: {}", if is_from_a_region { terminal::with_local_times(&causes) } else { causes });
        if passes_on_a_code { OWN_FAILURE.into() } else { ExitCode::FAILURE }
    })
}

/// Apart from the other commands, as its arguments are a job's own.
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
    let computes = matches!(
        command,
        Command::Forecast(_)
            | Command::Simulate(_)
            | Command::Assess(_)
            | Command::Reserve(_)
            | Command::Agent(agents::Command::Region { .. })
    );
    environment::complete(site, computes)?;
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
        Command::Agent(command) => block_on(command.run())?,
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
