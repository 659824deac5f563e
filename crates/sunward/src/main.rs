//! The `sunward` command.

#[macro_use]
mod terminal;

mod agents;
mod connect;
mod demo;
mod events;
mod fleet;
mod forecast;
mod init;
mod jobs;
mod plan;
mod reserve;
mod schema;
mod simulate;
mod up;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use sunward_executor::AttemptFolder;

/// The machines pass many small messages, and the system's allocator makes a replay a good deal slower.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What `run` and `wait` exit with when they fail themselves, so that it is not taken for the job's code.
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
    /// Advise from past jobs how many GPUs to reserve in each region
    Reserve(reserve::Options),
    /// Run a whole fleet on this machine, with emulated GPUs
    Up(up::Options),
    /// Watch a training job follow the sun, on a fleet whose day takes under a minute
    Demo(demo::Options),
    /// Replay jobs and markets through the scheduler, on virtual time
    Simulate(simulate::Options),
    /// Forecast GPU demand, from a file or in a running region
    #[command(subcommand)]
    Forecast(Box<forecast::Command>),
    /// Write every site's NATS configuration and credentials
    Init(init::Options),
    #[command(flatten)]
    Agent(agents::Command),
    /// Print the JSON Schema of a file, request or reply
    Schema(schema::Options),
    /// Started by a node agent for each attempt
    #[command(hide = true)]
    Supervise { folder: PathBuf },
}

fn main() -> ExitCode {
    let passes_on_a_code =
        std::env::args_os().nth(1).is_some_and(|command| command == "run" || command == "wait");
    let outcome = match Cli::try_parse() {
        Ok(Cli { command }) => run(command),
        Err(usage) if passes_on_a_code && usage.use_stderr() => {
            usage.print().map(|()| OWN_FAILURE.into()).map_err(Into::into)
        }
        Err(usage) => usage.exit(),
    };
    outcome.unwrap_or_else(|error| {
        note!("error: {}", terminal::plain_lines(&format!("{error:#}")));
        if passes_on_a_code { OWN_FAILURE.into() } else { ExitCode::FAILURE }
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    if matches!(
        command,
        Command::Forecast(_)
            | Command::Simulate(_)
            | Command::Reserve(_)
            | Command::Agent(agents::Command::Region { .. })
    ) {
        compute_on_one_thread();
    }
    match command {
        Command::Jobs(command) => return block_on(command.run()),
        Command::Fleet(command) => block_on(command.run())?,
        Command::Plan(options) => block_on(plan::run(options))?,
        Command::Events(options) => block_on(events::run(options))?,
        Command::Reserve(options) => reserve::run(&options)?,
        Command::Up(options) => block_on(up::run(options))?,
        Command::Demo(options) => block_on(demo::run(options))?,
        Command::Simulate(options) => simulate::run(&options)?,
        Command::Forecast(command) => command.run()?,
        Command::Init(options) => init::run(&options)?,
        Command::Agent(command) => block_on(command.run())?,
        Command::Schema(options) => schema::run(&options)?,
        Command::Supervise { folder } => sunward_executor::supervise(&AttemptFolder::at(folder))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Small networks are fastest on one thread, and unless this variable says so, Candle reads /proc/cpuinfo
/// before every product. Only a new program can be given it safely. If that fails, this one is merely slower.
fn compute_on_one_thread() {
    const THREADS: &str = "RAYON_NUM_THREADS";
    if let (None, Ok(program)) = (std::env::var_os(THREADS), std::env::current_exe()) {
        let mut arguments = std::env::args_os();
        _ = std::process::Command::new(program)
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .env(THREADS, "1")
            .exec();
    }
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    actix::System::new().block_on(work)
}
