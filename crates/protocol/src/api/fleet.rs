//! The requests and replies about regions, clusters and nodes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Reason;
use sunward_domain::demand::{ByUrgency, Quantiles, Tz};
use sunward_domain::{Class, ClusterName, Gpus, JobId, NodeName, Purchase, RegionName, TeamName, Timestamp};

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
    /// Weekday and time there, such as `Mon 09:30`.
    pub local_time: String,
    #[schemars(with = "String")]
    pub timezone: Tz,
    /// By the region's clock.
    pub as_of: Timestamp,
    /// The time of its forecast and plan. It is `as_of`, unless a demonstration runs the day fast.
    pub calendar_time: Timestamp,
    pub pending: usize,
    pub running: usize,
    /// Up to 100 of the jobs that are on their way from here to another region.
    pub departures: Vec<Departure>,
    pub clusters: Vec<ClusterStatus>,
    /// GPUs that jobs yet to arrive are forecast to take, hour by hour from this one. As a sum of many
    /// arrivals it is taken to be symmetric, so `p50` is also its mean.
    pub forecast: Vec<Quantiles>,
    pub teams: Vec<TeamStatus>,
    /// Up to 100 of the places that are drained.
    pub drained: Vec<NodeName>,
    /// The regions that it has been told are lost, and that have not come back.
    pub lost: Vec<RegionName>,
    /// It has been restored, and takes no requests about jobs until it has heard from all of `awaits`.
    pub is_recovering: bool,
    /// The regions and clusters that it must hear from to settle a loss or a restore.
    pub awaits: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Departure {
    /// Null for another team's.
    pub job: Option<JobId>,
    pub to: RegionName,
    pub gpus: Gpus,
    pub bytes_copied: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegionRequest {
    /// Without it, a forecast is of the region at which the request enters.
    pub region: Option<RegionName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegionForecast {
    pub region: RegionName,
    #[schemars(with = "String")]
    pub timezone: Tz,
    /// The start of this hour, at which `past` ends and `arrivals` and `load` begin.
    pub begins_at: Timestamp,
    /// GPUs asked for in each hour, for up to a week.
    pub past: ByUrgency<Vec<f32>>,
    /// What was forecast for each of those hours as it began. Null for hours before the region last started.
    pub foreseen: ByUrgency<Vec<Option<Quantiles>>>,
    /// GPUs that will be asked for in each hour. Empty until the region has an hour of history.
    pub arrivals: ByUrgency<Vec<Quantiles>>,
    /// GPUs that those jobs will hold in each hour. It is taken to be symmetric, so `p50` is also its mean.
    pub load: Vec<Quantiles>,
    pub last_week: Vec<ArrivalTotal>,
    /// Up to 50 since the region started, oldest first.
    pub notices: Vec<Reason>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArrivalTotal {
    pub class: Class,
    /// Null for jobs that named none.
    pub gpu_model: Option<String>,
    pub gpus: f32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TeamStatus {
    pub team: TeamName,
    /// Of its live attempts in this region.
    pub gpus_used: Gpus,
    /// The paid-for GPUs that it could take back now.
    pub gpus_share: Gpus,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    pub name: ClusterName,
    pub purchase: Purchase,
    pub gpu_model: String,
    pub nodes_ready: usize,
    pub nodes_max: u32,
    /// The most that can be leased now. Null where the nodes are already paid for.
    pub nodes_offered: Option<u32>,
    pub gpus_ready: Gpus,
    pub gpus_used: Gpus,
    /// Their utilisation, added up. Null where no node measures it.
    pub gpus_busy: Option<Gpus>,
    /// Up to 100 of the devices that get no work.
    pub faults: Vec<FaultStatus>,
    /// The rent now. Zero where the nodes are already paid for.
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
    /// A node, a cluster or a region.
    pub place: NodeName,
    /// Also stop jobs that would have to start over.
    #[serde(default)]
    pub force: bool,
}
