//! `sunward logs`: reads a job's output page by page, and prints it with each line's rank and time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use clap::Args;
use sunward_client::Client;
use sunward_connection::QUICK_BACKOFF;
use sunward_domain::Timestamp;
use sunward_protocol::api::{LogPart, LogsRequest};

use super::OneJob;
use crate::connect::{connect, retry_through_outage};
use crate::format::Format;
use crate::terminal;

/// The most bytes of one rank's unfinished line that are buffered before they are printed.
const MAX_BUFFERED_BYTES: usize = 64 << 10;
/// How long an unfinished line is buffered before it is printed.
const FLUSH_LINE_AFTER: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Options {
    /// Keep printing output until the job ends
    #[arg(long, short)]
    follow: bool,
    /// Start with the last N lines of each rank
    #[arg(long, short = 'n', value_name = "N")]
    tail: Option<u32>,
    /// Prefix each line with the time at which it was written
    #[arg(long, short)]
    timestamps: bool,
    /// Print only this attempt. Attempts are numbered from 1
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Print only this rank, without a rank prefix. Ranks are numbered from 0
    #[arg(long, value_name = "N")]
    rank: Option<u16>,
    #[command(flatten)]
    job: OneJob,
}

pub async fn run(Options { follow, tail, timestamps, attempt, rank, job }: Options) -> anyhow::Result<()> {
    if follow {
        terminal::exit_when_reader_closes();
    }
    let request = LogsRequest { id: job.id, cursor: None, attempt, rank, tail, timestamps };
    print(&connect().await?, request, follow, job.format).await
}

pub async fn print(
    client: &Client,
    mut request: LogsRequest,
    follows: bool,
    format: Format,
) -> anyhow::Result<()> {
    let status = async || client.status(&request.id).await;
    let job = if follows { retry_through_outage(status).await? } else { status().await? };
    let is_gang = job.summary.nodes > 1 || job.attempts.iter().any(|attempt| attempt.nodes > 1);
    let mut printer = Printer {
        shows_ranks: is_gang && request.rank.is_none(),
        shows_times: request.timestamps,
        ..Printer::default()
    };
    let mut collected = Vec::new();
    let mut delays = QUICK_BACKOFF.build();
    loop {
        let read = async || client.log_page(&request).await;
        let page = if follows { retry_through_outage(read).await? } else { read().await? };
        match (format.json, follows) {
            (false, _) => page.parts.iter().for_each(|part| printer.print(part)),
            (true, true) => page
                .parts
                .iter()
                .try_for_each(|part| serde_json::to_string(part).map(|line| say!("{line}")))?,
            (true, false) => collected.extend(page.parts),
        }
        request.cursor = Some(page.cursor);
        if page.done || !(page.more || follows) {
            break;
        }
        if !page.more {
            printer.print_waiting_lines();
            tokio::time::sleep(delays.next().expect("the back-off is unlimited")).await;
        }
    }
    printer.finish_lines();
    if format.json && !follows {
        terminal::json(&collected);
    }
    Ok(())
}

/// Prints log parts, with a separator between attempts and an optional time and rank before each
/// line.
#[derive(Default)]
struct Printer {
    shows_ranks: bool,
    shows_times: bool,
    attempt: u32,
    /// Each rank's unfinished line, buffered so that another rank's output cannot split it.
    unfinished: BTreeMap<u16, Line>,
    /// The rank whose unfinished line was printed last, if the output does not end in a newline.
    open_line: Option<u16>,
}

struct Line {
    text: Vec<u8>,
    at: Option<Timestamp>,
    received: Instant,
}

impl Printer {
    fn print(&mut self, part: &LogPart) {
        if std::mem::replace(&mut self.attempt, part.attempt) != part.attempt && part.attempt > 1 {
            self.finish_lines();
            note!("--- attempt {} in {} ---", part.attempt, part.region);
        }
        if !self.shows_ranks && !self.shows_times {
            return terminal::write_job_output(part.as_written());
        }
        let mut output = Vec::new();
        for piece in part.as_written().split_inclusive(|byte| *byte == b'\n') {
            let begun = self.unfinished.remove(&part.rank);
            let mut line =
                begun.unwrap_or_else(|| Line { text: Vec::new(), at: part.at, received: Instant::now() });
            line.text.extend(piece);
            if piece.ends_with(b"\n") || line.text.len() > MAX_BUFFERED_BYTES {
                self.render(part.rank, &line, &mut output);
            } else {
                self.unfinished.insert(part.rank, line);
            }
        }
        terminal::write_job_output(&output);
    }

    /// Prints the unfinished lines that are progress bars or have been buffered for too long.
    fn print_waiting_lines(&mut self) {
        self.print_unfinished(|line| {
            line.text.contains(&b'\r') || line.received.elapsed() > FLUSH_LINE_AFTER
        });
    }

    fn finish_lines(&mut self) {
        self.print_unfinished(|_| true);
        if self.open_line.take().is_some() {
            terminal::write_job_output(b"\n");
        }
    }

    fn print_unfinished(&mut self, is_due: impl Fn(&Line) -> bool) {
        let due: Vec<_> = self.unfinished.extract_if(.., |_, line| is_due(line)).collect();
        let mut output = Vec::new();
        due.iter().for_each(|(rank, line)| self.render(*rank, line, &mut output));
        terminal::write_job_output(&output);
    }

    /// Appends `line` to `output` with its label. The label is repeated after a carriage return,
    /// which progress bars use to redraw.
    fn render(&mut self, rank: u16, line: &Line, output: &mut Vec<u8>) {
        let mut needs_label = self.open_line != Some(rank);
        if needs_label && self.open_line.is_some() {
            output.push(b'\n');
        }
        let label = self.label(rank, line.at);
        for piece in line.text.split_inclusive(|byte| *byte == b'\r') {
            let is_line_end = piece == b"\n" && output.ends_with(b"\r");
            if needs_label && !is_line_end && piece != b"\r" {
                output.extend(label.as_bytes());
            }
            output.extend(piece);
            needs_label = true;
        }
        self.open_line = (!line.text.ends_with(b"\n")).then_some(rank);
    }

    fn label(&self, rank: u16, at: Option<Timestamp>) -> String {
        let mut label = String::new();
        if self.shows_times {
            // Logs written by the first release have no timestamps.
            label += &at.map_or_else(|| "-".into(), terminal::local_time);
            label += " ";
        }
        if self.shows_ranks {
            label += &format!("[{rank}] ");
        }
        label
    }
}
