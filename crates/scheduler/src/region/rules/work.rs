//! How much work a job has done and has left. Work is run time, not counting restores and work that was lost.

use sunward_domain::{Attempt, Duration, Job, Policy, RestartTimes, Timestamp};

use crate::region::env::Env;
use crate::region::state::Estimates;

/// The job's time limit less the work that is safe in its checkpoint.
pub fn remaining_limit(job: &Job) -> Duration {
    (job.terms.time - job.progress.kept()).at_least_zero()
}

/// The time that the job's next attempt is expected to spend on its checkpoint before it works.
pub fn next_restore_time(policy: &Policy, job: &Job) -> Duration {
    if job.progress.checkpoint.is_some() { RestartTimes::of(job, policy).restore } else { Duration::ZERO }
}

/// The run time that the job is expected to have left.
pub fn expected_left(env: &Env, estimates: &Estimates, job: &Job) -> Duration {
    let done = job.progress.kept() + since_checkpoint(env, job);
    (estimates.expected_run_time(env, job, done) - done).at_least_zero()
}

/// The time that this attempt is allowed for loading its checkpoint.
pub fn restore_time(policy: &Policy, attempt: &Attempt) -> Duration {
    if attempt.resumed_from.is_some() { policy.jobs.restore } else { Duration::ZERO }
}

/// The time at which the job would have had to start, had it never stopped, to be as far on as it is. Adding
/// its total run time to this gives its end.
pub fn effective_start(policy: &Policy, attempt: &Attempt) -> Timestamp {
    attempt.running_since.unwrap_or(attempt.placed_at) + restore_time(policy, attempt) - attempt.kept_before()
}

/// The work that the live attempt has done since the job's checkpoint.
pub fn since_checkpoint(env: &Env, job: &Job) -> Duration {
    let Some(attempt) = job.progress.live() else { return Duration::ZERO };
    let Some(since) = attempt.running_since else { return Duration::ZERO };
    let done = attempt.kept_before() + (env.now - since) - restore_time(&env.policy, attempt);
    (done - job.progress.kept()).at_least_zero()
}
