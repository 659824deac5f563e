//! Jobs as users see them: in `status`, `list`, `explain` and `exec`.

use std::borrow::Cow;
use std::ops::{Bound, RangeBounds};

use sunward_domain::reason::WhyPending;
use sunward_domain::{Attempt, FileSet, Job, JobId, JobState};
use sunward_protocol::api::{
    ApiError, AttemptStatus, Caller, ErrorCode, Explanation, JobPage, JobStatus, JobSummary, ListRequest,
    Reason,
};

use super::explain::Explainer;
use crate::region::controllers::arrays;
use crate::region::env::Env;
use crate::region::interface::{AttemptLocation, JobRange, Order};
use crate::region::rules::phase::Phase;
use crate::region::rules::{restarts, retention};
use crate::region::state::{Attempts, Jobs, Ownership};

/// The size of a page, which keeps it under the NATS payload limit.
const JOBS_PER_PAGE: usize = 250;
/// The jobs that are searched for one page, which bounds the time that it takes.
const JOBS_SEARCHED_PER_PAGE: usize = 2500;

pub struct JobViews<'a> {
    env: &'a Env,
    jobs: &'a Jobs,
    attempts: &'a Attempts,
    explainer: Explainer<'a>,
}

impl<'a> JobViews<'a> {
    pub fn new(explainer: Explainer<'a>, attempts: &'a Attempts) -> Self {
        Self { env: explainer.caps.env, jobs: explainer.jobs, attempts, explainer }
    }

    pub fn summary(&self, job: &Job) -> JobSummary {
        let progress = &job.progress;
        JobSummary {
            id: job.id.clone(),
            name: job.spec.name.clone(),
            team: job.owner.team.clone(),
            user: job.owner.user.clone(),
            class: job.spec.class,
            is_array: job.is_array(),
            nodes: job.shape().nodes,
            gpus: job.shape().gpus,
            state: self.state_of(job),
            terminal: progress.ending.is_some(),
            reason: self.reason(job),
            region: progress.holder.clone(),
            exit_code: progress.ending.as_ref().and_then(|ending| ending.exit_code),
            submitted_at: job.terms.submitted_at,
            as_of: if progress.holder == self.env.name { self.env.now } else { progress.changed_at },
        }
    }

    /// The job's state. An array counts as running from when its first task has started.
    fn state_of(&self, job: &Job) -> JobState {
        let has_begun =
            || job.is_array() && self.jobs.tasks_of(&job.id).any(|task| task.progress.attempts_made() > 0);
        if job.progress.ending.is_none() && has_begun() { JobState::Running } else { job.progress.state() }
    }

    /// One line that says what the job is doing, or how it ended.
    fn reason(&self, job: &Job) -> String {
        let progress = &job.progress;
        if let Some(ending) = &progress.ending {
            return ending.reason.clone();
        }
        if progress.cancelled {
            return "being cancelled".into();
        }
        if let Some(attempt) = progress.live() {
            return self.describe_attempt(job, attempt);
        }
        if Phase::of(self.env, self.jobs, &job.id) == Phase::Array {
            return arrays::describe(&self.jobs.count_tasks(&job.id));
        }
        let reasons = self.explainer.why_pending(job);
        reasons.first().map_or_else(|| format!("waiting in {}", progress.holder), WhyPending::to_string)
    }

    fn describe_attempt(&self, job: &Job, attempt: &Attempt) -> String {
        if let Some(live) = self.attempts.get(&job.id)
            && let Some(why) = live.store_refusal()
        {
            let doing = if live.waits_for_store_since().is_some() {
                "has exited, and waits to"
            } else {
                "is running, but cannot"
            };
            return format!("{doing} store its files in {}: {why}", attempt.region);
        }
        if let Some(why) = &attempt.stop {
            return format!("stopping: {why}");
        }
        if let Some(moving) = self.explainer.outbound.get(&job.id) {
            return format!("running in {}, while {} prepares to take it over", attempt.cluster, moving.to());
        }
        let doing = if attempt.running_since.is_some() { "running" } else { "starting" };
        match restarts::crashes(&job.progress, self.env.now).filter(|crashes| crashes.count > 1) {
            Some(crashes) => format!("{doing} in {}, {crashes}", attempt.cluster),
            None => format!("{doing} in {}", attempt.cluster),
        }
    }

    pub fn status(&self, id: &JobId) -> JobStatus {
        let job = &self.jobs[id];
        let progress = &job.progress;
        let files_expired = !retention::keeps_files(self.env, job);
        let unless_expired = |files: Option<FileSet>| if files_expired { None } else { files };
        JobStatus {
            summary: self.summary(job),
            command: job.spec.command.0.clone(),
            image: job.spec.image.clone(),
            can_resume: job.can_resume(),
            time: job.terms.time,
            kept: progress.kept(),
            deadline: job.terms.deadline,
            priority: job.terms.priority,
            tasks: job.is_array().then(|| self.jobs.count_tasks(id)),
            attempts: progress.attempts.iter().map(attempt_status).collect(),
            checkpoint: unless_expired(progress.checkpoint.map(|checkpoint| checkpoint.files)),
            checkpoint_at: progress.checkpoint.map(|checkpoint| checkpoint.committed_at),
            outputs: unless_expired(progress.outputs.as_deref().copied()),
            files_expired,
            results_at_home: progress.are_results_home,
        }
    }

