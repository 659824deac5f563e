//! The rules that compare a start now with a start in a later hour: waiting for a peak to pass, and renting
//! before a peak begins.

use sunward_domain::reason::{Booking, WhyMove};
use sunward_domain::{Daily, Duration, Purchase, Urgency, Usd};

use super::fleet::FleetModel;
use super::job::JobModel;
use super::placement::PlacementOption;
use super::region::{ClusterId, ClusterModel};
use super::start_now::Move;
use super::{cost, feasibility};

/// The fraction of its slack that a job may spend waiting for a booked start, including the time that it has
/// waited already. The rest is kept in case the forecast is wrong.
const BOOKABLE_SLACK_FRACTION: f64 = 0.5;
/// The period of a price schedule, in hours. Looking further ahead finds no new price.
const PRICE_PERIOD_HOURS: usize = 24;

/// A later start that is worth waiting for.
pub(super) struct BookedStart {
    pub cluster: ClusterId,
    pub hour: usize,
    /// The same start as it is shown to the user.
    pub booking: Booking,
}

/// The cheapest later start, if it is clearly cheaper than `best_now`, and otherwise `None`. If the job
/// cannot start anywhere now, the comparison is with the reference price.
pub(super) fn book(
    fleet: &FleetModel,
    job: &JobModel,
    best_now: Option<PlacementOption>,
) -> Option<BookedStart> {
    if best_now.is_some_and(|option| !option.cluster.is_rented()) {
        return None;
    }
    let waited = job.figures.waited;
    let last_hour =
        whole_hours(fleet, (usable_slack(fleet, job)? + waited) * BOOKABLE_SLACK_FRACTION - waited);
    // On-demand nodes are never booked. A job takes them when it must, or through `rent_off_peak`.
    let (cost, hour, cluster) = clusters_with_datasets(fleet, job)
        .filter(|cluster| cluster.purchase() != Purchase::OnDemand)
        .filter_map(|cluster| {
            let hour = best_later_hour(fleet, job, cluster, last_hour)?;
            Some((cost::of_run(fleet, job, cluster, hour, cluster.spec.boot()), hour, cluster))
        })
        .min_by(|(cost_a, hour_a, _), (cost_b, hour_b, _)| {
            cost_a.total_cmp(cost_b).then(hour_a.cmp(hour_b))
        })?;
    let cost_now = best_now.map_or_else(|| cost::at_reference_price(fleet, job), |option| option.cash_cost);
    if !cost::is_clearly_cheaper(fleet, cost, cost_now) {
        return None;
    }
    let booking = Booking {
        cluster: cluster.spec.name.clone(),
        starts_in: fleet.policy.planner.hour * hour as f64,
        cost: Usd(cost),
        instead_of: best_now.map(|option| option.cluster.spec.name.clone()),
        cost_now: Usd(cost_now),
    };
    Some(BookedStart { cluster: cluster.id, hour, booking })
}

/// Starts a job on on-demand nodes in the last cheap hour before its slack runs out, if no owned or reserved
/// GPUs will be free by then and renting now is clearly cheaper than renting then. Otherwise returns `None`.
pub(super) fn rent_off_peak<'a>(fleet: &'a FleetModel, job: &JobModel) -> Option<Move<'a>> {
    let last_hour = whole_hours(fleet, usable_slack(fleet, job)?);
    let on_demand =
        || clusters_with_datasets(fleet, job).filter(|cluster| cluster.purchase() == Purchase::OnDemand);
    let best = on_demand()
        .filter(|cluster| is_last_cheap_hour(job, *cluster, last_hour))
        .filter_map(|cluster| PlacementOption::evaluate(fleet, job, cluster, Urgency::Low))
        .min_by(|a, b| a.cash_cost.total_cmp(&b.cash_cost))?;
    let cost_later = on_demand()
        .filter(|cluster| feasibility::is_allowed(fleet, job, *cluster))
        .map(|cluster| cost::of_run(fleet, job, cluster, last_hour, Duration::ZERO))
        .reduce(f64::min)?;
    let paid_for_will_be_free = clusters_with_datasets(fleet, job)
        .any(|cluster| !cluster.is_rented() && best_later_hour(fleet, job, cluster, last_hour).is_some());
    if paid_for_will_be_free || !cost::is_clearly_cheaper(fleet, best.cash_cost, cost_later) {
        return None;
    }
    Some(Move { to: best, why: WhyMove::OffPeak { cost: Usd(best.cash_cost), later: Usd(cost_later) } })
}

/// The hour in which a waiting job that gets no advice is expected to start in its holder. That is the first
/// hour with free owned or reserved GPUs, or else the hour in which the job's slack runs out.
pub(super) fn expected_start_at_holder(fleet: &FleetModel, job: &JobModel) -> usize {
    let last_hour = job.figures.slack.map_or(0, |slack| whole_hours(fleet, slack));
    fleet.holder_of(job).first_free_hour(job, last_hour).unwrap_or(last_hour)
}

/// The job's slack, or `None` unless the job is waiting, has `Urgency::Low`, and the policy lets the planner
/// consider later hours.
fn usable_slack(fleet: &FleetModel, job: &JobModel) -> Option<Duration> {
    let planner = &fleet.policy.planner;
    let may_wait = !job.is_running() && job.is_at_ease() && planner.waits && planner.looks_ahead;
    if may_wait { job.figures.slack } else { None }
}

/// The best start in `1..=last_hour`, or `None` if there is none. In an owned or reserved cluster, that is
/// the first hour with enough free GPUs. In a rented cluster it is the cheapest hour, provided that the price
/// varies and the cluster has capacity now.
fn best_later_hour(
    fleet: &FleetModel,
    job: &JobModel,
    cluster: ClusterModel,
    last_hour: usize,
) -> Option<usize> {
    if !feasibility::is_allowed(fleet, job, cluster) {
        return None;
    }
    if !cluster.is_rented() {
        return cluster.region.first_free_hour(job, last_hour);
    }
    let price = varying_price(cluster)?;
    if !cluster.has_capacity(job.shape(), Urgency::Low) {
        return None;
    }
    (1..=last_hour.min(PRICE_PERIOD_HOURS))
        .min_by(|a, b| price.mean(*a, job.hours).total_cmp(&price.mean(*b, job.hours)))
}

/// Whether the cluster's price varies, and a start now is cheaper than every start in `1..=last_hour`.
fn is_last_cheap_hour(job: &JobModel, cluster: ClusterModel, last_hour: usize) -> bool {
    varying_price(cluster).is_some_and(|price| {
        (1..=last_hour.min(PRICE_PERIOD_HOURS))
            .all(|hour| price.mean(hour, job.hours) > price.mean(0, job.hours))
    })
}

/// The cluster's price schedule, or `None` if the price is the same all day.
fn varying_price(cluster: ClusterModel<'_>) -> Option<&Daily> {
    let price = &cluster.report.usd_per_gpu_hour;
    matches!(price, Daily::ByHour(_)).then_some(price)
}

fn clusters_with_datasets<'a>(
    fleet: &'a FleetModel,
    job: &JobModel,
) -> impl Iterator<Item = ClusterModel<'a>> {
    fleet.clusters().filter(|cluster| cluster.region.has_datasets_of(job))
}

/// The number of whole forecast hours in `time`, or 0 if `time` is negative.
fn whole_hours(fleet: &FleetModel, time: Duration) -> usize {
    time.per(fleet.policy.planner.hour) as usize
}
