//! What becomes of a finished job's record: it moves to disk, and after `jobs.keep_finished` to the archive.

use std::ops::Bound;

use sunward_domain::{Duration, Job, JobId, Timestamp};

use crate::region::env::Env;
use crate::region::interface::Order;
use crate::region::outbox::Outbox;
use crate::region::rules::off_site;
use crate::region::state::Jobs;

/// How often the jobs on disk are searched for expired ones, unless `jobs.keep_finished` is shorter.
const SEARCH_INTERVAL: Duration = Duration::hours(1);
const JOBS_SEARCHED_AT_ONCE: usize = 500;
/// The pause between two steps of a search or of a move to disk, in which other inputs are handled.
const PAUSE: Duration = Duration::from_millis(20);

/// Returns the job and its tasks once it has been finished for `jobs.keep_finished`. Until then it returns
/// nothing, and sets the job's timer. A finished job of another home is never archived here: it is marked to
/// be forgotten when that home has its result.
pub fn take_due(env: &Env, out: &mut Outbox, jobs: &mut Jobs, id: &JobId) -> Vec<JobId> {
    let Some(expiry) = jobs.get(id).and_then(|job| expiry(env, job)) else { return Vec::new() };
    if id.home != env.name {
        jobs.keep_until_reported(id);
    } else if id.task.is_some() && jobs[id].progress.epoch > 0 {
        // The array may have been waiting for this task's results, to move to disk.
        out.enqueue(&id.with_task(None));
    } else if id.task.is_none() && out.is_due_else_wait(env, id, expiry) {
        jobs.load_tasks_from_disk(id);
        return jobs.tasks_of(id).map(|task| task.id.clone()).chain([id.clone()]).collect();
    } else if id.task.is_none() {
        jobs.allow_move_to_disk(id, |job| {
            job.progress.ending.is_some() && !off_site::needs_results_fetched(env, job)
        });
    }
    Vec::new()
}

fn expiry(env: &Env, job: &Job) -> Option<Timestamp> {
    Some(job.progress.ending.as_ref()?.at + env.policy.jobs.keep_finished)
}

/// The search for expired jobs on disk, which have no timers.
#[derive(Default)]
pub struct ExpirySearch {
    /// When the last search ended.
    ended_at: Timestamp,
    /// The last job that the current search has read, and when the search goes on.
    paused: Option<(JobId, Timestamp)>,
}

impl ExpirySearch {
    fn due_at(&self, env: &Env) -> Timestamp {
        let next_search = self.ended_at + SEARCH_INTERVAL.min(env.policy.jobs.keep_finished);
        self.paused.as_ref().map_or(next_search, |(_, time)| *time)
    }

    /// Loads and enqueues the next expired jobs, if a search is due.
    pub fn step(&mut self, env: &Env, out: &mut Outbox, jobs: &mut Jobs) {
        if env.now < self.due_at(env) {
            return;
        }
        let after = self.paused.take().map_or(Bound::Unbounded, |(last, _)| Bound::Excluded(last));
        // Ids are in the order of submission, and no job ends before it is submitted.
        let is_old = |job: &Job| job.terms.submitted_at + env.policy.jobs.keep_finished <= env.now;
        let old = jobs.range_on_disk((after, Bound::Unbounded), Order::Ascending).take_while(is_old);
        let old: Vec<_> = old.take(JOBS_SEARCHED_AT_ONCE).collect();
        for job in old.iter().filter(|job| job.id.task.is_none() && expiry(env, job) <= Some(env.now)) {
            jobs.load_from_disk(&job.id);
            out.enqueue(&job.id);
        }
        match old.get(JOBS_SEARCHED_AT_ONCE - 1) {
            Some(last) => self.paused = Some((last.id.clone(), env.now + PAUSE)),
            None => self.ended_at = env.now,
        }
    }

    /// Frees memory at the end of an input, and asks for the next tick.
    pub fn flush(&self, env: &Env, out: &mut Outbox, jobs: &mut Jobs) {
        let is_moving = jobs.free_memory(out);
        out.wake_by(if is_moving { env.now + PAUSE } else { self.due_at(env) });
    }
}
