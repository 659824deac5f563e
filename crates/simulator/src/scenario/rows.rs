//! The columns of jobs files and market files.

use std::collections::HashSet;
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
const MARKET_COLUMNS: [&str; 4] = ["time", "cluster", "available_nodes", "usd_per_gpu_hour"];
const YEAR_SECONDS: f64 = 366.0 * 86_400.0;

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
    // Ties go by id, counting `j9` before `j10`, so that the order of the rows changes nothing.
    jobs.sort_by(|a, b| (a.submit, a.id.len(), &a.id).cmp(&(b.submit, b.id.len(), &b.id)));
    Ok(jobs)
}

fn read_job(row: &Row, topology: &Topology) -> Result<JobRow, Malformed> {
    let number = |column, most| row.require(column, |row, column| row.number(column, most));
    let seconds = |column| number(column, YEAR_SECONDS).map(|seconds| Duration::seconds(1) * seconds);
    let bytes = |column| row.number(column, 1e6).map(|gb| (gb.unwrap_or(0.0) * 1e9).round() as u64);
    let region: RegionName = row.require("region", Row::word)?;
    topology.known_region(&region).map_err(|problem| row.error("region", problem))?;
    Ok(JobRow {
        id: row.require("id", Row::word)?,
        submit: row.require("submit", Row::time)?,
        region,
        team: row.require("team", Row::word)?,
        class: row.require("class", Row::word)?,
        nodes: row.require("nodes", |row, column| row.count(column, 1024))? as u16,
        gpus_per_node: Gpus::from_milli((number("gpus_per_node", 64.0)? * 1000.0).round() as u64),
        runtime: seconds("runtime_s")?,
        time_limit: seconds("time_limit_s")?,
        deadline: row.time("deadline")?,
        residency: row.text("residency").map(str::to_lowercase),
        checkpoint_bytes: bytes("checkpoint_gb")?,
        data_bytes: bytes("data_gb")?,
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
    let mut rows = read_table(path, &MARKET_COLUMNS, |row| {
        let cluster: ClusterName = row.require("cluster", Row::word)?;
        if !topology.cluster(&cluster).is_some_and(|(_, spec)| spec.purchase.is_rented()) {
            return Err(row.error("cluster", format!("the topology has no rented cluster {cluster}")));
        }
        let market = Market {
            nodes: row.require("available_nodes", |row, column| row.count(column, 1_000_000))?,
            usd_per_gpu_hour: row.require("usd_per_gpu_hour", |row, column| row.number(column, 1e6))?,
        };
        Ok(MarketRow { time: row.require("time", Row::time)?, cluster, market })
    })?;
    // Of two rows for one cluster and instant, the later in the file stands.
    rows.reverse();
    rows.sort_by(|a, b| (a.time, &a.cluster).cmp(&(b.time, &b.cluster)));
    rows.dedup_by(|later, first| (later.time, &later.cluster) == (first.time, &first.cluster));
    Ok(rows)
}
