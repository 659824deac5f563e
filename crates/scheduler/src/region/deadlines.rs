//! The stages by which a deadline comes near, and how hard that makes a job to keep waiting or to stop.

use sunward_domain::{Duration, Job, Needs, Timestamp, Urgency};

use super::Region;
use super::bids::{remaining_limit, restore_time};

/// A job is pressed in this last share of the time that it had to spare.
const PRESSED: f64 = 0.1;
/// A short job is likely to find a gap, so it is tight for no more than this share of its work.
const TIGHT_SHARE_OF_WORK: f64 = 0.5;
/// The last call leaves time for this many restarts, if they are no more than this share of the work.
const RESTARTS_IN_HAND: f64 = 2.0;
const RESTARTS_SHARE_OF_WORK: f64 = 0.25;
/// A running job with this many times `jobs.tight` to spare gives way to a tight one, and to one at its last call.
const AT_EASE: f64 = 1.4;
const CAN_WAIT: f64 = 0.1;
/// Before a job must rent, the planner has this many rounds to find it something cheaper.
const PLANS_BEFORE_DUE: f64 = 3.0;

/// When a waiting job reaches each stage.
#[derive(Clone, Copy)]
pub(super) struct Stages {
    /// It goes ahead in the queue.
    pub pressed: Timestamp,
    /// It displaces jobs that are at ease.
    pub tight: Timestamp,
    /// It can no longer afford the work that a reclaim may lose.
    pub last_spot: Timestamp,
    /// It displaces any job that can wait.
    pub last_call: Timestamp,
    /// It rents.
    pub due: Timestamp,
}

impl Region {
    /// The last moment at which the job can start and still be on time, with nothing to spare.
    pub(super) fn last_start(&self, job: &Job) -> Option<Timestamp> {
        let work = (self.most_work(job) - job.progress.kept()).at_least_zero();
        match job.terms.deadline {
            Some(deadline) => Some(deadline - work - restore_time(job, &self.policy)),
            None => {
                self.policy.class(job.spec.class).max_wait.map(|wait| job.progress.waiting_since() + wait)
            }
        }
    }

    /// When its team is to be told that it may be late. One that has only just come to wait is given a round.
    pub(super) fn at_risk_from(&self, job: &Job) -> Option<Timestamp> {
        let deadline = job.terms.deadline?;
        Some(match job.progress.live() {
            None => {
                let has_waited = job.progress.waiting_since() + self.policy.timing.plan_every;
                self.last_start(job)?.max(has_waited).min(deadline)
            }
            Some(attempt) if self.work_began(attempt) + self.most_work(job) > deadline => {
                deadline - self.policy.jobs.deadline_margin
            }
            Some(_) => deadline,
        })
    }

    fn most_work(&self, job: &Job) -> Duration {
        if self.policy.jobs.learn_limits { job.terms.time * self.limit_use.most() } else { job.terms.time }
    }

    pub(super) fn longest_boot(&self, needs: &Needs) -> Duration {
        self.pools_for(needs).map(|pool| self.pools[pool].spec.boot()).max().unwrap_or_default()
    }

    /// `None` without a deadline.
    pub(super) fn stages(&self, job: &Job, needs: &Needs) -> Option<Stages> {
        let (jobs, work) = (&self.policy.jobs, remaining_limit(job));
        let last_start = job.terms.deadline.and(self.last_start(job))?;
        let due = last_start - jobs.deadline_margin - self.longest_boot(needs);
        let restarts = ((jobs.save + jobs.restore) * RESTARTS_IN_HAND).min(work * RESTARTS_SHARE_OF_WORK);
        let last_call = due - restarts - self.policy.timing.plan_every * PLANS_BEFORE_DUE;
        let tight = last_call - jobs.tight.min(work * TIGHT_SHARE_OF_WORK);
        let pressed = tight.min(due - (due - job.terms.submitted_at).at_least_zero() * PRESSED);
        let last_spot = due - jobs.checkpoint_every.min(work);
        Some(Stages { pressed, tight, last_spot, last_call, due })
    }

    /// The haste with which the job asks for room at `time`.
    pub(super) fn urgency(&self, job: &Job, stages: Option<Stages>, time: Timestamp) -> Option<Urgency> {
        stages.filter(|_| self.goes_by_haste(job)).map(|stages| match time {
            _ if time >= stages.last_call => Urgency::Critical,
            _ if time >= stages.tight => Urgency::High,
            _ => Urgency::Low,
        })
    }

    /// The haste with which it keeps its room, if its work, had it never stopped, `began` then. It takes
    /// clearly more time to spare to give way than to ask it of others, so that two jobs do not take turns.
    pub(super) fn haste_of_running(&self, job: &Job, began: Timestamp) -> Option<Urgency> {
        let jobs = &self.policy.jobs;
        let deadline = job.terms.deadline.filter(|_| self.goes_by_haste(job))?;
        let in_hand = jobs.deadline_margin + (jobs.save + jobs.restore) * (1.0 + RESTARTS_IN_HAND);
        Some(match deadline - (began + self.most_work(job)) - in_hand {
            spare if spare > jobs.tight * AT_EASE => Urgency::Low,
            spare if spare > jobs.tight * CAN_WAIT => Urgency::High,
            _ => Urgency::Critical,
        })
    }

    /// A class that outranks even a due job goes by its priority alone.
    fn goes_by_haste(&self, job: &Job) -> bool {
        self.policy.class(job.spec.class).priority < self.policy.jobs.due_priority
    }
}
