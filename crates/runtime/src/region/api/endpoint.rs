//! The NATS service through which clients reach the API.
//!
//! The endpoint identifies the caller, applies the rate and concurrency limits, and sends the reply.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use async_nats::service::{self, Service, ServiceExt};
use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use futures::StreamExt;
use sunward_domain::policy::Team;
use sunward_domain::{Policy, RegionName};
use sunward_protocol::api::{self, ApiError, CHUNK_HEADER, Caller, ErrorCode, Failure, Verb};
use tokio::sync::{Semaphore, watch};

use super::Api;
use super::limits::RateLimiter;
use super::request::ApiRequest;
use crate::Error;
use crate::leadership::Leadership;
use crate::relay::to_json;

/// The most requests that are served at the same time. Further requests get a retryable error.
const MAX_CONCURRENT_REQUESTS: usize = 2048;

pub(crate) struct Endpoint {
    region: RegionName,
    api: Rc<Api>,
    policies: watch::Receiver<Arc<Policy>>,
    rate_limiter: RefCell<RateLimiter>,
    slots: Semaphore,
}

impl Endpoint {
    pub(in crate::region) fn new(
        region: RegionName,
        api: Rc<Api>,
        policies: watch::Receiver<Arc<Policy>>,
    ) -> Self {
        let slots = Semaphore::new(MAX_CONCURRENT_REQUESTS);
        Self { region, api, policies, rate_limiter: RefCell::default(), slots }
    }

    /// Starts to serve requests. Dropping the returned service stops it.
    pub async fn serve(self, nats: &async_nats::Client, leadership: Leadership) -> Result<Service, Error> {
        let service = nats
            .service_builder()
            // In a shared group, a leader that has frozen would go on taking its share of the requests.
            .queue_group(uuid::Uuid::new_v4().simple())
            .description(format!("The Sunward API of region {}", self.region))
            .start("sunward", env!("CARGO_PKG_VERSION"))
            .await?;
        // One subscription takes every verb, so that an unknown verb gets an error rather than no reply.
        let subject = format!("{}.{}.*.*.>", api::PREFIX, self.region);
        let mut requests = service.endpoint_builder().name("api").add(subject).await?;
        let endpoint = Rc::new(self);
        actix::spawn(async move {
            while let Some(request) = requests.next().await {
                leadership.held().await;
                let endpoint = endpoint.clone();
                actix::spawn(async move { endpoint.respond(request).await });
            }
        });
        Ok(service)
    }

    async fn respond(&self, request: service::Request) {
        let slot = self.slots.try_acquire();
        let Some((caller, verb)) = self.identify(&request.message) else { return };
        let is_chunk = verb == Ok(Verb::GetChunk);
        let reply = match self.check_rate(&caller).and(verb) {
            Ok(verb) if slot.is_ok() => {
                self.api.handle(&ApiRequest::new(caller, verb, request.message.payload.clone())).await
            }
            Ok(_) => Err(ErrorCode::Unavailable.because("the region is busy; try again shortly")),
            Err(error) => Err(error),
        };
        let outcome = if reply.is_ok() { "ok" } else { "error" };
        metrics::counter!("sunward_requests_total", "outcome" => outcome).increment(1);
        let mut headers = HeaderMap::new();
        if is_chunk && reply.is_ok() {
            headers.insert(CHUNK_HEADER, "1");
        }
        let body: Bytes = reply.unwrap_or_else(|error| to_json(&Failure { error }));
        if let Err(error) = request.respond_with_headers(Ok(body), headers).await {
            tracing::warn!("cannot send the reply to {}: {error}", request.message.subject.escape_debug());
        }
    }

    /// Reads the caller and the verb from a message's subject. Returns `None` if it must get no reply.
    fn identify(&self, message: &Message) -> Option<(Caller, Result<Verb, ApiError>)> {
        // The subject is `sunward.v1.REGION.TEAM.USER.VERB`, and a verb has a dot of its own.
        let mut tokens = message.subject.splitn(6, '.').skip(3);
        let caller = Caller::from_tokens(tokens.next()?, tokens.next()?)?;
        let verb = tokens.next()?.parse::<Verb>().map_err(|error| ErrorCode::InvalidRequest.because(error));
        // The caller chooses the reply subject, and could otherwise have the region publish to another team.
        let inbox = format!("{}.", caller.inbox_prefix(&self.region));
        message.reply.as_ref()?.starts_with(&inbox).then_some((caller, verb))
    }

    /// Counts a request against its caller's rate limit. Operators have no limit.
    /// The limit applies where a request enters, so that one caller cannot crowd out that region's others.
    fn check_rate(&self, caller: &Caller) -> Result<(), ApiError> {
        let Caller::Member(member) = caller else { return Ok(()) };
        let per_second = self
            .policies
            .borrow()
            .team(&member.team)
            .map_or_else(Team::default_requests_per_second, |team| team.requests_per_second);
        self.rate_limiter.borrow_mut().admit(caller, per_second, Instant::now())
    }
}
