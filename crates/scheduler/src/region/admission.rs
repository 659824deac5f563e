//! Takes a job in, or refuses it with the reason and the nearest thing that would do.

use sunward_domain::reason::Unfit;
use sunward_domain::validation::nearest;
use sunward_domain::{
    Duration, GpuRequest, Gpus, Job, JobId, JobSpec, Needs, Owner, SchedulingRequest, SecretName, Timestamp,
    topology,
};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, ResubmitRequest, SubmitRequest};

use super::resubmission::Resubmission;
use super::{JobRecord, Record, Region};

const MAX_KEY_BYTES: usize = 200;
/// Each task is stored with its own copy of the job.
const MAX_ARRAY_BYTES: usize = 256 << 20;

fn invalid<T>(message: impl std::fmt::Display) -> Result<T, ApiError> {
    Err(ErrorCode::InvalidRequest.because(message))
}

impl Region {
    pub(super) fn submit(
        &mut self,
        caller: &Caller,
        SubmitRequest { key, job: spec }: SubmitRequest,
    ) -> Result<JobId, ApiError> {
        self.enter(caller, key, spec, |_| {})
    }

    /// Only a job's owner may, since the new job has its variables and runs as them.
    pub(super) fn resubmit(&mut self, caller: &Caller, request: ResubmitRequest) -> Result<JobId, ApiError> {
        let job = self.job(&request.id);
        if *member(caller)? != job.owner {
            let message = format!("{} belongs to {}; only they may resubmit it", job.id, job.owner.user);
            return Err(ErrorCode::Forbidden.because(message));
        }
        let resubmission = Resubmission::new(&request, job, self.tasks_of(&job.id))?;
        if !self.keeps_files(job)
            || (job.is_array() && self.tasks_of(&job.id).any(|task| !self.keeps_files(task)))
        {
            let message =
                format!("the files of {} are past the policy's `jobs.keep_files`; submit it anew", job.id);
            return Err(ErrorCode::Conflict.because(message));
        }
        let now = self.now;
        self.enter(caller, request.key, resubmission.spec.clone(), |job| resubmission.hand_on(job, now))
    }

    /// Stores a new job with its tasks. `prepare` is given each of them first.
    fn enter(
        &mut self,
        caller: &Caller,
        key: Option<String>,
        spec: JobSpec,
        prepare: impl Fn(&mut Job),
    ) -> Result<JobId, ApiError> {
        if let Some(id) = self.find_by_key(member(caller)?, key.as_ref())? {
            let conflict = format!("this key was used for {id}, which is a different job; use a new key");
            return if *self.job(&id).spec == spec {
                Ok(id)
            } else {
                Err(ErrorCode::KeyConflict.because(conflict))
            };
        }
        let job = self.admit(caller, spec)?;
        let id = job.id.clone();
        self.counters.last_job = id.serial;
        self.out.records.push(Record::Counters(self.counters));
        let indices = job.spec.array.iter().flat_map(|array| array.indices());
        let tasks: Vec<_> = indices.map(|index| JobRecord::new(job.task(index), None)).collect();
        self.out.records.push(self.demand.count_arrival(&job, tasks.len().max(1)));
        for mut record in tasks.into_iter().chain([JobRecord::new(job, key)]) {
            prepare(&mut record.job);
            self.changed.insert(record.job.id.clone());
            self.enrol(record);
        }
        Ok(id)
    }

    fn find_by_key(&self, owner: &Owner, key: Option<&String>) -> Result<Option<JobId>, ApiError> {
        match key {
            Some(key) if !(1..=MAX_KEY_BYTES).contains(&key.len()) => {
                invalid(format!("`key` must be from 1 to {MAX_KEY_BYTES} bytes"))
            }
            key => Ok(key.and_then(|key| self.job_with_key(owner, key))),
        }
    }

    /// The job as it would be stored. Nothing changes yet.
    pub(super) fn admit(&self, caller: &Caller, spec: JobSpec) -> Result<Job, ApiError> {
        spec.check_complete().or_else(invalid)?;
        let id = JobId { home: self.name.clone(), serial: self.counters.last_job + 1, task: None };
        let job = Job::new(id, member(caller)?.clone(), spec, &self.policy, self.now);
        job.terms.deadline.map_or(Ok(()), |deadline| self.check_ahead("deadline", deadline))?;
        job.progress.not_before.map_or(Ok(()), |time| self.check_ahead("start_after", time.max(self.now)))?;
        self.check_names(&job)?;
        self.check_quotas(&job)?;
        let needs = job.needs(&self.policy);
        if let Err(why) = needs
            .check_jurisdiction(&self.spec().jurisdictions, |residency| Unfit::OutsideResidency { residency })
        {
            let message =
                format!("{} cannot be this job's home, as {why}; submit it to a region inside", self.name);
            return Err(ErrorCode::Unsatisfiable.because(message));
        }
        self.check_runnable(
            &needs,
            &job.id,
            self.topology.regions.iter(),
            "no cluster can ever run this job",
        )
        .map_err(|mut error| {
            error.message.extend(
                self.nearest_runnable(&needs)
                    .map(|nearest| format!("\nThe nearest that could run: {nearest}")),
            );
            error
        })?;
        let request = self.queue_terms(&job, self.now).request;
        self.check_borrowing(&job).and_then(|()| self.check_maintenance(&request)).map(|()| job)
    }

