//! How soon a job must start, and what that entitles it to. Time limits guard deadlines here;
//! learned run times only ever estimate load.

use sunward_domain::{Duration, Job, Policy, Timestamp};

/// Ranks a job that can wait for ever behind those that cannot, in order of arrival.
const NO_HURRY: Duration = Duration::hours(24 * 365);
/// Share of a class's `max_wait` kept in hand for a slow boot.
const WAIT_MARGIN: f64 = 0.1;

/// What is left of the time limit, counting only work that is safe in a checkpoint.
pub(super) fn remaining_limit(job: &Job) -> Duration {
    (job.terms.time - job.progress.kept()).at_least_zero()
}

pub(super) fn restore_time(job: &Job, policy: &Policy) -> Duration {
    if job.progress.checkpoint.is_some() { policy.jobs.restore } else { Duration::ZERO }
}

/// The last moment at which the job can start and still be on time, with nothing to spare.
pub(super) fn last_start(job: &Job, policy: &Policy) -> Option<Timestamp> {
    match job.terms.deadline {
        Some(deadline) => Some(deadline - remaining_limit(job) - restore_time(job, policy)),
        None => policy.class(job.spec.class).max_wait.map(|wait| job.progress.settled_at + wait),
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Urgency {
    /// The latest safe start.
    pub start_by: Timestamp,
    /// From when it is worth on-demand prices. `None` if never.
    pub due_at: Option<Timestamp>,
    class_priority: u16,
    due_priority: u16,
}

impl Urgency {
    /// `boot` is how long the nodes that would be rented for it take to come up.
    pub fn of(job: &Job, policy: &Policy, boot: Duration) -> Self {
        let class = policy.class(job.spec.class);
        let (margin, due_priority) = match job.terms.deadline {
            Some(_) => (policy.jobs.deadline_margin, class.priority.max(policy.jobs.due_priority)),
            None => (class.max_wait.unwrap_or_default() * WAIT_MARGIN, class.priority),
        };
        let start_by = last_start(job, policy).map(|last| last - margin);
        Self {
            start_by: start_by.unwrap_or(job.terms.submitted_at + NO_HURRY),
            due_at: start_by.map(|start_by| start_by - boot),
            class_priority: class.priority,
            due_priority,
        }
    }

    pub fn priority_at(self, time: Timestamp) -> u16 {
        if self.due_at.is_some_and(|due_at| due_at <= time) { self.due_priority } else { self.class_priority }
    }
}
