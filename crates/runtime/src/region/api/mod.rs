//! The region's public API.
//!
//! [`endpoint`] receives a request from NATS. [`Api`] routes the request by its verb to the region's state
//! machine, to another region, or to the part of this module that serves it, and then audits it.
//!
//! Every match that routes, authorises or audits lists all of its variants, so a new verb does not compile
//! until each match handles it. Two Clippy lints on those functions forbid a catch-all arm.

pub(super) mod audit;
mod chunks;
pub(super) mod endpoint;
mod exec;
mod fan_out;
mod forward;
mod limits;
mod logs;
mod request;

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sunward_domain::{JobId, JobSpec, Policy, RegionName, Topology};
use sunward_protocol::api::{
    ApiError, BackupRequest, Caller, ErrorCode, ExecRequest, FleetRequest, GetChunkRequest, JobRequest,
    JobStatus, LogsRequest, LostRequest, ModeRequest, Preview, ReclaimRequest, RegionRequest, RegionStatus,
    SubmitRequest, Verb,
};
use sunward_scheduler::region::{Request, Response};
use tokio::sync::watch;

pub(super) use self::audit::AuditLog;
use self::chunks::ChunkService;
use self::exec::ExecProxy;
use self::fan_out::{Answers, EventCursor, FanOut};
use self::forward::Forwarder;
use self::logs::LogService;
pub(super) use self::request::ApiRequest;
use super::backup::BackupService;
use super::handle::RegionHandle;
use super::storage::store::RegionStore;
use crate::relay::{Relay, from_json, to_json};

/// The number of a submitted job's dependencies, from the first, that may be looked up in other regions.
const MAX_DEPENDENCY_LOOKUPS: usize = 100;

/// The router of API requests.
pub(super) struct Api {
    region: RegionHandle,
    topology: Arc<Topology>,
    policies: watch::Receiver<Arc<Policy>>,
    audit: AuditLog,
    backups: Rc<BackupService>,
    chunks: ChunkService,
    exec: ExecProxy,
    fan_out: FanOut,
    forwarder: Forwarder,
    logs: LogService,
}

impl Api {
    pub fn new(
        region: RegionHandle,
        topology: Arc<Topology>,
        policies: watch::Receiver<Arc<Policy>>,
        store: RegionStore,
        relay: Relay,
        audit: AuditLog,
        backups: Rc<BackupService>,
    ) -> Self {
        Self {
            chunks: ChunkService::new(region.name().clone(), store.clone(), relay.clone()),
            exec: ExecProxy::new(region.name().clone(), relay.clone()),
            fan_out: FanOut::new(region.clone(), topology.clone(), relay.clone()),
            forwarder: Forwarder::new(relay.clone()),
            logs: LogService::new(region.clone(), store, relay),
            region,
            topology,
            policies,
            audit,
            backups,
        }
    }

    /// Serves a request from a client or from another region, and audits it.
    pub async fn handle(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        let reply = self.route(request).await;
        self.audit.record(&request.caller, request.verb, &request.body, &reply).await;
        reply
    }

    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    async fn route(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        if request.verb != Verb::PutChunk {
            limits::check_shape(request.json())?;
        }
        let caller = &request.caller;
        let job_id = || request.parse().map(|JobRequest { id }| id);
        let ask = |query| self.ask(request, query);
        match request.verb {
            Verb::Submit => self.submit(request).await,
            Verb::Resubmit => ask(Request::Resubmit(request.parse()?)).await,
            Verb::Preview => ask(Request::Preview(request.parse::<SubmitRequest>()?.job.into())).await,
            Verb::Status => ask(Request::Status(job_id()?)).await,
            Verb::List => ask(Request::List(request.parse()?)).await,
            Verb::Logs => self.read_logs(caller, request.parse()?).await,
            Verb::Cancel => ask(Request::Cancel(job_id()?)).await,
            Verb::Purge => ask(Request::Purge(job_id()?)).await,
            Verb::Migrate => ask(Request::Migrate(request.parse()?)).await,
            Verb::Update => ask(Request::Update(request.parse()?)).await,
            Verb::Explain => ask(Request::Explain(job_id()?)).await,
            Verb::Exec => ask(Request::AttemptLocation(request.parse::<ExecRequest>()?.id)).await,
            Verb::Fleet => self.fleet_status(request).await,
            Verb::Drain => ask(Request::Drain(request.parse()?)).await,
            Verb::Undrain => ask(Request::Undrain(request.parse()?)).await,
            Verb::Forecast => ask(Request::Forecast(request.parse::<RegionRequest>()?.region)).await,
            Verb::Lost => self.declare_lost(request).await,
            Verb::Backup => self.backup(request).await,
            Verb::Reclaim => ask(Request::Reclaim(request.parse::<ReclaimRequest>()?.node)).await,
            Verb::Price => ask(Request::Price(request.parse()?)).await,
            Verb::Plan => self.plan_status(request).await,
            Verb::Mode => self.set_planner_mode(request).await,
            Verb::Events => self.events(request).await,
            Verb::Audit => {
                Ok(to_json(&self.audit.read(caller, &self.policies.borrow(), request.parse()?)?))
            }
            Verb::Usage => self.usage(request).await,
            Verb::MissingChunks => {
                Ok(to_json(&self.chunks.missing(request.team()?, request.parse()?).await?))
            }
            Verb::PutChunk => self.put_chunk(request).await,
            Verb::GetChunk => self.get_chunk(caller, request.parse()?).await,
        }
    }

