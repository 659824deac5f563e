//! The ledger: what really ran and was rented in a simulation, independent of the scheduler's own records.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::text::cell;
use sunward_domain::{ClusterName, Duration, JobId, NodeName, RegionName, Timestamp, Usd};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ledger {
    /// The attempts, in the order in which they ended.
    pub attempts: Vec<AttemptRow>,
    pub leases: Vec<LeaseRow>,
    /// The time and the cluster of each request for a node that was refused as sold out.
    pub refusals: Vec<(Timestamp, ClusterName)>,
    /// The cost of all copies between regions, including those that no attempt used.
    pub egress: Usd,
    /// The scenario's own name for each job.
    pub names: BTreeMap<JobId, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct AttemptRow {
    pub job: JobId,
    pub region: RegionName,
    pub cluster: ClusterName,
    pub nodes: Vec<NodeName>,
    pub start: Timestamp,
    pub end: Timestamp,
    pub outcome: AttemptEnd,
    /// The time at which the attempt had loaded its checkpoint and began to work.
    pub working_from: Timestamp,
    /// The work that the attempt did and saved or completed.
    pub kept: Duration,
}

/// How an attempt ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AttemptEnd {
    /// The program reached the end of its work.
    Completed,
    /// The attempt was stopped with the checkpoint signal.
    Preempted,
    /// The attempt was killed without a signal, or lost a node.
    Reclaimed,
}

#[derive(Debug, Clone, PartialEq)]
pub struct LeaseRow {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Ledger {
    /// Writes `attempts.csv` and `leases.csv`.
    pub fn write(&self, folder: &Path) -> Result<(), csv::Error> {
        std::fs::create_dir_all(folder)?;
        let mut file = csv::Writer::from_path(folder.join("attempts.csv"))?;
        file.write_record(["job", "cluster", "nodes", "start", "end", "outcome"])?;
        for row in &self.attempts {
            let nodes = row.nodes.iter().map(NodeName::as_str).collect::<Vec<_>>().join(";");
            let outcome = match row.outcome {
                AttemptEnd::Completed => "completed",
                AttemptEnd::Preempted => "preempted",
                AttemptEnd::Reclaimed => "reclaimed",
            };
            file.serialize((cell(&self.names[&row.job]), &row.cluster, nodes, row.start, row.end, outcome))?;
        }
        file.flush()?;
        let mut file = csv::Writer::from_path(folder.join("leases.csv"))?;
        file.write_record(["cluster", "node", "start", "end"])?;
        self.leases
            .iter()
            .try_for_each(|row| file.serialize((&row.cluster, &row.node, row.start, row.end)))?;
        Ok(file.flush()?)
    }
}
