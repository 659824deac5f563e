//! The calls that agents make to each other, each with the types of its request and its reply.
//!
//! A call has parameters and a payload (`Rpc::Request`). The parameters travel as JSON in a NATS header, so
//! that the message body can hold the payload as raw bytes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sunward_domain::{AttemptId, ClusterName, Digest, JobId, Owner, SchedulingRequest, TeamName, Timestamp};
use sunward_protocol::agent::NodeSettings;
use sunward_protocol::api::{ApiError, Caller, ErrorCode, ExecReply, ExecStep, Prospect, Verb};
use sunward_scheduler::gc::Released;
use sunward_scheduler::region::{Kept, KeptRequest};

use super::logs::{LogId, LogRead, LogTail, Writing};
use super::payload::{JsonPayload, Payload, from_json, to_json};

/// The timeout of a call that moves data to or from a store.
const STORE_TIMEOUT: Duration = Duration::from_secs(20);
/// The timeout of a write to a second copy, which falls behind for this long if a message is lost.
const COPY_TIMEOUT: Duration = Duration::from_secs(8);
/// The timeout of a query. Two in a row still fit within the timeout of a user's request.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
/// The timeout of a call that may be made while serving a [`Forward`]: half of that call's own timeout.
const NESTED_TIMEOUT: Duration = Duration::from_millis(1500);

/// One kind of call. The associated types bind the caller and the server to the same encodings.
pub(crate) trait Rpc: Sized {
    type Request: Payload;
    type Reply: Payload;
    const TIMEOUT: Duration;

    fn into_call(self) -> Call;

    /// Serves this call: decodes the request, runs `handler`, and encodes the reply.
    async fn answer(
        self,
        body: Bytes,
        handler: impl AsyncFnOnce(Self, Self::Request) -> Result<Self::Reply, ApiError>,
    ) -> Result<Bytes, ApiError> {
        handler(self, Payload::decode(body)?).await.map(Payload::encode)
    }
}

macro_rules! rpcs {
    ($($call:ident($request:ty) -> $reply:ty, $timeout:expr, $into_call:expr;)*) => {$(
        impl Rpc for $call {
            type Request = $request;
            type Reply = $reply;
            const TIMEOUT: Duration = $timeout;

            fn into_call(self) -> Call {
                ($into_call)(self)
            }
        }
    )*};
}

rpcs! {
    MissingChunks(Vec<Digest>) -> Vec<Digest>, STORE_TIMEOUT, Call::MissingChunks;
    PutChunk(Bytes) -> (), STORE_TIMEOUT, Call::PutChunk;
    GetChunk(()) -> Bytes, STORE_TIMEOUT, Call::GetChunk;
    PutLogPage(Bytes) -> LogPageStored, STORE_TIMEOUT, Call::PutLogPage;
    PutLogTimes(Bytes) -> (), STORE_TIMEOUT, Call::PutLogTimes;
    ReadLog(Vec<u64>) -> LogRead, QUERY_TIMEOUT, Call::ReadLog;
    FindLogTail(()) -> LogTail, QUERY_TIMEOUT, Call::FindLogTail;
    GetProspect(SchedulingRequest) -> Prospect, NESTED_TIMEOUT, Call::GetProspect;
    Forward(Bytes) -> Bytes, QUERY_TIMEOUT, Call::Forward;
    ListKept(KeptRequest) -> Kept, QUERY_TIMEOUT, |_| Call::ListKept;
    Release(Released) -> (), QUERY_TIMEOUT, |_| Call::Release;
    GetLogPage(()) -> Bytes, STORE_TIMEOUT, Call::GetLogPage;
    ListCopy(()) -> Vec<u64>, QUERY_TIMEOUT, |_| Call::ListCopy;
    ReadCopy(()) -> Bytes, STORE_TIMEOUT, Call::ReadCopy;
    WriteCopy(Bytes) -> (), COPY_TIMEOUT, Call::WriteCopy;
    GetSettings(()) -> NodeSettings, QUERY_TIMEOUT, Call::GetSettings;
    GetSecrets(()) -> SecretValues, QUERY_TIMEOUT, Call::GetSecrets;
    Ping(()) -> Timestamp, QUERY_TIMEOUT, |_| Call::Ping;
    Exec(ExecStep) -> ExecReply, NESTED_TIMEOUT, Call::Exec;
}

