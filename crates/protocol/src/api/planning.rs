//! The requests and replies about prices, the plan and what the planner has done.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::demand::Tz;
use sunward_domain::policy::PlannerMode;
use sunward_domain::{ClusterName, JobId, RegionName, TeamName, Timestamp};

use super::Reason;

/// A field that is absent stays as it is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriceRequest {
    pub cluster: ClusterName,
    /// Before any off-peak discount.
    pub usd_per_gpu_hour: Option<f64>,
    /// No lease is taken beyond this many. None is ended for it.
    pub nodes: Option<u32>,
    /// First go back to what the provider says.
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
    /// Of all the regions that answered together. The fleet's is first.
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
    /// Also `paused` where the policy turns the planner off.
    pub mode: PlannerMode,
    /// Null if the planner has not been heard lately.
    pub planned_at: Option<Timestamp>,
    /// What one more GPU is expected to cost, for each hour from that one.
    pub marginal_usd_per_gpu_hour: Vec<f64>,
    /// Empty unless the request names this region.
    pub hours: Vec<PlannedHour>,
    /// Up to ten jobs that wait for a cheaper hour, of those that the caller may see.
    pub bookings: Vec<Event>,
    /// The start of the period that spending caps apply to.
    pub spent_since: Timestamp,
    /// This region's part of it: the fleet's, and that of each team with a spend or a cap that the caller may see.
    pub spend: Vec<SpendStatus>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedHour {
    pub begins_at: Timestamp,
    pub gpus_paid: f32,
    pub gpus_running: f32,
    /// For jobs that wait now, whether booked or not.
    pub gpus_waiting: f32,
    /// For jobs yet to arrive.
    pub gpus_forecast: f32,
    /// Kept from bookings, in case urgent work runs above its forecast.
    pub gpus_headroom: f32,
    /// What one more GPU is expected to cost the fleet: nothing while paid-for ones are sure to be left.
    pub marginal_usd_per_gpu_hour: f64,
    pub grams_per_kwh: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SpendStatus {
    /// Null for the fleet.
    pub team: Option<TeamName>,
    pub spent_usd: f64,
    /// What rented nodes will yet cost, if their jobs run to their time limits.
    pub committed_usd: f64,
    /// For all regions together.
    pub cap_usd: Option<f64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EventsRequest {
    /// Without it, from the oldest that are kept.
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EventPage {
    /// Each region's are in order.
    pub events: Vec<Event>,
    /// Where to go on from, now or later.
    pub cursor: String,
    /// More have happened already.
    pub more: bool,
    /// Regions that have forgotten what came straight after the cursor, or have restarted since.
    pub gaps: Vec<RegionName>,
    /// Regions that did not answer. Their events come in a later page.
    pub unreachable: Vec<RegionName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub region: RegionName,
    /// Null for an event of the fleet.
    pub job: Option<JobId>,
    #[serde(flatten)]
    pub reason: Reason,
}
