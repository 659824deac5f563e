//! Requests that an agent makes of a region over NATS: chunks, logs and users' forwarded requests.
//! NATS is thus the only port that a site must open.

use std::time::Duration;

use async_nats::HeaderMap;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sunward_domain::api::{ApiError, Caller, ErrorCode, Verb};
use sunward_domain::wire::Address;
use sunward_domain::{AttemptId, Digest, JobId, RegionName, TeamName};
use sunward_files::Store;

use crate::bus::subjects;

pub(crate) const CALL_HEADER: &str = "Sunward-Call";
pub(crate) const ERROR_HEADER: &str = "Sunward-Error";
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
    /// The body is each rank's offset, and the reply a `LogRead`.
    ReadLog {
        log: LogId,
        has_ended: bool,
    },
    /// The body is a `Bid`, and the reply a `Prospect`.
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
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LogId {
    pub team: TeamName,
    pub attempt: AttemptId,
}

#[derive(Clone)]
pub(crate) struct Relay {
    pub nats: async_nats::Client,
    pub from: Address,
}

impl Relay {
    pub async fn call(&self, region: &RegionName, call: &Call, body: Bytes) -> Result<Bytes, ApiError> {
        let mut headers = HeaderMap::new();
        headers.insert(CALL_HEADER, serde_json::to_string(call).expect("a call is plain data"));
        let subject = subjects::between(format_args!("{region}.relay.{region}"), &self.from);
        let timeout = match call {
            Call::Forward { .. } | Call::ReadLog { .. } => QUESTION_TIMEOUT,
            // It may be asked in the course of a forwarded question.
            Call::Prospect { .. } => QUESTION_TIMEOUT / 2,
            _ => CHUNK_TIMEOUT,
        };
        let reply =
            tokio::time::timeout(timeout, self.nats.request_with_headers(subject, headers, body)).await;
        let reply = reply.ok().and_then(Result::ok);
        let reply =
            reply.ok_or_else(|| ErrorCode::Unavailable.because(format!("region {region} did not answer")))?;
        match reply.headers.is_some_and(|headers| headers.get(ERROR_HEADER).is_some()) {
            true => Err(from_json(&reply.payload)?),
            false => Ok(reply.payload),
        }
    }

    pub fn store(&self, region: &RegionName, team: &TeamName) -> RemoteStore {
        RemoteStore { relay: self.clone(), region: region.clone(), team: team.clone() }
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("replies and requests are plain data").into()
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, ApiError> {
    // A reader's complaint may quote the whole of what it was given.
    let brief =
        |problem: String| ErrorCode::InvalidRequest.because(problem.chars().take(1000).collect::<String>());
    sunward_domain::document::from_json(json).map_err(|problem| brief(problem.to_string()))
}

/// One team's chunks in a region's store, seen from afar.
pub(crate) struct RemoteStore {
    relay: Relay,
    region: RegionName,
    team: TeamName,
}

fn unavailable(error: ApiError) -> sunward_files::Error {
    sunward_files::Error::Unavailable(error.message)
}

impl Store for RemoteStore {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, sunward_files::Error> {
        let reply = self
            .relay
            .call(&self.region, &Call::Missing { team: self.team.clone() }, to_json(&digests))
            .await;
        reply.and_then(|json| from_json(&json)).map_err(unavailable)
    }

    async fn put(&self, chunk: Bytes) -> Result<(), sunward_files::Error> {
        self.relay
            .call(&self.region, &Call::Put { team: self.team.clone() }, chunk)
            .await
            .map(drop)
            .map_err(unavailable)
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, sunward_files::Error> {
        let reply =
            self.relay.call(&self.region, &Call::Get { team: self.team.clone(), digest }, Bytes::new()).await;
        reply.map_err(|error| {
            if error.code == ErrorCode::NotFound {
                sunward_files::Error::Missing(digest)
            } else {
                unavailable(error)
            }
        })
    }
}

/// Tries until the store answers, however long that takes.
pub(crate) async fn through_outages<T>(
    mut attempt: impl AsyncFnMut() -> Result<T, sunward_files::Error>,
) -> Result<T, sunward_files::Error> {
    let mut pause = Duration::from_millis(50);
    loop {
        match attempt().await {
            Err(sunward_files::Error::Unavailable(why)) => tracing::debug!("will try again: {why}"),
            result => return result,
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(2));
    }
}
