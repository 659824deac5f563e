//! Importers that convert another scheduler's history into the jobs of a scenario.
//!
//! `columns` and `swf` parse a file into runs, `requeues` merges the runs of each job, and `assumptions`
//! fills in what the history does not record. `fleet` builds a scenario from several sites.

mod assumptions;
mod columns;
mod counts;
mod fleet;
mod requeues;
mod swf;

use std::collections::HashSet;
use std::path::Path;

use sunward_domain::demand::Tz;
use sunward_domain::{Class, Duration, Gpus, RegionName, Timestamp};

use crate::document::{FileError, Malformed, read_export};

pub use self::assumptions::Assumptions;
pub use self::counts::{Assumed, RowCount, RowCounts, Skipped};
pub use self::fleet::{Prices, Site, StartingFleet};
use crate::jobs::JobRow;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// The largest fraction of rows that may be unreadable. Above it, the file is probably not in the detected
/// format, and the import fails.
const MAX_UNREADABLE_FRACTION: f64 = 0.01;

pub struct Imported {
    pub format: &'static str,
    /// The jobs, in order of submit time.
    pub jobs: Vec<JobRow>,
    pub skipped: RowCounts<Skipped>,
    pub assumed: RowCounts<Assumed>,
    /// The most GPUs that were in use at the same time, if the file has start times.
    pub peak: Option<Gpus>,
}

impl Imported {
    pub fn gpu_hours(&self) -> f64 {
        // `sum` of no values would be -0, so fold from 0.
        self.jobs.iter().fold(0.0, |sum, job| sum + job.gpus().as_f64() * job.runtime.as_hours())
    }
}

/// One run of a job, as one row of a history records it. A requeued job has several runs.
#[derive(Debug, Clone, Default, PartialEq)]
struct Run {
    line: u64,
    id: String,
    cluster: Option<String>,
    team: Option<String>,
    submit: Timestamp,
    start: Option<Timestamp>,
    ran: Duration,
    state: RunState,
    limit: Option<Duration>,
    nodes: Option<u32>,
    /// The GPUs of all the run's nodes together.
    gpus: Gpus,
    /// The run's partition and quality of service (QOS), separated by a space.
    queues: String,
    name: String,
    is_task: bool,
    class: Option<Class>,
    /// `None` if the file has no deadline column. `Some(None)` for an empty cell, which means that the job
    /// has no deadline.
    deadline: Option<Option<Timestamp>>,
    residency: Option<String>,
    checkpoint_bytes: Option<u64>,
    data_bytes: Option<u64>,
    assumed: Vec<Assumed>,
}

/// How a run ended, if it did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum RunState {
    Unfinished,
    /// The job was requeued, so another run follows.
    Requeued,
    /// The run was preempted or its node failed, so another run may follow.
    Interrupted,
    #[default]
    Ended,
}

/// The result of parsing one row.
#[derive(Debug, Clone, PartialEq)]
enum ParsedRow {
    Run(Box<Run>),
    /// A row that is not a run, with the reason and its line number.
    Skipped(Skipped, u64),
    Unreadable(Malformed),
}

/// Imports a history file. Times without an offset are read in `zone`. If `region` is `None`, each job's
/// region is named after its cluster.
pub fn read(
    path: &Path,
    region: Option<&RegionName>,
    zone: Tz,
    assumptions: &Assumptions,
) -> Result<Imported, FileError> {
    parse(&read_export(path, MAX_FILE_BYTES)?, region, zone, assumptions)
        .map_err(|problem| problem.in_file(path))
}

fn parse(
    text: &str,
    region: Option<&RegionName>,
    zone: Tz,
    assumptions: &Assumptions,
) -> Result<Imported, Malformed> {
    let (format, parsed_rows) =
        if swf::is_swf(text) { ("SWF", swf::read(text)) } else { columns::read(text, zone)? };
    let mut skipped = RowCounts::default();
    let mut assumed = RowCounts::default();
    let runs = requeues::without_repeats(keep_runs(parsed_rows, &mut skipped)?, &mut skipped);
    let peak = peak_of(&runs);
    let mut jobs = Vec::new();
    let mut ids = HashSet::new();
    for mut run in requeues::join(runs) {
        match assumptions.complete(&mut run, region) {
            Ok(mut job) => {
                // Make the id unique. Schedulers reuse ids, and two clusters may have the same one.
                while !ids.insert(job.id.clone()) {
                    job.id = format!("{}#{}", job.id, run.line);
                }
                run.assumed.into_iter().for_each(|what| assumed.add(what, run.line));
                jobs.push(job);
            }
            Err(why) => skipped.add(why, run.line),
        }
    }
    JobRow::sort(&mut jobs);
    Ok(Imported { format, jobs, skipped, assumed, peak })
}

fn keep_runs(parsed_rows: Vec<ParsedRow>, skipped: &mut RowCounts<Skipped>) -> Result<Vec<Run>, Malformed> {
    let rows = parsed_rows.len();
    let mut runs = Vec::new();
    let mut problems = Vec::new();
    for parsed in parsed_rows {
        match parsed {
            ParsedRow::Run(run) => runs.push(*run),
            ParsedRow::Skipped(why, line) => skipped.add(why, line),
            ParsedRow::Unreadable(problem) => problems.push(problem),
        }
    }
    let Some(first) = problems.first() else { return Ok(runs) };
    if problems.len() as f64 > rows as f64 * MAX_UNREADABLE_FRACTION {
        let count = format!("{} of the {rows} rows cannot be read", problems.len());
        return Err(Malformed::new(first.line, format!("{} ({count})", first.message)));
    }
    let why = Skipped::Unreadable(first.message.clone());
    problems.iter().for_each(|problem| skipped.add(why.clone(), problem.line.unwrap_or_default()));
    Ok(runs)
}

fn peak_of(runs: &[Run]) -> Option<Gpus> {
    let changes = runs.iter().filter(|run| run.ran > Duration::ZERO).map(|run| {
        let start = run.start?;
        let milli = run.gpus.milli() as i64;
        Some([(start, milli), (start + run.ran, -milli)])
    });
    let mut changes = changes.collect::<Option<Vec<_>>>()?.concat();
    changes.sort_unstable();
    let levels = changes.into_iter().scan(0, |level, (_, change)| {
        *level += change;
        Some(*level)
    });
    levels.max().map(|milli| Gpus::from_milli(milli.unsigned_abs()))
}

#[cfg(test)]
mod tests;
