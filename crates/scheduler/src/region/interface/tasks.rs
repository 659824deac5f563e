//! The work that the region gives its driver, and the events that the driver reports back.

use sunward_domain::carbon::Intensity;
use sunward_domain::demand::{Forecast, ForecastRequest, Notice, PastJob};
use sunward_domain::policy::Webhook;
use sunward_domain::{
    AttemptId, Command, DatasetName, Duration, FileSet, JobId, RegionName, TeamName, Timestamp,
};
use sunward_protocol::agent::Save;
use sunward_protocol::api::{ApiError, Caller, Notification};

use super::requests::{Request, Response};
use crate::gc::Released;

#[derive(Debug)]
pub enum Event {
    /// A request from a user or a peer. The [`Task::Reply`] carries the same `token`.
    Request { token: u64, caller: Caller, request: Request },
    /// The result of a [`Task::CommitFiles`]. An error is final: the driver has already retried.
    Committed { attempt: AttemptId, kind: CommitKind, result: Result<Committed, String> },
    /// The store is failing a [`Task::CommitFiles`] for this reason. The driver keeps trying.
    CommitStalled { attempt: AttemptId, why: String },
    /// The end of a [`Task::CopyOffSite`], with the bytes that were sent for each of its parts.
    CopiedOffSite { job: JobId, bytes: Vec<u64>, is_complete: bool },
    /// The result of a [`Task::Copy`]. On success the files have been verified in this region's store.
    Copied { job: JobId, files: FileSet, result: Result<(), String> },
    /// The progress of a [`Task::Copy`], as the bytes that have arrived so far.
    Copying { job: JobId, bytes: u64 },
    /// The result of a [`Task::Fetch`].
    Fetched { dataset: DatasetName, result: Result<(), String> },
    /// The carbon intensity of the region's grid.
    Carbon(Intensity),
    /// The result of a [`Task::Forecast`].
    Forecast(Forecast),
    /// Imported jobs to learn from, oldest first.
    History(Vec<PastJob>),
    /// Another region has a second copy from before this region's first session.
    EarlierCopy,
}

#[derive(Debug)]
pub enum Task {
    Reply {
        token: u64,
        response: Result<Response, ApiError>,
    },
    CommitFiles(CommitFiles),
    Copy(CopyFiles),
    /// Cancel the copies of this job's files.
    DropCopies(JobId),
    CopyOffSite(OffSiteCopy),
    /// Tell the garbage collector of this region's store, or of another's, what is no longer needed. It may be lost.
    Release(RegionName, Released),
    Fetch(Fetch),
    Forecast(ForecastRequest),
    /// Log a notice about demand, and count it in the metrics.
    Announce(Notice),
    /// Publish a notification on NATS, and post it to these webhooks.
    Notify(Box<Notification>, Vec<Webhook>),
    /// Start the process again, because its first start was [`FirstStart::Mistaken`](super::FirstStart::Mistaken).
    Restart,
}

/// The task of copying files from another region's store into this one's.
#[derive(Debug, Clone)]
pub struct CopyFiles {
    pub job: JobId,
    pub team: TeamName,
    pub from: RegionName,
    pub files: FileSet,
    /// The copy fails if no data arrives for this long.
    pub timeout: Duration,
}

/// The task of giving some of a job's files a second place. This region is one end of each part.
#[derive(Debug, Clone)]
pub struct OffSiteCopy {
    pub job: JobId,
    pub team: TeamName,
    pub parts: Vec<CopyPart>,
}

#[derive(Debug, Clone)]
pub struct CopyPart {
    pub from: RegionName,
    pub to: RegionName,
    pub what: Copied,
}

#[derive(Debug, Clone)]
pub enum Copied {
    Files(FileSet),
    /// The logs of an attempt with this many ranks. They are only ever copied into this region.
    Logs(AttemptId, u16),
}

/// The task of running `command`, which copies a dataset into this region.
#[derive(Debug, Clone)]
pub struct Fetch {
    pub dataset: DatasetName,
    pub command: Command,
    pub from: String,
    pub to: String,
    /// The time at which the command is killed.
    pub until: Timestamp,
}

/// The task of merging each rank's changes to `base` into one file set, and checking that the store has all
/// of it.
#[derive(Debug, Clone)]
pub struct CommitFiles {
    pub attempt: AttemptId,
    pub kind: CommitKind,
    pub team: TeamName,
    /// The checkpoint that the ranks started from. `None` if there is none, or the job never has several
    /// ranks.
    pub base: Option<FileSet>,
    /// Each rank's files. A rank with no files is left out.
    pub parts: Vec<(u16, FileSet)>,
}

/// What the files of a commit are. The driver hands it back with the result.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CommitKind {
    /// The serial number of the snapshot (a local copy of a save) that is committed, or `None` for the final
    /// files of an attempt that has exited.
    pub(crate) serial: Option<u32>,
    /// Why the files count as a checkpoint, or `None` if they do not.
    pub(crate) save: Option<SaveKind>,
    /// Whether the job may end with these files. If so, the driver also makes a file set of its results.
    pub is_last: bool,
    /// Whether the results must include the checkpoint folder, because no checkpoint holds a copy of it.
    pub has_only_copy: bool,
}

/// How a job came to save. Each duration is how long the attempt had run at that point.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum SaveKind {
    OnRequest(Duration),
    OnSignal(Duration),
    OnSuccess(Duration),
    /// The job wrote the files without telling Sunward, and they have settled. `None` if only logs changed.
    Detected(Option<Save>),
}

impl CommitKind {
    /// Whether the commit fails if two ranks wrote different versions of one checkpoint file. A job that asks
    /// for its own commits thus learns of the mistake while it can still save again.
    pub fn refuses_conflicts(self) -> bool {
        !self.is_last && matches!(self.save, Some(SaveKind::OnRequest(_) | SaveKind::OnSignal(_)))
    }
}

/// The file sets that a commit has made.
#[derive(Debug, Clone, Copy)]
pub struct Committed {
    pub files: FileSet,
    /// The files that `sunward fetch` returns. Only the last commit of a job has any.
    pub results: Option<FileSet>,
    /// Whether the checkpoint folder holds anything. Only the last commit of a job sets it.
    pub has_checkpoint: bool,
}
