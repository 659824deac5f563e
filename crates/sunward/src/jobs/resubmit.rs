//! `sunward resubmit`: submits a new job that resumes from a finished one.

use clap::Args;
use sunward_domain::Duration;
use sunward_protocol::api::{ResubmitRequest, Submitted};

use super::OneJob;
use crate::connect::connect;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    job: OneJob,
    /// The new job's time limit, counted from its own start [default: the old job's limit]
    #[arg(long, short)]
    time: Option<Duration>,
    /// For an array, resubmit only the tasks that failed
    #[arg(long)]
    failed: bool,
    /// An idempotency key: repeating the command with the same key returns the same job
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