    /// Sends `query` to the region's state machine, and turns the response into the reply to `request`.
    /// Some responses need a further step first, such as forwarding `request` to another region.
    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    async fn ask(&self, request: &ApiRequest, query: Request) -> Result<Bytes, ApiError> {
        let caller = &request.caller;
        Ok(match self.region.ask(caller, query).await? {
            Response::Submitted(reply) => to_json(&reply),
            Response::Status(reply) => to_json(&reply),
            Response::Page(reply) => to_json(&reply),
            Response::Prospect(reply) => to_json(&reply),
            Response::Drain(reply) => to_json(&reply),
            Response::Overview(reply) => {
                to_json(&RegionStatus { store: Some(self.chunks.status()), ..reply })
            }
            Response::Forecast(reply) => to_json(&reply),
            Response::Reclaimed(reply) => to_json(&reply),
            Response::Cluster(reply) => to_json(&reply),
            Response::Plan(reply) => to_json(&reply),
            Response::Events(reply) => to_json(&reply),
            Response::Usage(reply) => to_json(&reply),
            Response::Kept(reply) => to_json(&reply),
            Response::HasLease(reply) => to_json(&reply),
            Response::Explanation(mut reply, needs) => {
                if let Some(needs) = needs {
                    reply.regions = self.fan_out.prospects(caller, &reply.summary.id, &needs).await;
                }
                to_json(&reply)
            }
            Response::Admissible(id, needs) => {
                to_json(&Preview { regions: self.fan_out.prospects(caller, &id, &needs).await })
            }
            Response::AttemptLocation(location) => {
                to_json(&self.exec.step(location, request.parse()?).await?)
            }
            Response::Ask(region) => self.forwarder.forward(&region, request).await?,
            Response::AskAround(regions) => self.forwarder.forward_to_holder(&regions, request).await?,
        })
    }

    /// Serves a request to which every region contributes a part. `query` asks for this region's part.
    /// The region that the client called merges the parts, and every other region returns only its own.
    async fn ask_every_region<Part: DeserializeOwned, Merged: Serialize>(
        &self,
        request: &ApiRequest,
        query: Request,
        merge: impl FnOnce(Answers<Part>) -> Merged,
    ) -> Result<Bytes, ApiError> {
        let own_part = self.ask(request, query);
        if request.is_forwarded() {
            return own_part.await;
        }
        Ok(to_json(&merge(self.fan_out.gather(request, own_part).await)))
    }

    /// Returns a job's status from whichever region has it. It fails unless the caller may see the job.
    async fn job_status(&self, caller: &Caller, id: JobId) -> Result<JobStatus, ApiError> {
        let request = ApiRequest::new(caller.clone(), Verb::Status, to_json(&JobRequest { id: id.clone() }));
        from_json(&self.ask(&request, Request::Status(id)).await?)
    }

