//! Which jobs the planner may move, and what the region does with a piece of its advice.

use sunward_domain::policy::PlannerMode;
use sunward_domain::reason::{Note, WhyMove};
use sunward_domain::{Job, JobId};
use sunward_protocol::agent::{Advice, JobVersion};

use super::caps::Caps;
use super::preemptibility;
use super::relocation::{Destination, is_lost_to};
use crate::region::env::{ClusterId, Env};
use crate::region::state::{Jobs, Outbound, Ownership, PlanState};

/// The job, or `None` unless this region holds it and the planner may move it.
pub fn plannable<'a>(env: &Env, jobs: &'a Jobs, outbound: &Outbound, id: &JobId) -> Option<&'a Job> {
    let job = jobs.held(id)?;
    let progress = &job.progress;
    let has_cooled_down = |since| env.now >= since + env.policy.planner.min_stay;
    let is_ready = match progress.live() {
        Some(attempt) => {
            has_cooled_down(progress.settled_at)
                && attempt.stop.is_none()
                && preemptibility::can_stop_without_loss(job, env.now)
                && progress.attempts_made() <= env.policy.jobs.max_restarts
        }
        None => true,
    };
    let is_plannable = is_ready
        && !env.policy.class(job.spec.class).stays_home
        && !progress.cancelled
        // A move would restart an elastic job on its minimum number of nodes.
        && job.shape().nodes == job.spec.nodes.least
        && !outbound.is_moving(id)
        && outbound.backoff(id).retry_at <= env.now;
    is_plannable.then_some(job)
}

/// Whether the job has only just arrived. It gets its chance here before it is sent on, unless it is at its
/// last call.
pub fn has_just_arrived(env: &Env, job: &Job) -> bool {
    job.progress.arrived_at.is_some_and(|time| env.now < time + env.policy.planner.min_stay)
}

pub enum Action {
    /// Only add the advice to the job's history, because the planner is in advising mode.
    Note(Note),
    HandOff(Destination),
    /// Move the running job to another cluster of this region.
    MoveTo(ClusterId, WhyMove),
    /// Lease nodes for the waiting job.
    RentIn(ClusterId, WhyMove),
    /// Let the waiting job preempt in this region.
    Preempt,
}

/// What to do about a piece of advice. It applies only to the job as it was reported, so advice that is stale
/// or repeated gives `None`. So does advice to go to a lost region, of which the planner knows nothing.
pub fn action(
    caps: Caps,
    jobs: &Jobs,
    outbound: &Outbound,
    ownership: &Ownership,
    plan: &PlanState,
    advice: &Advice,
) -> Option<Action> {
    let Caps { env, queue, .. } = caps;
    let Advice { job: id, version, cluster: name, why, preemption } = advice.clone();
    let job = plannable(env, jobs, outbound, &id)?;
    if JobVersion::from(&job.progress) != version || !(version.running || queue.is_unschedulable(&id)) {
        return None;
    }
    let (region, spec) = env.topology.cluster(&name)?;
    if is_lost_to(ownership, &id, &region.name) {
        return None;
    }
    let needs = job.needs(&env.policy);
    needs.check_region(&env.topology, &id.home, region).ok()?;
    needs.check_cluster(spec).ok()?;
    if plan.mode(env) == PlannerMode::Advising {
        let is_repeated =
            matches!(job.progress.notes.last(), Some((_, Note::Advised { to, .. })) if *to == name);
        return (!is_repeated).then_some(Action::Note(Note::Advised { to: name, why }));
    }
    let Some(cluster) = env.cluster_named(&name) else {
        return Some(Action::HandOff(Destination { region: region.name.clone(), cluster: Some(name), why }));
    };
    if version.running {
        return Some(Action::MoveTo(cluster, why));
    }
    if preemption.is_some() {
        return Some(Action::Preempt);
    }
    let may_rent =
        env.is_rented(cluster) && caps.why_over(Some(&id), &queue.get(&id)?.request, cluster).is_none();
    may_rent.then_some(Action::RentIn(cluster, why))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn a_job_that_has_just_arrived_is_left_alone_whatever_happens_to_it_meanwhile() {
        let mut env = env("planner.min_stay = '30m'");
        let mut jobs = no_jobs(&env);
        jobs.put(&env.policy, job(&env, 1, ""), None);
        jobs.edit(&env, &job_id(1)).arrived_at = Some(env.now);
        let update = Note::Changed { by: name("user"), what: "set its priority to 1".into() };
        jobs.note(&env, &mut outbox(), &job_id(1), update);
        let may_leave = |env: &Env| !has_just_arrived(env, &jobs[&job_id(1)]);

        env.now = at("29m");
        assert!(!may_leave(&env));
        env.now = at("30m");
        assert!(may_leave(&env));
    }
}
