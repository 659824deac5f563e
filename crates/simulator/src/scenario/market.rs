//! Reads a scenario's market file: the nodes on offer in each rented cluster, and their price, over time.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::{ClusterName, Topology};
use sunward_formats::document::{FileError, Malformed};
use sunward_formats::table::{Row, read_table};
use sunward_protocol::agent::Market;

use super::MarketRow;

const MARKET_COLUMNS: [&str; 4] = ["time", "cluster", "available_nodes", "usd_per_gpu_hour"];

pub(super) fn read_market(path: &Path, topology: &Topology) -> Result<Vec<MarketRow>, FileError> {
    let rows = read_table(path, &MARKET_COLUMNS, |row| Ok((row.line(), read_offer(row, topology)?)))?;
    one_for_each_instant(rows).map_err(|problem| problem.in_file(path))
}

fn read_offer(row: &Row, topology: &Topology) -> Result<MarketRow, Malformed> {
    let cluster: ClusterName = row.require("cluster", Row::parse)?;
    if !topology.cluster(&cluster).is_some_and(|(_, spec)| spec.purchase.is_rented()) {
        return Err(row.error("cluster", format!("the topology has no rented cluster {cluster}")));
    }
    let market = Market {
        nodes: row.require("available_nodes", |row, column| row.count(column, 1_000_000))?,
        usd_per_gpu_hour: row.require("usd_per_gpu_hour", |row, column| row.number(column, 1e6))?,
    };
    Ok(MarketRow { time: row.require("time", Row::time)?, cluster, market })
}

/// Keeps one row for each cluster and instant. If each cluster's rows are in order of time, the file is a log
/// and the later row wins. Otherwise two rows that differ are an error.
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
