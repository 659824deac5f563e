//! How near a job is to missing its deadline. That decides whom it may preempt, and who may preempt it.

use sunward_domain::{Attempt, Job, Needs, Timestamp, Urgency};

use super::work;
use crate::region::env::Env;
use crate::region::state::Estimates;

/// The last fraction of the time between a job's submission and [`Stages::due`], during which the job goes
/// ahead in the queue.
const PRESSED_FRACTION: f64 = 0.1;
/// The longest time for which a waiting job has `Urgency::High`, as a fraction of its work. A short job is
/// likely to find free GPUs without preempting.
const TIGHT_FRACTION_OF_WORK: f64 = 0.5;
/// The number of restarts for which a job still has time when it reaches `Urgency::Critical`.
const RESTARTS_RESERVED: f64 = 2.0;
/// The most time that is reserved for those restarts, as a fraction of the job's work.
const RESTARTS_FRACTION_OF_WORK: f64 = 0.25;
/// The slack above which a running job has low urgency, as a multiple of `jobs.tight`.
const LOW_URGENCY_SLACK: f64 = 1.4;
/// The slack at or below which a running job has critical urgency, as a multiple of `jobs.tight`.
const CRITICAL_SLACK: f64 = 0.1;
/// The time between a job reaching `Urgency::Critical` and renting, in multiples of `timing.plan_every`. The
/// planner can use it to find something cheaper.
const ROUNDS_BEFORE_DUE: f64 = 3.0;

/// The times at which a waiting job with a deadline gains each right.
#[derive(Clone, Copy)]
pub struct Stages {
    /// From this time the job goes ahead in the queue.
    pub pressed: Timestamp,
    /// From this time it has high urgency, and preempts jobs of low urgency.
    pub tight: Timestamp,
    /// From this time it no longer preempts on spot nodes, since it cannot afford the work that a reclaim
    /// would lose.
    pub last_spot: Timestamp,
    /// From this time it has critical urgency, and preempts jobs of low or high urgency.
    pub last_call: Timestamp,
    /// From this time it rents.
    pub due: Timestamp,
}

impl Stages {
    /// The job's stages, or `None` if it has no deadline.
    pub fn of(env: &Env, estimates: &Estimates, job: &Job, needs: &Needs) -> Option<Self> {
        let jobs = &env.policy.jobs;
        let work = work::remaining_limit(job);
        let last_start = job.terms.deadline.and_then(|_| last_start(env, estimates, job))?;
        let due = last_start - jobs.deadline_margin - env.longest_boot(needs);
        let restarts = ((jobs.save + jobs.restore) * RESTARTS_RESERVED).min(work * RESTARTS_FRACTION_OF_WORK);
        let last_call = due - restarts - env.policy.timing.plan_every * ROUNDS_BEFORE_DUE;
        let tight = last_call - jobs.tight.min(work * TIGHT_FRACTION_OF_WORK);
        let pressed = tight.min(due - (due - job.terms.submitted_at).at_least_zero() * PRESSED_FRACTION);
        let last_spot = due - jobs.checkpoint_every.min(work);
        Some(Self { pressed, tight, last_spot, last_call, due })
    }

    /// The urgency with which the job asks for capacity at `time`. `None` if urgency does not apply to its
    /// class.
    pub fn urgency(self, env: &Env, job: &Job, time: Timestamp) -> Option<Urgency> {
        let urgency = if time >= self.last_call {
            Urgency::Critical
        } else if time >= self.tight {
            Urgency::High
        } else {
            Urgency::Low
        };
        has_urgency(env, job).then_some(urgency)
    }
}

/// Whether urgency applies to the job's class. A class that outranks even a job that must start now
/// (`jobs.due_priority`) competes by its priority alone.
fn has_urgency(env: &Env, job: &Job) -> bool {
    env.policy.class(job.spec.class).priority < env.policy.jobs.due_priority
}

/// The latest time at which the job can start and still meet its deadline, or else its class's `max_wait`.
/// `None` if it has neither.
pub fn last_start(env: &Env, estimates: &Estimates, job: &Job) -> Option<Timestamp> {
    let Some(deadline) = job.terms.deadline else {
        return env.policy.class(job.spec.class).max_wait.map(|wait| job.progress.waiting_since() + wait);
    };
    let work = (estimates.longest_run_time(env, job) - job.progress.kept()).at_least_zero();
    Some(deadline - work - work::next_restore_time(&env.policy, job))
}

/// The urgency with which the job would ask for capacity now. `None` if it has no deadline, or urgency does
/// not apply to its class.
pub fn urgency_of_request(env: &Env, estimates: &Estimates, job: &Job) -> Option<Urgency> {
    Stages::of(env, estimates, job, &job.needs(&env.policy))?.urgency(env, job, env.now)
}

/// The urgency that protects a running job, from its projected slack. `None` if it has no deadline, or
/// urgency does not apply to its class. It takes clearly more slack to be preempted than to preempt, so that
/// two jobs do not preempt each other in turn.
pub fn urgency_of_attempt(env: &Env, estimates: &Estimates, job: &Job, attempt: &Attempt) -> Option<Urgency> {
    let jobs = &env.policy.jobs;
    let reserve = jobs.deadline_margin + (jobs.save + jobs.restore) * (1.0 + RESTARTS_RESERVED);
    let slack = job.terms.deadline? - latest_end(env, estimates, job, attempt) - reserve;
    let urgency = if slack > jobs.tight * LOW_URGENCY_SLACK {
        Urgency::Low
    } else if slack > jobs.tight * CRITICAL_SLACK {
        Urgency::High
    } else {
        Urgency::Critical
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
        let job = job(&env, 1, "time: 4h, deadline: 24h, resumable: true");

        let stages = Stages::of(&env, &estimates(), &job, &job.needs(&env.policy)).unwrap();

        assert_eq!(stages.due, at("19h48m"));
        let urgencies =
            [stages.pressed, stages.tight, stages.last_call].map(|time| stages.urgency(&env, &job, time));
        assert_eq!(urgencies[1..], [Some(Urgency::High), Some(Urgency::Critical)]);
        assert_eq!(stages.urgency(&env, &job, env.now), Some(Urgency::Low));
    }
}
