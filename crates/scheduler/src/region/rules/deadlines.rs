//! How near a job is to missing its deadline. That decides whom it may preempt, and who may preempt it.

use sunward_domain::{Attempt, Duration, Job, Needs, Purchase, RestartTimes, Timestamp, Urgency};

use super::work;
use crate::region::env::Env;
use crate::region::state::Estimates;
use crate::tuning;

/// The times at which a waiting job with a deadline gains each right.
#[derive(Clone, Copy)]
pub struct Stages {
    /// From this time the job goes ahead in the queue, and the planner starts it in the cheapest way.
    pub last_call: Timestamp,
    /// From this time its region preempts or rents for it without advice.
    pub due: Timestamp,
}

impl Stages {
    /// The job's stages, or `None` if it has no deadline.
    pub fn of(env: &Env, estimates: &Estimates, job: &Job, needs: &Needs) -> Option<Self> {
        let last_start = job.terms.deadline.and_then(|_| last_start(env, estimates, job))?;
        let due = last_start - env.policy.jobs.deadline_margin - time_to_get_nodes(env, estimates, needs);
        Some(Self { last_call: due - last_call_lead(env, job), due })
    }
}

/// The time that it may take to get nodes once a job is due: a boot, and the wait for a provider that is sold out.
/// A job that cannot rent on demand has to wait for others to make room.
fn time_to_get_nodes(env: &Env, estimates: &Estimates, needs: &Needs) -> Duration {
    let can_rent = env.clusters_for(needs).any(|cluster| env.cluster(cluster).purchase == Purchase::OnDemand);
    let wait =
        if can_rent { estimates.on_demand_outages.allowance(env.now) } else { tuning::WAIT_WITHOUT_RENT };
    env.longest_boot(needs) + wait
}

/// The time between a job's last call and its being due. The planner uses it to find something cheaper than
/// the region's own on-demand nodes.
fn last_call_lead(env: &Env, job: &Job) -> Duration {
    let restarts = RestartTimes::of(job, &env.policy).total() * tuning::LAST_CALL_RESTARTS;
    restarts.min(work::remaining_limit(job) * tuning::LAST_CALL_FRACTION_OF_WORK)
        + env.policy.timing.plan_every * tuning::LAST_CALL_ROUNDS
}

/// `Urgency::Critical` if `is_critical`, and otherwise `Urgency::Low`. `None` if urgency does not apply to the
/// job's class.
pub fn urgency_if(env: &Env, job: &Job, is_critical: bool) -> Option<Urgency> {
    has_urgency(env, job).then_some(if is_critical { Urgency::Critical } else { Urgency::Low })
}

/// Whether urgency applies to the job's class. A class that outranks even a job that must start now
/// (`jobs.due_priority`) competes by its priority alone.
fn has_urgency(env: &Env, job: &Job) -> bool {
    env.policy.class(job.spec.class).priority < env.policy.jobs.due_priority
}

/// The latest time at which the job can start and still meet its deadline, or else its class's `max_wait`. `None` if
/// it has neither.
pub fn last_start(env: &Env, estimates: &Estimates, job: &Job) -> Option<Timestamp> {
    let Some(deadline) = job.terms.deadline else {
        return env.policy.class(job.spec.class).max_wait.map(|wait| job.progress.waiting_since() + wait);
    };
    let work = (estimates.longest_run_time(env, job) - job.progress.kept()).at_least_zero();
    Some(deadline - work - work::next_restore_time(&env.policy, job))
}

/// The job's urgency as the planner sees it, which is critical from its last call. `None` if it has no deadline,
/// or urgency does not apply to its class.
pub fn urgency_for_planner(env: &Env, estimates: &Estimates, job: &Job) -> Option<Urgency> {
    let stages = Stages::of(env, estimates, job, &job.needs(&env.policy))?;
    urgency_if(env, job, env.now - work::since_checkpoint(env, job) >= stages.last_call)
}

/// How long a running job could wait after one more restart. `None` if it has no deadline.
pub fn slack_after_restart(
    env: &Env,
    estimates: &Estimates,
    job: &Job,
    attempt: &Attempt,
) -> Option<Duration> {
    let restart = RestartTimes::of(job, &env.policy).total();
    Some(job.terms.deadline? - latest_end(env, estimates, job, attempt) - restart)
}

/// The urgency that protects a running job with this [slack](slack_after_restart). `None` if urgency does not
/// apply to its class.
pub fn urgency_of_attempt(
    env: &Env,
    estimates: &Estimates,
    job: &Job,
    needs: &Needs,
    slack: Duration,
) -> Option<Urgency> {
    let to_get_nodes = time_to_get_nodes(env, estimates, needs);
    let urgency = if slack < to_get_nodes {
        Urgency::Critical
    } else if slack < to_get_nodes + env.policy.jobs.deadline_margin + last_call_lead(env, job) {
        Urgency::High
    } else {
        Urgency::Low
    };
    has_urgency(env, job).then_some(urgency)
}

fn latest_end(env: &Env, estimates: &Estimates, job: &Job, attempt: &Attempt) -> Timestamp {
    work::effective_start(&env.policy, attempt) + estimates.longest_run_time(env, job)
}

/// When to warn the job's team that it may miss its deadline, or `None` if it has no deadline. A job that has
/// just begun to wait is first given `timing.plan_every` in which to start.
pub fn at_risk_from(env: &Env, estimates: &Estimates, job: &Job) -> Option<Timestamp> {
    let deadline = job.terms.deadline?;
    Some(match job.progress.live() {
        None => {
            let after_one_round = job.progress.waiting_since() + env.policy.timing.plan_every;
            last_start(env, estimates, job)?.max(after_one_round).min(deadline)
        }
        Some(attempt) if latest_end(env, estimates, job, attempt) > deadline => {
            deadline - env.policy.jobs.deadline_margin
        }
        Some(_) => deadline,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn a_job_rents_in_time_to_boot_and_finish_and_grows_more_urgent_before_that() {
        let env = env("jobs.deadline_margin = '10m'");
        let job = job(&env, 1, "time: 8h, deadline: 24h, resumable: true");

        let stages = Stages::of(&env, &estimates(), &job, &job.needs(&env.policy)).unwrap();

        assert_eq!(stages.due, at("15h48m") - tuning::WAIT_WITHOUT_RENT);
        assert!(stages.last_call < stages.due);
        assert_eq!(at_risk_from(&env, &estimates(), &job), Some(at("16h")));
    }
}
