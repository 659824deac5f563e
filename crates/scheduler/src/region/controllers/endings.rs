//! Ends a job.

use sunward_domain::{Ending, Job, JobId, JobState};

use crate::region::env::Env;
use crate::region::state::{Chargeback, Jobs};

/// How a job is to end. The controller that decides it returns this, and the region applies it immediately.
pub struct JobEnd {
    pub state: JobState,
    pub exit_code: Option<i32>,
    pub reason: String,
}

impl JobEnd {
    /// The end of a job that has no attempt to take an exit code from.
    pub fn without_running(state: JobState, reason: impl Into<String>) -> Self {
        Self { state, exit_code: None, reason: reason.into() }
    }
}

/// The end of a job that was cancelled before it ran, or between attempts. `None` for any other job, and for
/// an array, which ends when its tasks have.
pub fn of_cancelled(job: &Job) -> Option<JobEnd> {
    let is_due = job.progress.cancelled && job.progress.state() == JobState::Pending && !job.is_array();
    is_due.then(|| JobEnd::without_running(JobState::Cancelled, "cancelled while pending"))
}

/// Records the job's end. If some of its files could not be stored, a job that exited with code 0 is recorded
/// as failed.
pub fn finish(env: &Env, jobs: &mut Jobs, chargeback: &mut Chargeback, id: &JobId, end: JobEnd) {
    let JobEnd { mut state, exit_code, mut reason } = end;
    if let Some(unstored) = &jobs[id].progress.unstored {
        reason = format!("{reason}, but not all its files could be stored: {unstored}");
        if state == JobState::Succeeded {
            state = JobState::Failed;
        }
    }
    jobs.finish(env, id, Ending { at: env.now, state, exit_code, reason });
    chargeback.count_deadline(env, &jobs[id], state);
}
