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
    /// An idempotency key. Repeating a request with the same key returns the same job id, and creates no
    /// second job.
    pub key: Option<String>,
    pub job: JobSpec,
}

/// A request for a new job that continues from the checkpoint of a job that has ended.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResubmitRequest {
    pub id: JobId,
    /// An idempotency key. Repeating a request with the same key returns the same job id, and creates no
    /// second job.
    pub key: Option<String>,
    /// The new job's time limit, counted from its own start. Default: the limit of the job that ended.
    pub time: Option<Duration>,
    /// If true, resubmit only the failed tasks of an array.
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
    /// If true, include finished jobs.
    pub all: bool,
    /// List only the jobs in this state. A finished state does not need `all`.
    pub state: Option<JobState>,
    /// List the jobs that were submitted to this region. Default: the region that receives the request.
    pub home: Option<RegionName>,
    /// List only the tasks of this array, whichever region is its home.
    pub array: Option<JobId>,
    pub newest_first: bool,
    /// The most jobs to return on one page. The default and the maximum are 250.
    pub limit: Option<NonZeroUsize>,
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobPage {
    pub jobs: Vec<JobSummary>,
    /// The cursor of the next page, or null on the last page. A page before the last may be empty.
    pub cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobSummary {
    pub id: JobId,
    pub name: Option<String>,
    pub team: TeamName,
    pub user: UserName,
    pub class: Class,
    /// Whether this is the parent job of an array. Its tasks are listed separately.
    pub is_array: bool,
    pub nodes: u16,
    /// The number of GPUs on each node.
    pub gpus: Gpus,
    pub state: JobState,
    /// Whether the job has ended, so that its state will not change again.
    pub terminal: bool,
    /// A short explanation of the state, for people. Its wording may change between releases.
    pub reason: String,
    /// The region that holds the job.
    pub region: RegionName,
    pub exit_code: Option<i32>,
    pub submitted_at: Timestamp,
    /// When the region that holds the job last confirmed this summary.
    pub as_of: Timestamp,
}

impl JobSummary {
    /// The job's size for display: `8` for one node with 8 GPUs, and `4x8` for four such nodes.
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
    /// Whether the job is `resumable` or has committed a checkpoint.
    pub can_resume: bool,
    /// The job's time limit.
    pub time: Duration,
    /// The run time that the last checkpoint preserves.
    pub kept: Duration,
    pub deadline: Option<Timestamp>,
    pub priority: i16,
    /// The number of tasks in each state, if the job is an array.
    pub tasks: Option<BTreeMap<JobState, usize>>,
    pub attempts: Vec<AttemptStatus>,
    pub checkpoint: Option<FileSet>,
    /// When the last checkpoint was committed.
    pub checkpoint_at: Option<Timestamp>,
    /// The files that the job wrote to its output folder, and those that it created or changed in its working
    /// directory.
    pub outputs: Option<FileSet>,
    /// Whether the job's logs, outputs and checkpoint are no longer kept, because they are older than the
    /// policy's `keep_files` or have been purged.
    pub files_expired: bool,
    /// Whether the job's home has its own copy of the outputs and logs that the job left in other regions.
    #[serde(default)]
    pub results_at_home: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AttemptStatus {
    pub number: u32,
    pub region: RegionName,
    pub cluster: ClusterName,
    pub nodes: u16,
    pub started_at: Timestamp,
    /// The run time preserved in the checkpoint that the attempt started from. Null if it started without
    /// one.
    pub resumed_with: Option<Duration>,
    pub ended_at: Option<Timestamp>,
    /// How the attempt ended, or null while it runs.
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
    /// The run time after the attempt's last checkpoint, which the job had to repeat.
    #[serde(default)]
    pub lost: Duration,
}

impl JobStatus {
    /// A sentence about how much work the job has lost in restarts, or `None` if it has lost none.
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
    /// How long the attempt ran, or has run so far. The result is never negative, although the caller's `now`
    /// may be behind the region's clock.
    pub fn ran(&self, now: Timestamp) -> Duration {
        (self.ended_at.unwrap_or(now) - self.started_at).at_least_zero()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    #[serde(flatten)]
    pub summary: JobSummary,
    /// The reasons why the job is not running, for each region or cluster.
    pub waits: Vec<Reason>,
    /// The decisions that have been made about the job, oldest first.
    pub history: Vec<Reason>,
    /// The job's prospects in each region, if it is waiting for capacity.
    pub regions: Vec<Prospect>,
}

/// What would happen to a job if it were submitted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    pub regions: Vec<Prospect>,
}

/// Whether and when one region could start a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Prospect {
    pub region: RegionName,
    pub outlook: Outlook,
    /// When the job is expected to start on paid-for GPUs, based on the estimated run times of the jobs that
    /// are running or queued ahead of it.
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

/// A request to change a job. A field that is absent is left unchanged.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateRequest {
    pub id: JobId,
    pub time: Option<Duration>,
    pub deadline: Option<Deadline>,
    pub priority: Option<i16>,
    /// True holds a waiting job, and false releases it.
    pub hold: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogsRequest {
    pub id: JobId,
    pub cursor: Option<String>,
    /// Return only the output of this attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: Option<u32>,
    /// Return only the output of this rank of a gang.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rank: Option<u16>,
    /// Start this many lines before the end of each rank's output. It applies only without a `cursor`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tail: Option<u32>,
    /// If true, split the output into one part for each second, and give each part its time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timestamps: bool,
}

impl LogsRequest {
    /// A request for all of a job's output, from `cursor` on.
    pub fn of(id: JobId, cursor: Option<String>) -> Self {
        Self { id, cursor, attempt: None, rank: None, tail: None, timestamps: false }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogPage {
    pub parts: Vec<LogPart>,
    /// The cursor to pass in the next request, now or later, to continue after this page.
    pub cursor: String,
    /// Whether more output is already available.
    pub more: bool,
    /// Whether this is the end of the output, because the job or the requested attempt has ended.
    pub done: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LogPart {
    pub attempt: u32,
    pub region: RegionName,
    pub rank: u16,
    /// Standard output and standard error, in the order written. Bytes that are not UTF-8 are replaced.
    pub text: String,
    /// The exact bytes of the output, if they differ from `text`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes: Option<Base64>,
    /// When the output was written, to the second and by the node's clock. It is present only with
    /// `timestamps`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub at: Option<Timestamp>,
}

impl LogPart {
    pub fn as_written(&self) -> &[u8] {
        self.bytes.as_ref().map_or(self.text.as_bytes(), |Base64(bytes)| bytes)
    }
}
