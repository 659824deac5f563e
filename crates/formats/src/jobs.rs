//! Jobs files: CSV files with one row for each job. They hold a scenario's jobs, or a region's history.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::Path;

use sunward_domain::demand::PastJob;
use sunward_domain::{Class, Duration, Gpus, RegionName, TeamName, Timestamp, Topology};

use crate::document::{FileError, Malformed};
use crate::table::{Row, read_table};

/// The columns of a jobs file. All are required, even those whose cells may be empty, so that a misspelled
/// `deadline` header is not read as jobs without deadlines.
const JOB_COLUMNS: [&str; 13] = [
    "id",
    "submit",
    "region",
    "team",
    "class",
    "nodes",
    "gpus_per_node",
    "runtime_s",
    "time_limit_s",
    "deadline",
    "residency",
    "checkpoint_gb",
    "data_gb",
];
const SECOND: Duration = Duration::seconds(1);
pub(crate) const MAX_RUN_TIME: Duration = Duration::hours(366 * 24);
pub(crate) const MAX_NODES: u32 = 1024;
pub(crate) const MAX_GPUS_PER_NODE: u64 = 64;
pub(crate) const MAX_GB: f64 = 1e6;
/// The longest period of arrivals that a scenario may cover.
pub const MAX_SPAN: Duration = Duration::hours(24 * 400);

/// One job of a jobs file.
#[derive(Debug, Clone, PartialEq)]
pub struct JobRow {
    pub id: String,
    pub submit: Timestamp,
    pub region: RegionName,
    pub team: TeamName,
    pub class: Class,
    pub nodes: u16,
    pub gpus_per_node: Gpus,
    /// The job's actual run time, which the scheduler is never given.
    pub runtime: Duration,
    pub time_limit: Duration,
    pub deadline: Option<Timestamp>,
    pub residency: Option<String>,
    pub checkpoint_bytes: u64,
    pub data_bytes: u64,
}

impl JobRow {
    pub fn gpus(&self) -> Gpus {
        Gpus::from_milli(self.gpus_per_node.milli() * u64::from(self.nodes))
    }

    /// Sorts jobs by submit time, and then by id with `j9` before `j10`. The order of a file's rows therefore
    /// has no effect.
    pub fn sort(jobs: &mut [Self]) {
        jobs.sort_by(|a, b| (a.submit, a.id.len(), &a.id).cmp(&(b.submit, b.id.len(), &b.id)));
    }

    fn as_past(&self) -> PastJob {
        PastJob {
            submitted_at: self.submit,
            team: self.team.clone(),
            class: self.class,
            gpus: self.gpus(),
            ran: self.runtime,
            limit: self.time_limit,
            due_in: self.deadline.map(|deadline| deadline - self.submit),
        }
    }
}

/// Formats `jobs` as the text of a jobs file.
pub fn jobs_file(jobs: &[JobRow]) -> String {
    let mut file = csv::Writer::from_writer(Vec::new());
    let seconds = |time: Duration| time.per(SECOND).to_string();
    let gb = |bytes: u64| (bytes as f64 / 1e9).to_string();
    let time = |time: Timestamp| time.to_string().replace(".000Z", "Z");
    let cells = |job: &JobRow| {
        [
            job.id.clone(),
            time(job.submit),
            job.region.to_string(),
            job.team.to_string(),
            job.class.to_string(),
            job.nodes.to_string(),
            job.gpus_per_node.to_string(),
            seconds(job.runtime),
            seconds(job.time_limit),
            job.deadline.map(time).unwrap_or_default(),
            job.residency.clone().unwrap_or_default(),
            gb(job.checkpoint_bytes),
            gb(job.data_bytes),
        ]
    };
    for row in [JOB_COLUMNS.map(str::to_owned)].into_iter().chain(jobs.iter().map(cells)) {
        file.write_record(row).expect("writing to memory cannot fail");
    }
    String::from_utf8_lossy(&file.into_inner().expect("writing to memory cannot fail")).into()
}

