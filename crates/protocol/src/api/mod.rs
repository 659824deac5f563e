//! The public NATS API, version 1: subjects, requests and replies.
//!
//! A request with an unknown field is refused. A reply may gain new fields in a later release.

mod access;
mod chunks;
mod error;
mod exec;
mod fleet;
mod jobs;
mod notification;
mod planning;
mod recovery;
mod usage;

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::{Timestamp, keywords};

pub use self::access::{AuditEntry, AuditPage, AuditRequest, Caller, ClientFile, Login};
pub use self::chunks::{CHUNK_HEADER, Chunks, GetChunkRequest};
pub use self::error::{ApiError, ErrorCode, Failure};
pub use self::exec::{
    Base64, ExecInput, ExecOutput, ExecReply, ExecRequest, ExecStep, Terminal, TerminalSize,
};
pub use self::fleet::{
    ArrivalTotal, ClusterStatus, Departure, Drain, FaultStatus, Fleet, FleetRequest, ReclaimRequest,
    Reclaimed, RegionForecast, RegionRequest, RegionStatus, StoreStatus, TeamStatus, TeamStorage,
};
pub use self::jobs::{
    AttemptStatus, Explanation, JobPage, JobRequest, JobStatus, JobSummary, ListRequest, LogPage, LogPart,
    LogsRequest, MigrateRequest, Outlook, Preview, Prospect, ResubmitRequest, SubmitRequest, Submitted,
    UpdateRequest,
};
pub use self::notification::Notification;
pub use self::planning::{
    Event, EventPage, EventsRequest, FleetPlan, ModeRequest, PlannedHour, PriceRequest, RegionPlan,
    SpendStatus,
};
pub use self::recovery::{Backup, BackupRequest, Backups, LostRequest};
pub use self::usage::{Grouping, UsageGroup, UsagePage, UsageRequest, UsageRow, UsageTotals};

pub const PREFIX: &str = "sunward.v1";

keywords!(
    /// The operation that an API request asks for, which is the last two tokens of its NATS subject.
    Verb, "a request", {
        Submit => "job.submit",
        Resubmit => "job.resubmit",
        Preview => "job.preview",
        Status => "job.status",
        List => "job.list",
        Logs => "job.logs",
        Cancel => "job.cancel",
        Purge => "job.purge",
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

/// An explanation of a decision or a wait, both as a sentence and as data.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    pub at: Timestamp,
    pub text: String,
    /// The reason as data: a `kind` and its figures. Later releases may add kinds.
    pub detail: serde_json::Value,
}

impl Reason {
    pub fn new(at: Timestamp, reason: &(impl fmt::Display + Serialize)) -> Self {
        Self { at, text: reason.to_string(), detail: serde_json::to_value(reason).unwrap_or_default() }
    }
}
