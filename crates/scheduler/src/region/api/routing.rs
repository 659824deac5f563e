//! Decides whether this region answers a request, or another must.

use sunward_domain::validation::nearest;
use sunward_domain::{ClusterName, JobId, NodeName, RegionName};
use sunward_protocol::api::{
    ApiError, Caller, Drain, ErrorCode, MigrateRequest, ResubmitRequest, UpdateRequest,
};

use crate::region::env::Env;
use crate::region::interface::{Request, Response};
use crate::region::rules::phase::Phase;
use crate::region::rules::sync_acks;
use crate::region::state::{Capacity, Drains, Jobs, Leases, Ownership, Peers};

/// What a request is about, which determines the region that answers it.
enum Target<'a> {
    /// This region. `while_recovering` is whether it answers before its recovery from a backup has ended.
    Here {
        while_recovering: bool,
    },
    Region(&'a RegionName),
    /// The region that has this node, cluster or region. Only an operator may ask.
    Place(&'a NodeName),
    /// The region that rents this cluster. Only an operator may ask.
    RentedCluster(&'a ClusterName),
    /// The job's home, which has its status and takes its cancel.
    Home(&'a JobId),
    /// The job's home, which must be the region that the caller is connected to.
    OwnHome(&'a JobId),
    /// The job's holder, which runs it, moves it and knows why it waits.
    Holder(&'a JobId),
}

/// The target of each request. It has no wildcard, so that a new request does not compile until it is routed.
#[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
fn target(request: &Request) -> Target<'_> {
    let here = Target::Here { while_recovering: false };
    match request {
        Request::Status(id) | Request::Cancel(id) | Request::Purge(id) => Target::Home(id),
        Request::Resubmit(ResubmitRequest { id, .. }) => Target::OwnHome(id),
        Request::Explain(id)
        | Request::AttemptLocation(id)
        | Request::Migrate(MigrateRequest { id, .. })
        | Request::Update(UpdateRequest { id, .. }) => Target::Holder(id),
        Request::Reclaim(place)
        | Request::Drain(Drain { place, .. })
        | Request::Undrain(Drain { place, .. }) => Target::Place(place),
        Request::Price(price) => Target::RentedCluster(&price.cluster),
        Request::Forecast(region) => region.as_ref().map_or(here, Target::Region),
        Request::List(list) => {
            list.array.as_ref().map(|array| &array.home).or(list.home.as_ref()).map_or(here, Target::Region)
        }
        Request::Overview | Request::Events(_) | Request::DeclareLost(_) | Request::HasLease(_) => {
            Target::Here { while_recovering: true }
        }
        Request::Submit(_)
        | Request::Preview(_)
        | Request::Prospect(..)
        | Request::Plan { .. }
        | Request::Mode(_)
        | Request::Usage(_)
        | Request::Kept(_) => here,
    }
}

/// The job that a request is about, if any.
pub fn job_of(request: &Request) -> Option<&JobId> {
    match target(request) {
        Target::Home(id) | Target::OwnHome(id) | Target::Holder(id) => Some(id),
        Target::Here { .. } | Target::Region(_) | Target::Place(_) | Target::RentedCluster(_) => None,
    }
}

pub struct Router<'a> {
    pub env: &'a Env,
    pub jobs: &'a Jobs,
    pub capacity: &'a Capacity,
    pub leases: &'a Leases,
    pub drains: &'a Drains,
    pub peers: &'a Peers,
    pub ownership: &'a Ownership,
}

impl Router<'_> {
    /// The redirect for a request that another region must answer, or `None` if this region serves it. In
    /// that case, any job that the request names exists, and the caller may see it.
    pub fn redirect(&self, caller: &Caller, request: &Request) -> Result<Option<Response>, ApiError> {
        let target = target(request);
        match self.region_for(caller, &target) {
            Ok(region) if *region != self.env.name => Ok(Some(self.redirect_to(region, &target))),
            _ if self.ownership.is_recovering()
                && !matches!(target, Target::Here { while_recovering: true }) =>
            {
                let awaited =
                    sync_acks::awaited(self.env, self.ownership, self.peers, self.capacity).join(", ");
                let message = format!(
                    "{} has been restored from a backup, and is waiting for {awaited}",
                    self.env.name
                );
                Err(ErrorCode::Unavailable.because(message))
            }
            result => result.map(|_| None),
        }
    }

    fn redirect_to(&self, region: &RegionName, target: &Target) -> Response {
        let is_home = matches!(target, Target::Home(id) | Target::Holder(id) if id.home == *region);
        if is_home && self.ownership.is_lost(region) {
            return Response::AskAround(
                self.peers.names().filter(|peer| !self.ownership.is_lost(peer)).cloned().collect(),
            );
        }
        Response::Ask(region.clone())
    }

    fn region_for<'a>(&'a self, caller: &Caller, target: &Target<'a>) -> Result<&'a RegionName, ApiError> {
        let here = &self.env.name;
        match *target {
            Target::Here { .. } => Ok(here),
            Target::Region(region) => {
                self.env
                    .topology
                    .known_region(region)
                    .map_err(|problem| ErrorCode::NotFound.because(problem))?;
                Ok(region)
            }
            Target::Place(place) => {
                caller.check_operator()?;
                let unknown = || {
                    ErrorCode::NotFound.because(format!("{here} knows no node, cluster or region {place}"))
                };
                self.region_with(place).ok_or_else(unknown)
            }
            Target::RentedCluster(cluster) => {
                caller.check_operator().and_then(|()| self.region_renting(cluster))
            }
            Target::OwnHome(id) if id.home != *here => Err(ErrorCode::Forbidden.because(format!(
                "{id} was submitted to {0}; resubmit it with a client file of {0}",
                id.home
            ))),
            Target::Home(id) | Target::OwnHome(id) => self.region_for_job(caller, id, false),
            Target::Holder(id) => self.region_for_job(caller, id, true),
        }
    }

    /// The next region to ask about a job. Its holder also answers for a home that is lost. Another team's
    /// job looks like one that does not exist.
    fn region_for_job<'a>(
        &'a self,
        caller: &Caller,
        id: &'a JobId,
        needs_holder: bool,
    ) -> Result<&'a RegionName, ApiError> {
        let answers_as_holder = self.jobs.holds(id) && (needs_holder || self.ownership.is_lost(&id.home));
        if self.env.is_peer(&id.home) && !answers_as_holder {
            return Ok(&id.home);
        }
        let job = self.jobs.get(id).filter(|job| caller.may_see(&job.owner));
        let job = job.ok_or_else(|| ErrorCode::NotFound.because(format!("there is no job {id}")))?;
        let is_away = Phase::of(self.env, self.jobs, id) == Phase::Remote && job.progress.ending.is_none();
        Ok(if needs_holder && is_away { &job.progress.holder } else { &self.env.name })
    }

    /// The region that has a node, cluster or region of this name. Another region's node is recognised only
    /// if its name is its cluster's name, a hyphen and a suffix.
    fn region_with(&self, place: &NodeName) -> Option<&RegionName> {
        let Env { name: here, topology, .. } = self.env;
        let is_node_of = |cluster| {
            self.capacity.node_state(cluster, place).is_some() || self.leases[cluster].contains(place)
        };
        if self.drains.contains(place) || self.env.clusters().any(is_node_of) {
            return Some(here);
        }
        let with_cluster = |name: &str| {
            topology
                .clusters()
                .find(|(_, cluster)| cluster.name.as_str() == name)
                .map(|(region, _)| &region.name)
        };
        let with_node = || with_cluster(place.as_str().rsplit_once('-')?.0).filter(|region| *region != here);
        let mut regions = topology.regions.iter().map(|region| &region.name);
        regions
            .find(|region| region.as_str() == place.as_str())
            .or_else(|| with_cluster(place.as_str()))
            .or_else(with_node)
    }

    fn region_renting(&self, name: &ClusterName) -> Result<&RegionName, ApiError> {
        let rented = || self.env.topology.clusters().filter(|(_, cluster)| cluster.purchase.is_rented());
        rented().find(|(_, cluster)| cluster.name == *name).map(|(region, _)| &region.name).ok_or_else(|| {
            let near = nearest(name.as_str(), rented().map(|(_, cluster)| cluster.name.as_str()));
            let hint = near.map(|near| format!("; the nearest name is {near}")).unwrap_or_default();
            ErrorCode::NotFound.because(format!("there is no rented cluster {name}{hint}"))
        })
    }
}
