//! The requests that a region serves, and its responses. A response is sent only after what it reports is
//! stored.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sunward_domain::policy::PlannerMode;
use sunward_domain::{
    AttemptId, FileSet, JobId, JobSpec, NodeName, RegionName, SchedulingRequest, SecretName, TeamName,
};
use sunward_protocol::api::{
    ClusterStatus, Drain, EventPage, Explanation, JobPage, JobStatus, ListRequest, MigrateRequest,
    PriceRequest, Prospect, Reclaimed, RegionForecast, RegionPlan, RegionStatus, ResubmitRequest,
    SubmitRequest, Submitted, UpdateRequest, UsagePage, UsageRequest,
};

#[derive(Debug)]
pub enum Request {
    Submit(Box<SubmitRequest>),
    Resubmit(ResubmitRequest),
    Status(JobId),
    List(ListRequest),
    Cancel(JobId),
    /// Deletes the files of a job that has ended.
    Purge(JobId),
    Migrate(MigrateRequest),
    Explain(JobId),
    Update(UpdateRequest),
    /// Checks a job as a submit would, and stores nothing.
    Preview(Box<JobSpec>),
    /// Asks whether and when this region could run a job, whichever region holds it.
    Prospect(JobId, Box<SchedulingRequest>),
    Drain(Drain),
    Undrain(Drain),
    Overview,
    /// Asks for the named region's demand forecast, or else this region's.
    Forecast(Option<RegionName>),
    /// Takes a leased node away, as a spot market would.
    Reclaim(NodeName),
    Price(PriceRequest),
    Plan {
        with_hours: bool,
    },
    Mode(PlannerMode),
    /// Asks for this region's events, from the given sequence number on.
    Events(Option<u64>),
    /// Asks for this region's part of the fleet's usage.
    Usage(UsageRequest),
    /// Asks where a job runs, for `sunward exec`. Only the job's owner gets an answer.
    AttemptLocation(JobId),
    /// Asks whether the region has a lease on this node.
    HasLease(NodeName),
    Kept(KeptRequest),
    DeclareLost(RegionName),
}

#[derive(Debug)]
pub enum Response {
    Submitted(Submitted),
    Status(Box<JobStatus>),
    Page(JobPage),
    /// An explanation. If the job waits for capacity, its request comes too, so that the driver can ask each
    /// region for a [`Prospect`].
    Explanation(Box<Explanation>, Option<Box<SchedulingRequest>>),
    /// The previewed job would be accepted. The id and request are for asking each region for a [`Prospect`].
    Admissible(JobId, Box<SchedulingRequest>),
    Prospect(Prospect),
    Drain(Drain),
    Overview(RegionStatus),
    Forecast(Box<RegionForecast>),
    Reclaimed(Reclaimed),
    Cluster(ClusterStatus),
    Plan(RegionPlan),
    Events(EventPage),
    Usage(UsagePage),
    AttemptLocation(AttemptLocation),
    HasLease(bool),
    Kept(Kept),
    /// Only the named region can answer, so the driver forwards the request there.
    Ask(RegionName),
    /// The job's home is lost, so the driver tries each of these regions, one of which may hold the job.
    AskAround(Vec<RegionName>),
}

/// Where a job runs now, and which secrets a command that is run there gets.
#[derive(Debug)]
pub struct AttemptLocation {
    pub attempt: AttemptId,
    /// The node of each rank, in order.
    pub nodes: Vec<NodeName>,
    /// The secret for each environment variable. Secrets that the job's team may no longer use are left out.
    pub secrets: BTreeMap<String, SecretName>,
}

/// The garbage collector's question: what do this region's jobs need of the store of region `store`?
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptRequest {
    pub store: RegionName,
    /// The last job of the previous page.
    pub after: Option<JobId>,
}

/// One page of the files and logs that must stay in a store.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Kept {
    /// The file sets to keep. The store need not have all of them.
    pub files: Vec<(TeamName, FileSet)>,
    pub logs: Vec<JobId>,
    /// The last job of this page, if there is another page.
    pub after: Option<JobId>,
}