    /// Submits a job, provided that the files and the jobs that it names exist.
    async fn submit(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        let submission: SubmitRequest = request.parse()?;
        self.check_remote_dependencies(&request.caller, &submission.job).await?;
        if let Some(inputs) = submission.job.inputs() {
            self.chunks.verify_inputs(request.team()?, inputs).await?;
        }
        self.ask(request, Request::Submit(submission.into())).await
    }

    /// Refuses a job that depends on a job which its home region does not know, most likely a mistyped id.
    /// If that region does not answer, the dependency passes, and the state machine resolves it later.
    async fn check_remote_dependencies(&self, caller: &Caller, job: &JobSpec) -> Result<(), ApiError> {
        let lookups = job
            .after
            .iter()
            .take(MAX_DEPENDENCY_LOOKUPS)
            .filter(|dependency| dependency.job.home != *self.region.name())
            .map(|dependency| self.job_status(caller, dependency.job.clone()));
        let mut errors = futures::future::join_all(lookups).await.into_iter().filter_map(Result::err);
        match errors.find(|error| error.code == ErrorCode::NotFound) {
            Some(error) => Err(ErrorCode::NotFound.because(format!("`after`: {error}"))),
            None => Ok(()),
        }
    }

    async fn read_logs(&self, caller: &Caller, request: LogsRequest) -> Result<Bytes, ApiError> {
        let status = self.job_status(caller, request.id.clone());
        Ok(to_json(&self.logs.read(caller, &request, status).await?))
    }

    async fn put_chunk(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        self.chunks.put(request.team()?, request.body.clone()).await?;
        Ok(Bytes::from_static(b"{}"))
    }

    async fn get_chunk(&self, caller: &Caller, request: GetChunkRequest) -> Result<Bytes, ApiError> {
        let JobStatus { summary: job, results_at_home, .. } = self.job_status(caller, request.id).await?;
        if results_at_home
            && let Ok(chunk) = self.chunks.get(&job.id.home, job.team.clone(), request.digest).await
        {
            return Ok(chunk);
        }
        self.chunks.get(&job.region, job.team, request.digest).await
    }

    async fn fleet_status(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        if !request.is_forwarded() {
            let FleetRequest {} = request.parse()?;
        }
        self.ask_every_region(request, Request::Overview, fan_out::merge_statuses).await
    }

    async fn declare_lost(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        let LostRequest { region } = request.parse()?;
        request.caller.check_operator()?;
        self.check_region(&region)?;
        self.ask_every_region(request, Request::DeclareLost(region), fan_out::merge_statuses).await
    }

    async fn plan_status(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        let RegionRequest { region } = request.parse()?;
        if let Some(region) = &region {
            self.check_region(region)?;
        }
        let with_hours = region.as_ref() == Some(self.region.name());
        self.ask_every_region(request, Request::Plan { with_hours }, fan_out::merge_plans).await
    }

    async fn set_planner_mode(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        let ModeRequest { mode } = request.parse()?;
        request.caller.check_operator()?;
        self.ask_every_region(request, Request::Mode(mode), fan_out::merge_plans).await
    }

    async fn events(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        let cursor = EventCursor::parse(request.parse()?)?;
        let query = Request::Events(cursor.next_event(self.region.name()));
        self.ask_every_region(request, query, |pages| fan_out::merge_events(cursor, pages)).await
    }

    async fn usage(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        if request.is_forwarded() {
            return self.ask(request, Request::Usage(request.parse()?)).await;
        }
        let (usage, days) = fan_out::resolve_usage_days(request.parse()?)?;
        let request = ApiRequest::new(request.caller.clone(), Verb::Usage, to_json(&usage));
        self.ask_every_region(&request, Request::Usage(usage), |pages| fan_out::merge_usage(days, pages))
            .await
    }

    async fn backup(&self, request: &ApiRequest) -> Result<Bytes, ApiError> {
        let BackupRequest { region, now } = request.parse()?;
        request.caller.check_operator()?;
        if let Some(region) = &region {
            self.check_region(region)?;
            if region != self.region.name() {
                return self.forwarder.forward(region, request).await;
            }
        }
        Ok(to_json(&self.backups.status(now).await?))
    }

    fn check_region(&self, region: &RegionName) -> Result<(), ApiError> {
        self.topology.known_region(region).map(drop).map_err(|problem| ErrorCode::NotFound.because(problem))
    }
}
