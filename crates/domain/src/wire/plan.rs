//! What regions tell the global actor, and its advice.

use serde::{Deserialize, Serialize};

use crate::demand::Quantiles;
use crate::reason::WhyMove;
use crate::{ClusterName, Duration, Haste, JobId, Needs, Progress, RegionName, Timestamp};

/// Its size does not grow with the queue.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub made_at: Timestamp,
    pub clusters: Vec<ClusterReport>,
    /// GPUs that jobs yet to arrive will take, for each hour from now. Empty with no forecast.
    pub arrivals: Vec<Quantiles>,
    /// GPUs that running jobs will still take of the paid-for clusters, for each hour from now.
    pub running: Vec<f32>,
    /// The largest and most urgent jobs that the planner may move.
    pub jobs: Vec<JobFigures>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterReport {
    pub name: ClusterName,
    pub gpus_ready: u32,
    /// For a job of each `Haste`, how many nodes have 0, 1, 2… whole GPUs that are free or would be
    /// given up to it, counting nodes that could be leased.
    pub nodes_by_free_gpus: [Vec<u32>; 3],
    pub usd_per_gpu_hour: f64,
    /// How often a leased node has lately been taken back.
    pub reclaims_per_hour: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobFigures {
    pub id: JobId,
    pub version: JobVersion,
    pub needs: Needs,
    /// The work that it is expected to have left.
    pub remaining: Duration,
    /// How long it can still wait, going by its time limit. `None` if for ever.
    pub slack: Option<Duration>,
    /// Since it last started, stopped or changed hands.
    pub waited: Duration,
    /// `None` without a deadline.
    pub haste: Option<Haste>,
    /// `None` while it waits.
    pub running_in: Option<ClusterName>,
    /// The GPUs whose rent it bears: its own, and its part of the idle ones beside them.
    pub rented_gpus: f64,
    pub checkpoint_bytes: u64,
    pub input_bytes: u64,
    pub inputs_in: Vec<RegionName>,
}

/// Changes whenever a job starts, stops or changes hands, which is what makes advice stale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobVersion {
    pub epoch: u32,
    pub attempts: u32,
    pub running: bool,
}

impl From<&Progress> for JobVersion {
    fn from(progress: &Progress) -> Self {
        Self { epoch: progress.epoch, attempts: progress.attempts_made(), running: progress.live().is_some() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub job: JobId,
    pub version: JobVersion,
    /// When the region made the report that this rests on, by the region's own clock.
    pub reported_at: Timestamp,
    pub cluster: ClusterName,
    pub why: WhyMove,
}
