//! How long a job takes to stop and to resume.

use serde::{Deserialize, Serialize};

use crate::{Attempt, Duration, Job, Outcome, Policy};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RestartTimes {
    /// The time from the decision to stop the job until its save is in the store and its GPUs are free.
    pub save: Duration,
    /// The time from the start of an attempt until the job has loaded its checkpoint and works again.
    pub restore: Duration,
}

impl RestartTimes {
    /// The times of a job that has not been measured.
    pub fn allowed_by(policy: &Policy) -> Self {
        Self { save: policy.jobs.save, restore: policy.jobs.restore }
    }

    /// The job's own times, from its latest attempts. The policy's allowances stand in until they are known.
    ///
    /// A restore is the time that the nodes take to fetch the files, plus the time that the program takes to
    /// load them. The second can only be inferred, and is easily underestimated, so it is never taken to be
    /// less than the allowance.
    pub fn of(job: &Job, policy: &Policy) -> Self {
        let latest =
            |measure: fn(&Attempt) -> Option<Duration>| job.progress.attempts.iter().rev().find_map(measure);
        let allowed = Self::allowed_by(policy);
        let load = latest(|attempt| attempt.load_took).unwrap_or_default().max(allowed.restore);
        Self {
            save: latest(save_took).unwrap_or(allowed.save),
            restore: latest(fetch_took).unwrap_or_default() + load,
        }
    }

    /// The GPU time that one restart wastes.
    pub fn total(self) -> Duration {
        self.save + self.restore
    }
}

/// `None` unless Sunward stopped the attempt while it ran, for the job to resume.
fn save_took(attempt: &Attempt) -> Option<Duration> {
    let is_resumed = matches!(attempt.outcome?, Outcome::Preempted | Outcome::Migrated | Outcome::Resized);
    attempt.running_since.filter(|_| is_resumed)?;
    Some(attempt.ended_at? - attempt.stopped_at?)
}

fn fetch_took(attempt: &Attempt) -> Option<Duration> {
    attempt.resumed_from?;
    Some(attempt.running_since? - attempt.placed_at)
}
