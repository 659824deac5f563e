//! The public API: reads requests, takes them to the region that can answer, and writes the replies.

pub(super) mod audit;
mod exec;
mod fan_out;
mod limits;
mod logs;

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use async_nats::HeaderMap;
use async_nats::service::{Service, ServiceExt};
use bytes::Bytes;
use futures::StreamExt;
use sunward_domain::policy::Team;
use sunward_domain::{JobId, Policy, RegionName, TeamName, Topology};
use sunward_files::{CHUNK_BYTES, DIGESTS_PER_QUERY, Store};
use sunward_protocol::api::{
    self, ApiError, BackupRequest, CHUNK_HEADER, Caller, Chunks, ErrorCode, ExecRequest, Failure,
    FleetRequest, GetChunkRequest, JobRequest, JobStatus, LostRequest, ModeRequest, Preview, ReclaimRequest,
    RegionRequest, SubmitRequest, Verb,
};
use sunward_scheduler::region::{Request, Response};
use tokio::sync::{Semaphore, watch};

use self::audit::AuditLog;
use self::fan_out::Cursor;
use self::limits::Rates;
use crate::region::backup::service::Keeper;
use crate::region::gc;
use crate::region::handle::RegionHandle;
use crate::region::storage::store::RegionStore;
use crate::region::storage::store_failure;
use crate::relay::{Call, Relay, Rpc, calls, from_json, to_json};
use crate::{AgentConfig, Error};

/// Requests under way at once. More are told to come back.
const MAX_REQUESTS: usize = 2048;
/// From where it entered, to the home, to the holder, and once more for a job on the move.
const MAX_HOPS: u8 = 3;

#[derive(Clone)]
pub(crate) struct Api {
    pub region: RegionName,
    pub topology: Arc<Topology>,
    pub policies: watch::Receiver<Arc<Policy>>,
    pub site: PathBuf,
    audit: Rc<AuditLog>,
    backups: Rc<Keeper>,
    rates: Rc<RefCell<Rates>>,
    handle: RegionHandle,
    pub store: RegionStore,
    pub relay: Relay,
    /// A manifest is read whole and may be large, so few are checked at once.
    manifests: Arc<Semaphore>,
}

impl Api {
    pub fn new(
        site: &AgentConfig,
        policies: watch::Receiver<Arc<Policy>>,
        handle: RegionHandle,
        store: RegionStore,
        relay: Relay,
        (audit, backups): (AuditLog, Rc<Keeper>),
    ) -> Result<Self, Error> {
        let (region, topology, site) =
            (site.region()?.name.clone(), site.topology.clone(), site.folder.clone());
        let (audit, manifests) = (audit.into(), Semaphore::new(2).into());
        Ok(Self {
            region,
            topology,
            policies,
            site,
            audit,
            backups,
            rates: Rc::default(),
            handle,
            store,
            relay,
            manifests,
        })
    }

    /// Serves for as long as the returned service is kept.
    pub async fn serve(self, nats: &async_nats::Client) -> Result<Service, Error> {
        let description = format!("The Sunward API of region {}", self.region);
        let service = nats
            .service_builder()
            .description(description)
            .start("sunward", env!("CARGO_PKG_VERSION"))
            .await?;
        // One endpoint takes every verb, so that an unknown one gets an error rather than silence.
        let subject = format!("{}.{}.*.*.>", api::PREFIX, self.region);
        let mut requests = service.endpoint_builder().name("api").add(subject).await?;
        let (api, admission) = (Rc::new(self), Arc::new(Semaphore::new(MAX_REQUESTS)));
        actix::spawn(async move {
            while let Some(request) = requests.next().await {
                let (api, permit) = (api.clone(), admission.clone().try_acquire_owned());
                actix::spawn(
                    async move { api.respond(request, permit.is_ok()).await.map(|()| drop(permit)) },
                );
            }
        });
        Ok(service)
    }

