//! `sunward wait` and `sunward run`: the commands that follow a job until it ends.

use std::process::ExitCode;

use backon::BackoffBuilder;
use sunward_client::{Client, Error};
use sunward_connection::QUICK_BACKOFF;
use sunward_domain::{JobId, JobState};
use sunward_protocol::api::{JobStatus, LogsRequest};

use super::{INTERRUPTED, logs, show};
use crate::connect::{connect_with_retries, retry_through_outage};
use crate::format::Format;

/// How long `run` lets a job stay pending before it prints the reason.
const EXPLAIN_AFTER: std::time::Duration = std::time::Duration::from_secs(2);

pub async fn wait(id: &JobId, format: Format) -> anyhow::Result<ExitCode> {
    let client = connect_with_retries().await?;
    let job = until(&client, id, |job| job.summary.terminal).await?;
    format.print(&job, report_failure);
    Ok(exit_code(&job))
}

pub async fn run(client: &Client, id: &JobId) -> anyhow::Result<ExitCode> {
    let interrupted = crate::stop::signal()?;
    note!("submitted {id}");
    let following = async {
        if tokio::time::timeout(
            EXPLAIN_AFTER,
            until(client, id, |job| job.summary.terminal || job.summary.state == JobState::Running),
        )
        .await
        .is_err()
        {
            note!(
                "waiting: {}",
                show::reason(&retry_through_outage(async || client.status(id).await).await?.summary.reason)
            );
        }
        // An array has no log of its own; only its tasks do.
        if !retry_through_outage(async || client.status(id).await).await?.summary.is_array {
            logs::print(client, LogsRequest::of(id.clone(), None), true, Format { json: false }).await?;
        }
        anyhow::Ok(until(client, id, |job| job.summary.terminal).await?)
    };
    tokio::pin!(following);
    let job = tokio::select! {
        job = &mut following => job?,
        () = interrupted => {
            client.cancel(id).await?;
            note!("cancelling {id}; interrupt again to stop waiting for it");
            tokio::select! {
                job = following => job?,
                () = crate::stop::signal()? => return Ok(INTERRUPTED.into()),
            }
        }
    };
    report_failure(&job);
    Ok(exit_code(&job))
}

async fn until(client: &Client, id: &JobId, holds: impl Fn(&JobStatus) -> bool) -> Result<JobStatus, Error> {
    let mut delays = QUICK_BACKOFF.build();
    loop {
        let job = retry_through_outage(async || client.status(id).await).await?;
        if holds(&job) {
            return Ok(job);
        }
        tokio::time::sleep(delays.next().expect("the back-off is unlimited")).await;
    }
}

fn report_failure(job: &JobStatus) {
    if job.summary.state != JobState::Succeeded {
        note!("{} {}: {}", job.summary.id, job.summary.state, show::reason(&job.summary.reason));
    }
}

/// Maps a finished job to an exit code. A job that was cancelled or timed out is a failure, even if
/// its process exited with 0.
fn exit_code(job: &JobStatus) -> ExitCode {
    match (job.summary.state, job.summary.exit_code) {
        (JobState::Succeeded, _) => ExitCode::SUCCESS,
        (_, Some(code @ 1..=255)) => (code as u8).into(),
        _ => ExitCode::FAILURE,
    }
}
