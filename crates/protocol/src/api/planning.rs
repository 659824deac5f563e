//! The requests and replies about prices, the plan and what the planner has done.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::demand::Tz;
use sunward_domain::policy::PlannerMode;
use sunward_domain::{ClusterName, JobId, RegionName, TeamName, Timestamp};

use super::Reason;

/// A request to override a rented cluster's price or capacity. A field that is absent is left unchanged.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriceRequest {
    pub cluster: ClusterName,
    /// The price before any off-peak discount.
    pub usd_per_gpu_hour: Option<f64>,
    /// The most nodes to lease. Existing leases are not ended to meet this limit.
    pub nodes: Option<u32>,
    /// If true, first discard earlier overrides and return to the provider's values.
    #[serde(default)]
    pub reset: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModeRequest {
    pub mode: PlannerMode,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FleetPlan {
    pub regions: Vec<RegionPlan>,
    /// Regions that did not answer.
    pub unreachable: Vec<RegionName>,
}

impl FleetPlan {
    /// The spend summed over all the regions that answered. The fleet's total comes first, and then each
    /// team's.
    pub fn spend(&self) -> Vec<SpendStatus> {
        let mut sums = BTreeMap::new();
        for part in self.regions.iter().flat_map(|region| &region.spend) {
            let sum = sums.entry(&part.team).or_insert(SpendStatus {
                spent_usd: 0.0,
                committed_usd: 0.0,
                ..part.clone()
            });
            sum.spent_usd += part.spent_usd;
            sum.committed_usd += part.committed_usd;
        }
        sums.into_values().collect()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegionPlan {
    pub region: RegionName,
    #[schemars(with = "String")]
    pub timezone: Tz,
    /// The planner's mode in this region. It is also `paused` if the policy disables the planner.
    pub mode: PlannerMode,
    /// When the current plan was made. Null if the region has had no recent plan from the planner.
    pub planned_at: Option<Timestamp>,
    /// The expected cost of one more GPU, for each hour from `planned_at`.
    pub marginal_usd_per_gpu_hour: Vec<f64>,
    /// The plan, hour by hour. It is empty unless the request names this region.
    pub hours: Vec<PlannedHour>,
    /// Up to ten of the jobs that are waiting for a cheaper hour, among those that the caller may see.
    pub bookings: Vec<Event>,
    /// The start of the period that spending caps apply to.
    pub spent_since: Timestamp,
    /// This region's spend in that period: the total, and an entry for each team that has a spend or a cap
    /// and that the caller may see.
    pub spend: Vec<SpendStatus>,
}

/// The planned use of a region's paid-for GPUs in one hour.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedHour {
    pub begins_at: Timestamp,
    pub gpus_paid: f32,
    pub gpus_running: f32,
    /// The GPUs planned for jobs that are waiting now, whether or not they are booked for this hour.
    pub gpus_waiting: f32,
    /// The GPUs forecast for jobs that have yet to arrive.
    pub gpus_forecast: f32,
    /// The GPUs that are kept free of bookings, in case urgent demand exceeds its forecast.
    pub gpus_headroom: f32,
    /// The expected cost to the fleet of using one more GPU. It is zero if paid-for GPUs are certain to be
    /// left over.
    pub marginal_usd_per_gpu_hour: f64,
    pub grams_per_kwh: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SpendStatus {
    /// The team, or null for the whole fleet.
    pub team: Option<TeamName>,
    pub spent_usd: f64,
    /// The further cost of the rented nodes if their jobs run to their time limits.
    pub committed_usd: f64,
    /// The spending cap, which applies to all regions together.
    pub cap_usd: Option<f64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EventsRequest {
    /// The cursor from an earlier page. Without it, the list starts at the oldest event that is kept.
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EventPage {
    /// The events. Those of any one region are in order.
    pub events: Vec<Event>,
    /// The cursor to pass in the next request, now or later, to continue after this page.
    pub cursor: String,
    /// Whether more events are already available.
    pub more: bool,
    /// The regions whose events may have a gap, because they have dropped the events right after the cursor
    /// or have restarted since.
    pub gaps: Vec<RegionName>,
    /// Regions that did not answer. Their events come in a later page.
    pub unreachable: Vec<RegionName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub region: RegionName,
    /// The job that the event is about, or null for an event about the fleet.
    pub job: Option<JobId>,
    #[serde(flatten)]
    pub reason: Reason,
}
