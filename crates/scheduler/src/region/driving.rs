//! What passes between the region and its driver.

use sunward_domain::carbon::Intensity;
use sunward_domain::demand::{Forecast, ForecastRequest, Notice, PastJob};
use sunward_domain::policy::Webhook;
use sunward_domain::{AttemptId, DatasetName, Duration, FileSet, JobId, RegionName, TeamName};
use sunward_protocol::api::{ApiError, Caller, Notification};

use super::{CommitFiles, CommitKind, Committed, Fetch, Request, Response};

#[derive(Debug)]
pub enum Event {
    Request {
        token: u64,
        caller: Caller,
        request: Request,
    },
    /// The parts are merged and whole in the store, or why that can never be.
    Committed {
        attempt: AttemptId,
        kind: CommitKind,
        result: Result<Committed, String>,
    },
    /// The files are verified in this region's store, or why that can never be.
    Copied {
        job: JobId,
        files: FileSet,
        result: Result<(), String>,
    },
    /// A copy is getting on: this many bytes have crossed.
    Copying {
        job: JobId,
        bytes: u64,
    },
    Fetched {
        dataset: DatasetName,
        result: Result<(), String>,
    },
    Carbon(Intensity),
    Forecast(Forecast),
    /// Past jobs to learn from, oldest first.
    History(Vec<PastJob>),
}

#[derive(Debug)]
pub enum Task {
    Reply {
        token: u64,
        response: Result<Response, ApiError>,
    },
    CommitFiles(CommitFiles),
    Copy(CopyFiles),
    /// Nobody waits for the copies of this job's files any more.
    DropCopies(JobId),
    Fetch(Fetch),
    Forecast(ForecastRequest),
    Announce(Notice),
    /// Publish it, and post it to these.
    Notify(Box<Notification>, Vec<Webhook>),
}

/// Copy files from another region's store into this one.
#[derive(Debug, Clone)]
pub struct CopyFiles {
    pub job: JobId,
    pub team: TeamName,
    pub from: RegionName,
    pub files: FileSet,
    /// It fails if nothing arrives for this long.
    pub timeout: Duration,
}
