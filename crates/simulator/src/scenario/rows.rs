//! The columns of jobs files and market files.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::path::Path;

use sunward_domain::document::{FileError, Malformed};
use sunward_domain::table::{Row, read_table};
use sunward_domain::wire::Market;
use sunward_domain::{ClusterName, Duration, Gpus, RegionName, Timestamp, Topology};

use super::{JobRow, MarketRow};

/// Every column is required, even where its cells may be empty: a mistyped `deadline` must not read as none.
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
const MARKET_COLUMNS: [&str; 4] = ["time", "cluster", "available_nodes", "usd_per_gpu_hour"];
pub(crate) const LONGEST_RUN: Duration = Duration::hours(366 * 24);
pub(crate) const MOST_NODES: u32 = 1024;
pub(crate) const MOST_GPUS_PER_NODE: u64 = 64;
pub(crate) const MOST_GB: f64 = 1e6;

pub fn jobs_file(jobs: &[JobRow]) -> String {
    let mut file = csv::Writer::from_writer(Vec::new());
    let (seconds, gb) =
        (|time: Duration| time.per(SECOND).to_string(), |bytes: u64| (bytes as f64 / 1e9).to_string());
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
        file.write_record(row).expect("it is written to memory");
    }
    String::from_utf8_lossy(&file.into_inner().expect("it is written to memory")).into()
}

pub(crate) fn gigabytes(row: &Row, column: &str) -> Result<u64, Malformed> {
    Ok((row.number(column, MOST_GB)?.unwrap_or(0.0) * 1e9).round() as u64)
}

/// `arrivals` is given for jobs that will be run, which must also be possible to run.
pub(super) fn read_jobs(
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
        arrivals.as_ref().map_or(Ok(()), |arrivals| check_runnable(row, &job, arrivals)).map(|()| job)
    })?;
    JobRow::sort(&mut jobs);
    Ok(jobs)
}

fn read_job(row: &Row, topology: &Topology) -> Result<JobRow, Malformed> {
    let number = |column, most| row.require(column, |row, column| row.number(column, most));
    let seconds = |column| number(column, LONGEST_RUN.per(SECOND)).map(|seconds| SECOND * seconds);
    let region: RegionName = row.require("region", Row::word)?;
    topology.known_region(&region).map_err(|problem| row.error("region", problem))?;
    Ok(JobRow {
        id: row.require("id", Row::word)?,
        submit: row.require("submit", Row::time)?,
        region,
        team: row.require("team", Row::word)?,
        class: row.require("class", Row::word)?,
        nodes: row.require("nodes", |row, column| row.count(column, MOST_NODES))? as u16,
        gpus_per_node: Gpus::from_milli(
            (number("gpus_per_node", MOST_GPUS_PER_NODE as f64)? * 1000.0).round() as u64,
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

pub(super) fn read_market(path: &Path, topology: &Topology) -> Result<Vec<MarketRow>, FileError> {
    let rows = read_table(path, &MARKET_COLUMNS, |row| Ok((row.line(), read_offer(row, topology)?)))?;
    one_for_each_instant(rows).map_err(|problem| problem.in_file(path))
}

fn read_offer(row: &Row, topology: &Topology) -> Result<MarketRow, Malformed> {
    let cluster: ClusterName = row.require("cluster", Row::word)?;
    if !topology.cluster(&cluster).is_some_and(|(_, spec)| spec.purchase.is_rented()) {
        return Err(row.error("cluster", format!("the topology has no rented cluster {cluster}")));
    }
    let market = Market {
        nodes: row.require("available_nodes", |row, column| row.count(column, 1_000_000))?,
        usd_per_gpu_hour: row.require("usd_per_gpu_hour", |row, column| row.number(column, 1e6))?,
    };
    Ok(MarketRow { time: row.require("time", Row::time)?, cluster, market })
}

/// Of two rows for one cluster and instant the later stands, but only in a log does later mean newer.
fn one_for_each_instant(rows: Vec<(u64, MarketRow)>) -> Result<Vec<MarketRow>, Malformed> {
    let mut latest = BTreeMap::new();
    let is_log =
        rows.iter().all(|(_, row)| latest.insert(&row.cluster, row.time).is_none_or(|last| last <= row.time));
    let mut kept = BTreeMap::new();
    for (line, row) in &rows {
        if let Some((other_line, other)) = kept.insert((row.time, &row.cluster), (line, row))
            && other != row
            && !is_log
        {
            let problem = format!("differs from line {other_line}, for the same cluster and time; keep one");
            return Err(Malformed::new(Some(*line), problem));
        }
    }
    Ok(kept.into_values().map(|(_, row)| row.clone()).collect())
}
