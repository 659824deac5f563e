//! Serves users' requests. A reply goes out only after what it reports is on disk.

use std::ops::Bound;

use sunward_domain::api::{
    ApiError, Caller, ErrorCode, Explanation, JobPage, JobStatus, ListRequest, MigrateRequest, Reclaimed,
    RegionStatus, SubmitRequest, Submitted,
};
use sunward_domain::reason::{Unfit, WhyMove};
use sunward_domain::{Duration, Job, JobId, Needs, NodeName, Owner, RegionName, topology};

use super::{JobRecord, Record, Region};

const MAX_KEY_BYTES: usize = 200;
/// Keeps a page under the NATS payload limit, and the work for one page small.
const JOBS_PER_PAGE: usize = 250;
const JOBS_SEARCHED_PER_PAGE: usize = 10_000;

#[derive(Debug)]
pub enum Request {
    Submit(Box<SubmitRequest>),
    Status(JobId),
    List(ListRequest),
    Cancel(JobId),
    Migrate(MigrateRequest),
    Explain(JobId),
    Overview,
    Reclaim(NodeName),
}

#[derive(Debug)]
pub enum Response {
    Submitted(Submitted),
    Status(Box<JobStatus>),
    Page(JobPage),
    Explanation(Box<Explanation>),
    Overview(RegionStatus),
    Reclaimed(Reclaimed),
    /// Only that region can answer.
    Ask(RegionName),
}

impl Region {
    pub(super) fn serve(&mut self, caller: &Caller, request: Request) -> Result<Response, ApiError> {
        if let Some(region) = self.better_placed(caller, &request)? {
            return Ok(Response::Ask(region));
        }
        match request {
            Request::Submit(request) => {
                self.submit(caller, *request).map(|id| Response::Submitted(Submitted { id }))
            }
            Request::Status(id) => Ok(Response::Status(self.status(&id).into())),
            Request::List(request) => self.list(caller, &request).map(Response::Page),
            Request::Cancel(id) => self.act_on(caller, &id, |region| {
                region.cancel(&id);
                Ok(())
            }),
            Request::Migrate(MigrateRequest { id, to }) => {
                self.act_on(caller, &id, |region| region.migrate(caller, &id, to))
            }
            Request::Explain(id) => Ok(Response::Explanation(self.explain(&id).into())),
            Request::Overview => Ok(Response::Overview(self.overview())),
            Request::Reclaim(node) => self.reclaim(caller, node),
        }
    }

    /// The home answers for a job; the holder moves it and knows why it waits.
    /// Another team's job looks like one that does not exist.
    fn better_placed(&self, caller: &Caller, request: &Request) -> Result<Option<RegionName>, ApiError> {
        let (id, needs_holder) = match request {
            Request::Status(id) | Request::Cancel(id) => (id, false),
            Request::Explain(id) | Request::Migrate(MigrateRequest { id, .. }) => (id, true),
            _ => return Ok(None),
        };
        if id.home != self.name && !(needs_holder && self.holds(id)) && self.peers.contains_key(&id.home) {
            return Ok(Some(id.home.clone()));
        }
        let record = self.jobs.get(id).filter(|record| caller.may_see(&record.job.owner));
        let record = record.ok_or_else(|| ErrorCode::NotFound.because(format!("there is no job {id}")))?;
        let progress = &record.job.progress;
        let is_away = progress.holder != self.name && progress.ending.is_none() && !record.is_offered;
        Ok((needs_holder && is_away).then(|| progress.holder.clone()))
    }

    fn act_on(
        &mut self,
        caller: &Caller,
        id: &JobId,
        act: impl FnOnce(&mut Self) -> Result<(), ApiError>,
    ) -> Result<Response, ApiError> {
        let owner = &self.job(id).owner;
        if !caller.may_change(owner) {
            let message = format!("{id} belongs to {}; only they or an operator may change it", owner.user);
            return Err(ErrorCode::Forbidden.because(message));
        }
        act(self)?;
        self.settle();
        Ok(Response::Status(self.status(id).into()))
    }

    fn submit(
        &mut self,
        caller: &Caller,
        SubmitRequest { key, job: spec }: SubmitRequest,
    ) -> Result<JobId, ApiError> {
        let Caller::Member(owner) = caller else {
            return Err(ErrorCode::Forbidden
                .because("an operator belongs to no team; submit with a team's client file"));
        };
        spec.check_complete().map_err(|invalid| ErrorCode::InvalidRequest.because(invalid))?;
        if let Some(id) = self.find_by_key(owner, key.as_ref())? {
            let conflict = format!("this key was used for {id}, which is a different job; use a new key");
            return if *self.job(&id).spec == spec {
                Ok(id)
            } else {
                Err(ErrorCode::KeyConflict.because(conflict))
            };
        }
        let id = JobId { home: self.name.clone(), serial: self.counters.last_job + 1 };
        let job = Job::new(id.clone(), owner.clone(), spec, &self.policy, self.now);
        self.admit(&job)?;
        self.counters.last_job = id.serial;
        self.out.records.push(Record::Counters(self.counters));
        self.out.records.push(self.demand.count_arrival(&job, &self.policy));
        self.insert_job(JobRecord { job, key, is_offered: false });
        self.changed.insert(id.clone());
        Ok(id)
    }

