//! What a job asks of a queue at this moment: how soon it must start, and what that entitles it to.
//! Time limits guard deadlines here; learned run times only ever estimate load.

use sunward_domain::policy::Preemptible;
use sunward_domain::{Bid, Duration, Job, Policy, Timestamp};

use super::Region;

/// Ranks a job that can wait for ever behind those that cannot, in order of arrival.
const NO_HURRY: Duration = Duration::hours(24 * 365);
/// Share of a class's `max_wait` kept in hand for a slow boot.
const WAIT_MARGIN: f64 = 0.1;
/// A job is pressed in this last share of the time that it had to spare.
const PRESSED: f64 = 0.25;
/// A job that can resume starts before a maintenance window only if it gets this much done.
const WORTHWHILE_RUN: Duration = Duration::minutes(5);

/// What is left of the time limit, counting only work that is safe in a checkpoint.
pub(super) fn remaining_limit(job: &Job) -> Duration {
    (job.terms.time - job.progress.kept()).at_least_zero()
}

fn restore_time(job: &Job, policy: &Policy) -> Duration {
    if job.progress.checkpoint.is_some() { policy.jobs.restore } else { Duration::ZERO }
}

/// The last moment at which the job can start and still be on time, with nothing to spare.
pub(super) fn last_start(job: &Job, policy: &Policy) -> Option<Timestamp> {
    match job.terms.deadline {
        Some(deadline) => Some(deadline - remaining_limit(job) - restore_time(job, policy)),
        None => policy.class(job.spec.class).max_wait.map(|wait| job.progress.waiting_since() + wait),
    }
}

pub(super) struct Urgency {
    pub bid: Bid,
    /// Orders one user's jobs: the latest safe start, or without a deadline the order of arrival.
    pub start_by: Timestamp,
    /// From when it is worth on-demand prices. `None` if never.
    pub due_at: Option<Timestamp>,
    /// When the bid changes with nothing but time.
    pub changes_at: Option<Timestamp>,
}

impl Region {
    pub(super) fn urgency(&self, job: &Job, time: Timestamp) -> Urgency {
        let (policy, class, needs) =
            (&self.policy, self.policy.class(job.spec.class), job.needs(&self.policy));
        let boot = self.pools_for(&needs).map(|pool| self.pools[pool].spec.boot()).max().unwrap_or_default();
        let has_deadline = job.terms.deadline.is_some();
        let margin = if has_deadline {
            policy.jobs.deadline_margin
        } else {
            class.max_wait.unwrap_or_default() * WAIT_MARGIN
        };
        let safe_start = last_start(job, policy).map(|last| last - margin);
        let due_at = safe_start.map(|start| start - boot);
        let pressed_at = due_at
            .filter(|_| has_deadline)
            .map(|due_at| due_at - (due_at - job.terms.submitted_at).at_least_zero() * PRESSED);
        let [is_pressed, is_due] =
            [pressed_at, due_at].map(|from| has_deadline && from.is_some_and(|from| from <= time));

        let force = if is_due { class.priority.max(policy.jobs.due_priority) } else { class.priority };
        let pressed = if is_pressed { class.priority.midpoint(policy.jobs.due_priority) } else { 0 };
        let (aged, ages_at) = self.aged_priority(job, class.priority);
        let limit = remaining_limit(job) + restore_time(job, policy);
        let bid = Bid {
            account: job.account(),
            class: job.spec.class,
            needs,
            most_nodes: job.spec.nodes.most,
            priority: force.max(pressed).max(aged),
            force,
            is_firm: !self.is_preemptible(job),
            // One that has time to spare does not keep GPUs idle: it will preempt when it is due.
            may_reserve: is_pressed || !has_deadline,
            estimate: (self.run_times.estimate(job) - job.progress.kept()).clamp(Duration::ZERO, limit),
            limit,
            least_run: job.terms.grace
                + if self.outlives_a_stop(job) { limit.min(WORTHWHILE_RUN) } else { limit },
        };
        let by_arrival = job.terms.submitted_at + class.max_wait.unwrap_or(NO_HURRY);
        let changes_at =
            [pressed_at, due_at, ages_at].into_iter().flatten().filter(|change| *change > time).min();
        Urgency {
            bid,
            start_by: safe_start.filter(|_| has_deadline).unwrap_or(by_arrival),
            due_at,
            changes_at,
        }
    }

    /// The priority that waiting has earned, and when it next rises.
    fn aged_priority(&self, job: &Job, base: u16) -> (u16, Option<Timestamp>) {
        let (queue, since) = (&self.policy.queue, job.progress.waiting_since());
        let steps = if job.progress.live().is_some() {
            0.0
        } else {
            (self.now - since).per(queue.aging).floor().max(0.0)
        };
        let priority =
            base.saturating_add((steps * f64::from(queue.aging_step)) as u16).min(queue.aged_priority);
        let rises = priority < queue.aged_priority && queue.aging_step > 0 && job.progress.live().is_none();
        (priority, rises.then(|| since + queue.aging * (steps + 1.0)))
    }

    pub(super) fn is_preemptible(&self, job: &Job) -> bool {
        let by_class = match self.policy.class(job.spec.class).preemptible {
            Preemptible::Never => false,
            Preemptible::IfResumable => job.can_resume(),
            Preemptible::Always => true,
        };
        let restarts = job.progress.attempts_made() - u32::from(job.progress.live().is_some());
        by_class && restarts < self.policy.jobs.max_restarts
    }

    /// Whether stopping it loses no more than the time to start again.
    pub(super) fn outlives_a_stop(&self, job: &Job) -> bool {
        job.can_resume() || self.policy.class(job.spec.class).restarts
    }
}
