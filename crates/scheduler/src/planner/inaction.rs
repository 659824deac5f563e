//! What it costs to leave a job as it is: waiting, or running where it runs. Every option is compared with this.

use sunward_domain::{Daily, Duration, Purchase};

use super::fleet::FleetModel;
use super::job::JobModel;
use super::region::ClusterModel;
use super::worth::Prices;
use super::{feasibility, rates};
use crate::cost::{self, Run};
use crate::tuning;

/// The period of a price schedule, in hours. Looking further ahead finds no new price.
pub(super) const PRICE_PERIOD_HOURS: usize = 24;

/// The cost of doing nothing. The job pays `rate` for each GPU-hour, until it would be `stopped`.
#[derive(Clone, Copy)]
pub(super) struct Inaction {
    rate: f64,
    /// For a job on paid-for GPUs, when it is forecast to be preempted, and the cost of each GPU-hour from then.
    pub stopped: Option<(Duration, f64)>,
    /// Whether the job must start now, even if that costs more.
    pub is_ruled_out: bool,
}

impl Inaction {
    fn at(rate: f64) -> Self {
        Self { rate, stopped: None, is_ruled_out: false }
    }

    /// The cost of doing nothing about the job's next `run`.
    pub fn cost(self, run: Run) -> f64 {
        let (after, later_rate) = self.stopped.unwrap_or((run.length, self.rate));
        let lost = (run.length - after).at_least_zero();
        run.gpus() * ((run.length - lost).as_hours() * self.rate + lost.as_hours() * later_rate)
    }

    /// The most that any GPU-hour of inaction costs.
    pub fn highest_rate(self) -> f64 {
        if self.is_ruled_out {
            f64::INFINITY
        } else {
            self.stopped.map_or(self.rate, |(_, rate)| rate.max(self.rate))
        }
    }

    /// The cost of leaving the job alone, or `None` if no move could be worth looking for.
    pub fn of(fleet: &FleetModel, job: &JobModel) -> Option<Self> {
        if !job.is_running() {
            return Self::waiting(fleet, job);
        }
        let cluster = fleet.cluster_of(job)?;
        let carbon = rates::carbon(fleet, job, cluster, 0);
        if cluster.is_rented() {
            let rent = rates::rent(fleet, job, cluster, 0) * job.figures.rented_gpus / job.run.gpus();
            return Some(Self::at(rent + carbon));
        }
        // While other jobs wait for capacity, an early move of a job with a deadline only adds a restart. Its
        // holder can still preempt it when the GPUs are needed.
        if job.has_deadline() && !fleet.waiting_jobs().is_empty() {
            return None;
        }
        // The job is expected to stop once a whole GPU is lacking. If it has no slack, it is itself part of the load.
        // A move is put off until the shortfall is in the next hour of the forecast, whose middle is 1.5 hours away.
        let uncounted = if job.slack_hours > 0 { job.gpus() } else { 0.0 };
        let hours = cluster.pool.hours_left_alone(uncounted - 1.0);
        let is_about_to_stop = fleet.policy.planner.looks_ahead && hours < 1.5;
        let stopped = is_about_to_stop
            .then(|| Some((fleet.policy.planner.hour * hours, waiting_rate(fleet, job)?)))
            .flatten();
        (stopped.is_some() || carbon > 0.0).then(|| Self {
            stopped,
            ..Self::at(carbon + rates::marginal(fleet, job, cluster, job.run.length))
        })
    }

    fn waiting(fleet: &FleetModel, job: &JobModel) -> Option<Self> {
        let carbon =
            fleet.holder_of(job).clusters().next().map_or(0.0, |own| rates::carbon(fleet, job, own, 0));
        if job.is_at_last_call() {
            // If nothing is done, the holder rents on demand when the job is due.
            let rent =
                |cluster: ClusterModel| job.run.rent(cluster.spec, cluster.price(), 1.0, Duration::ZERO);
            if let Some(usd) = feasibility::holder_on_demand(fleet, job).map(rent).reduce(f64::min) {
                return Some(Self::at(usd / job.run.gpu_hours() + carbon));
            }
        }
        let is_ruled_out = job.is_at_last_call() || !fleet.policy.planner.waits;
        let off_peak = cheapest_later_rent(fleet, job).map_or(f64::INFINITY, |later| later.rate);
        Some(Self { is_ruled_out, ..Self::at(waiting_rate(fleet, job)?.min(off_peak) + carbon) })
    }
}

/// What each GPU-hour of the job's work is expected to cost if it is put off. `None` if no cluster suits the job.
fn waiting_rate(fleet: &FleetModel, job: &JobModel) -> Option<f64> {
    let allowed = || fleet.clusters().filter(|cluster| feasibility::is_compatible(job, *cluster));
    let cheapest = |a: &ClusterModel, b: &ClusterModel| a.pool.prices.worth.total_cmp(&b.pool.prices.worth);
    let paid_for = allowed().filter(|cluster| !cluster.is_rented()).min_by(cheapest);
    let Prices { reference, worth, .. } = paid_for.or_else(|| allowed().min_by(cheapest))?.pool.prices;
    if !job.has_deadline() {
        return Some(reference.max(worth));
    }
    let urgency = cost::urgency(job.slack());
    if paid_for.is_some() {
        return Some(worth * (1.0 + tuning::URGENCY_PREMIUM * urgency));
    }
    // A job that can only rent will pay at least the lowest spot price, and cannot preempt instead of renting on
    // demand.
    let spot = allowed().filter(|cluster| cluster.purchase() == Purchase::Spot);
    let markup =
        |cluster: ClusterModel| if cluster.report.nodes_offered == 0 { tuning::SOLD_OUT_MARKUP } else { 1.0 };
    let rents = spot.map(|cluster| rates::rent(fleet, job, cluster, 0) * markup(cluster));
    let lowest = rents.reduce(f64::min).unwrap_or(reference);
    Some(lowest + reference * tuning::LEAST_WORTH + (reference - lowest).max(0.0) * urgency)
}

/// A later start on rented nodes, at the tariff of that hour.
#[derive(Clone, Copy)]
pub(super) struct LaterRent<'a> {
    pub cluster: ClusterModel<'a>,
    pub hour: usize,
    pub rate: f64,
}

/// The cheapest later start in a spot cluster whose price varies by the hour, if that is cheaper than a start there
/// now. A job waits for it for only part of its slack, in case the cluster is then sold out.
pub(super) fn cheapest_later_rent<'a>(fleet: &'a FleetModel, job: &JobModel) -> Option<LaterRent<'a>> {
    if !(job.is_at_ease() && fleet.policy.planner.looks_ahead) {
        return None;
    }
    let last_hour = ((job.slack() - job.figures.waited) * tuning::OFF_PEAK_WAIT_FRACTION)
        .per(fleet.policy.planner.hour) as usize;
    let clusters = fleet.clusters().filter(|cluster| {
        cluster.purchase() == Purchase::Spot
            && matches!(cluster.report.usd_per_gpu_hour, Daily::ByHour(_))
            && feasibility::is_allowed(fleet, job, *cluster)
    });
    let starts = clusters.flat_map(|cluster| {
        let hours = 1..=last_hour.min(PRICE_PERIOD_HOURS);
        let starts =
            hours.map(move |hour| LaterRent { cluster, hour, rate: rates::rent(fleet, job, cluster, hour) });
        let rate_now = rates::rent(fleet, job, cluster, 0);
        starts.filter(move |later| later.rate < rate_now * (1.0 - fleet.policy.planner.min_gain))
    });
    starts.min_by(|a, b| a.rate.total_cmp(&b.rate))
}
