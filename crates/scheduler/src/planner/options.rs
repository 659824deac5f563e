//! The ways in which a job could start now in a cluster: on free paid-for GPUs, on rented nodes, or by
//! preempting. Each is costed in the same way, and compared with doing nothing.

use sunward_domain::{Daily, Duration, Gpus, Purchase, Urgency};
use sunward_protocol::agent::{PreemptionLimits, Victims};

use super::fleet::FleetModel;
use super::inaction::{Inaction, PRICE_PERIOD_HOURS};
use super::job::JobModel;
use super::region::{ClusterId, ClusterModel, RegionModel};
use super::{feasibility, rates, transfer};
use crate::cost::Run;
use crate::tuning;

/// One way to start a job now. Its costs are in US dollars, and cover the time for which the job is expected to
/// be left alone there.
pub(super) struct Start {
    pub cluster: ClusterId,
    pub cost: f64,
    /// The cost of the same work if nothing is done.
    pub cost_of_inaction: f64,
    /// What the start saves for each GPU-hour. Options and jobs are ranked by it.
    pub saving_rate: f64,
    pub preemption: Option<Preemption>,
}

pub(super) struct Preemption {
    /// Indices into the cluster's reported victims.
    pub victims: Vec<usize>,
    pub limits: PreemptionLimits,
}

/// The option that saves the most in one of `regions`, whether or not it saves anything. `None` if the job can
/// start in none of them. To save time, preemptions that cannot beat inaction are left out.
pub(super) fn best(
    fleet: &FleetModel,
    job: &JobModel,
    inaction: Inaction,
    regions: impl Fn(&RegionModel) -> bool,
) -> Option<Start> {
    let clusters = fleet.regions().iter().filter(|region| regions(region)).flat_map(RegionModel::clusters);
    let starts = clusters.filter_map(|cluster| evaluate(fleet, job, inaction, cluster));
    starts.reduce(|best, start| if start.saving_rate > best.saving_rate { start } else { best })
}

fn evaluate(fleet: &FleetModel, job: &JobModel, inaction: Inaction, cluster: ClusterModel) -> Option<Start> {
    let preempts_as = if cluster.has_capacity(job.shape(), Urgency::Low) {
        is_worth_asking(fleet, job, inaction, cluster).then_some(None)?
    } else {
        Some(right_to_preempt(fleet, job, inaction, cluster)?)
    };
    if cluster.runs(job) || !feasibility::is_allowed(fleet, job, cluster) {
        return None;
    }
    let time = transfer::move_time(fleet, job, cluster);
    if !feasibility::can_go_now(fleet, job, cluster, time.job_delay)
        || is_too_early_to_rent(fleet, job, inaction, cluster, time.job_delay)
    {
        return None;
    }

    let run = Run::new(fleet.policy, job.shape(), job.run.length.min(time_left_alone(fleet, job, cluster)));
    let worth = cluster.pool.prices.worth;
    // A job that is cut short there restarts once more.
    let restarts = f64::from(u8::from(job.is_running()) + u8::from(run.length < job.run.length));
    let overhead = transfer::egress(fleet, job, cluster.region)
        + restarts * run.restart(job.figures.restart, worth)
        + run.gpu_hours() * rates::carbon(fleet, job, cluster, 0);
    let cost_of_inaction = inaction.cost(run);
    // The margin keeps small changes in prices from moving a running job back and forth.
    let to_beat = cost_of_inaction * if job.is_running() { 1.0 - fleet.policy.planner.min_gain } else { 1.0 };

    let (gpus_cost, preemption) = match preempts_as {
        Some(urgency) => {
            let least_victim_slack = least_victim_slack(job, urgency);
            let (victims, weight) = cheapest_victims(job, cluster, least_victim_slack)?;
            let max_victim_gpus =
                (!inaction.is_ruled_out).then(|| run.affordable_weight(to_beat - overhead, worth));
            let limits = PreemptionLimits { urgency, least_victim_slack, max_victim_gpus };
            (run.preemption(weight, worth), Some(Preemption { victims, limits }))
        }
        None if cluster.is_rented() => {
            let share = rates::share_of_node(fleet, job, cluster);
            (run.rent(cluster.spec, rates::rent(fleet, job, cluster, 0), share, time.gpus_idle), None)
        }
        None => (run.gpu_hours() * rates::marginal(fleet, job, cluster, run.length), None),
    };
    let cost = overhead + gpus_cost;
    Some(Start {
        cluster: cluster.id,
        cost,
        cost_of_inaction,
        saving_rate: (to_beat - cost) / run.gpu_hours(),
        preemption,
    })
}