    async fn respond(&self, request: async_nats::service::Request, is_admitted: bool) -> Option<()> {
        let message = &request.message;
        let mut tokens = message.subject.splitn(6, '.').skip(3);
        let (caller, verb) = (Caller::from_tokens(tokens.next()?, tokens.next()?)?, tokens.next()?);
        // The caller chooses the reply subject, and could otherwise make us publish into another team's.
        message
            .reply
            .as_ref()?
            .strip_prefix(&caller.inbox_prefix(&self.region))
            .filter(|rest| rest.starts_with('.'))?;
        let verb = verb.parse::<Verb>().map_err(|error| ErrorCode::InvalidRequest.because(error));
        let reply = match self.count_request(&caller).and(verb.clone()) {
            Ok(verb) if is_admitted => {
                self.handle_and_record(&caller, verb, message.payload.clone(), 0).await
            }
            Ok(_) => Err(ErrorCode::Unavailable.because("the region is busy; try again shortly")),
            Err(error) => Err(error),
        };
        metrics::counter!("sunward_requests_total", "outcome" => if reply.is_ok() { "ok" } else { "error" })
            .increment(1);
        let mut headers = HeaderMap::new();
        if reply.is_ok() && verb == Ok(Verb::GetChunk) {
            headers.insert(CHUNK_HEADER, "1");
        }
        request
            .respond_with_headers(Ok(reply.unwrap_or_else(|error| to_json(&Failure { error }))), headers)
            .await
            .ok()
    }

    /// At the region where it enters, so that one caller cannot crowd out the others there.
    fn count_request(&self, caller: &Caller) -> Result<(), ApiError> {
        let Caller::Member(member) = caller else { return Ok(()) };
        let per_second = self
            .policies
            .borrow()
            .team(&member.team)
            .map_or_else(Team::default_requests_per_second, |team| team.requests_per_second);
        self.rates.borrow_mut().admit(caller, per_second, Instant::now())
    }

    pub async fn handle_and_record(
        &self,
        caller: &Caller,
        verb: Verb,
        body: Bytes,
        hops: u8,
    ) -> Result<Bytes, ApiError> {
        let reply = self.handle(caller, verb, body.clone(), hops).await;
        self.audit.record(caller, verb, &body, &reply);
        reply
    }

