//! The public NATS API, version 1: subjects, requests and replies.
//! Requests refuse unknown fields; replies may gain them.

mod access;
mod exec;
mod notification;
mod planning;
mod recovery;
mod usage;

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::demand::{ByUrgency, Quantiles, Tz};
use crate::{
    Class, ClusterName, Deadline, Digest, Duration, FileSet, Gpus, JobId, JobSpec, JobState, NodeName,
    Outcome, Purchase, RegionName, TeamName, Timestamp, UserName,
};

pub use self::access::{AuditEntry, AuditPage, AuditRequest, Caller, ClientFile, Login};
pub use self::exec::{
    Base64, ExecInput, ExecOutput, ExecReply, ExecRequest, ExecStep, Terminal, TerminalSize,
};
pub use self::notification::{Notification, NotificationKind};
pub use self::planning::{
    Event, EventPage, EventsRequest, FleetPlan, ModeRequest, PlannedHour, PlannerMode, PriceRequest,
    RegionPlan, SpendStatus,
};
pub use self::recovery::{Backup, BackupRequest, Backups, LostRequest};
pub use self::usage::{Grouping, UsageGroup, UsagePage, UsageRequest, UsageRow, UsageTotals};

pub const PREFIX: &str = "sunward.v1";

keywords!(
    /// The last two tokens of a subject.
    Verb, "a request", {
        Submit => "job.submit",
        Preview => "job.preview",
        Status => "job.status",
        List => "job.list",
        Logs => "job.logs",
        Cancel => "job.cancel",
        Migrate => "job.migrate",
        Update => "job.update",
        Explain => "job.explain",
        Exec => "job.exec",
        Fleet => "fleet.status",
        Drain => "fleet.drain",
        Undrain => "fleet.undrain",
        Forecast => "region.forecast",
        Lost => "region.lost",
        Backup => "region.backup",
        Reclaim => "node.reclaim",
        Price => "cluster.price",
        Plan => "plan.status",
        Mode => "plan.mode",
        Events => "event.list",
        Audit => "audit.list",
        Usage => "usage.list",
        MissingChunks => "chunk.missing",
        PutChunk => "chunk.put",
        GetChunk => "chunk.get",
    }
);

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubmitRequest {
    /// Makes a repeat harmless: the same key gives the same id.
    pub key: Option<String>,
    pub job: JobSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Submitted {
    pub id: JobId,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    pub id: JobId,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MigrateRequest {
    pub id: JobId,
    pub to: RegionName,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListRequest {
    /// Include finished jobs.
    pub all: bool,
    /// Only the jobs in this state, finished or not.
    pub state: Option<JobState>,
    /// List the jobs submitted there, instead of where the request enters.
    pub home: Option<RegionName>,
    pub newest_first: bool,
    /// The most jobs on the page, up to the default of 250.
    pub limit: Option<NonZeroUsize>,
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobPage {
    pub jobs: Vec<JobSummary>,
    /// Null on the last page. A page before that may be empty.
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobSummary {
    pub id: JobId,
    pub name: Option<String>,
    pub team: TeamName,
    pub user: UserName,
    pub class: Class,
    /// The array itself. Its tasks are listed too.
    pub is_array: bool,
    pub nodes: u16,
    /// Per node.
    pub gpus: Gpus,
    pub state: JobState,
    pub terminal: bool,
    /// For people. Its wording may change.
    pub reason: String,
    /// The holder.
    pub region: RegionName,
    pub exit_code: Option<i32>,
    pub submitted_at: Timestamp,
    /// When the holder last knew this to be so.
    pub as_of: Timestamp,
}

impl JobSummary {
    /// `8` for the GPUs of one node, and `4x8` for those of four.
    pub fn size(&self) -> String {
        if self.nodes == 1 { self.gpus.to_string() } else { format!("{}x{}", self.nodes, self.gpus) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobStatus {
    #[serde(flatten)]
    pub summary: JobSummary,
    pub command: Vec<String>,
    pub image: Option<String>,
    /// It is `resumable`, or has committed a checkpoint.
    pub can_resume: bool,
    pub time: Duration,
    /// The work that the last checkpoint holds.
    pub kept: Duration,
    pub deadline: Option<Timestamp>,
    pub priority: i16,
    /// For an array: how many of its tasks are in each state.
    pub tasks: Option<BTreeMap<JobState, usize>>,
    pub attempts: Vec<AttemptStatus>,
    pub checkpoint: Option<FileSet>,
    /// When the last checkpoint was committed.
    pub checkpoint_at: Option<Timestamp>,
    pub outputs: Option<FileSet>,
    /// Its logs, outputs and checkpoint are past the policy's `keep_files`.
    pub files_expired: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AttemptStatus {
    pub number: u32,
    pub region: RegionName,
    pub cluster: ClusterName,
    pub nodes: u16,
    pub started_at: Timestamp,
    /// The work in the checkpoint that it began with. Null if it had none.
    pub resumed_with: Option<Duration>,
    pub ended_at: Option<Timestamp>,
    /// Null while it runs.
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    #[serde(flatten)]
    pub summary: JobSummary,
    /// Why the job is not running, place by place.
    pub waits: Vec<Reason>,
    /// What has been decided about it, oldest first.
    pub history: Vec<Reason>,
    /// For a job that waits for room: how each region looks for it.
    pub regions: Vec<Prospect>,
}

/// What would become of a job, were it submitted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    pub regions: Vec<Prospect>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Prospect {
    pub region: RegionName,
    pub outlook: Outlook,
    /// On paid-for GPUs, going by the estimated run times of the jobs there and ahead.
    pub estimated_start: Option<Timestamp>,
    pub reasons: Vec<Reason>,
}

keywords!(Outlook, "an outlook", {
    Now => "now",
    NotYet => "not-yet",
    Never => "never",
    /// The region did not answer.
    Unknown => "unknown",
});

/// A field that is absent stays as it is.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateRequest {
    pub id: JobId,
    pub time: Option<Duration>,
    pub deadline: Option<Deadline>,
    pub priority: Option<i16>,
    /// True holds a job that waits; false releases it.
    pub hold: Option<bool>,
}

/// The request and the reply of `fleet.drain` and `fleet.undrain`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// A node, a cluster or a region.
    pub place: NodeName,
    /// Also stop jobs that would have to start over.
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    pub at: Timestamp,
    pub text: String,
    /// The same as data: a `kind` and its figures. New kinds may appear.
    pub detail: serde_json::Value,
}

impl Reason {
    pub fn new(at: Timestamp, reason: &(impl fmt::Display + Serialize)) -> Self {
        Self { at, text: reason.to_string(), detail: serde_json::to_value(reason).unwrap_or_default() }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogsRequest {
    pub id: JobId,
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogPage {
    pub parts: Vec<LogPart>,
    /// Where to go on from, now or later.
    pub cursor: String,
    /// More has been written already.
    pub more: bool,
    /// The job has ended, and this is the last of its output.
    pub done: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogPart {
    pub attempt: u32,
    pub region: RegionName,
    pub rank: u16,
    /// Standard output and error, in order. Bytes that are not UTF-8 are replaced.
    pub text: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FleetRequest {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fleet {
    pub regions: Vec<RegionStatus>,
    /// Regions that did not answer.
    pub unreachable: Vec<RegionName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegionStatus {
    pub name: RegionName,
    /// Weekday and time there, such as `Mon 09:30`.
    pub local_time: String,
    #[schemars(with = "String")]
    pub timezone: Tz,
    /// By the region's clock.
    pub as_of: Timestamp,
    /// The time of its forecast and plan. It is `as_of`, unless a demonstration runs the day fast.
    pub calendar_time: Timestamp,
    pub pending: usize,
    pub running: usize,
    /// Up to 100 of the jobs that are on their way from here to another region.
    pub departures: Vec<Departure>,
    pub clusters: Vec<ClusterStatus>,
    /// GPUs that jobs yet to arrive are forecast to take, hour by hour from this one. As a sum of many
    /// arrivals it is taken to be symmetric, so `p50` is also its mean.
    pub forecast: Vec<Quantiles>,
    pub teams: Vec<TeamStatus>,
    /// Up to 100 of the places that are drained.
    pub drained: Vec<NodeName>,
    /// The regions that it has been told are lost, and that have not come back.
    pub lost: Vec<RegionName>,
    /// It has been restored, and takes no requests about jobs until it has heard from all of `awaits`.
    pub is_recovering: bool,
    /// The regions and clusters that it must hear from to settle a loss or a restore.
    pub awaits: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Departure {
    /// Null for another team's.
    pub job: Option<JobId>,
    pub to: RegionName,
    pub gpus: Gpus,
    pub bytes_copied: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegionRequest {
    /// Without it, a forecast is of the region at which the request enters.
    pub region: Option<RegionName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegionForecast {
    pub region: RegionName,
    #[schemars(with = "String")]
    pub timezone: Tz,
    /// The start of this hour, at which `past` ends and `arrivals` and `load` begin.
    pub begins_at: Timestamp,
    /// GPUs asked for in each hour, for up to a week.
    pub past: ByUrgency<Vec<f32>>,
    /// What was forecast for each of those hours as it began. Null for hours before the region last started.
    pub foreseen: ByUrgency<Vec<Option<Quantiles>>>,
    /// GPUs that will be asked for in each hour. Empty until the region has an hour of history.
    pub arrivals: ByUrgency<Vec<Quantiles>>,
    /// GPUs that those jobs will hold in each hour. It is taken to be symmetric, so `p50` is also its mean.
    pub load: Vec<Quantiles>,
    pub last_week: Vec<ArrivalTotal>,
    /// Up to 50 since the region started, oldest first.
    pub notices: Vec<Reason>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArrivalTotal {
    pub class: Class,
    /// Null for jobs that named none.
    pub gpu_model: Option<String>,
    pub gpus: f32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TeamStatus {
    pub team: TeamName,
    /// Of its live attempts in this region.
    pub gpus_used: Gpus,
    /// The paid-for GPUs that it could take back now.
    pub gpus_share: Gpus,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    pub name: ClusterName,
    pub purchase: Purchase,
    pub gpu_model: String,
    pub nodes_ready: usize,
    pub nodes_max: u32,
    /// The most that can be leased now. Null where the nodes are already paid for.
    pub nodes_offered: Option<u32>,
    pub gpus_ready: Gpus,
    pub gpus_used: Gpus,
    /// Their utilisation, added up. Null where no node measures it.
    pub gpus_busy: Option<Gpus>,
    /// Up to 100 of the devices that get no work.
    pub faults: Vec<FaultStatus>,
    /// The rent now. Zero where the nodes are already paid for.
    pub usd_per_gpu_hour: f64,
    /// Up to 100 of the leased nodes.
    pub leases: Vec<NodeName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FaultStatus {
    pub node: NodeName,
    pub gpu: u16,
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReclaimRequest {
    pub node: NodeName,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reclaimed {
    pub node: NodeName,
}

/// The request and the reply of `chunk.missing`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Chunks {
    pub digests: Vec<Digest>,
}

/// Asks for a chunk from the store of the region that holds job `id`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetChunkRequest {
    pub id: JobId,
    pub digest: Digest,
}

/// Set on a reply whose body is a chunk rather than JSON.
pub const CHUNK_HEADER: &str = "Sunward-Chunk";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub error: ApiError,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    /// The same request may succeed later.
    pub retryable: bool,
    /// How long to wait first. Null unless it is retryable.
    #[serde(default)]
    pub retry_after_ms: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    InvalidRequest,
    NotFound,
    Forbidden,
    KeyConflict,
    /// No cluster could ever run the job, or the move is not allowed.
    Unsatisfiable,
    /// The job's state does not allow it.
    Conflict,
    /// The team has as many unfinished jobs as it may.
    QueueFull,
    /// The caller has made more requests than the policy allows.
    RateLimited,
    Unavailable,
    /// A code from a later release.
    #[serde(other)]
    Unknown,
}

impl ApiError {
    pub fn bad_cursor() -> Self {
        ErrorCode::InvalidRequest.because("`cursor` must be one that an earlier page gave")
    }
}

impl ErrorCode {
    pub fn because(self, message: impl fmt::Display) -> ApiError {
        let retry_after_ms = match self {
            Self::QueueFull => Some(10_000),
            Self::Unavailable | Self::RateLimited => Some(250),
            _ => None,
        };
        ApiError {
            code: self,
            message: message.to_string(),
            retryable: retry_after_ms.is_some(),
            retry_after_ms,
        }
    }
}
