//! Serves users' requests. A reply goes out only after what it reports is on disk.

use std::collections::BTreeMap;

use sunward_domain::policy::PlannerMode;
use sunward_domain::{
    AttemptId, JobId, JobSpec, JobState, NodeName, RegionName, SchedulingRequest, SecretName,
};
use sunward_protocol::api::{
    AccessPolicy, ApiError, Caller, ClusterStatus, Drain, ErrorCode, EventPage, Explanation, JobPage,
    JobStatus, ListRequest, MigrateRequest, PriceRequest, Prospect, Reclaimed, RegionForecast, RegionPlan,
    RegionStatus, ResubmitRequest, SubmitRequest, Submitted, UpdateRequest, UsagePage, UsageRequest,
};

use super::views::cluster_status;
use super::{Kept, KeptRequest, Region};

#[derive(Debug)]
pub enum Request {
    Submit(Box<SubmitRequest>),
    Resubmit(ResubmitRequest),
    Status(JobId),
    List(ListRequest),
    Cancel(JobId),
    Migrate(MigrateRequest),
    Explain(JobId),
    Update(UpdateRequest),
    /// Checks a job as a submit would, and stores nothing.
    Preview(Box<JobSpec>),
    /// How this region looks for a job of any home.
    Prospect(JobId, Box<SchedulingRequest>),
    Drain(Drain),
    Undrain(Drain),
    Overview,
    /// Of that region, or of this one.
    Forecast(Option<RegionName>),
    Reclaim(NodeName),
    Price(PriceRequest),
    Plan {
        with_hours: bool,
    },
    Mode(PlannerMode),
    /// This region's, from that number on.
    Events(Option<u64>),
    /// This region's part.
    Usage(UsageRequest),
    /// Only a job's owner is told.
    AttemptLocation(JobId),
    Kept(KeptRequest),
    DeclareLost(RegionName),
}

impl Request {
    fn job(&self) -> Option<&JobId> {
        match self {
            Self::Status(id) | Self::Cancel(id) | Self::Explain(id) | Self::AttemptLocation(id) => Some(id),
            Self::Resubmit(ResubmitRequest { id, .. }) => Some(id),
            Self::Migrate(MigrateRequest { id, .. }) | Self::Update(UpdateRequest { id, .. }) => Some(id),
            _ => None,
        }
    }
}

/// Where a job runs now, and what it may have there.
#[derive(Debug)]
pub struct AttemptLocation {
    pub attempt: AttemptId,
    /// By rank.
    pub nodes: Vec<NodeName>,
    /// By variable. Those that its team may no longer have are left out.
    pub secrets: BTreeMap<String, SecretName>,
}

#[derive(Debug)]
pub enum Response {
    Submitted(Submitted),
    Status(Box<JobStatus>),
    Page(JobPage),
    /// With the bid to ask each region about, if the job waits for room.
    Explanation(Box<Explanation>, Option<Box<SchedulingRequest>>),
    Admissible(JobId, Box<SchedulingRequest>),
    Prospect(Prospect),
    Drain(Drain),
    Overview(RegionStatus),
    Forecast(Box<RegionForecast>),
    Reclaimed(Reclaimed),
    Cluster(ClusterStatus),
    Plan(RegionPlan),
    Events(EventPage),
    Usage(UsagePage),
    AttemptLocation(AttemptLocation),
    Kept(Kept),
    /// Only that region can answer.
    Ask(RegionName),
    /// The job's home is lost. One of these may hold it.
    AskAround(Vec<RegionName>),
}

