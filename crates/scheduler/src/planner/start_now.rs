//! The rules for starting a waiting job, or moving a running job, now.
//!
//! Owned or reserved GPUs cost only the congestion that the forecast expects, so work goes to the regions
//! where it is night. Spot nodes come next, and are taken early because spot capacity that goes unused cannot
//! be had later. On-demand nodes are for jobs that are about to be late, for which the holder would rent even
//! without advice.

use sunward_domain::reason::WhyMove;
use sunward_domain::{Duration, Purchase, Urgency, Usd};

use super::fleet::FleetModel;
use super::job::JobModel;
use super::placement::{self, PlacementOption};
use super::region::{ClusterModel, RegionModel};
use super::{cost, feasibility};

/// The number of hours ahead in which a forecast shortfall makes running jobs leave a region.
const SHORTFALL_WARNING_HOURS: usize = 2;
/// The smallest shortfall for which a job leaves its region, as a fraction of the job's GPUs.
const MIN_SHORTFALL_FRACTION: f32 = 0.5;
/// The fraction of its slack that a job waits for its holder's spot nodes, before it moves for others.
const LOCAL_SPOT_WAIT_FRACTION: f64 = 0.1;

/// A placement that is worth advising, and the reason that is shown to the user.
pub(super) struct Move<'a> {
    pub to: PlacementOption<'a>,
    pub why: WhyMove,
}

/// A test of which regions a rule may send the job to.
type RegionFilter<'f> = &'f dyn Fn(&RegionModel) -> bool;

/// The best move into one of `regions`, or `None` if the job should stay as it is.
pub(super) fn best_move<'a>(
    fleet: &'a FleetModel,
    job: &JobModel,
    regions: RegionFilter,
) -> Option<Move<'a>> {
    if !job.is_running() {
        return place_waiting(fleet, job, regions);
    }
    let current = fleet.holder_of(job).clusters().find(|cluster| cluster.runs(job))?;
    if current.is_rented() {
        leave_rented(fleet, job, current, regions)
    } else {
        leave_paid_for(fleet, job, current, regions)
    }
}

/// Sends a waiting job to the cheapest cluster, if that is clearly cheaper than the reference price or the
/// job cannot wait. Otherwise returns `None`.
fn place_waiting<'a>(fleet: &'a FleetModel, job: &JobModel, regions: RegionFilter) -> Option<Move<'a>> {
    let waiting_is_enabled = fleet.policy.planner.waits;
    let must_start = job.is_at_last_call() || !waiting_is_enabled;
    let best = placement::cheapest(fleet, job, job.figures.urgency.unwrap_or(Urgency::Low), |cluster| {
        regions(cluster.region)
            && match cluster.purchase() {
                Purchase::Spot => true,
                Purchase::OnDemand => must_start,
                // A holder reports a waiting job only after its own owned or reserved clusters have refused
                // the job.
                _ => !cluster.is_in_holder_of(job),
            }
    })?;
    let cost = Usd(best.cash_cost);
    let worth = Usd(cost::at_reference_price(fleet, job));
    if !must_start && !cost::is_clearly_cheaper(fleet, cost.0, worth.0) {
        return None;
    }
    if waiting_is_enabled && is_better_left_to_holder(fleet, job, best.cluster) {
        return None;
    }
    let why = if best.preempts { WhyMove::Deadline { cost, worth } } else { WhyMove::Room { cost, worth } };
    Some(Move { to: best, why })
}

/// Whether to give no advice, even though `best` is the cheapest cluster for a waiting job.
fn is_better_left_to_holder(fleet: &FleetModel, job: &JobModel, best: ClusterModel) -> bool {
    match best.purchase() {
        // The holder knows better than the planner when the last moment to rent its own on-demand nodes is.
        Purchase::OnDemand => best.is_in_holder_of(job),
        // Waiting is free, and a local spot cluster that is no more expensive may soon have nodes again.
        Purchase::Spot if !best.is_in_holder_of(job) && job.is_at_ease() => {
            let is_equally_good = |local: ClusterModel| {
                local.purchase() == Purchase::Spot
                    && local.price() <= best.price()
                    && feasibility::is_compatible(job, local)
            };
            job.figures.slack.is_some_and(|slack| job.figures.waited < slack * LOCAL_SPOT_WAIT_FRACTION)
                && fleet.holder_of(job).clusters().any(is_equally_good)
        }
        _ => false,
    }
}

