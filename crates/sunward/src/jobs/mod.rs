//! The commands that submit, inspect and change jobs.

mod change;
mod exec;
mod fetch;
mod filter;
mod follow;
mod logs;
mod resubmit;
mod show;
mod submit;
mod watch;
mod workdir;

use std::process::ExitCode;

use clap::{Args, Subcommand};
use sunward_domain::{JobId, JobState, RegionName};
use sunward_protocol::api::Submitted;

use crate::connect::connect;
use crate::format::Format;

/// The exit code of a process that SIGINT killed.
const INTERRUPTED: u8 = 130;

#[derive(Subcommand)]
pub enum Command {
    /// Submit a job and print its id
    Submit {
        #[command(flatten)]
        job: submit::Options,
        /// Show where and when the job would start, without submitting it
        #[arg(long, visible_alias = "test-only")]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Submit a job, stream its output and exit with its exit code. Ctrl-C cancels the job
    Run(submit::Options),
    /// Submit a finished job again, resuming from its checkpoint, and print the new id
    Resubmit(resubmit::Options),
    /// Show a job and its attempts
    Status(OneJob),
    /// List your team's jobs that were submitted to this region
    List {
        /// Include finished jobs
        #[arg(long, short)]
        all: bool,
        /// Refresh the list until Ctrl-C
        #[arg(long, short)]
        watch: bool,
        #[command(flatten)]
        filter: filter::Filter,
        #[command(flatten)]
        format: Format,
    },
    /// Print a job's output, from all its attempts
    Logs(logs::Options),
    /// Wait for a job to end, and exit with its exit code
    Wait(OneJob),
    /// Run a command, or a shell, inside your own running job
    Exec(exec::Options),
    /// Cancel jobs, by id or by filter
    Cancel(change::Cancel),
    /// Delete a finished job's outputs, logs and checkpoints, in every region
    Purge(OneJob),
    /// Change a job's time limit, deadline or priority
    Update(change::Update),
    /// Prevent a pending job from starting
    Hold(OneJob),
    /// Allow a held job to start
    Release(OneJob),
    /// Show why a job is waiting, and the scheduler's decisions about it
    Explain(OneJob),
    /// Move a job to another region. A running job is checkpointed and resumes there
    Migrate {
        #[command(flatten)]
        job: OneJob,
        /// The destination region
        #[arg(long, value_name = "REGION")]
        to: RegionName,
    },
    /// Download what a job wrote to $SUNWARD_OUTPUT_DIR and to its working directory
    Fetch(fetch::Options),
}

#[derive(Args)]
pub struct OneJob {
    /// The job's id, such as tokyo-42
    id: JobId,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit { job, dry_run: true, format } => {
                format.print(&job.preview().await?, |preview| show::prospects(&preview.regions))
            }
            Self::Submit { job, format, .. } => {
                format.print(&Submitted { id: job.submit().await?.1 }, |job| say!("{}", job.id))
            }
            Self::Run(job) => {
                let (client, id) = job.submit().await?;
                return follow::run(&client, &id).await;
            }
            Self::Status(job) => job.format.print(&connect().await?.status(&job.id).await?, show::status),
            Self::List { all, watch, filter, format } => {
                let all = all || filter.wants_ended_jobs();
                if watch {
                    return watch::run(all, filter, format).await;
                }
                let mut jobs = connect().await?.list(all).await?;
                jobs.retain(|job| filter.matches(job));
                format.print(&jobs, |jobs| show::list(jobs, all))
            }
            Self::Resubmit(options) => resubmit::run(options).await?,
            Self::Logs(options) => logs::run(options).await?,
            Self::Wait(job) => return follow::wait(&job.id, job.format).await,
            Self::Exec(options) => return exec::run(options).await,
            Self::Cancel(cancel) => cancel.run().await?,
            Self::Purge(job) => change::purge(job).await?,
            Self::Update(update) => update.run().await?,
            Self::Hold(job) => change::hold(job, true).await?,
            Self::Release(job) => change::hold(job, false).await?,
            Self::Explain(job) => {
                job.format.print(&connect().await?.explain(&job.id).await?, show::explanation)
            }
            Self::Migrate { job, to } => {
                let status = connect().await?.migrate(&job.id, &to).await?;
                if status.summary.state == JobState::Running
                    && status.summary.region != to
                    && !status.can_resume
                {
                    note!(
                        "{} is not marked resumable: unless it saves when signalled, it will start over",
                        job.id
                    );
                }
                job.format.print(&status, show::brief);
            }
            Self::Fetch(options) => fetch::run(options).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
