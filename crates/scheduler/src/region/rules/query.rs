//! What a job asks of this region's clusters: where it may look for capacity, and whether it may rent.

use std::cmp::Reverse;
use std::sync::Arc;

use sunward_domain::policy::PlannerMode;
use sunward_domain::{Job, JobId, Needs, SchedulingRequest, Timestamp};

use super::caps::Caps;
use super::phase::Phase;
use super::{rent_or_preempt, warm_pool};
use crate::region::env::{ClusterId, Env};
use crate::region::state::{
    Datasets, Estimates, Incoming, Jobs, Outbound, PlanState, QueueKey, Route, SubQueue,
};

/// How long a job that only rented nodes here can run waits before it rents, in multiples of
/// `timing.plan_every`. The planner can use that time to find it owned or reserved GPUs elsewhere.
const ROUNDS_BEFORE_RENTING: f64 = 2.0;

/// The search of a job that waits here, is changing cluster, or is about to be handed to this region.
pub struct PlacementQuery {
    pub request: Arc<SchedulingRequest>,
    pub key: QueueKey,
    pub is_express: bool,
    /// Whether the job already runs somewhere.
    pub is_running: bool,
    /// The cluster that the job must go to, if it is moving to a given one.
    pub only: Option<ClusterId>,
    /// The cluster in which the planner has advised the job to preempt.
    pub preempts_in: Option<ClusterId>,
    pub rent: Rent,
    /// The next time at which this query changes by the passing of time alone.
    pub changes_at: Option<Timestamp>,
}

/// How a job rents, once no cluster can place it otherwise.
#[derive(Clone, Copy, PartialEq)]
pub enum Rent {
    /// Only where the planner advises it.
    IfAdvised,
    Cheapest,
    /// In the cluster where a warm node is ready for it.
    Warm(ClusterId),
    /// On demand if it can, since the job must start now, and a spot node may be reclaimed.
    MostReliable,
}

/// The query of a job that this region holds. `None` if the job wants no capacity here now.
pub fn of_held_job(
    caps: Caps,
    estimates: &Estimates,
    jobs: &Jobs,
    outbound: &Outbound,
    datasets: &Datasets,
    plan: &PlanState,
    id: &JobId,
) -> Option<PlacementQuery> {
    let env = caps.env;
    let only = match (Phase::of(env, jobs, id), outbound.get(id).map(|moving| moving.route())) {
        (Phase::Waiting, None) => None,
        (Phase::Waiting | Phase::Running, Some(Route::Local(cluster))) => Some(*cluster),
        _ => return None,
    };
    let job = &jobs[id];
    let terms = rent_or_preempt::terms(caps, estimates, plan, job);
    let needs = &terms.request.needs;
    if needs.check_region(&env.topology, &id.home, env.spec()).is_err()
        || !datasets.has_all(env, &needs.datasets)
    {
        return None;
    }
    let mut changes_at = terms.changes_at.into_iter().chain(plan.preemption_expires_at(env, id)).min();
    let rent = if only.is_some() {
        Rent::Cheapest
    } else if terms.due_at.is_some_and(|due_at| due_at <= env.now) {
        Rent::MostReliable
    } else if let Some(cluster) = warm_pool::ready_for(env, caps.capacity, caps.leases, caps.queue, id, needs)
    {
        Rent::Warm(cluster)
    } else {
        match rents_from(env, plan, job, needs) {
            Some(time) if time <= env.now => Rent::Cheapest,
            later => {
                changes_at = changes_at.into_iter().chain(later).min();
                Rent::IfAdvised
            }
        }
    };
    let is_running = job.progress.live().is_some();
    Some(PlacementQuery {
        request: terms.request.into(),
        key: QueueKey {
            own_priority: Reverse(job.terms.priority),
            start_by: terms.start_by,
            job: id.clone(),
        },
        is_express: jobs.is_express(id),
        is_running,
        only,
        preempts_in: plan.preemption(env, id).and_then(|advised| advised.cluster),
        rent,
        changes_at,
    })
}

/// The query of a job that another region wants to hand over. `None` if it has been refused, needs no claim,
/// or lacks a dataset. The job waits for its datasets first, so that no GPU is idle while they are fetched.
pub fn of_incoming_job(env: &Env, datasets: &Datasets, incoming: &Incoming) -> Option<PlacementQuery> {
    let prepare = incoming.prepare();
    if incoming.is_refused()
        || !prepare.needs_claim
        || !datasets.has_all(env, &prepare.request.needs.datasets)
    {
        return None;
    }
    let only = prepare.cluster.as_ref().and_then(|cluster| env.cluster_named(cluster));
    Some(PlacementQuery {
        request: prepare.request.clone(),
        key: QueueKey { own_priority: Reverse(0), start_by: incoming.asked_at(), job: prepare.job.clone() },
        is_express: false,
        is_running: prepare.is_running,
        only,
        preempts_in: only.filter(|_| prepare.preempts),
        rent: Rent::Cheapest,
        changes_at: None,
    })
}

/// When a job rents without the planner's advice, if it has no deadline and no owned or reserved cluster here
/// can run it. Such a job gains nothing by waiting longer. `None` for any other job.
pub fn rents_from(env: &Env, plan: &PlanState, job: &Job, needs: &Needs) -> Option<Timestamp> {
    if job.terms.deadline.is_some() || !env.clusters_for(needs).all(|cluster| env.is_rented(cluster)) {
        return None;
    }
    let can_be_moved = plan.mode(env) == PlannerMode::Active && !needs.stays_home;
    let rounds = if can_be_moved { ROUNDS_BEFORE_RENTING } else { 0.0 };
    Some(job.progress.waiting_since() + env.policy.timing.plan_every * rounds)
}

impl PlacementQuery {
    fn clusters(&self, env: &Env) -> impl Iterator<Item = ClusterId> {
        env.clusters_for(&self.request.needs).filter(|cluster| self.only.is_none_or(|only| only == *cluster))
    }

    /// The clusters in which the job could rent.
    pub fn rentable_clusters(&self, env: &Env) -> Vec<ClusterId> {
        let is_allowed = |cluster: ClusterId| !matches!(self.rent, Rent::Warm(warm) if warm != cluster);
        self.clusters(env).filter(|cluster| env.is_rented(*cluster) && is_allowed(*cluster)).collect()
    }

    /// The sub-queue that the job belongs in. A job that is to preempt on rented nodes looks at those too.
    pub fn sub_queue(&self, caps: Caps) -> SubQueue {
        let env = caps.env;
        let mut clusters: Vec<_> = self.clusters(env).filter(|cluster| !env.is_rented(*cluster)).collect();
        clusters.extend(self.preempts_in.filter(|cluster| {
            env.is_rented(*cluster) && caps.why_over(Some(&self.key.job), &self.request, *cluster).is_none()
        }));
        SubQueue {
            tier: Reverse((self.request.priority, self.is_express)),
            account: self.request.account.clone(),
            class: self.request.class,
            clusters,
            is_running: self.is_running,
        }
    }
}