pub(crate) fn gigabytes(row: &Row, column: &str) -> Result<u64, Malformed> {
    Ok((row.number(column, MAX_GB)?.unwrap_or(0.0) * 1e9).round() as u64)
}

/// Reads one region's jobs from a jobs file, as history for that region's estimates and forecasts.
pub fn read_history(
    path: &Path,
    topology: &Topology,
    region: &RegionName,
) -> Result<Vec<PastJob>, FileError> {
    Ok(past_jobs(&read_jobs(path, topology)?, region))
}

/// Reads every job of a jobs file, in order of submit time.
pub fn read_jobs(path: &Path, topology: &Topology) -> Result<Vec<JobRow>, FileError> {
    read_rows(path, topology, None)
}

pub fn past_jobs(jobs: &[JobRow], region: &RegionName) -> Vec<PastJob> {
    jobs.iter().filter(|job| job.region == *region).map(JobRow::as_past).collect()
}

/// Reads the jobs that a scenario will run. Each must be able to finish, and must arrive within `arrivals`.
pub fn read_runnable_jobs(
    path: &Path,
    topology: &Topology,
    arrivals: RangeInclusive<Timestamp>,
) -> Result<Vec<JobRow>, FileError> {
    read_rows(path, topology, Some(arrivals))
}

/// Reads and sorts a jobs file. If `arrivals` is given, the jobs will be simulated, so each must also pass
/// `check_runnable`.
fn read_rows(
    path: &Path,
    topology: &Topology,
    arrivals: Option<RangeInclusive<Timestamp>>,
) -> Result<Vec<JobRow>, FileError> {
    let mut ids = HashSet::new();
    let mut jobs = read_table(path, &JOB_COLUMNS, |row| {
        let job = read_job(row, topology)?;
        if !ids.insert(job.id.clone()) {
            return Err(row.error("id", format!("{:?} is used twice; ids must differ", job.id)));
        }
        if let Some(arrivals) = &arrivals {
            check_runnable(row, &job, arrivals)?;
        }
        Ok(job)
    })?;
    JobRow::sort(&mut jobs);
    Ok(jobs)
}

fn read_job(row: &Row, topology: &Topology) -> Result<JobRow, Malformed> {
    let number = |column, most| row.require(column, |row, column| row.number(column, most));
    let seconds = |column| number(column, MAX_RUN_TIME.per(SECOND)).map(|seconds| SECOND * seconds);
    let region: RegionName = row.require("region", Row::parse)?;
    topology.known_region(&region).map_err(|problem| row.error("region", problem))?;
    Ok(JobRow {
        id: row.require("id", Row::parse)?,
        submit: row.require("submit", Row::time)?,
        region,
        team: row.require("team", Row::parse)?,
        class: row.require("class", Row::parse)?,
        nodes: row.require("nodes", |row, column| row.count(column, MAX_NODES))? as u16,
        gpus_per_node: Gpus::from_milli(
            (number("gpus_per_node", MAX_GPUS_PER_NODE as f64)? * 1000.0).round() as u64,
        ),
        runtime: seconds("runtime_s")?,
        time_limit: seconds("time_limit_s")?,
        deadline: row.time("deadline")?,
        residency: row.text("residency").map(str::to_lowercase),
        checkpoint_bytes: gigabytes(row, "checkpoint_gb")?,
        data_bytes: gigabytes(row, "data_gb")?,
    })
}

fn check_runnable(row: &Row, job: &JobRow, arrivals: &RangeInclusive<Timestamp>) -> Result<(), Malformed> {
    if !arrivals.contains(&job.submit) {
        return Err(
            row.error("submit", format!("{} is outside the scenario's `start` and `end`", job.submit))
        );
    }
    if job.nodes == 0 {
        return Err(row.error("nodes", "must be at least 1"));
    }
    if job.runtime > job.time_limit {
        return Err(
            row.error("runtime_s", "is above `time_limit_s`, so the job could never finish; raise the limit")
        );
    }
    Ok(())
}