impl Region {
    pub(super) fn serve(&mut self, caller: &Caller, request: Request) -> Result<Response, ApiError> {
        match self.better_placed(caller, &request) {
            Ok(Some(region))
                if self.is_lost(&region) && request.job().is_some_and(|id| id.home == region) =>
            {
                return Ok(Response::AskAround(
                    self.peers.keys().filter(|peer| !self.is_lost(peer)).cloned().collect(),
                ));
            }
            Ok(Some(region)) => return Ok(Response::Ask(region)),
            _ if self.is_recovering()
                && !matches!(request, Request::Overview | Request::Events(_) | Request::DeclareLost(_)) =>
            {
                let awaited = self.awaited().join(", ");
                return Err(ErrorCode::Unavailable.because(format!(
                    "{} has been restored, and has yet to hear from {awaited}",
                    self.name
                )));
            }
            placed => drop(placed?),
        }
        match request {
            Request::Submit(request) => {
                self.submit(caller, *request).map(|id| Response::Submitted(Submitted { id }))
            }
            Request::Resubmit(request) => {
                self.resubmit(caller, request).map(|id| Response::Submitted(Submitted { id }))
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
            Request::Explain(id) => Ok(Response::Explanation(self.explain(&id).into(), self.open_bid(&id))),
            Request::Update(update) => {
                self.act_on(caller, &update.id, |region| region.update(caller, &update))
            }
            Request::Preview(spec) => self.admit(caller, *spec).map(|job| {
                Response::Admissible(job.id.clone(), self.queue_terms(&job, self.now).request.into())
            }),
            Request::Prospect(id, request) => Ok(Response::Prospect(self.prospect(&id, &request))),
            Request::Drain(drain) => self.set_drain(drain.clone(), true).map(|()| Response::Drain(drain)),
            Request::Undrain(drain) => self.set_drain(drain.clone(), false).map(|()| Response::Drain(drain)),
            Request::Overview => Ok(Response::Overview(self.overview(caller))),
            Request::Forecast(_) => Ok(Response::Forecast(self.live_forecast().into())),
            Request::Reclaim(node) => self.reclaim(node),
            Request::Price(quote) => {
                self.set_price(caller, quote).map(|pool| Response::Cluster(cluster_status(&self.pools[pool])))
            }
            Request::Plan { with_hours } => Ok(Response::Plan(self.plan_status(caller, with_hours))),
            Request::Mode(mode) => {
                caller.check_operator()?;
                self.set_planner_mode(caller, mode);
                Ok(Response::Plan(self.plan_status(caller, false)))
            }
            Request::Events(from) => Ok(Response::Events(self.events_from(caller, from))),
            Request::Usage(request) => self.usage(caller, &request).map(Response::Usage),
            Request::AttemptLocation(id) => self.whereabouts(caller, &id).map(Response::AttemptLocation),
            Request::Kept(request) => caller.check_operator().map(|()| Response::Kept(self.kept(request))),
            Request::DeclareLost(region) => {
                self.declare_lost(caller, region).map(|()| Response::Overview(self.overview(caller)))
            }
        }
    }

    /// The home answers for a job; the holder moves it and knows why it waits.
    /// Another team's job looks like one that does not exist.
    fn better_placed(&self, caller: &Caller, request: &Request) -> Result<Option<RegionName>, ApiError> {
        match request {
            Request::Reclaim(place)
            | Request::Drain(Drain { place, .. })
            | Request::Undrain(Drain { place, .. }) => {
                return self.keeper_of(caller, place);
            }
            // A job is started at its home or not at all.
            Request::Resubmit(ResubmitRequest { id, .. }) if id.home != self.name => {
                let message =
                    format!("{id} was submitted to {0}; resubmit it with a client file of {0}", id.home);
                return Err(ErrorCode::Forbidden.because(message));
            }
            Request::Price(quote) => {
                caller.check_operator()?;
                return Ok(Some(self.region_that_rents(&quote.cluster)?)
                    .filter(|region| **region != self.name)
                    .cloned());
            }
            Request::Forecast(Some(region))
            | Request::List(ListRequest { array: Some(JobId { home: region, .. }), .. })
            | Request::List(ListRequest { home: Some(region), array: None, .. })
                if *region != self.name =>
            {
                let known = self.topology.known_region(region);
                return known
                    .map(|_| Some(region.clone()))
                    .map_err(|problem| ErrorCode::NotFound.because(problem));
            }
            _ => {}
        }
        let Some(id) = request.job() else { return Ok(None) };
        let needs_holder = !matches!(request, Request::Status(_) | Request::Cancel(_) | Request::Resubmit(_));
        if id.home != self.name
            && !((needs_holder || self.is_lost(&id.home)) && self.holds(id))
            && self.peers.contains_key(&id.home)
        {
            return Ok(Some(id.home.clone()));
        }
        let record = self.jobs.get(id).filter(|record| caller.may_see(&record.job.owner));
        let record = record.ok_or_else(|| ErrorCode::NotFound.because(format!("there is no job {id}")))?;
        let progress = &record.job.progress;
        let is_away = progress.holder != self.name && progress.ending.is_none() && !record.is_offered;
        Ok((needs_holder && is_away).then(|| progress.holder.clone()))
    }

    fn keeper_of(&self, caller: &Caller, place: &NodeName) -> Result<Option<RegionName>, ApiError> {
        caller.check_operator()?;
        let unknown =
            || ErrorCode::NotFound.because(format!("{} knows no node, cluster or region {place}", self.name));
        self.region_of(place).ok_or_else(unknown).map(|region| (*region != self.name).then(|| region.clone()))
    }

    fn act_on(
        &mut self,
        caller: &Caller,
        id: &JobId,
        act: impl FnOnce(&mut Self) -> Result<(), ApiError>,
    ) -> Result<Response, ApiError> {
        let owner = &self.job(id).owner;
        if !self.policy.oversees(caller, owner) {
            let message = format!(
                "{id} belongs to {}; only they, an admin of the team or an operator may change it",
                owner.user
            );
            return Err(ErrorCode::Forbidden.because(message));
        }
        act(self)?;
        self.settle();
        Ok(Response::Status(self.status(id).into()))
    }

    fn whereabouts(&self, caller: &Caller, id: &JobId) -> Result<AttemptLocation, ApiError> {
        let job = self.job(id);
        if !matches!(caller, Caller::Member(member) if *member == job.owner) {
            return Err(ErrorCode::Forbidden
                .because(format!("{id} belongs to {}; only they may enter it", job.owner.user)));
        }
        let placement =
            job.progress.live().and_then(|attempt| attempt.placement.as_ref()).filter(|_| self.holds(id));
        let idle =
            || ErrorCode::Conflict.because(format!("{id} is not running: {}", self.summary(id).reason));
        let (attempt, placement) = job.live_attempt_id().zip(placement).ok_or_else(idle)?;
        let mut secrets = job.spec.secrets.clone();
        secrets.retain(|_, name| {
            self.topology.secret(name).is_some_and(|secret| secret.teams.contains(&job.owner.team))
        });
        Ok(AttemptLocation {
            attempt,
            nodes: placement.slots.iter().map(|slot| slot.node.clone()).collect(),
            secrets,
        })
    }

    /// Takes a leased node away at once, as a spot market would.
    fn reclaim(&mut self, node: NodeName) -> Result<Response, ApiError> {
        let pool = self.pools.iter().position(|pool| pool.leases.contains_key(&node));
        let unleased = || {
            ErrorCode::NotFound.because(format!("{node} is not a leased node; `sunward fleet` lists them"))
        };
        let pool = pool.ok_or_else(unleased)?;
        if self.pools[pool].leases[&node].is_wanted {
            self.count_reclaim(pool);
        }
        self.release_lease(pool, &node);
        Ok(Response::Reclaimed(Reclaimed { node }))
    }

    /// The job's bid, if it is waiting for room.
    fn open_bid(&self, id: &JobId) -> Option<Box<SchedulingRequest>> {
        let job = self.job(id);
        let waits = self.holds(id)
            && job.progress.state() == JobState::Pending
            && !job.is_array()
            && self.gate(job).is_none();
        waits.then(|| self.queue_terms(job, self.now).request.into())
    }
}
