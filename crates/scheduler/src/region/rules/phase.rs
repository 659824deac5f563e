//! Where a job is in its life, as this region sees it, and what keeps a job out of the queue.

use sunward_domain::reason::{Note, WhyPending};
use sunward_domain::{Job, JobId, JobState};

use super::restarts;
use crate::region::env::Env;
use crate::region::interface::JobRecord;
use crate::region::state::Jobs;

/// A job's phase. It is derived from the job's record, so the two cannot disagree.
#[derive(Debug, PartialEq)]
pub enum Phase {
    /// This region has offered the job to another, and waits for the answer.
    Offered,
    /// Another region holds the job. This region is its home, and has the holder's last report.
    Remote,
    /// The job may not enter the queue yet.
    Blocked(WhyPending),
    /// The job is an array that is releasing its tasks. An array never runs itself.
    Array,
    /// The job waits for capacity.
    Waiting,
    /// The job has a live attempt.
    Running,
    Ended,
}

impl Phase {
    /// # Panics
    /// If the region has no record of the job.
    pub fn of(env: &Env, jobs: &Jobs, id: &JobId) -> Self {
        let JobRecord { job, is_offered, .. } = jobs.record(id).expect("only known jobs have a phase");
        match job.progress.state() {
            _ if *is_offered => Self::Offered,
            _ if job.progress.holder != env.name => Self::Remote,
            JobState::Pending => match blocker(env, job) {
                Some(why) => Self::Blocked(why),
                None if job.is_array() => Self::Array,
                None => Self::Waiting,
            },
            JobState::Running => Self::Running,
            JobState::Succeeded | JobState::Failed | JobState::Cancelled => Self::Ended,
        }
    }
}

/// Why a pending job may not enter the queue. A new reason of this kind goes here. Whatever lifts it must
/// also enqueue the job, or set its timer.
pub fn blocker(env: &Env, job: &Job) -> Option<WhyPending> {
    let progress = &job.progress;
    if progress.state() != JobState::Pending {
        return None;
    }
    if progress.is_held {
        let why_held = progress.notes.iter().rev().find_map(|(_, note)| match note {
            Note::FateUnknown => Some(WhyPending::FateUnknown),
            Note::NodeRemoved { node } => Some(WhyPending::NodeRemoved { node: node.clone() }),
            Note::Changed { .. } => Some(WhyPending::Held),
            _ => None,
        });
        return Some(why_held.unwrap_or(WhyPending::Held));
    }
    if progress.is_recovering_checkpoint
        && let Some((from, checkpoint)) = progress.left_behind.last()
    {
        return Some(WhyPending::RecoveringCheckpoint { from: from.clone(), kept: checkpoint.kept });
    }
    if let Some(after) = progress.awaits.first() {
        return Some(WhyPending::Dependency { after: after.clone() });
    }
    if let Some(time) = progress.not_before.filter(|time| *time > env.now) {
        return Some(match restarts::crashes(progress, env.now) {
            Some(crashes) => WhyPending::Restarting { crashes, time },
            None => WhyPending::NotBefore { time },
        });
    }
    progress.is_throttled.then_some(WhyPending::Throttled)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn a_job_is_blocked_until_its_start_time_then_waits_and_can_be_offered() {
        let mut env = env("");
        let mut jobs = no_jobs(&env);
        jobs.put(&env.policy, job(&env, 1, "start_after: 1h"), None);
        assert_eq!(
            Phase::of(&env, &jobs, &job_id(1)),
            Phase::Blocked(WhyPending::NotBefore { time: at("1h") })
        );

        env.now = at("1h");
        assert_eq!(Phase::of(&env, &jobs, &job_id(1)), Phase::Waiting);

        jobs.offer(&env, &job_id(1), name("away"), 0);
        assert_eq!(Phase::of(&env, &jobs, &job_id(1)), Phase::Offered);

        jobs.offer_accepted(&job_id(1));
        assert_eq!(Phase::of(&env, &jobs, &job_id(1)), Phase::Remote);
    }
}
