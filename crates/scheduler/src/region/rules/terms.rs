//! Turns a job into its request to the scheduler: its priority, its rights, and when those change.
//!
//! Deadlines are planned by a job's longest run time. Its expected run time only weighs load and cost.

use sunward_domain::{Duration, Job, Needs, SchedulingRequest, Timestamp, Urgency};

use super::deadlines::Stages;
use super::{deadlines, preemptibility, work};
use crate::region::env::Env;
use crate::region::state::Estimates;
use crate::region::stats::Turnover;

/// The wait that is assumed for a job with no deadline and no `max_wait`. It sorts such jobs last, by
/// arrival.
const UNLIMITED_WAIT: Duration = Duration::hours(24 * 365);
/// The fraction of a class's `max_wait` that is reserved for a slow boot.
const WAIT_MARGIN: f64 = 0.1;
/// The shortest run for which a job that survives a stop is started before a maintenance window.
const WORTHWHILE_RUN: Duration = Duration::minutes(5);
/// The largest fraction of its `max_wait` that a job spends waiting for GPUs to come free before it preempts.
const GAP_WAIT_FRACTION: f64 = 0.5;
/// A job does not wait for GPUs to come free if the mean interval between such events is this many times its
/// wait.
const GAPS_TOO_RARE: f64 = 4.0;

/// How a job queues at one moment: its scheduling request, its place in the order, and when it may rent.
pub struct QueueTerms {
    pub request: SchedulingRequest,
    /// The time that orders one user's jobs: the latest safe start, or without a deadline the order of
    /// arrival.
    pub start_by: Timestamp,
    /// The time from which the job is worth on-demand prices. `None` if it never is.
    pub due_at: Option<Timestamp>,
    /// The job's latest start, if renting on demand is an alternative to preempting: the job waits, and is due
    /// or is a stay-home job with no deadline. Otherwise `None`.
    pub may_rent_until: Option<Timestamp>,
    /// The next time at which any of these fields changes by the passing of time alone, or `None` if none
    /// will.
    pub changes_at: Option<Timestamp>,
}

impl QueueTerms {
    /// Works out how the job queues, with its deadline's stages as they will be at `time`. The request has no
    /// limit on victims yet: `rent_or_preempt` sets that.
    pub fn new(env: &Env, estimates: &Estimates, job: &Job, time: Timestamp) -> Self {
        let policy = &env.policy;
        let class = policy.class(job.spec.class);
        let needs = job.needs(policy);
        let last_start = deadlines::last_start(env, estimates, job);
        let stages = Stages::of(env, estimates, job, &needs);
        let has_deadline = stages.is_some();
        let due_at = match stages {
            Some(stages) => Some(stages.due),
            None => last_start
                .zip(class.max_wait)
                .map(|(last, wait)| last - wait * WAIT_MARGIN - env.longest_boot(&needs)),
        };
        let is_last_call = stages.is_some_and(|stages| stages.last_call <= time);
        let is_due = stages.is_some_and(|stages| stages.due <= time);
        let urgency = stages.and_then(|_| deadlines::urgency_if(env, job, is_due));
        let cannot_wait = urgency == Some(Urgency::Critical) || (class.stays_home && !has_deadline);
        let may_rent_until = if cannot_wait && job.progress.live().is_none() { last_start } else { None };

        let base_priority =
            if is_due { class.priority.max(policy.jobs.due_priority) } else { class.priority };
        let last_call_priority =
            if is_last_call { policy.queue.aged_priority.min(policy.jobs.due_priority) } else { 0 };
        let (aged_priority, ages_at) = aged_priority(env, job, class.priority);
        let preempts_from = waits_for_a_gap_until(env, estimates, job, &needs);
        let limit = work::remaining_limit(job) + work::next_restore_time(policy, job);
        let useful_run =
            if preemptibility::survives_a_stop(env, job) { limit.min(WORTHWHILE_RUN) } else { limit };
        let request = SchedulingRequest {
            account: job.account(),
            class: job.spec.class,
            max_victim_gpus: None,
            least_victim_slack: None,
            is_pinned: needs.is_pinned(&env.topology, &job.id.home),
            needs,
            most_nodes: job.spec.nodes.most,
            priority: base_priority.max(last_call_priority).max(aged_priority),
            preempts_below: if preempts_from.is_some_and(|from| time < from) { 0 } else { base_priority },
            urgency,
            is_non_preemptible: !preemptibility::is_preemptible(env, job),
            // A job with time to spare keeps no GPUs idle, since it can preempt when its deadline nears.
            may_reserve: is_last_call || !has_deadline,
            estimate: work::expected_left(env, estimates, job).min(limit),
            limit,
            least_run: job.terms.grace + useful_run,
        };

        let start_by = match last_start {
            Some(last) if has_deadline => last - policy.jobs.deadline_margin,
            _ => job.terms.submitted_at + class.max_wait.unwrap_or(UNLIMITED_WAIT),
        };
        let last_call = stages.map(|stages| stages.last_call);
        let changes = [last_call, due_at, ages_at, preempts_from, may_rent_until].into_iter().flatten();
        Self {
            request,
            start_by,
            due_at,
            may_rent_until,
            changes_at: changes.filter(|change| *change > time).min(),
        }
    }
}

/// The priority that the job has reached by waiting, and when that next rises, or `None` if it will not.
fn aged_priority(env: &Env, job: &Job, base: u16) -> (u16, Option<Timestamp>) {
    let queue = &env.policy.queue;
    if job.progress.live().is_some() {
        return (base.min(queue.aged_priority), None);
    }
    let since = job.progress.waiting_since();
    let steps = (env.now - since).per(queue.aging).floor().max(0.0);
    let priority = base.saturating_add((steps * f64::from(queue.aging_step)) as u16).min(queue.aged_priority);
    let will_rise = priority < queue.aged_priority && queue.aging_step > 0;
    (priority, will_rise.then(|| since + queue.aging * (steps + 1.0)))
}

/// With `queue.gaps_first`, the time until which a stay-home job with one node and no deadline preempts
/// nothing, because other jobs end often enough that GPUs should come free. `None` if the job need not wait.
/// The job keeps enough of its `max_wait` to preempt or rent afterwards.
fn waits_for_a_gap_until(env: &Env, estimates: &Estimates, job: &Job, needs: &Needs) -> Option<Timestamp> {
    if !(env.policy.queue.gaps_first
        && needs.stays_home
        && needs.shape.nodes == 1
        && job.terms.deadline.is_none())
    {
        return None;
    }
    let max_wait = env.policy.class(job.spec.class).max_wait?;
    let to_get_capacity = env.policy.jobs.save.max(env.longest_boot(needs));
    let longest = (max_wait * GAP_WAIT_FRACTION).min(max_wait * (1.0 - WAIT_MARGIN) - to_get_capacity);
    let since = job.progress.waiting_since();
    let span = estimates.turnover().span(since, needs.shape.gpus.devices())?;
    (span < longest * GAPS_TOO_RARE * Turnover::SAMPLES as f64).then(|| since + longest.min(span))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn waiting_raises_a_jobs_place_in_the_queue_and_not_its_right_to_preempt() {
        let mut env = env("queue.aging = '1h'\nqueue.aging_step = 5");
        let job = job(&env, 1, "");
        let at_first = request(&env, &job);

        env.now = at("2h30m");
        let later = QueueTerms::new(&env, &estimates(), &job, env.now);

        assert_eq!(later.request.priority, at_first.priority + 10);
        assert_eq!(later.request.preempts_below, at_first.preempts_below);
        assert_eq!(later.changes_at, Some(at("3h")));
    }
}