    pub(super) fn check_ahead(&self, field: &str, time: Timestamp) -> Result<(), ApiError> {
        match (self.now..=self.now + Duration::LONGEST).contains(&time) {
            true => Ok(()),
            false => {
                invalid(format!("`{field}` {time} must lie in the next ten years; it is now {}", self.now))
            }
        }
    }

    fn check_names(&self, job: &Job) -> Result<(), ApiError> {
        if let Some(problem) = job.spec.regions.iter().find_map(|name| self.topology.known_region(name).err())
        {
            return invalid(format!("`regions`: {problem}"));
        }
        if let Some(name) = job.spec.datasets.iter().find(|name| self.topology.dataset(name).is_none()) {
            let hint =
                hint(name.as_str(), self.topology.datasets.iter().map(|dataset| dataset.name.as_str()));
            return invalid(format!("`datasets`: there is no dataset {name}; {hint}"));
        }
        let team = &job.owner.team;
        let secrets = || {
            self.topology
                .secrets
                .iter()
                .filter(|secret| secret.teams.contains(team))
                .map(|secret| &secret.name)
        };
        if let Some(name) = job.spec.secrets.values().find(|name| !secrets().any(|known| known == *name)) {
            let hint = hint(name.as_str(), secrets().map(SecretName::as_str));
            return invalid(format!("`secrets`: team {team} has no secret {name}; {hint}"));
        }
        let projects: Vec<_> = self.policy.team(team).iter().flat_map(|team| team.projects.keys()).collect();
        if let Some(project) = job.spec.project.as_ref().filter(|project| !projects.contains(project)) {
            let near = nearest(project.as_str(), projects.iter().map(|known| known.as_str()));
            let hint =
                near.map_or("the policy gives it none".into(), |near| format!("the nearest is {near}"));
            return invalid(format!("`project`: team {team} has no project {project}; {hint}"));
        }
        let is_known = |id: &JobId| {
            self.peers.contains_key(&id.home)
                || self.jobs.get(id).is_some_and(|other| other.job.owner.team == *team)
        };
        match job.spec.after.iter().find(|after| !is_known(&after.job)) {
            Some(after) => {
                Err(ErrorCode::NotFound.because(format!("`after`: there is no job {}", after.job)))
            }
            None => Ok(()),
        }
    }