impl JsonPayload for ExecReply {}
impl JsonPayload for ExecStep {}
impl JsonPayload for Kept {}
impl JsonPayload for KeptRequest {}
impl JsonPayload for LogRead {}
impl JsonPayload for LogTail {}
impl JsonPayload for NodeSettings {}
impl JsonPayload for Prospect {}
impl JsonPayload for Released {}
impl JsonPayload for SchedulingRequest {}
impl JsonPayload for Timestamp {}
impl JsonPayload for Vec<Digest> {}
impl JsonPayload for Vec<u64> {}

/// Any call, as the header carries it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    #[serde(rename = "missing")]
    MissingChunks(MissingChunks),
    #[serde(rename = "put")]
    PutChunk(PutChunk),
    #[serde(rename = "get")]
    GetChunk(GetChunk),
    PutLogPage(PutLogPage),
    PutLogTimes(PutLogTimes),
    ReadLog(ReadLog),
    FindLogTail(FindLogTail),
    #[serde(rename = "prospect")]
    GetProspect(GetProspect),
    Forward(Forward),
    #[serde(rename = "kept")]
    ListKept,
    Release,
    GetLogPage(GetLogPage),
    ListCopy,
    ReadCopy(ReadCopy),
    WriteCopy(WriteCopy),
    #[serde(rename = "settings")]
    GetSettings(GetSettings),
    #[serde(rename = "secrets")]
    GetSecrets(GetSecrets),
    Ping,
    Exec(Exec),
}

/// Asks which of a list of chunks a team's store lacks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct MissingChunks {
    pub team: TeamName,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PutChunk {
    pub team: TeamName,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GetChunk {
    pub team: TeamName,
    pub digest: Digest,
    /// The residency of the job that needs the chunk, within which the region may look for it elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub residency: Option<String>,
}

/// Stores one page of a rank's log, as far as the job has written that page.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PutLogPage {
    pub log: LogId,
    pub rank: u16,
    pub page: u64,
    #[serde(default, skip_serializing_if = "sunward_domain::is_default")]
    pub writing: Writing,
}

/// The reply to [`PutLogPage`]. Its body is empty, or one word.
#[derive(PartialEq)]
pub(crate) enum LogPageStored {
    Written,
    /// The region has the page only in its memory.
    Buffered,
    /// The store lacks the page before this one.
    FollowsGap,
}

impl Payload for LogPageStored {
    fn encode(self) -> Bytes {
        match self {
            Self::Written => Bytes::new(),
            Self::Buffered => "buffered".into(),
            Self::FollowsGap => "gap".into(),
        }
    }

    fn decode(body: Bytes) -> Result<Self, ApiError> {
        Ok(match &body[..] {
            b"" => Self::Written,
            b"buffered" => Self::Buffered,
            _ => Self::FollowsGap,
        })
    }
}

/// Stores the encoded `TimeMark`s of one page of a rank's log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PutLogTimes {
    pub log: LogId,
    pub rank: u16,
    pub page: u64,
}

/// Reads the logs of consecutive ranks, each from its own byte offset. The request lists the offsets.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ReadLog {
    pub log: LogId,
    /// True if the attempt has ended, so that an incomplete last character will never be completed.
    pub has_ended: bool,
    /// The rank to which the first offset belongs.
    #[serde(default)]
    pub first_rank: u16,
    #[serde(default)]
    pub with_times: bool,
}

/// Finds where the last `lines` lines of each rank's log begin.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct FindLogTail {
    pub log: LogId,
    pub ranks: Range<u16>,
    pub lines: u32,
}

/// Asks a region whether and when it could start a job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GetProspect {
    pub caller: Caller,
    pub job: JobId,
}

/// Passes a user's request to another region. The request and the reply are the public API's, unparsed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Forward {
    pub caller: Caller,
    pub verb: Verb,
    /// The number of times that the request has been forwarded, including this time.
    pub hops: u8,
}

/// Asks a region for one page of the files and logs that its jobs still need from a store.
#[derive(Debug, Clone)]
pub(crate) struct ListKept;

/// Tells a region of files in its store that the caller no longer needs.
#[derive(Debug, Clone)]
pub(crate) struct Release;

/// Reads one page of a rank's log, or the timestamps of that page, as it is stored. It is empty if there is none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GetLogPage {
    pub log: LogId,
    pub rank: u16,
    pub page: u64,
    pub is_times: bool,
}

/// Asks a region for the numbers of the files in which it keeps the caller's second copy.
#[derive(Debug, Clone)]
pub(crate) struct ListCopy;

/// Reads a piece of a file of the caller's second copy.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ReadCopy {
    pub file: u64,
    pub offset: u64,
}