/// Moves a job off its rented nodes, if another cluster is clearly cheaper than the job's share of their
/// rent. Otherwise returns `None`.
fn leave_rented<'a>(
    fleet: &'a FleetModel,
    job: &JobModel,
    current: ClusterModel,
    regions: RegionFilter,
) -> Option<Move<'a>> {
    // A job may preempt others to leave on-demand nodes, but not to leave spot nodes.
    let urgency = match current.purchase() {
        Purchase::OnDemand => job.figures.urgency.unwrap_or(Urgency::Low),
        _ => Urgency::Low,
    };
    // On-demand clusters can be cheaper only if the current price is above the lowest on-demand price.
    let considers_on_demand = current.price() > fleet.reference_price();
    let best = placement::cheapest(fleet, job, urgency, |cluster| {
        regions(cluster.region) && (cluster.purchase() != Purchase::OnDemand || considers_on_demand)
    })?;
    let staying = cost::of_staying_on_rented(fleet, job, current);
    let why = WhyMove::Cheaper { cost: Usd(best.cash_cost), staying: Usd(staying) };
    cost::is_clearly_cheaper(fleet, best.cash_cost, staying).then_some(Move { to: best, why })
}

/// Moves a job from owned or reserved GPUs to those of another region, to avoid a forecast shortfall or to
/// emit less carbon. Returns `None` unless the move is clearly cheaper than staying.
fn leave_paid_for<'a>(
    fleet: &'a FleetModel,
    job: &JobModel,
    current: ClusterModel,
    regions: RegionFilter,
) -> Option<Move<'a>> {
    // While other jobs wait for capacity, an early move of a job with a deadline only adds a restart. Its
    // holder can still preempt it when the GPUs are needed.
    if job.has_deadline() && !fleet.waiting_jobs().is_empty() {
        return None;
    }
    let shortfall = imminent_shortfall(fleet, job);
    let carbon = cost::of_carbon(fleet, job, current, 0);
    if shortfall.is_none() && carbon == 0.0 {
        return None;
    }
    let best = placement::cheapest(fleet, job, Urgency::Low, |cluster| {
        regions(cluster.region) && !cluster.is_rented() && !cluster.is_in_holder_of(job)
    })?;
    let congestion = if shortfall.is_some() { cost::of_congestion_at_holder(fleet, job) } else { 0.0 };
    let cost = Usd(best.total_cost());
    let staying = Usd(carbon + congestion);
    let why = match shortfall {
        Some((hour, gpus)) => WhyMove::Sunrise {
            cost,
            staying,
            short_gpus: gpus.into(),
            within: Duration::hours(hour as i64 + 1),
        },
        None => WhyMove::Greener { cost, staying },
    };
    cost::is_clearly_cheaper(fleet, cost.0, staying.0).then_some(Move { to: best, why })
}

/// The first hour in which the holder's expected shortfall justifies moving the job, and that shortfall in
/// GPUs. `None` if there is no such hour within [`SHORTFALL_WARNING_HOURS`].
fn imminent_shortfall(fleet: &FleetModel, job: &JobModel) -> Option<(usize, f32)> {
    if !fleet.policy.planner.looks_ahead {
        return None;
    }
    (0..SHORTFALL_WARNING_HOURS)
        .map(|hour| (hour, fleet.holder_of(job).expected_shortfall(hour, 0.0)))
        .find(|(_, gpus)| *gpus >= job.gpus() * MIN_SHORTFALL_FRACTION)
}