    fn check_quotas(&self, job: &Job) -> Result<(), ApiError> {
        let (name, asked) = (&job.owner.team, job.shape().total_gpus());
        let tasks = job.spec.array.as_ref().map_or(1, |array| array.indices().len());
        if tasks * job.spec.size_bound() > MAX_ARRAY_BYTES {
            return invalid(
                "`array` has too many tasks for so long a `command` and `env`; put long text in the workdir",
            );
        }
        let team = self.policy.team(name);
        let limits =
            [(team.and_then(|team| team.limit), "team"), (self.policy.class(job.spec.class).limit, "class")];
        if let Some((limit, holder)) = limits
            .into_iter()
            .find_map(|(limit, holder)| Some((limit.filter(|limit| *limit < asked)?, holder)))
        {
            return Err(ErrorCode::Unsatisfiable.because(format!(
                "the job asks for {asked} GPUs, and its {holder} may use at most {limit}"
            )));
        }
        match team.map(|team| (self.census.unfinished(name), team.max_queued)).filter(|(has, most)| has + tasks > *most) {
            Some((has, most)) => Err(ErrorCode::QueueFull.because(format!(
                "team {name} has {has} unfinished jobs in {} and may have {most}, so {tasks} more do not fit; try again when some have ended",
                self.name
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn check_runnable<'a>(
        &self,
        needs: &Needs,
        id: &JobId,
        regions: impl Iterator<Item = &'a topology::Region>,
        refusal: &str,
    ) -> Result<(), ApiError> {
        let mut reasons = Vec::new();
        for region in regions {
            let obstacles = needs.obstacles(&self.topology, &id.home, region);
            if obstacles.is_empty() {
                return Ok(());
            }
            reasons.extend(obstacles.into_iter().map(|(place, why)| format!("\n  {place}: {why}")));
        }
        reasons.truncate(20);
        Err(ErrorCode::Unsatisfiable.because(format!("{refusal}:{}", reasons.concat())))
    }

    fn clusters_allowed<'a>(
        &'a self,
        needs: &'a Needs,
    ) -> impl Iterator<Item = (&'a topology::Region, &'a topology::Cluster)> {
        self.topology
            .clusters()
            .filter(|(region, _)| needs.check_region(&self.topology, &self.name, region).is_ok())
    }

    /// The flags that would fit the job to some cluster, keeping as many of its GPUs as can be.
    fn nearest_runnable(&self, needs: &Needs) -> Option<String> {
        let fitted = self
            .clusters_allowed(needs)
            .filter(|(_, cluster)| cluster.gpus_per_node > 0)
            .filter_map(|(_, cluster)| {
                let (mut fitted, asked) = (needs.clone(), needs.shape);
                fitted.gpu_model = needs.gpu_model.as_ref().map(|_| cluster.gpu_model.to_lowercase());
                let shape = &mut fitted.shape;
                shape.gpus = asked.gpus.min(Gpus::whole(cluster.gpus_per_node.into()));
                let nodes =
                    asked.total_gpus().milli().div_ceil(shape.gpus.milli().max(1)).max(asked.nodes.into());
                shape.nodes = nodes.min(cluster.nodes.clamp(1, 1024).into()) as u16;
                shape.cpus = asked.cpus.min(cluster.cpus_per_node.unwrap_or(asked.cpus));
                shape.memory = asked.memory.min(cluster.memory_per_node.unwrap_or(asked.memory));
                fitted
                    .check_cluster(cluster)
                    .ok()
                    .map(|()| (flags_between(needs, &fitted), fitted.shape.total_gpus(), cluster))
            });
        let (flags, _, cluster) =
            fitted.min_by_key(|(flags, gpus, _)| (std::cmp::Reverse(*gpus), flags.len()))?;
        Some(format!("{} in {}", flags.join(" "), cluster.name))
    }

    /// Whether the job could only ever run on GPUs that are guaranteed to others.
    pub(super) fn must_borrow(&self, job: &Job) -> bool {
        let needs = job.needs(&self.policy);
        let is_promised = |(region, cluster): (&topology::Region, &topology::Cluster)| {
            let others = self.policy.guaranteed_to_others(&region.name, &job.owner.team, job.spec.class);
            cluster.is_shared_out()
                && [needs.shape.total_gpus(), others].into_iter().sum::<Gpus>() > region.paid_gpus()
        };
        let clusters = self.topology.clusters();
        let allowed =
            clusters.filter(|(region, _)| needs.check_region(&self.topology, &job.id.home, region).is_ok());
        allowed.filter(|(_, cluster)| needs.check_cluster(cluster).is_ok()).all(is_promised)
    }

    fn check_borrowing(&self, job: &Job) -> Result<(), ApiError> {
        let asked = job.shape().total_gpus();
        match !self.is_preemptible(job) && self.must_borrow(job) {
            true => Err(ErrorCode::Unsatisfiable.because(format!(
                "the job's {asked} GPUs would have to be borrowed from others' guarantees, which only a preemptible job may do; \
                 ask for fewer, or submit it as resumable training"
            ))),
            false => Ok(()),
        }
    }

    /// A job that cannot be stopped needs a gap between maintenance windows as long as its limit.
    pub(super) fn check_maintenance(&self, request: &SchedulingRequest) -> Result<(), ApiError> {
        let gap = |(region, cluster): (&topology::Region, &topology::Cluster)| {
            let windows = self
                .policy
                .maintenance
                .iter()
                .filter(|window| window.node.is_none() && window.covers(&region.name, &cluster.name));
            windows.map(|window| window.longest_gap(region.timezone, self.now)).min()
        };
        let gaps = self
            .clusters_allowed(&request.needs)
            .filter(|(_, cluster)| request.needs.check_cluster(cluster).is_ok())
            .map(gap);
        match gaps.collect::<Option<Vec<_>>>().and_then(|gaps| gaps.into_iter().max()).filter(|gap| *gap <= request.least_run) {
            Some(gap) => Err(ErrorCode::Unsatisfiable.because(format!(
                "maintenance windows are at most {gap} apart, and the job needs {} with its grace; shorten `time`, or make it `resumable`",
                request.least_run
            ))),
            None => Ok(()),
        }
    }
}

fn hint<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> String {
    nearest(unknown, known)
        .map_or("an operator adds it to the topology".into(), |near| format!("the nearest name is {near}"))
}

fn member(caller: &Caller) -> Result<&Owner, ApiError> {
    match caller {
        Caller::Member(owner) => Ok(owner),
        Caller::Operator(_) => {
            Err(ErrorCode::Forbidden
                .because("an operator belongs to no team; submit with a team's client file"))
        }
    }
}

fn flags_between(asked: &Needs, fitted: &Needs) -> Vec<String> {
    let flags = |needs: &Needs| {
        let (shape, gpus) =
            (needs.shape, GpuRequest { amount: needs.shape.gpus, model: needs.gpu_model.clone() });
        [
            format!("--gpus {gpus}"),
            format!("--nodes {}", shape.nodes),
            format!("--cpus {}", shape.cpus),
            format!("--memory {}", shape.memory),
        ]
    };
    flags(fitted).into_iter().zip(flags(asked)).filter(|(new, old)| new != old).map(|(new, _)| new).collect()
}
