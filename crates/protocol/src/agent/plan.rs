//! The reports that regions send to the planner, and the advice that it returns.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::Quantiles;
use sunward_domain::reason::{Booking, WhyMove};
use sunward_domain::{
    ClusterName, Daily, DatasetName, Duration, Gpus, JobId, Needs, Progress, RegionName, RestartTimes,
    Timestamp, Urgency,
};

use crate::api::PlannedHour;

/// A region's periodic summary of its capacity and demand, for the planner. Its size does not grow with the
/// length of the queue.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub made_at: Timestamp,
    pub clusters: Vec<ClusterReport>,
    /// The GPUs that jobs yet to arrive are forecast to use, for each hour from now. Empty if there is no
    /// forecast.
    pub arrivals: Vec<Quantiles>,
    /// The GPUs by which stay-home jobs (`Part::Urgent`, such as notebooks) may exceed their expected load,
    /// up to their p90, for each hour from now.
    pub headroom: Vec<f32>,
    /// The owned or reserved GPUs that the running jobs will still use, for each hour from now.
    pub running: Vec<f32>,
    /// The jobs that the planner may move: the first waiting jobs that the region cannot place, and the
    /// running jobs with the most GPU-hours left.
    pub jobs: Vec<JobFigures>,
    /// The expected work, in GPU-hours, of the waiting jobs at the front of the queue that the region cannot
    /// place and that are not in `jobs`.
    pub backlog_gpu_hours: f32,
    /// The datasets that have been fetched to this region.
    pub fetched: Vec<DatasetName>,
    pub fetching: Vec<DatasetName>,
    /// The bytes of jobs' files that are being copied to this region, by source region.
    pub inbound: BTreeMap<RegionName, u64>,
    /// The expected carbon intensity of the region's grid, if it is known.
    pub grams_per_kwh: Option<Daily>,
    /// The load on each of the region's GPU models, by the model's name in capitals.
    #[serde(default)]
    pub loads: BTreeMap<String, Load>,
}

/// The GPUs that known and forecast jobs will need, for each hour from now. Flexible jobs are given at their
/// earliest and at their latest, and any schedule that meets their deadlines lies between the two.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// The GPUs of stay-home jobs (`Part::Urgent`), which start at once.
    pub stay_home: Vec<f32>,
    /// The GPUs of the other jobs, if each starts at once.
    pub earliest: Vec<f32>,
    /// The GPUs of the other jobs, if each waits until its last start.
    pub latest: Vec<f32>,
}

/// The capacity and price of one cluster, in a [`Report`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterReport {
    pub name: ClusterName,
    pub gpus_ready: u32,
    /// For each `Urgency`, a histogram of the nodes: element `n` counts the nodes on which a job of that
    /// urgency could get `n` whole GPUs, either free or by preemption. Nodes that could be leased are
    /// included.
    pub nodes_by_free_gpus: [Vec<u32>; 3],
    pub nodes_leased: u32,
    /// The most nodes that the region would try to lease now, including those already leased.
    pub nodes_offered: u32,
    /// The nodes that the provider can be expected to supply, on average over the coming days.
    #[serde(default)]
    pub nodes_expected: f32,
    pub usd_per_gpu_hour: Daily,
    /// The expected number of times per hour that the provider reclaims a leased node.
    pub reclaims_per_hour: Daily,
    /// The running jobs with deadlines that are cheapest to preempt.
    #[serde(default)]
    pub victims: Vec<Victims>,
}

/// One job, or all the jobs of one node, and what preempting them would free and cost.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Victims {
    pub nodes: u16,
    /// The whole GPUs that would then be free on each of those nodes.
    pub gpus_per_node: u16,
    /// The least of the jobs' [`PreemptionInfo::slack`](super::PreemptionInfo::slack).
    pub slack: Duration,
    /// The sum of the jobs' [`PreemptionInfo::weight`](super::PreemptionInfo::weight).
    pub weight: Gpus,
}

/// What the planner needs to know about one job to decide where and when it should run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobFigures {
    pub id: JobId,
    pub version: JobVersion,
    pub needs: Needs,
    /// The run time that the job is expected to have left.
    pub remaining: Duration,
    /// How long the job can still wait, assuming that it needs its whole time limit. `None` if it can wait
    /// indefinitely.
    pub slack: Option<Duration>,
    /// The time since the job last started, stopped or was handed off.
    pub waited: Duration,
    /// How close the job is to missing its deadline, or `None` if it has no deadline.
    #[serde(rename = "haste")]
    pub urgency: Option<Urgency>,
    /// The cluster that runs the job, or `None` while the job waits.
    pub running_in: Option<ClusterName>,
    /// The rented GPUs that are charged to the job: its own, and its share of the idle GPUs on the same
    /// nodes.
    pub rented_gpus: f64,
    /// The highest node price that the spending caps allow the job to rent. `None` if no cap applies.
    pub most_usd_per_node_hour: Option<f64>,
    pub checkpoint_bytes: u64,
    pub input_bytes: u64,
    /// The regions, other than the home, that already have the job's inputs.
    pub inputs_in: Vec<RegionName>,
    #[serde(default)]
    pub restart: RestartTimes,
    /// Whether preempting is no option for the job at present.
    #[serde(default)]
    pub cannot_preempt: bool,
}

impl JobFigures {
    /// The two copies that moving the job to `to` would need, of its inputs and of its checkpoint. Each is
    /// the source region and the number of bytes.
    pub fn copies<'a>(&'a self, holder: &'a RegionName, to: &RegionName) -> [(&'a RegionName, u64); 2] {
        let input_bytes = if self.inputs_in.contains(to) { 0 } else { self.input_bytes };
        [(&self.id.home, input_bytes), (holder, self.checkpoint_bytes)]
            .map(|(from, bytes)| (from, if from == to { 0 } else { bytes }))
    }
}

/// A fingerprint that changes whenever a job starts, stops or is handed off. A region ignores advice that was
/// made for another version.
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
    /// The `made_at` of the report that this plan is based on, by the region's own clock.
    pub reported_at: Timestamp,
    pub advice: Vec<Advice>,
    /// The jobs that should wait for a cheaper hour, each with its planned start.
    pub bookings: Vec<(JobId, Booking)>,
    /// The datasets to fetch, so that jobs from other regions could use this region's capacity.
    pub prefetch: Vec<DatasetName>,
    /// The planned use of the region's GPUs, hour by hour. It changes slowly, so most plans leave it empty.
    pub hours: Vec<PlannedHour>,
    /// What one paid-for GPU-hour is worth in US dollars, by the name of the GPU model in capitals.
    #[serde(default)]
    pub worth: BTreeMap<String, f64>,
}

/// The planner's recommendation to run a job in a particular cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub job: JobId,
    pub version: JobVersion,
    pub cluster: ClusterName,
    pub why: WhyMove,
    /// What the job may preempt there, or `None` if it is to take free capacity.
    #[serde(default)]
    pub preemption: Option<PreemptionLimits>,
}

/// The bounds within which preempting other jobs is the cheapest option for a job. Each replaces the field of
/// the same name in the job's scheduling request.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PreemptionLimits {
    pub urgency: Urgency,
    pub least_victim_slack: Duration,
    pub max_victim_gpus: Option<Gpus>,
}
