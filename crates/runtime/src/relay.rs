//! Calls between agents over NATS: chunks, logs, settings, secrets and users' forwarded requests.
//! NATS is thus the only port that a site must open.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sunward_domain::{AttemptId, ClusterName, Digest, JobId, Owner, RegionName, TeamName};
use sunward_protocol::agent::Address;
use sunward_protocol::api::{ApiError, Caller, ErrorCode, Verb};
use sunward_protocol::subjects;

use crate::bus;

const CALL_HEADER: &str = "Sunward-Call";
const ERROR_HEADER: &str = "Sunward-Error";
const CALLS_AT_ONCE: usize = 256;
const CHUNK_TIMEOUT: Duration = Duration::from_secs(20);
/// Short enough for a user's own request to be answered after two of them.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(3);

/// Travels in a header, so that the body can be a chunk as it is.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    /// The body and the reply are lists of digests.
    Missing {
        team: TeamName,
    },
    Put {
        team: TeamName,
    },
    Get {
        team: TeamName,
        digest: Digest,
    },
    /// The body is the page as far as it has been written.
    PutLogPage {
        log: LogId,
        rank: u16,
        page: u64,
    },
    /// The body is the `TimeMark`s of that page.
    PutLogTimes {
        log: LogId,
        rank: u16,
        page: u64,
    },
    /// The body is the offset of each rank from `first_rank` on, and the reply a `LogRead`.
    ReadLog(LogQuery),
    /// The reply is a `LogTail`.
    FindLogTail {
        log: LogId,
        ranks: Range<u16>,
        lines: u32,
    },
    /// The body is a `SchedulingRequest`, and the reply a `Prospect`.
    Prospect {
        caller: Caller,
        job: JobId,
    },
    /// The body and the reply are those of the public API.
    Forward {
        caller: Caller,
        verb: Verb,
        hops: u8,
    },
    /// The body is a `KeptRequest`, and the reply a `Kept`.
    Kept,
    /// The reply is a `NodeSettings`.
    Settings {
        cluster: ClusterName,
    },
    /// The reply has the value of each variable.
    Secrets {
        owner: Owner,
        attempt: AttemptId,
    },
    /// The reply is the time by the wall clock.
    Ping,
    /// From a region to one of its nodes. The body is an `ExecStep`, and the reply an `ExecReply`.
    Exec {
        attempt: AttemptId,
        session: String,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LogId {
    pub team: TeamName,
    pub attempt: AttemptId,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LogQuery {
    pub log: LogId,
    pub has_ended: bool,
    #[serde(default)]
    pub first_rank: u16,
    #[serde(default)]
    pub with_times: bool,
}

#[derive(Clone)]
pub(crate) struct Relay {
    pub nats: async_nats::Client,
    from: Address,
}

impl Relay {
    pub fn new(nats: async_nats::Client, from: Address) -> Self {
        Self { nats, from }
    }

    pub async fn call(&self, region: &RegionName, call: &Call, body: Bytes) -> Result<Bytes, ApiError> {
        let unheard = || ErrorCode::Unavailable.because(format!("region {region} did not answer"));
        self.call_on(subjects::relay(region), call, body).await.ok_or_else(unheard)?
    }

    /// `None` if there was no answer.
    pub async fn call_on(
        &self,
        receiver: String,
        call: &Call,
        body: Bytes,
    ) -> Option<Result<Bytes, ApiError>> {
        let mut headers = HeaderMap::new();
        headers.insert(CALL_HEADER, serde_json::to_string(call).expect("a call is plain data"));
        let subject = subjects::between(receiver, &self.from);
        let timeout = match call {
            Call::Missing { .. }
            | Call::Put { .. }
            | Call::Get { .. }
            | Call::PutLogPage { .. }
            | Call::PutLogTimes { .. } => CHUNK_TIMEOUT,
            // It may be asked in the course of a forwarded question.
            Call::Prospect { .. } | Call::Exec { .. } => QUESTION_TIMEOUT / 2,
            _ => QUESTION_TIMEOUT,
        };
        let reply =
            tokio::time::timeout(timeout, self.nats.request_with_headers(subject, headers, body)).await;
        let reply = reply.ok()?.ok()?;
        Some(match reply.headers.is_some_and(|headers| headers.get(ERROR_HEADER).is_some()) {
            true => from_json(&reply.payload).and_then(Err),
            false => Ok(reply.payload),
        })
    }

    /// Answers the calls that `senders` make to `receiver`, for as long as the process runs.
    pub async fn serve(
        &self,
        receiver: String,
        senders: &[String],
        answer: impl AsyncFn(Address, Call, Bytes) -> Result<Bytes, ApiError> + 'static,
    ) -> Result<(), crate::Error> {
        let (calls, shared) =
            (bus::subscribe(&self.nats, receiver, senders).await?, Rc::new((self.clone(), answer)));
        actix::spawn(calls.for_each_concurrent(CALLS_AT_ONCE, move |message| {
            let shared = shared.clone();
            async move { _ = shared.0.respond(message, &shared.1).await }
        }));
        Ok(())
    }

    async fn respond(
        &self,
        message: Message,
        answer: impl AsyncFn(Address, Call, Bytes) -> Result<Bytes, ApiError>,
    ) -> Option<()> {
        let from = subjects::sender(&message.subject)?;
        let reply_to =
            message.reply.filter(|reply_to| reply_to.starts_with(&format!("{}.", subjects::inbox(&from))))?;
        let call = from_json(message.headers?.get(CALL_HEADER)?.as_str().as_bytes());
        let mut headers = HeaderMap::new();
        let reply = async { answer(from, call?, message.payload).await }.await.unwrap_or_else(|error| {
            headers.insert(ERROR_HEADER, "1");
            to_json(&error)
        });
        self.nats.publish_with_headers(reply_to, headers, reply).await.ok()
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("replies and requests are plain data").into()
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, ApiError> {
    // A reader's complaint may quote the whole of what it was given.
    let brief =
        |problem: String| ErrorCode::InvalidRequest.because(problem.chars().take(1000).collect::<String>());
    sunward_formats::document::from_json(json).map_err(|problem| brief(problem.to_string()))
}