    fn find_by_key(&self, owner: &Owner, key: Option<&String>) -> Result<Option<JobId>, ApiError> {
        match key {
            Some(key) if !(1..=MAX_KEY_BYTES).contains(&key.len()) => {
                Err(ErrorCode::InvalidRequest
                    .because(format!("`key` must be from 1 to {MAX_KEY_BYTES} bytes")))
            }
            key => Ok(key.and_then(|key| self.keys.get(&(owner.clone(), key.clone())).cloned())),
        }
    }

    /// Refuses a job that waiting would not help.
    fn admit(&self, job: &Job) -> Result<(), ApiError> {
        let invalid = |message: String| Err(ErrorCode::InvalidRequest.because(message));
        if let Some(deadline) = job
            .terms
            .deadline
            .filter(|deadline| !(self.now..=self.now + Duration::LONGEST).contains(deadline))
        {
            return invalid(format!(
                "`deadline` {deadline} must lie in the next ten years; it is now {}",
                self.now
            ));
        }
        if let Some(problem) = job.spec.regions.iter().find_map(|name| self.topology.known_region(name).err())
        {
            return invalid(format!("`regions`: {problem}"));
        }
        let needs = job.needs(&self.policy);
        if let Err(why) = needs
            .check_jurisdiction(&self.spec().jurisdictions, |residency| Unfit::OutsideResidency { residency })
        {
            let message =
                format!("{} cannot be this job's home, as {why}; submit it to a region inside", self.name);
            return Err(ErrorCode::Unsatisfiable.because(message));
        }
        self.check_runnable(&needs, &job.id, self.topology.regions.iter(), "no cluster can ever run this job")
    }

    fn check_runnable<'a>(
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

    fn migrate(&mut self, caller: &Caller, id: &JobId, to: RegionName) -> Result<(), ApiError> {
        let target =
            self.topology.known_region(&to).map_err(|problem| ErrorCode::InvalidRequest.because(problem))?;
        let job = self.job(id);
        if job.progress.ending.is_some() || job.progress.cancelled {
            return Err(ErrorCode::Conflict.because(format!("{id} has ended or been cancelled")));
        }
        let bound_for = self.moves.get(id).map(|moving| &moving.to).filter(|to| **to != self.name);
        if bound_for.unwrap_or(&job.progress.holder) == &to {
            return Ok(());
        }
        if !self.holds(id) {
            return Err(ErrorCode::Unavailable
                .because(format!("{id} is being handed to {}; try again", job.progress.holder)));
        }
        self.check_runnable(
            &job.needs(&self.policy),
            id,
            [target].into_iter(),
            &format!("{id} cannot go to {to}"),
        )?;
        self.drop_move(id);
        self.mark(id);
        if to != self.name {
            self.begin_handoff(id, to, None, WhyMove::Asked { by: caller.user().clone() });
        }
        Ok(())
    }

    fn list(&self, caller: &Caller, request: &ListRequest) -> Result<JobPage, ApiError> {
        let after = request.cursor.as_deref().map(str::parse::<JobId>).transpose();
        let after = after.map_err(|_| {
            ErrorCode::InvalidRequest.because("`cursor` must be one that an earlier page gave")
        })?;
        let mut records =
            self.jobs.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let mut page = JobPage { jobs: Vec::new(), cursor: None };
        for (searched, (id, JobRecord { job, .. })) in records.by_ref().enumerate() {
            if id.home == self.name
                && caller.may_see(&job.owner)
                && (request.all || job.progress.ending.is_none())
            {
                page.jobs.push(self.summary(id));
            }
            if page.jobs.len() == JOBS_PER_PAGE || searched + 1 == JOBS_SEARCHED_PER_PAGE {
                page.cursor = Some(id.to_string());
                break;
            }
        }
        page.cursor.take_if(|_| records.next().is_none());
        Ok(page)
    }

    /// Takes a leased node away at once, as a spot market would.
    fn reclaim(&mut self, caller: &Caller, node: NodeName) -> Result<Response, ApiError> {
        if !matches!(caller, Caller::Operator(_)) {
            return Err(ErrorCode::Forbidden
                .because("only an operator may reclaim a node; use the operator's client file"));
        }
        if let Some(pool) = self.pools.iter().position(|pool| pool.leases.contains_key(&node)) {
            self.release_lease(pool, &node);
            return Ok(Response::Reclaimed(Reclaimed { node }));
        }
        let cluster = node
            .as_str()
            .rsplit_once('-')
            .and_then(|(cluster, _)| self.topology.cluster(&cluster.parse().ok()?));
        match cluster.filter(|(region, _)| region.name != self.name) {
            Some((region, _)) => Ok(Response::Ask(region.name.clone())),
            None => Err(ErrorCode::NotFound
                .because(format!("{node} is not a leased node; `sunward fleet` lists them"))),
        }
    }
}
