//! The commands that change jobs: `cancel` and `update`.

use anyhow::ensure;
use clap::Args;
use sunward_client::{Client, Error};
use sunward_domain::{Deadline, Duration, JobId, JobState};
use sunward_protocol::api::{ErrorCode, UpdateRequest};

use super::filter::Filter;
use super::{OneJob, show};
use crate::connect::connect;
use crate::format::Format;

/// A filter selects from the jobs that `list` shows. A job must match every filter.
#[derive(Args)]
#[command(arg_required_else_help = true)]
pub struct Cancel {
    /// The jobs to cancel
    #[arg(conflicts_with_all = ["Filter", "all"])]
    ids: Vec<JobId>,
    /// Cancel every unfinished job that you are allowed to cancel
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    format: Format,
}

/// Lists the jobs that match `filter`. Pending jobs come before running ones, so that they cannot
/// start on the GPUs that cancelling frees.
async fn choose(client: &Client, filter: &Filter) -> Result<Vec<JobId>, Error> {
    let mut jobs: Vec<_> = client.list(false).await?.into_iter().filter(|job| filter.matches(job)).collect();
    jobs.sort_by_key(|job| (!job.is_array, job.state == JobState::Running));
    Ok(jobs.into_iter().map(|job| job.id).collect())
}

impl Cancel {
    pub async fn run(self) -> anyhow::Result<()> {
        let is_filtered = self.all || self.filter != Filter::default();
        ensure!(is_filtered || !self.ids.is_empty(), "name a job, or give a filter such as --name or --all");
        ensure!(!self.filter.wants_ended_jobs(), "--state must be pending or running; other jobs have ended");
        let client = connect().await?;
        if let [id] = &self.ids[..] {
            self.format.print(&client.cancel(id).await?, show::brief);
            return Ok(());
        }
        let mut cancelled = Vec::new();
        let mut others = 0;
        let mut failures = 0;
        for id in if is_filtered { choose(&client, &self.filter).await? } else { self.ids } {
            match client.cancel(&id).await {
                Ok(status) => cancelled.push(status),
                Err(Error::Api(error)) if is_filtered && error.code == ErrorCode::Forbidden => others += 1,
                Err(error) if error.is_outage() => return Err(error.into()),
                Err(error) => {
                    note!("error: {error}");
                    failures += 1;
                }
            }
        }
        self.format.print(&cancelled, |jobs| jobs.iter().for_each(show::brief));
        let had_ended = |state| matches!(state, JobState::Succeeded | JobState::Failed);
        let count =
            cancelled.iter().filter(|job| !job.summary.is_array && !had_ended(job.summary.state)).count();
        note!("cancelled {count} job{}", if count == 1 { "" } else { "s" });
        if others > 0 {
            note!(
                "skipped {others} that belong to teammates; only their owner, an admin or an operator may cancel them"
            );
        }
        ensure!(failures == 0, "{failures} could not be cancelled");
        Ok(())
    }
}

#[derive(Args)]
pub struct Update {
    #[command(flatten)]
    job: OneJob,
    #[command(flatten)]
    changes: Changes,
}

#[derive(Args, Default)]
#[group(required = true)]
struct Changes {
    /// The new time limit. Only kept work counts against it
    #[arg(long, short)]
    time: Option<Duration>,
    /// The new deadline: 8h (from now) or 2027-01-31T09:00:00Z
    #[arg(long)]
    deadline: Option<Deadline>,
    /// The new priority among your own jobs of the same class. Higher runs first
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i16>,
}

impl Update {
    pub async fn run(self) -> anyhow::Result<()> {
        update(self.job, self.changes, None).await
    }
}

pub async fn purge(OneJob { id, format }: OneJob) -> anyhow::Result<()> {
    format.print(&connect().await?.purge(&id).await?, |job| say!("{} is purged", job.summary.id));
    Ok(())
}

pub async fn hold(job: OneJob, is_held: bool) -> anyhow::Result<()> {
    update(job, Changes::default(), Some(is_held)).await
}

async fn update(
    OneJob { id, format }: OneJob,
    Changes { time, deadline, priority }: Changes,
    hold: Option<bool>,
) -> anyhow::Result<()> {
    format.print(
        &connect().await?.update(&UpdateRequest { id, time, deadline, priority, hold }).await?,
        show::brief,
    );
    Ok(())
}