    async fn handle(&self, caller: &Caller, verb: Verb, body: Bytes, hops: u8) -> Result<Bytes, ApiError> {
        let json = if body.is_empty() { b"{}" } else { &body[..] };
        if verb != Verb::PutChunk {
            limits::check_shape(json)?;
        }
        let id = || from_json(json).map(|JobRequest { id }| id);
        let request = match verb {
            Verb::Submit => Request::Submit(self.check_references(caller, from_json(json)?).await?.into()),
            Verb::Resubmit => Request::Resubmit(from_json(json)?),
            Verb::Preview => Request::Preview(from_json::<SubmitRequest>(json)?.job.into()),
            Verb::Update => Request::Update(from_json(json)?),
            Verb::Drain => Request::Drain(from_json(json)?),
            Verb::Undrain => Request::Undrain(from_json(json)?),
            Verb::Status => Request::Status(id()?),
            Verb::List => Request::List(from_json(json)?),
            Verb::Cancel => Request::Cancel(id()?),
            Verb::Migrate => Request::Migrate(from_json(json)?),
            Verb::Explain => Request::Explain(id()?),
            Verb::Exec => Request::AttemptLocation(from_json::<ExecRequest>(json)?.id),
            Verb::Audit => {
                return Ok(to_json(&self.audit.read(caller, &self.policies.borrow(), from_json(json)?)?));
            }
            Verb::Reclaim => Request::Reclaim(from_json(json).map(|ReclaimRequest { node }| node)?),
            Verb::Forecast => Request::Forecast(from_json(json).map(|RegionRequest { region }| region)?),
            Verb::Fleet if hops > 0 => Request::Overview,
            Verb::Fleet => {
                let FleetRequest {} = from_json(json)?;
                return Ok(to_json(&self.fleet(caller, verb, body).await));
            }
            Verb::Lost => {
                let LostRequest { region } = from_json(json)?;
                caller.check_operator().and_then(|()| self.check_region(&region))?;
                if hops == 0 {
                    return Ok(to_json(&self.fleet(caller, verb, body).await));
                }
                Request::DeclareLost(region)
            }
            Verb::Backup => {
                let BackupRequest { region, now } = from_json(json)?;
                caller.check_operator()?;
                region.iter().try_for_each(|region| self.check_region(region))?;
                return match region.filter(|region| *region != self.region) {
                    Some(region) => self.forward(&region, caller, verb, body, hops).await,
                    None => Ok(to_json(&self.backups.status(now).await?)),
                };
            }
            Verb::Price => Request::Price(from_json(json)?),
            Verb::Plan => {
                let RegionRequest { region } = from_json(json)?;
                region.iter().try_for_each(|region| self.check_region(region))?;
                if hops == 0 {
                    return Ok(to_json(&self.plan(caller, verb, body).await));
                }
                Request::Plan { with_hours: region.as_ref() == Some(&self.region) }
            }
            Verb::Mode => {
                let ModeRequest { mode } = from_json(json)?;
                caller.check_operator()?;
                if hops == 0 {
                    return Ok(to_json(&self.plan(caller, verb, body).await));
                }
                Request::Mode(mode)
            }
            Verb::Events if hops > 0 => Request::Events(Cursor::read(from_json(json)?)?.of(&self.region)),
            Verb::Events => {
                return Ok(to_json(&self.events(caller, Cursor::read(from_json(json)?)?, body).await));
            }
            Verb::Usage if hops > 0 => Request::Usage(from_json(json)?),
            Verb::Usage => return Ok(to_json(&self.usage(caller, from_json(json)?).await?)),
            Verb::Logs => return Ok(to_json(&self.logs(caller, from_json(json)?).await?)),
            Verb::MissingChunks => return self.missing_chunks(team_of(caller)?, from_json(json)?).await,
            Verb::PutChunk => return self.put_chunk(team_of(caller)?, body).await,
            Verb::GetChunk => return self.get_chunk(caller, from_json(json)?).await,
        };
        Ok(match self.ask(caller, request).await? {
            Response::Submitted(reply) => to_json(&reply),
            Response::Status(reply) => to_json(&reply),
            Response::Page(reply) => to_json(&reply),
            Response::Explanation(mut reply, bid) => {
                if let Some(bid) = bid {
                    reply.regions = self.prospects(caller, &reply.summary.id, &bid).await;
                }
                to_json(&reply)
            }
            Response::Admissible(id, bid) => {
                to_json(&Preview { regions: self.prospects(caller, &id, &bid).await })
            }
            Response::Prospect(reply) => to_json(&reply),
            Response::Drain(reply) => to_json(&reply),
            Response::Overview(reply) => to_json(&reply),
            Response::Forecast(reply) => to_json(&reply),
            Response::Reclaimed(reply) => to_json(&reply),
            Response::Cluster(reply) => to_json(&reply),
            Response::Plan(reply) => to_json(&reply),
            Response::Events(reply) => to_json(&reply),
            Response::Usage(reply) => to_json(&reply),
            Response::AttemptLocation(place) => self.exec(place, from_json(json)?).await?,
            Response::Kept(reply) => to_json(&reply),
            Response::Ask(region) => self.forward(&region, caller, verb, body, hops).await?,
            Response::AskAround(regions) => self.ask_around(&regions, caller, verb, body, hops).await?,
        })
    }

    fn check_region(&self, region: &RegionName) -> Result<(), ApiError> {
        self.topology.known_region(region).map(drop).map_err(|problem| ErrorCode::NotFound.because(problem))
    }

    /// The answer of whichever holds the job. None of them passes the question on.
    async fn ask_around(
        &self,
        regions: &[RegionName],
        caller: &Caller,
        verb: Verb,
        body: Bytes,
        hops: u8,
    ) -> Result<Bytes, ApiError> {
        let asked = regions.iter().filter(|_| hops < MAX_HOPS);
        let answers = futures::future::join_all(
            asked.map(|region| self.forward(region, caller, verb, body.clone(), MAX_HOPS - 1)),
        )
        .await;
        let unheld = || {
            Err(ErrorCode::Unavailable
                .because("the job's home has been declared lost, and no region that answers holds the job"))
        };
        answers
            .into_iter()
            .find(|answer| answer.as_ref().err().is_none_or(|error| error.code != ErrorCode::Unavailable))
            .unwrap_or_else(unheld)
    }

    pub async fn ask(&self, caller: &Caller, request: Request) -> Result<Response, ApiError> {
        self.handle.ask(caller, request).await
    }