/// Writes a piece of a file of the caller's second copy.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct WriteCopy {
    pub file: u64,
    pub offset: u64,
    /// If set, the file now holds the whole database, and the older files from this number on are deleted.
    pub replaces_from: Option<u64>,
}

/// Asks a region for the settings of the nodes of one of its clusters.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GetSettings {
    pub cluster: ClusterName,
}

/// Asks a region for the secrets of an attempt that is placed on the calling node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct GetSecrets {
    pub owner: Owner,
    pub attempt: AttemptId,
}

/// The value of each of a job's secrets, by the name of its environment variable.
pub(crate) struct SecretValues(pub BTreeMap<String, String>);

impl Payload for SecretValues {
    fn encode(self) -> Bytes {
        to_json(&self.0)
    }

    /// Discards the parser's message, which might quote a secret.
    fn decode(body: Bytes) -> Result<Self, ApiError> {
        from_json(&body).map(Self).map_err(|_| ErrorCode::InvalidRequest.because("the secrets are malformed"))
    }
}

/// Asks a region for the time by its wall clock.
#[derive(Debug, Clone)]
pub(crate) struct Ping;

/// Performs one step of an exec session. A region makes this call to one of its own nodes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Exec {
    pub attempt: AttemptId,
    pub session: String,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn header(call: impl Rpc) -> Value {
        serde_json::to_value(call.into_call()).unwrap()
    }

    #[test]
    fn headers_keep_the_names_that_other_builds_expect() {
        let team: TeamName = "t".parse().unwrap();
        let job: JobId = "r-1".parse().unwrap();
        let attempt = AttemptId { job: job.clone(), number: 1, placed_at: Timestamp::default() };
        let log = LogId { team: team.clone(), attempt: attempt.clone() };
        let owner = Owner { team: team.clone(), user: "u".parse().unwrap() };
        let caller = Caller::Member(owner.clone());
        let digest = sunward_files::digest(b"");

        assert_eq!(header(Ping), json!("ping"));
        assert_eq!(header(ListKept), json!("kept"));
        assert_eq!(header(MissingChunks { team: team.clone() }), json!({"missing": {"team": "t"}}));
        assert_eq!(header(PutChunk { team: team.clone() }), json!({"put": {"team": "t"}}));
        assert_eq!(
            header(GetChunk { team, digest, residency: None }),
            json!({"get": {"team": "t", "digest": digest}})
        );
        assert_eq!(
            header(PutLogPage { log: log.clone(), rank: 1, page: 2, writing: Writing::Now }),
            json!({"put_log_page": {"log": {"team": "t", "attempt": attempt}, "rank": 1, "page": 2}})
        );
        assert_eq!(
            header(PutLogTimes { log: log.clone(), rank: 1, page: 2 }),
            json!({"put_log_times": {"log": log, "rank": 1, "page": 2}})
        );
        assert_eq!(
            header(ReadLog { log: log.clone(), has_ended: true, first_rank: 1, with_times: false }),
            json!({"read_log": {"log": log, "has_ended": true, "first_rank": 1, "with_times": false}})
        );
        assert_eq!(
            header(FindLogTail { log: log.clone(), ranks: 0..2, lines: 3 }),
            json!({"find_log_tail": {"log": log, "ranks": {"start": 0, "end": 2}, "lines": 3}})
        );
        assert_eq!(
            header(GetProspect { caller: caller.clone(), job }),
            json!({"prospect": {"caller": caller, "job": "r-1"}})
        );
        assert_eq!(
            header(Forward { caller: caller.clone(), verb: Verb::Status, hops: 1 }),
            json!({"forward": {"caller": caller, "verb": "job.status", "hops": 1}})
        );
        assert_eq!(
            header(GetSettings { cluster: "c".parse().unwrap() }),
            json!({"settings": {"cluster": "c"}})
        );
        assert_eq!(
            header(GetSecrets { owner: owner.clone(), attempt: attempt.clone() }),
            json!({"secrets": {"owner": owner, "attempt": attempt}})
        );
        assert_eq!(
            header(Exec { attempt: attempt.clone(), session: "s".into() }),
            json!({"exec": {"attempt": attempt, "session": "s"}})
        );
    }

    #[test]
    fn an_error_about_malformed_secrets_does_not_quote_them() {
        let error = SecretValues::decode(r#"{"PIN": 4711}"#.into()).err().unwrap();

        assert!(!error.message.contains("4711"), "{error}");
    }
}
