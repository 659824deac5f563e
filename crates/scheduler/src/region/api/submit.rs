//! Adds a submitted job, or the resubmission of one that has ended.

use sunward_domain::{Job, JobId, JobSpec, Owner};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, ResubmitRequest, SubmitRequest, Submitted};

use super::resubmission::Resubmission;
use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::rules::{admission, retention};
use crate::region::state::{Estimates, Jobs};

const MAX_KEY_BYTES: usize = 200;

pub struct Submitter<'a> {
    pub env: &'a Env,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub estimates: &'a mut Estimates,
}

impl Submitter<'_> {
    pub fn submit(
        &mut self,
        caller: &Caller,
        SubmitRequest { key, job: spec }: SubmitRequest,
    ) -> Result<Submitted, ApiError> {
        self.add(caller, key, spec, |_| {})
    }

    /// Only a job's owner may resubmit it, since the new job has its environment and runs as that user.
    pub fn resubmit(&mut self, caller: &Caller, request: ResubmitRequest) -> Result<Submitted, ApiError> {
        let env = self.env;
        self.jobs.load_tasks_from_disk(&request.id);
        let job = &self.jobs[&request.id];
        if *admission::owner(caller)? != job.owner {
            let message = format!("{} belongs to {}; only they may resubmit it", job.id, job.owner.user);
            return Err(ErrorCode::Forbidden.because(message));
        }
        let resubmission = Resubmission::new(&request, job, self.jobs.tasks_of(&job.id))?;
        let has_expired = |job: &Job| !retention::keeps_files(env, job);
        if has_expired(job) || (job.is_array() && self.jobs.tasks_of(&job.id).any(has_expired)) {
            let message = format!(
                "the files of {} have been purged, or have expired under the policy's `jobs.keep_files`; submit a new job",
                job.id
            );
            return Err(ErrorCode::Conflict.because(message));
        }
        self.add(caller, request.key, resubmission.spec().clone(), |job| resubmission.apply_to(job, env.now))
    }

    /// Stores a new job and its tasks, each after `prepare` has adjusted it. If the idempotency key was used
    /// before, it stores nothing and returns the earlier job's id.
    fn add(
        &mut self,
        caller: &Caller,
        key: Option<String>,
        spec: JobSpec,
        prepare: impl Fn(&mut Job),
    ) -> Result<Submitted, ApiError> {
        let owner = admission::owner(caller)?;
        if let Some(key) = &key
            && let Some(id) = self.earlier_job(owner, key, &spec)?
        {
            return Ok(Submitted { id });
        }
        let job =
            admission::admit(self.env, self.estimates, self.jobs, caller, self.out.next_job_serial(), spec)?;
        self.out.use_job_serial();
        let id = job.id.clone();
        let tasks: Vec<_> = job
            .spec
            .array
            .iter()
            .flat_map(|array| array.indices())
            .map(|index| (job.task(index), None))
            .collect();
        self.estimates.demand.count_arrival(self.env, self.out, &job, tasks.len().max(1));
        for (mut job, key) in tasks.into_iter().chain([(job, key)]) {
            prepare(&mut job);
            self.out.enqueue(&job.id);
            self.jobs.put(&self.env.policy, job, key);
        }
        Ok(Submitted { id })
    }

    /// The job that `owner` has already submitted with this idempotency key, or `None` if the key is new. It
    /// is an error if that job is a different one.
    fn earlier_job(&self, owner: &Owner, key: &str, spec: &JobSpec) -> Result<Option<JobId>, ApiError> {
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            return Err(
                ErrorCode::InvalidRequest.because(format!("`key` must be from 1 to {MAX_KEY_BYTES} bytes"))
            );
        }
        match self.jobs.with_key(owner, key) {
            Some(job) if *job.spec != *spec => Err(ErrorCode::KeyConflict.because(format!(
                "this key was used for {}, which is a different job; use a new key",
                job.id
            ))),
            job => Ok(job.map(|job| job.id)),
        }
    }
}
