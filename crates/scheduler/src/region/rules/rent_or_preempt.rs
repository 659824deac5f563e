//! The limits within which a job preempts others to save money or to meet its deadline.
//!
//! The planner sets them for a job that it advises to preempt. The region sets them for a job that cannot wait,
//! which is one that is due or a stay-home job with no deadline. That job preempts unless on-demand nodes are
//! cheaper, by [`tuning::DUE_RENT_MARKUP`] for a job that is due.

use sunward_domain::{Job, Needs, Purchase, SchedulingRequest, Timestamp};

use super::caps::Caps;
use super::terms::QueueTerms;
use crate::cost::Run;
use crate::region::env::{ClusterId, Env};
use crate::region::state::{AdvisedPreemption, Estimates, PlanState};
use crate::tuning;

/// The job's present scheduling request and queue times, with its limits on victims.
pub fn terms(caps: Caps, estimates: &Estimates, plan: &PlanState, job: &Job) -> QueueTerms {
    let env = caps.env;
    let mut terms = QueueTerms::new(env, estimates, job, env.now);
    let request = &mut terms.request;
    if let Some(advised) = plan.preemption(env, &job.id) {
        follow(env, advised, request);
    } else if let Some(last_start) = terms.may_rent_until {
        // A victim with less slack than the job has would preempt it in turn.
        request.least_victim_slack = job.terms.deadline.map(|_| (last_start - env.now).at_least_zero());
        if let Some(cluster) = on_demand_in_time(caps, job, request, last_start) {
            let run = Run::new(&env.policy, request.needs.shape, request.estimate);
            let price = caps.leases[cluster].market().usd_per_gpu_hour();
            let rent = run.rent(env.cluster(cluster), price, 1.0, Default::default());
            let markup = if job.terms.deadline.is_some() { tuning::DUE_RENT_MARKUP } else { 1.0 };
            let worth = worth_for(env, plan, &request.needs);
            request.max_victim_gpus = Some(run.affordable_weight(rent * markup, worth));
        }
    }
    terms
}

/// Gives a request the advised rights. Like a job at its last call, it gets the priority to preempt in any class
/// that has deadlines.
fn follow(env: &Env, AdvisedPreemption { limits, .. }: AdvisedPreemption, request: &mut SchedulingRequest) {
    request.urgency = request.urgency.map(|own| own.max(limits.urgency));
    request.priority = request.priority.max(env.policy.queue.aged_priority.min(env.policy.jobs.due_priority));
    request.least_victim_slack = Some(limits.least_victim_slack);
    request.max_victim_gpus = limits.max_victim_gpus;
}

/// The worth of a GPU-hour in the cheapest paid-for cluster in which the job could preempt, or 0 if there is none.
fn worth_for(env: &Env, plan: &PlanState, needs: &Needs) -> f64 {
    let paid_for = env.clusters_for(needs).filter(|cluster| !env.is_rented(*cluster));
    paid_for.map(|cluster| plan.worth(env, cluster)).reduce(f64::min).unwrap_or(0.0)
}

/// The cheapest on-demand cluster that has the nodes for the job within the caps, and can boot them before
/// `last_start`. `None` if there is none.
fn on_demand_in_time(
    caps: Caps,
    job: &Job,
    request: &SchedulingRequest,
    last_start: Timestamp,
) -> Option<ClusterId> {
    let Caps { env, leases, queue, .. } = caps;
    let in_time = env.clusters_for(&request.needs).filter(|cluster| {
        let spec = env.cluster(*cluster);
        spec.purchase == Purchase::OnDemand
            && (leases[*cluster].leasable(env.now) >= request.needs.shape.nodes.into()
                || queue.is_renting(&job.id, *cluster))
            && job.progress.waiting_since() + spec.boot() <= last_start
            && env.now < last_start
            && caps.why_over(Some(&job.id), request, *cluster).is_none()
    });
    let price = |cluster: &ClusterId| leases[*cluster].market().usd_per_gpu_hour();
    in_time.min_by(|a, b| price(a).total_cmp(&price(b)))
}