    async fn forward(
        &self,
        to: &RegionName,
        caller: &Caller,
        verb: Verb,
        body: Bytes,
        hops: u8,
    ) -> Result<Bytes, ApiError> {
        if hops >= MAX_HOPS {
            return Err(ErrorCode::Unavailable.because("the job is changing hands; try again"));
        }
        Ok(self.relay.call(to, calls::Forward { caller: caller.clone(), verb, hops: hops + 1 }, body).await?)
    }

    /// Also settles whether the caller may see the job.
    pub async fn status(&self, caller: &Caller, id: JobId) -> Result<JobStatus, ApiError> {
        from_json(&Box::pin(self.handle(caller, Verb::Status, to_json(&JobRequest { id }), 0)).await?)
    }

    /// A job is acknowledged only if the files and jobs that it names exist.
    async fn check_references(
        &self,
        caller: &Caller,
        request: SubmitRequest,
    ) -> Result<SubmitRequest, ApiError> {
        // A mistyped dependency is better refused now. If its home is away, it is judged later.
        let elsewhere = request.job.after.iter().take(100).filter(|after| after.job.home != self.region);
        let answers =
            futures::future::join_all(elsewhere.map(|after| self.status(caller, after.job.clone()))).await;
        if let Some(error) =
            answers.into_iter().filter_map(Result::err).find(|error| error.code == ErrorCode::NotFound)
        {
            return Err(ErrorCode::NotFound.because(format!("`after`: {error}")));
        }
        let Some(inputs) = request.job.inputs() else { return Ok(request) };
        let _turn = self.manifests.acquire().await;
        match sunward_files::verify(&self.store.of(team_of(caller)?), inputs).await {
            Ok(()) => Ok(request),
            Err(error @ sunward_files::Error::Unavailable(_)) => Err(store_failure(error)),
            Err(error) => {
                Err(ErrorCode::InvalidRequest.because(format!("`inputs`: {error}; upload the folder again")))
            }
        }
    }

    /// Serves a call that another region makes for one of its users.
    pub async fn answer_peer(&self, call: Call, body: Bytes) -> Result<Bytes, ApiError> {
        match call {
            Call::Forward(calls::Forward { caller, verb, hops }) => {
                self.handle(&caller, verb, body, hops).await
            }
            Call::GetProspect(calls::GetProspect { caller, job }) => {
                match self.ask(&caller, Request::Prospect(job, from_json(&body)?)).await? {
                    Response::Prospect(prospect) => Ok(to_json(&prospect)),
                    other => unreachable!("a prospect was answered with {other:?}"),
                }
            }
            Call::ListKept => {
                calls::ListKept.answer(body, async |_, request| gc::kept(&self.handle, request).await).await
            }
            _ => Err(ErrorCode::Forbidden.because("another region may not make this call")),
        }
    }

    async fn missing_chunks(&self, team: &TeamName, Chunks { digests }: Chunks) -> Result<Bytes, ApiError> {
        if digests.len() > DIGESTS_PER_QUERY {
            return Err(
                ErrorCode::InvalidRequest.because(format!("`digests` may hold at most {DIGESTS_PER_QUERY}"))
            );
        }
        Ok(to_json(&Chunks { digests: self.store.of(team).missing(&digests).await.map_err(store_failure)? }))
    }

    async fn put_chunk(&self, team: &TeamName, chunk: Bytes) -> Result<Bytes, ApiError> {
        if chunk.len() > CHUNK_BYTES {
            return Err(
                ErrorCode::InvalidRequest.because(format!("a chunk may be at most {CHUNK_BYTES} bytes"))
            );
        }
        self.store.of(team).put(chunk).await.map_err(store_failure).map(|()| Bytes::from_static(b"{}"))
    }

    async fn get_chunk(
        &self,
        caller: &Caller,
        GetChunkRequest { id, digest }: GetChunkRequest,
    ) -> Result<Bytes, ApiError> {
        let job = self.status(caller, id).await?.summary;
        match job.region == self.region {
            true => self.store.of(&job.team).get(digest).await.map_err(store_failure),
            false => Ok(self.relay.call(&job.region, calls::GetChunk { team: job.team, digest }, ()).await?),
        }
    }
}

fn team_of(caller: &Caller) -> Result<&TeamName, ApiError> {
    match caller {
        Caller::Member(owner) => Ok(&owner.team),
        Caller::Operator(_) => {
            Err(ErrorCode::Forbidden.because("an operator belongs to no team; use a team's client file"))
        }
    }
}
