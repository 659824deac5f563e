//! The feasible ways to start a job now, each with its cost.

use sunward_domain::Urgency;

use super::fleet::FleetModel;
use super::job::JobModel;
use super::region::ClusterModel;
use super::{cost, feasibility, transfer};

/// A cluster in which a job can start now, and the cost of that in dollars.
#[derive(Clone, Copy)]
pub(super) struct PlacementOption<'a> {
    pub cluster: ClusterModel<'a>,
    /// The sum of rent, egress, carbon, and the GPU time that restarts waste.
    pub cash_cost: f64,
    /// What other jobs are expected to lose because this job takes owned or reserved GPUs. Zero in a rented
    /// cluster.
    congestion_cost: f64,
    /// Whether running jobs have to be preempted.
    pub preempts: bool,
}

impl<'a> PlacementOption<'a> {
    /// Costs a start in `cluster`, if one is feasible by preempting only what a job of this `urgency` may
    /// preempt. Otherwise returns `None`.
    pub fn evaluate(
        fleet: &FleetModel,
        job: &JobModel,
        cluster: ClusterModel<'a>,
        urgency: Urgency,
    ) -> Option<Self> {
        if !feasibility::can_start_now(fleet, job, cluster, urgency) {
            return None;
        }
        let gpus_idle = transfer::move_time(fleet, job, cluster).gpus_idle;
        let preempts = !cluster.has_capacity(job.shape(), Urgency::Low);
        let cash_cost = cost::of_run(fleet, job, cluster, 0, gpus_idle)
            + cost::of_disruption(fleet, job, preempts, gpus_idle);
        let congestion_cost =
            if cluster.is_rented() { 0.0 } else { cost::of_congestion(fleet, job, cluster.region) };
        Some(Self { cluster, cash_cost, congestion_cost, preempts })
    }

    pub fn total_cost(self) -> f64 {
        self.cash_cost + self.congestion_cost
    }
}

/// The cheapest option among the clusters that pass `is_candidate`, or `None` if the job can start in none of
/// them.
///
/// The best owned or reserved option and the best rented option are found by total cost, and are then
/// compared by cash cost alone. Congestion thus chooses among owned or reserved clusters, but is never a
/// reason to leave them idle and pay rent.
pub(super) fn cheapest<'a>(
    fleet: &'a FleetModel,
    job: &JobModel,
    urgency: Urgency,
    is_candidate: impl Fn(ClusterModel) -> bool,
) -> Option<PlacementOption<'a>> {
    let cheapest_of_kind = |is_rented: bool| {
        fleet
            .clusters()
            .filter(|cluster| cluster.is_rented() == is_rented && is_candidate(*cluster))
            .filter_map(|cluster| PlacementOption::evaluate(fleet, job, cluster, urgency))
            .min_by(|a, b| a.total_cost().total_cmp(&b.total_cost()))
    };
    let paid_for = cheapest_of_kind(false);
    let rented = cheapest_of_kind(true);
    paid_for.into_iter().chain(rented).min_by(|a, b| a.cash_cost.total_cmp(&b.cash_cost))
}