/// Whether free capacity in `cluster` is an option for the planner to weigh.
fn is_worth_asking(fleet: &FleetModel, job: &JobModel, inaction: Inaction, cluster: ClusterModel) -> bool {
    let current = fleet.cluster_of(job);
    let is_on_paid_for = current.is_some_and(|own| !own.is_rented());
    match cluster.purchase() {
        // A holder reports a waiting job only after its own owned or reserved clusters have refused the job.
        Purchase::Owned | Purchase::Reserved => {
            !cluster.is_in_holder_of(job) || (job.is_running() && !is_on_paid_for)
        }
        Purchase::Spot => !is_on_paid_for,
        Purchase::OnDemand => {
            cluster.price() < current.map_or(inaction.highest_rate(), ClusterModel::price) && !is_on_paid_for
        }
    }
}

/// Whether a waiting job should not take these on-demand nodes yet. They will be there later too, and capacity
/// that is cheaper may turn up meanwhile. So the job takes them only when it must, or as their cheap hours end.
fn is_too_early_to_rent(
    fleet: &FleetModel,
    job: &JobModel,
    inaction: Inaction,
    cluster: ClusterModel,
    delay: Duration,
) -> bool {
    let is_dear = cluster.purchase() == Purchase::OnDemand && cluster.price() > 0.0;
    if !is_dear || job.is_running() || inaction.is_ruled_out {
        return false;
    }
    if job.is_at_last_call() {
        // The holder knows best when the last moment for its own nodes is.
        let margin =
            fleet.policy.jobs.deadline_margin + cluster.spec.boot() + fleet.policy.timing.plan_every * 2.0;
        return cluster.is_in_holder_of(job) || job.slack() > delay + margin;
    }
    let price = &cluster.report.usd_per_gpu_hour;
    let is_last_cheap_hour = matches!(price, Daily::ByHour(_))
        && (1..=job.slack_hours.min(PRICE_PERIOD_HOURS))
            .all(|hour| price.mean(hour, job.hours) > price.mean(0, job.hours));
    !(job.is_at_ease() && fleet.policy.planner.looks_ahead && is_last_cheap_hour)
}

/// The urgency with which the job would preempt in `cluster`, or `None` if it may not or could not gain by it.
fn right_to_preempt(
    fleet: &FleetModel,
    job: &JobModel,
    inaction: Inaction,
    cluster: ClusterModel,
) -> Option<Urgency> {
    let urgency = job.figures.urgency?.max(Urgency::High);
    let may_preempt = !cluster.report.victims.is_empty()
        && inaction.highest_rate() > cluster.pool.prices.worth
        && (cluster.is_rented() || cluster.has_capacity(job.shape(), urgency))
        && !job.figures.cannot_preempt
        && fleet.cluster_of(job).is_none_or(|own| own.purchase() == Purchase::OnDemand);
    may_preempt.then_some(urgency)
}

/// The slack that the job's victims must have. It is more than the job's own, so that they cannot preempt it in
/// turn.
fn least_victim_slack(job: &JobModel, urgency: Urgency) -> Duration {
    job.slack() + if urgency == Urgency::Critical { Duration::ZERO } else { tuning::SLACK_GAP }
}

/// How long the job is forecast to run in `cluster` before more urgent jobs need its GPUs.
fn time_left_alone(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> Duration {
    let planner = &fleet.policy.planner;
    if cluster.is_rented() || !planner.looks_ahead {
        return job.run.length;
    }
    let hours = cluster.pool.hours_left_alone(job.gpus());
    if hours.is_finite() { planner.hour * hours } else { job.run.length }
}

/// The reported victims that free enough nodes for the job at the least weight, and their total weight. `None` if
/// those with `least_slack` free too few.
fn cheapest_victims(
    job: &JobModel,
    cluster: ClusterModel,
    least_slack: Duration,
) -> Option<(Vec<usize>, Gpus)> {
    let shape = job.shape();
    let reported = &cluster.report.victims;
    let mut nodes_needed = u32::from(shape.nodes).saturating_sub(cluster.nodes_for(shape, Urgency::Low));
    let mut chosen = Vec::new();
    while nodes_needed > 0 {
        let is_eligible = |(index, victims): &(usize, &Victims)| {
            usize::from(victims.gpus_per_node) >= shape.gpus.devices()
                && victims.slack >= least_slack
                && !chosen.contains(index)
        };
        let weight_per_node = |victims: &Victims| {
            victims.weight.milli() / u64::from(nodes_needed.min(victims.nodes.max(1).into()))
        };
        let (index, victims) = reported
            .iter()
            .enumerate()
            .filter(is_eligible)
            .min_by_key(|(_, victims)| weight_per_node(victims))?;
        nodes_needed = nodes_needed.saturating_sub(victims.nodes.into());
        chosen.push(index);
    }
    let weight = chosen.iter().map(|index| reported[*index].weight).sum();
    Some((chosen, weight))
}
