//! The requests and replies about jobs.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sunward_domain::{
    Class, ClusterName, Deadline, Duration, FileSet, Gpus, JobId, JobSpec, JobState, Outcome, RegionName,
    TeamName, Timestamp, UserName, is_default, keywords,
};

use super::{Base64, Reason};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubmitRequest {
    /// Makes a repeat harmless: the same key gives the same id.
    pub key: Option<String>,
    pub job: JobSpec,
}

/// Makes a new job that goes on from the checkpoint of one that has ended.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResubmitRequest {
    pub id: JobId,
    /// Makes a repeat harmless: the same key gives the same id.
    pub key: Option<String>,
    /// The new job's limit, counted from its own start. Default: that of the job that ended.
    pub time: Option<Duration>,
    /// Of an array, only the tasks that failed.
    #[serde(default)]
    pub failed: bool,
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
    /// Only the tasks of this array, wherever its home is.
    pub array: Option<JobId>,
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
    /// What it wrote to its output folder, and what it created or changed in its working directory.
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
    /// Its work after its last checkpoint, which the job had to do again.
    #[serde(default)]
    pub lost: Duration,
}

impl JobStatus {
    /// Says how much work its restarts have cost, if any.
    pub fn lost_work(&self) -> Option<String> {
        let losses: Vec<_> = self.attempts.iter().filter(|attempt| attempt.lost > Duration::ZERO).collect();
        let total = losses.iter().fold(Duration::ZERO, |total, attempt| total + attempt.lost).rounded();
        let last = losses.last()?;
        let next = self.attempts.iter().find(|attempt| attempt.number > last.number);
        let has_checkpoint = next.map_or(self.checkpoint_at.is_some(), |next| next.resumed_with.is_some());
        let from = if has_checkpoint { "the last checkpoint" } else { "the beginning, with no checkpoint" };
        Some(match losses.len() {
            1 => format!("{total}: after attempt {} it went back to {from}", last.number),
            count => {
                format!("{total} in {count} restarts: after attempt {} it went back to {from}", last.number)
            }
        })
    }
}

impl AttemptStatus {
    /// So far, if it has not ended. The reader's `now` may be behind the region's.
    pub fn ran(&self, now: Timestamp) -> Duration {
        (self.ended_at.unwrap_or(now) - self.started_at).at_least_zero()
    }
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

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogsRequest {
    pub id: JobId,
    pub cursor: Option<String>,
    /// Only this attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: Option<u32>,
    /// Only this rank of a gang.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rank: Option<u16>,
    /// Without a `cursor`: begin this many lines before the end of each rank's output.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tail: Option<u32>,
    /// Cut the parts where the second changes, and give each its time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timestamps: bool,
}

impl LogsRequest {
    /// All of a job's output, from `cursor` on.
    pub fn of(id: JobId, cursor: Option<String>) -> Self {
        Self { id, cursor, attempt: None, rank: None, tail: None, timestamps: false }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogPage {
    pub parts: Vec<LogPart>,
    /// Where to go on from, now or later.
    pub cursor: String,
    /// More has been written already.
    pub more: bool,
    /// The job, or the attempt that was asked for, has ended, and this is the last of its output.
    pub done: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogPart {
    pub attempt: u32,
    pub region: RegionName,
    pub rank: u16,
    /// Standard output and error, in order. Bytes that are not UTF-8 are replaced.
    pub text: String,
    /// The output as it was written, if that is not `text`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes: Option<Base64>,
    /// When it was written, to the second and by its node's clock. Only with `timestamps`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub at: Option<Timestamp>,
}

impl LogPart {
    pub fn as_written(&self) -> &[u8] {
        self.bytes.as_ref().map_or(self.text.as_bytes(), |Base64(bytes)| bytes)
    }
}
