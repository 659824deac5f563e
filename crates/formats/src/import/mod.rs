//! Another scheduler's history, as the jobs of a scenario.
//!
//! `columns` and `swf` read a file into runs, `requeues` joins the runs of each job, and `assumptions` fills in
//! what no history says. `fleet` makes a scenario of several sites.

mod assumptions;
mod columns;
mod fleet;
mod requeues;
mod swf;
mod tally;

use std::collections::HashSet;
use std::path::Path;

use sunward_domain::demand::Tz;
use sunward_domain::{Class, Duration, Gpus, RegionName, Timestamp};

use crate::document::{FileError, Malformed, read_export};

pub use self::assumptions::Assumptions;
pub use self::fleet::{Prices, Site, StartingFleet};
pub use self::tally::{Assumed, Count, Skipped, Tally};
use crate::jobs::JobRow;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// More rows than this that cannot be read, and the file is not what it was taken for.
const MOST_UNREADABLE: f64 = 0.01;

pub struct Imported {
    pub format: &'static str,
    /// In order of arrival.
    pub jobs: Vec<JobRow>,
    pub skipped: Tally<Skipped>,
    pub assumed: Tally<Assumed>,
    /// The most GPUs that were in use at once, if the file says when jobs started.
    pub peak: Option<Gpus>,
}

impl Imported {
    pub fn gpu_hours(&self) -> f64 {
        // An empty `sum` is -0.
        self.jobs.iter().fold(0.0, |sum, job| sum + job.gpus().as_f64() * job.runtime.as_hours())
    }
}

/// One stretch for which a job held its GPUs, or was to.
#[derive(Debug, Clone, Default, PartialEq)]
struct Run {
    line: u64,
    id: String,
    cluster: Option<String>,
    team: Option<String>,
    submit: Timestamp,
    start: Option<Timestamp>,
    ran: Duration,
    fate: Fate,
    limit: Option<Duration>,
    nodes: Option<u32>,
    /// Over all its nodes.
    gpus: Gpus,
    /// Its partition and its quality of service.
    queues: String,
    name: String,
    is_task: bool,
    class: Option<Class>,
    /// `None` without such a column. In one, an empty cell is meant.
    deadline: Option<Option<Timestamp>>,
    residency: Option<String>,
    checkpoint_bytes: Option<u64>,
    data_bytes: Option<u64>,
    assumed: Vec<Assumed>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Unfinished,
    /// Another run follows.
    Requeued,
    /// Another run may follow.
    Interrupted,
    #[default]
    Ended,
}

/// What one row turned out to be.
#[derive(Debug, Clone, PartialEq)]
enum Reading {
    Run(Box<Run>),
    /// With its line.
    Skipped(Skipped, u64),
    Unreadable(Malformed),
}

/// Times without an offset are read in `zone`. Without a `region`, each job's is its cluster.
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
    let (format, readings) =
        if swf::is_one(text) { ("SWF", swf::read(text)) } else { columns::read(text, zone)? };
    let (mut skipped, mut assumed) = (Tally::default(), Tally::default());
    let runs = requeues::without_repeats(keep_runs(readings, &mut skipped)?, &mut skipped);
    let peak = peak_of(&runs);
    let (mut jobs, mut ids) = (Vec::new(), HashSet::new());
    for mut run in requeues::join(runs) {
        match assumptions.complete(&mut run, region) {
            Ok(mut job) => {
                // An id comes round again, and two clusters may both have it.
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

fn keep_runs(readings: Vec<Reading>, skipped: &mut Tally<Skipped>) -> Result<Vec<Run>, Malformed> {
    let (rows, mut runs, mut problems) = (readings.len(), Vec::new(), Vec::new());
    for reading in readings {
        match reading {
            Reading::Run(run) => runs.push(*run),
            Reading::Skipped(why, line) => skipped.add(why, line),
            Reading::Unreadable(problem) => problems.push(problem),
        }
    }
    let Some(first) = problems.first() else { return Ok(runs) };
    if problems.len() as f64 > rows as f64 * MOST_UNREADABLE {
        let count = format!("{} of the {rows} rows cannot be read", problems.len());
        return Err(Malformed::new(first.line, format!("{} ({count})", first.message)));
    }
    let why = Skipped::Unreadable(first.message.clone());
    problems.iter().for_each(|problem| skipped.add(why.clone(), problem.line.unwrap_or_default()));
    Ok(runs)
}

fn peak_of(runs: &[Run]) -> Option<Gpus> {
    let changes = runs.iter().filter(|run| run.ran > Duration::ZERO).map(|run| {
        let (start, milli) = (run.start?, run.gpus.milli() as i64);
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
