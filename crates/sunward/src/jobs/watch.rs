//! `sunward list --watch`: polls the job list and redraws it.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Duration;

use sunward_client::{Client, Error};
use sunward_domain::Timestamp;
use sunward_protocol::api::{JobPage, JobSummary, ListRequest};
use sunward_runtime::wall_clock;
use tokio::sync::watch;

use super::filter::Filter;
use super::{INTERRUPTED, show};
use crate::connect::connect_with_retries;
use crate::format::Format;
use crate::terminal::colour::{self, paint};
use crate::terminal::{self, Size, local_time};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// The pause for each page that was read. It keeps the average load on a region to five pages a
/// second, however many jobs it has.
const PAUSE_PER_PAGE: Duration = Duration::from_millis(200);
/// How long a request may take before the screen shows an outage. The client itself keeps trying
/// for longer.
const SHOW_OUTAGE_AFTER: Duration = Duration::from_secs(3);
/// The number of jobs to read for a full-screen list, which is more than any screen has rows.
const SCREENFUL: usize = 200;
const OUTAGE: &str = "the region is not responding; still trying";

/// The latest result of reading the list.
#[derive(Default)]
struct Snapshot {
    jobs: Vec<JobSummary>,
    /// Whether the region has more jobs than were read.
    is_partial: bool,
    at: Option<Timestamp>,
    is_unreachable: bool,
}

pub async fn run(all: bool, filter: Filter, format: Format) -> anyhow::Result<ExitCode> {
    terminal::exit_when_reader_closes();
    let client = connect_with_retries().await?;
    let fills_the_screen = terminal::can_redraw() && !format.json;
    let (snapshot, shown) = watch::channel(Snapshot::default());
    let showing = async {
        if fills_the_screen {
            Ok(terminal::fill_screen(shown, |snapshot, available| frame(snapshot, all, available)).await?)
        } else {
            print_changes(shown, all, format).await
        }
    };
    // With --all, fill the screen with the newest jobs. The oldest ones finished long ago.
    let first = ListRequest { all, newest_first: all && fills_the_screen, ..ListRequest::default() };
    let reader = Reader {
        client,
        filter,
        first,
        enough: if fills_the_screen { SCREENFUL } else { usize::MAX },
        snapshot,
    };
    tokio::select! {
        failure = reader.keep_reading() => match failure? {},
        ended = showing => ended.map(|()| INTERRUPTED.into()),
    }
}

struct Reader {
    client: Client,
    filter: Filter,
    first: ListRequest,
    /// The number of jobs after which no further page is read.
    enough: usize,
    snapshot: watch::Sender<Snapshot>,
}

impl Reader {
    async fn keep_reading(self) -> Result<Infallible, Error> {
        loop {
            let pages = match self.read().await {
                Err(error) if error.is_outage() => 0,
                pages => pages?,
            };
            tokio::time::sleep(pause_after(pages)).await;
        }
    }

    /// Reads the list and publishes it. Returns the number of pages that were read.
    async fn read(&self) -> Result<u32, Error> {
        let mut jobs = Vec::new();
        let mut request = self.first.clone();
        let mut pages = 0;
        loop {
            let page = self.page(&request).await?;
            jobs.extend(page.jobs.into_iter().filter(|job| self.filter.matches(job)));
            request.cursor = page.cursor;
            pages += 1;
            if request.cursor.is_none() || jobs.len() >= self.enough {
                if request.newest_first {
                    jobs.reverse();
                }
                let is_partial = request.cursor.is_some();
                self.snapshot.send_replace(Snapshot {
                    jobs,
                    is_partial,
                    at: Some(wall_clock()),
                    is_unreachable: false,
                });
                return Ok(pages);
            }
        }
    }

    async fn page(&self, request: &ListRequest) -> Result<JobPage, Error> {
        let mut reply = std::pin::pin!(self.client.list_page(request));
        if let Ok(reply) = tokio::time::timeout(SHOW_OUTAGE_AFTER, &mut reply).await {
            return reply;
        }
        self.snapshot.send_if_modified(|snapshot| !std::mem::replace(&mut snapshot.is_unreachable, true));
        reply.await
    }
}

fn pause_after(pages: u32) -> Duration {
    SHORTEST_PAUSE.max(PAUSE_PER_PAGE * pages)
}

fn frame(snapshot: &Snapshot, all: bool, available: Size) -> Vec<String> {
    let Snapshot { jobs, is_partial, at, is_unreachable } = snapshot;
    let time = at.map_or("loading".into(), |at| format!("as of {}", local_time(at)));
    let mut lines = vec![paint(colour::FAINT, &format!("{time}; Ctrl-C to quit"))];
    lines.push(if *is_unreachable { paint(colour::BAD, OUTAGE) } else { String::new() });
    if jobs.is_empty() {
        lines.extend(at.map(|_| show::no_jobs(all).to_owned()));
        return lines;
    }
    // Leave one row for the headings, and one for the count of omitted jobs.
    let count = jobs.len().min(available.rows.saturating_sub(lines.len() + 2));
    let shown = if all { &jobs[jobs.len() - count..] } else { &jobs[..count] };
    lines.extend(show::job_table(shown).lines(available.columns));
    if *is_partial || count < jobs.len() {
        let over = if *is_partial { "over " } else { "" };
        let which = if all { "older" } else { "newer" };
        lines.push(paint(colour::FAINT, &format!("and {over}{} {which}", jobs.len() - count)));
    }
    lines
}

/// Prints the whole list each time it changes, as a line of JSON or as the time and a table.
async fn print_changes(
    mut shown: watch::Receiver<Snapshot>,
    all: bool,
    format: Format,
) -> anyhow::Result<()> {
    let mut printed = None;
    loop {
        shown.changed().await?;
        let snapshot = shown.borrow_and_update();
        let (Some(at), false) = (snapshot.at, snapshot.is_unreachable) else {
            note!("warning: {OUTAGE}");
            continue;
        };
        let undated = |job: &JobSummary| JobSummary { as_of: Timestamp::default(), ..job.clone() };
        let jobs: Vec<_> = snapshot.jobs.iter().map(undated).collect();
        if printed.as_ref() == Some(&jobs) {
            continue;
        }
        if format.json {
            say!("{}", serde_json::to_string(&snapshot.jobs)?);
        } else {
            say!("{}{}", if printed.is_some() { "\n" } else { "" }, local_time(at));
            if jobs.is_empty() { say!("{}", show::no_jobs(all)) } else { show::job_table(&jobs).print() }
        }
        printed = Some(jobs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_read_less_often() {
        assert_eq!([1, 400].map(|pages| pause_after(pages).as_secs()), [2, 80]);
    }
}
