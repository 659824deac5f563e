//! The commands that stay with a job: `logs`, `wait` and `run`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use sunward_client::{Backoff, Client, Error};
use sunward_domain::api::{ClientFile, JobStatus, LogPart};
use sunward_domain::{JobId, JobState};

use super::{Format, INTERRUPTED, show};
use crate::connect::find_client_file;
use crate::terminal;

/// A job that waits longer than this is worth a word of explanation.
const QUIET_WAIT: std::time::Duration = std::time::Duration::from_secs(2);
/// The most of an unfinished line that is held back for one rank.
const LONGEST_LINE: usize = 64 << 10;

/// Repeats `call` for as long as an outage lasts.
async fn outlast<T>(mut call: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
    let (mut backoff, mut has_said) = (Backoff::default(), false);
    loop {
        match call().await {
            Err(error) if error.is_outage() => {
                if !std::mem::replace(&mut has_said, true) {
                    note!("{error}; still trying");
                }
                backoff.pause().await;
            }
            result => return result,
        }
    }
}

pub async fn connect_patiently() -> anyhow::Result<Client> {
    let file = ClientFile::read(&find_client_file()?)?;
    Ok(outlast(async || Client::connect(&file).await).await?)
}

pub async fn wait(id: &JobId, format: Format) -> anyhow::Result<ExitCode> {
    let client = connect_patiently().await?;
    let job = until(&client, id, |job| job.summary.terminal).await?;
    format.print(&job, report_trouble);
    Ok(exit_code(&job))
}

pub async fn run(client: &Client, id: &JobId) -> anyhow::Result<ExitCode> {
    let interrupted = crate::stop::signal()?;
    note!("submitted {id}");
    let following = async {
        if tokio::time::timeout(
            QUIET_WAIT,
            until(client, id, |job| job.summary.terminal || job.summary.state == JobState::Running),
        )
        .await
        .is_err()
        {
            note!(
                "waiting: {}",
                show::reason(&outlast(async || client.status(id).await).await?.summary.reason)
            );
        }
        // An array has no output of its own.
        if !outlast(async || client.status(id).await).await?.summary.is_array {
            logs(client, id, true, Format { json: false }).await?;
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
    report_trouble(&job);
    Ok(exit_code(&job))
}

async fn until(client: &Client, id: &JobId, holds: impl Fn(&JobStatus) -> bool) -> Result<JobStatus, Error> {
    let mut backoff = Backoff::default();
    loop {
        let job = outlast(async || client.status(id).await).await?;
        if holds(&job) {
            return Ok(job);
        }
        backoff.pause().await;
    }
}

fn report_trouble(job: &JobStatus) {
    if job.summary.state != JobState::Succeeded {
        note!("{} {}: {}", job.summary.id, job.summary.state, show::reason(&job.summary.reason));
    }
}

/// A job that was cancelled or ran out of time may have exited with 0, but did not succeed.
fn exit_code(job: &JobStatus) -> ExitCode {
    match (job.summary.state, job.summary.exit_code) {
        (JobState::Succeeded, _) => ExitCode::SUCCESS,
        (_, Some(code @ 1..=255)) => (code as u8).into(),
        _ => ExitCode::FAILURE,
    }
}

pub async fn logs(client: &Client, id: &JobId, follows: bool, format: Format) -> anyhow::Result<()> {
    let status = async || client.status(id).await;
    let nodes = if follows { outlast(status).await? } else { status().await? }.summary.nodes;
    let (mut printer, mut collected) = (Printer { is_gang: nodes > 1, ..Printer::default() }, Vec::new());
    let (mut cursor, mut backoff) = (None, Backoff::default());
    loop {
        let read = async || client.logs(id, cursor.clone()).await;
        let page = if follows { outlast(read).await? } else { read().await? };
        match (format.json, follows) {
            (false, _) => page.parts.iter().for_each(|part| printer.print(part)),
            (true, true) => page
                .parts
                .iter()
                .try_for_each(|part| serde_json::to_string(part).map(|line| say!("{line}")))?,
            (true, false) => collected.extend(page.parts),
        }
        cursor = Some(page.cursor);
        if page.done || !(page.more || follows) {
            break;
        }
        if !page.more {
            backoff.pause().await;
        }
    }
    printer.finish_lines();
    if format.json && !follows {
        terminal::json(&collected);
    }
    Ok(())
}

/// Marks where a later attempt begins, and in a gang which rank wrote each line.
#[derive(Default)]
struct Printer {
    is_gang: bool,
    attempt: u32,
    unfinished: BTreeMap<u16, String>,
}

impl Printer {
    fn print(&mut self, part: &LogPart) {
        if std::mem::replace(&mut self.attempt, part.attempt) != part.attempt && part.attempt > 1 {
            self.finish_lines();
            note!("--- attempt {} in {} ---", part.attempt, part.region);
        }
        if !self.is_gang {
            return terminal::write_job_output(&part.text);
        }
        let text = self.unfinished.entry(part.rank).or_default();
        text.push_str(&part.text);
        let whole_lines =
            if text.len() > LONGEST_LINE { text.len() } else { text.rfind('\n').map_or(0, |end| end + 1) };
        print_lines(part.rank, text.drain(..whole_lines).as_str());
    }

    fn finish_lines(&mut self) {
        std::mem::take(&mut self.unfinished).into_iter().for_each(|(rank, text)| print_lines(rank, &text));
    }
}

fn print_lines(rank: u16, text: &str) {
    terminal::write_job_output(&text.lines().map(|line| format!("[{rank}] {line}\n")).collect::<String>());
}
