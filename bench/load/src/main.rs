//! Load generators for `make bench`, where Python would be too slow. Each prints its measurements as JSON.

mod clients;
mod nodes;
mod scaled;
mod simulate;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

/// The allocator that `sunward` uses, so that timings match those of `sunward simulate`.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[derive(Parser)]
enum Command {
    /// Measure the submission rate, with each client waiting for a reply before its next submit
    Submit {
        client_file: PathBuf,
        #[arg(long)]
        clients: usize,
        #[arg(long)]
        jobs: usize,
        /// Submit jobs that end at once, instead of after some minutes
        #[arg(long)]
        instant: bool,
    },
    /// Measure the latency of requests that are sent at a fixed rate
    Probe {
        client_file: PathBuf,
        #[arg(long)]
        seconds: u32,
    },
    /// Emulate every node that has a login in the folder
    Nodes { folder: PathBuf },
    /// Measure a simulation of twelve regions
    Simulate(simulate::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let figures = match Command::parse() {
        Command::Submit { client_file, clients, jobs, instant } => {
            clients::submit(&client_file, clients, jobs, instant).await?
        }
        Command::Probe { client_file, seconds } => clients::probe(&client_file, seconds).await?,
        Command::Nodes { folder } => return nodes::run(&folder).await,
        Command::Simulate(options) => simulate::run(&options)?,
    };
    println!("{figures}");
    Ok(())
}

fn quantile_ms(times: &mut [Duration], share: f64) -> f64 {
    times.sort_unstable();
    let rank = (times.len() as f64 * share).ceil() as usize;
    times.get(rank.saturating_sub(1)).map_or(0.0, |time| time.as_secs_f64() * 1e3)
}
