//! The loads of `make bench` that Python is too slow to make. Each prints its figures as JSON.

mod clients;
mod nodes;
mod scaled;
mod simulate;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;

/// As in `sunward simulate`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Command {
    /// Submit jobs, each client waiting for one answer before it sends the next
    Submit {
        client_file: PathBuf,
        #[arg(long)]
        clients: usize,
        #[arg(long)]
        jobs: usize,
    },
    /// Time requests that are sent at a steady pace
    Probe {
        client_file: PathBuf,
        #[arg(long)]
        seconds: u32,
    },
    /// Be every node that has a login in this folder
    Nodes { folder: PathBuf },
    /// Time twelve regions on virtual time
    Simulate(simulate::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let figures = match Command::parse() {
        Command::Submit { client_file, clients, jobs } => {
            clients::submit(&client_file, clients, jobs).await?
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
