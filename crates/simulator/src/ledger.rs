//! What happened on the nodes, whatever the scheduler believed.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::text::cell;
use sunward_domain::{ClusterName, Duration, JobId, NodeName, RegionName, Timestamp, Usd};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ledger {
    /// In order of ending.
    pub attempts: Vec<AttemptRow>,
    pub leases: Vec<LeaseRow>,
    /// Every copy between regions, used or not.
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
    /// When its restore ended.
    pub working_from: Timestamp,
    /// Work that it did and that was not lost.
    pub kept: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AttemptEnd {
    Completed,
    Preempted,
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
