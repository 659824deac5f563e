//! Builds the new job that continues one which has ended.

use std::collections::BTreeMap;

use sunward_domain::reason::Note;
use sunward_domain::{
    Array, Checkpoint, Deadline, Duration, Job, JobId, JobSpec, JobState, RegionName, Timestamp,
};
use sunward_protocol::api::{ApiError, ErrorCode, ResubmitRequest};

pub struct Resubmission {
    spec: JobSpec,
    /// What each task takes over, by its index. A job that is not an array is under `None`.
    origins: BTreeMap<Option<u32>, Origin>,
}

/// What a new job takes over from the one that it continues.
struct Origin {
    job: JobId,
    /// The first job in the chain of resubmissions. The folders keep its name.
    first: JobId,
    /// The checkpoint, and the region whose store has it.
    checkpoint: Option<(Checkpoint, RegionName)>,
    asks_for_commits: bool,
    has_saved_on_signal: bool,
}

impl Resubmission {
    /// `tasks` are those of `job`, if it is an array.
    pub fn new<'a>(
        request: &ResubmitRequest,
        job: &'a Job,
        tasks: impl Iterator<Item = &'a Job>,
    ) -> Result<Self, ApiError> {
        let refuse = |problem: &str| Err(ErrorCode::Conflict.because(format!("{} {problem}", job.id)));
        if job.progress.ending.is_none() {
            return refuse(
                "has not ended; wait for it, cancel it, or give it more time with `sunward update`",
            );
        }
        let mut chosen: Vec<_> = if job.is_array() { tasks.collect() } else { vec![job] };
        chosen.retain(|job| !request.failed || job.progress.state() == JobState::Failed);
        if chosen.is_empty() {
            return refuse(if job.is_array() { "has no task that failed" } else { "did not fail" });
        }
        let indices = chosen.iter().filter_map(|job| job.id.task);
        let spec = JobSpec {
            array: job.spec.array.as_ref().map(|array| Array::of(indices, array.throttle).into()),
            time: request.time.or(Some(job.terms.time)),
            priority: job.terms.priority,
            // The conditions on starting applied only to the first job, and so did a deadline at a fixed
            // time.
            after: Vec::new(),
            start_after: None,
            hold: false,
            deadline: job.spec.deadline.filter(|deadline| matches!(deadline, Deadline::After(_))),
            ..JobSpec::clone(&job.spec)
        };
        Ok(Self { spec, origins: chosen.into_iter().map(|job| (job.id.task, Origin::of(job))).collect() })
    }

    pub fn spec(&self) -> &JobSpec {
        &self.spec
    }

    /// Gives the new job, or one of its tasks, the checkpoint and the folders of the one that it continues.
    pub fn apply_to(&self, job: &mut Job, now: Timestamp) {
        let Some(origin) = self.origins.get(&job.id.task) else { return };
        let how = if origin.checkpoint.is_some() {
            "to resume from its checkpoint"
        } else {
            "which has no checkpoint"
        };
        let what = format!("resubmitted {}, {how}", origin.job);
        job.progress.note(now, Note::Changed { by: job.owner.user.clone(), what });
        job.progress.continues = Some(origin.first.clone().into());
        job.progress.asks_for_commits = origin.asks_for_commits;
        job.progress.has_saved_on_signal = origin.has_saved_on_signal;
        if let Some((checkpoint, region)) = origin.checkpoint.clone() {
            // The new job's time limit does not count the work in this checkpoint.
            job.progress.resume_from(Checkpoint { kept: Duration::ZERO, ..checkpoint }, Some(region));
        }
    }
}

impl Origin {
    fn of(Job { id, progress, .. }: &Job) -> Self {
        Self {
            job: id.clone(),
            first: progress.continues.as_deref().unwrap_or(id).clone(),
            checkpoint: progress.checkpoint.map(|checkpoint| (checkpoint, progress.holder.clone())),
            asks_for_commits: progress.asks_for_commits,
            has_saved_on_signal: progress.has_saved_on_signal,
        }
    }
}
