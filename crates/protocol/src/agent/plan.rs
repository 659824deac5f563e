//! What regions tell the global actor, and its advice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::Quantiles;
use sunward_domain::reason::{Booking, WhyMove};
use sunward_domain::{
    ClusterName, Daily, DatasetName, Duration, JobId, Needs, Progress, RegionName, Timestamp, Urgency,
};

use crate::api::PlannedHour;

/// Its size does not grow with the queue.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub made_at: Timestamp,
    pub clusters: Vec<ClusterReport>,
    /// GPUs that jobs yet to arrive will take, for each hour from now. Empty with no forecast.
    pub arrivals: Vec<Quantiles>,
    /// How far urgent arrivals may go beyond what is expected of them: up to their p90.
    pub headroom: Vec<f32>,
    /// GPUs that running jobs will still take of the paid-for clusters, for each hour from now.
    pub running: Vec<f32>,
    /// The largest and most urgent jobs that the planner may move.
    pub jobs: Vec<JobFigures>,
    /// The expected work of the other jobs at the head of the queue.
    pub backlog_gpu_hours: f32,
    /// The datasets that have been fetched here.
    pub fetched: Vec<DatasetName>,
    pub fetching: Vec<DatasetName>,
    /// The bytes of jobs' files that are on their way here, by the region that they come from.
    pub inbound: BTreeMap<RegionName, u64>,
    pub grams_per_kwh: Option<Daily>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterReport {
    pub name: ClusterName,
    pub gpus_ready: u32,
    /// For a job of each `Urgency`, how many nodes have 0, 1, 2… whole GPUs that are free or would be
    /// given up to it, counting nodes that could be leased.
    pub nodes_by_free_gpus: [Vec<u32>; 3],
    pub nodes_leased: u32,
    /// Counting those leased.
    pub nodes_offered: u32,
    pub usd_per_gpu_hour: Daily,
    /// How often a leased node is expected to be taken back.
    pub reclaims_per_hour: Daily,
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
    #[serde(rename = "haste")]
    pub urgency: Option<Urgency>,
    /// `None` while it waits.
    pub running_in: Option<ClusterName>,
    /// The GPUs whose rent it bears: its own, and its part of the idle ones beside them.
    pub rented_gpus: f64,
    /// The dearest node that the spending caps let it rent. `None` without a cap.
    pub most_usd_per_node_hour: Option<f64>,
    pub checkpoint_bytes: u64,
    pub input_bytes: u64,
    pub inputs_in: Vec<RegionName>,
}

impl JobFigures {
    /// Its inputs and its checkpoint: where each would come from to reach `to`, and the bytes.
    pub fn copies<'a>(&'a self, holder: &'a RegionName, to: &RegionName) -> [(&'a RegionName, u64); 2] {
        let input_bytes = if self.inputs_in.contains(to) { 0 } else { self.input_bytes };
        [(&self.id.home, input_bytes), (holder, self.checkpoint_bytes)]
            .map(|(from, bytes)| (from, if from == to { 0 } else { bytes }))
    }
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

/// One region's part of a plan.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// When the region made the report that this rests on, by the region's own clock.
    pub reported_at: Timestamp,
    pub advice: Vec<Advice>,
    pub bookings: Vec<(JobId, Booking)>,
    /// Datasets that would let jobs elsewhere use this region's room.
    pub prefetch: Vec<DatasetName>,
    /// It changes slowly, so most plans leave it empty.
    pub hours: Vec<PlannedHour>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub job: JobId,
    pub version: JobVersion,
    pub cluster: ClusterName,
    pub why: WhyMove,
}
