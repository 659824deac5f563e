//! The requests and replies about regions, clusters and nodes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Reason;
use sunward_domain::demand::{ByUrgency, Quantiles, Tz};
use sunward_domain::reason::Refusal;
use sunward_domain::{Class, ClusterName, Gpus, JobId, NodeName, Purchase, RegionName, TeamName, Timestamp};

use crate::agent::Limit;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FleetRequest {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fleet {
    pub regions: Vec<RegionStatus>,
    /// Regions that did not answer.
    pub unreachable: Vec<RegionName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegionStatus {
    pub name: RegionName,
    /// The local weekday and time in the region, such as `Mon 09:30`.
    pub local_time: String,
    #[schemars(with = "String")]
    pub timezone: Tz,
    /// When this status was taken, by the region's clock.
    pub as_of: Timestamp,
    /// The time that the region's forecast and plan use. It equals `as_of`, unless a demo runs the day
    /// faster.
    pub calendar_time: Timestamp,
    pub pending: usize,
    pub running: usize,
    /// Up to 100 of the jobs that are moving from this region to another.
    pub departures: Vec<Departure>,
    pub clusters: Vec<ClusterStatus>,
    /// The GPUs that jobs yet to arrive are forecast to use, for each hour from the current one. It is a sum
    /// of many arrivals and is treated as symmetric, so `p50` is also its mean.
    pub forecast: Vec<Quantiles>,
    pub teams: Vec<TeamStatus>,
    /// Up to 100 of the drained nodes, clusters or regions.
    pub drained: Vec<NodeName>,
    /// The regions that this region knows to have been declared lost, and that have not come back.
    pub lost: Vec<RegionName>,
    /// Whether the region has been restored from a backup and is still recovering. It accepts no requests
    /// about jobs until everything in `awaits` has replied.
    pub is_recovering: bool,
    /// The regions and clusters whose replies this region needs to finish handling a loss or a restore.
    pub awaits: Vec<String>,
    /// Null if the region is of a release that does not report its store.
    #[serde(default)]
    pub store: Option<StoreStatus>,
    /// Up to 100 of the nodes that run jobs, each with up to three of them. The drained nodes are chosen first.
    /// Absent unless the caller is an operator, and the region is of a release that reports them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub busy_nodes: Option<BTreeMap<NodeName, Vec<JobId>>>,
}

impl RegionStatus {
    /// The most items that one of a status's lists holds.
    pub const MAX_LISTED: usize = 100;
}

/// The state of a region's store of files.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StoreStatus {
    /// The free space on the store's disk. Null for a bucket.
    pub free_bytes: Option<u64>,
    /// Why the store takes no files from any team. Null while it is well.
    pub problem: Option<String>,
    /// The teams that have files in the store.
    pub teams: Vec<TeamStorage>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TeamStorage {
    pub team: TeamName,
    pub used_bytes: u64,
    /// Null if the team has no limit.
    pub quota_bytes: Option<u64>,
}

impl TeamStorage {
    pub fn is_full(&self) -> bool {
        self.quota_bytes.is_some_and(|quota| self.used_bytes >= quota)
    }
}

/// A job that is moving to another region.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Departure {
    /// The job's id, or null if the job belongs to another team.
    pub job: Option<JobId>,
    pub to: RegionName,
    pub gpus: Gpus,
    pub bytes_copied: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegionRequest {
    /// The region to ask about. For a forecast, the default is the region that receives the request.
    pub region: Option<RegionName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegionForecast {
    pub region: RegionName,
    #[schemars(with = "String")]
    pub timezone: Tz,
    /// The start of the current hour, at which `past` ends and `arrivals` and `load` begin.
    pub begins_at: Timestamp,
    /// The GPUs that arriving jobs requested in each past hour, for up to a week.
    pub past: ByUrgency<Vec<f32>>,
    /// The forecast for each hour of `past`, as made at the start of that hour. Null for hours before the
    /// region last started.
    pub foreseen: ByUrgency<Vec<Option<Quantiles>>>,
    /// The GPUs that arriving jobs are forecast to request in each hour. Empty until the region has an hour
    /// of history.
    pub arrivals: ByUrgency<Vec<Quantiles>>,
    /// The GPUs that those jobs are forecast to hold in each hour. The distribution is treated as symmetric,
    /// so `p50` is also its mean.
    pub load: Vec<Quantiles>,
    /// The mean of `load` for each of the region's GPU models, by the model's name in capitals. Jobs that accept
    /// any model are divided among the models in proportion to their paid-for GPUs.
    #[serde(default)]
    pub load_by_model: BTreeMap<String, Vec<f32>>,
    pub last_week: Vec<ArrivalTotal>,
    /// Up to 50 notices from the forecaster since the region started, oldest first.
    pub notices: Vec<Reason>,
}

/// The GPUs that were requested by the jobs of one class and GPU model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArrivalTotal {
    pub class: Class,
    /// The GPU model, or null for jobs that did not name one.
    pub gpu_model: Option<String>,
    pub gpus: f32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TeamStatus {
    pub team: TeamName,
    /// The GPUs of the team's running attempts in this region.
    pub gpus_used: Gpus,
    /// The team's current fair share of the paid-for GPUs, which it could reclaim from other teams.
    pub gpus_share: Gpus,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    pub name: ClusterName,
    pub purchase: Purchase,
    pub gpu_model: String,
    pub nodes_ready: usize,
    pub nodes_max: u32,
    /// The most nodes that the region would try to lease now. It is lower for a few minutes after the
    /// provider has refused or reclaimed a node. Null for an owned or reserved cluster.
    pub nodes_offered: Option<u32>,
    /// Why the provider supplies no more nodes. Null unless the region is pausing its requests.
    pub refusal: Option<Refusal>,
    pub gpus_ready: Gpus,
    pub gpus_used: Gpus,
    /// The sum of the GPUs' utilisation. Null if no node measures it.
    pub gpus_busy: Option<Gpus>,
    /// Up to 100 of the GPUs that get no work because of a fault.
    pub faults: Vec<FaultStatus>,
    /// Up to 100 of the nodes that have taken themselves out of service, each with the reason. They are not
    /// counted in `nodes_ready`.
    #[serde(default)]
    pub unhealthy: BTreeMap<NodeName, String>,
    /// For each limit that some ready nodes cannot enforce on a job without a container, how many nodes those are.
    #[serde(default)]
    pub unenforced: BTreeMap<Limit, usize>,
    /// The current rent. Zero for an owned or reserved cluster.
    pub usd_per_gpu_hour: f64,
    /// Up to 100 of the leased nodes.
    pub leases: Vec<NodeName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FaultStatus {
    pub node: NodeName,
    pub gpu: u16,
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReclaimRequest {
    pub node: NodeName,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reclaimed {
    pub node: NodeName,
}

/// The request and the reply of `fleet.drain` and `fleet.undrain`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// The name of a node, a cluster or a region.
    pub place: NodeName,
    /// If true, also stop the jobs that would have to start again from the beginning.
    #[serde(default)]
    pub force: bool,
}
