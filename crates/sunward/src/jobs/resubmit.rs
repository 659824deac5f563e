//! `sunward resubmit`: a new job that goes on from one that has ended.

use clap::Args;
use sunward_domain::Duration;
use sunward_protocol::api::{ResubmitRequest, Submitted};

use super::OneJob;
use crate::connect::connect;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    job: OneJob,
    /// The new job's limit, counted from its own start [default: that of the job that ended]
    #[arg(long, short)]
    time: Option<Duration>,
    /// Of an array, only the tasks that failed
    #[arg(long)]
    failed: bool,
    /// Resubmitting again with the same key gives the same job
    #[arg(long)]
    key: Option<String>,
}

pub async fn run(Options { job: OneJob { id, format }, time, failed, key }: Options) -> anyhow::Result<()> {
    let client = connect().await?;
    let ended = client.status(&id).await?;
    let new = client.resubmit(ResubmitRequest { id: id.clone(), key, time, failed }).await?;
    if !ended.summary.is_array && ended.checkpoint.is_none() {
        let why = if ended.can_resume { "has no checkpoint" } else { "was not resumable" };
        note!("warning: {id} {why}, so {new} starts from the beginning");
    }
    format.print(&Submitted { id: new }, |job| say!("{}", job.id));
    Ok(())
}