    /// The job's reasons and history. The driver adds each region's prospect.
    pub fn explanation(&self, id: &JobId) -> Explanation {
        let job = &self.jobs[id];
        Explanation {
            summary: self.summary(job),
            waits: self.explainer.why_pending(job).iter().map(|why| Reason::new(self.env.now, why)).collect(),
            history: job.progress.notes.iter().map(|(at, note)| Reason::new(*at, note)).collect(),
            regions: Vec::new(),
        }
    }

    pub fn location(&self, caller: &Caller, id: &JobId) -> Result<AttemptLocation, ApiError> {
        let job = &self.jobs[id];
        if !matches!(caller, Caller::Member(member) if *member == job.owner) {
            return Err(ErrorCode::Forbidden
                .because(format!("{id} belongs to {}; only they may enter it", job.owner.user)));
        }
        let Some(attempt @ Attempt { placement: Some(placement), .. }) =
            self.jobs.held(id).and_then(|job| job.progress.live())
        else {
            return Err(ErrorCode::Conflict.because(format!("{id} is not running: {}", self.reason(job))));
        };
        let mut secrets = job.spec.secrets.clone();
        secrets.retain(|_, name| {
            self.env.topology.secret(name).is_some_and(|secret| secret.teams.contains(&job.owner.team))
        });
        let nodes = placement.slots.iter().map(|slot| slot.node.clone()).collect();
        Ok(AttemptLocation { attempt: attempt.id(id), nodes, secrets })
    }

    /// One page of this home's jobs, with those that this region holds for a home that is lost.
    pub fn list(
        &self,
        ownership: &Ownership,
        caller: &Caller,
        request: &ListRequest,
    ) -> Result<JobPage, ApiError> {
        let is_listed = |job: &Job| {
            (job.id.home == self.env.name || ownership.is_lost(&job.id.home))
                && caller.may_see(&job.owner)
                && request
                    .state
                    .map_or(request.all || job.progress.ending.is_none(), |state| self.state_of(job) == state)
        };
        let ids = remaining_ids(request)?;
        let order = if request.newest_first { Order::Descending } else { Order::Ascending };
        let wants_finished = request
            .state
            .map_or(request.all, |state| ![JobState::Pending, JobState::Running].contains(&state));
        let mut jobs: Box<dyn Iterator<Item = Cow<Job>>> = if wants_finished {
            Box::new(self.jobs.range_with_disk(ids, order))
        } else {
            Box::new(order.of(self.jobs.range(ids)).map(Cow::Borrowed))
        };
        let page_size = request.limit.map_or(JOBS_PER_PAGE, |limit| limit.get().min(JOBS_PER_PAGE));
        let mut page = JobPage { jobs: Vec::new(), cursor: None };
        for searched in 1.. {
            let Some(job) = jobs.next() else { break };
            if is_listed(&job) {
                page.jobs.push(self.summary(&job));
            }
            if page.jobs.len() == page_size || searched == JOBS_SEARCHED_PER_PAGE {
                page.cursor = jobs.next().map(|_| job.id.to_string());
                break;
            }
        }
        Ok(page)
    }
}

/// The range of ids that a listing has yet to cover. Its cursor is the last id of the previous page.
fn remaining_ids(request: &ListRequest) -> Result<JobRange, ApiError> {
    let all = match &request.array {
        Some(array) => {
            (Bound::Excluded(array.with_task(None)), Bound::Included(array.with_task(Some(u32::MAX))))
        }
        None => (Bound::Unbounded, Bound::Unbounded),
    };
    let Some(cursor) = &request.cursor else { return Ok(all) };
    let last = cursor.parse().ok().filter(|last| all.contains(last)).ok_or_else(ApiError::bad_cursor)?;
    let (from, to) = all;
    Ok(if request.newest_first { (from, Bound::Excluded(last)) } else { (Bound::Excluded(last), to) })
}

fn attempt_status(attempt: &Attempt) -> AttemptStatus {
    AttemptStatus {
        number: attempt.number,
        region: attempt.region.clone(),
        cluster: attempt.cluster.clone(),
        nodes: attempt.nodes,
        started_at: attempt.placed_at,
        resumed_with: attempt.resumed_from.map(|checkpoint| checkpoint.kept),
        ended_at: attempt.ended_at,
        outcome: attempt.outcome,
        exit_code: attempt.exit_code,
        lost: attempt.lost,
    }
}
