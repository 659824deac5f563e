//! The table that a region keeps for each other region: handoffs, and news of jobs away from home.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Entry;
use sunward_domain::{
    Account, Class, ClusterName, Duration, FileSet, Job, JobId, JobState, Progress, RegionName,
    SchedulingRequest, TeamName, Terms, Timestamp,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerEntry {
    /// Holder to target: hold room and copy these files. The job is still the holder's.
    Prepare(Box<Prepare>),
    /// Holder to target: the job is yours at its new epoch, unless you say no.
    Offer(Box<Job>),
    /// Target to holder.
    Reply { job: JobId, reply: Reply },
    /// Holder to home.
    Status { job: JobId, terms: Terms, progress: Box<Progress> },
    /// Home to holder.
    Cancel { job: JobId },
    /// To the home of `job`: a job of `team` depends on it.
    Watch { job: JobId, team: TeamName },
    /// The answer. `None` if that team has no such job.
    Ended { job: JobId, team: TeamName, state: Option<JobState> },
    /// What each account uses of the sender's GPUs.
    Usage(Arc<[Usage]>),
    /// Sent only where there are spending caps.
    Spending(Arc<Spending>),
    /// The sender's latest roll call of the jobs that it is home to.
    #[serde(rename = "roll")]
    OwnershipSync(OwnershipSync),
    /// The answer: the sender's `Status` rows name all those that it holds, and none is changing hands.
    /// With `has_reminded`, its `JobResync` rows are complete too. `lost` is for a home that has forgotten some.
    #[serde(rename = "present")]
    SyncAck { number: u64, has_reminded: bool, lost: BTreeSet<RegionName> },
    /// To a region that is recovering: a job of which one of the two is the home, and the other the holder.
    #[serde(rename = "reminder")]
    JobResync(Box<Job>),
}

/// A home finds out who holds its jobs, and takes back those that nobody does.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OwnershipSync {
    pub number: u64,
    /// No job of this home changes hands until it is closed.
    pub is_open: bool,
    /// What these regions hold of this home's is void. Each stays here until it has answered.
    pub lost: BTreeSet<RegionName>,
    /// New each time that the home is restored from a backup.
    pub incarnation: u64,
    /// The home has yet to find out what has happened since that backup.
    pub is_recovering: bool,
}

/// US dollars. The fleet's include the teams', and what idle nodes and datasets cost.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spend {
    pub fleet: f64,
    pub teams: BTreeMap<TeamName, f64>,
}

/// One region's part of the fleet's spend, in the period that began at `since`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spending {
    pub since: Timestamp,
    pub spent: Spend,
    /// What its rented nodes will yet cost if their jobs run to their time limits.
    pub committed: Spend,
}

/// Amounts are of GPUs, CPUs and bytes of memory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub account: Account,
    pub class: Class,
    pub now: [f64; 3],
    /// A moving average that forgets at the policy's half-life.
    pub average: [f64; 3],
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerKey {
    /// `Prepare`, and then the `Offer` that replaces it.
    Handoff(JobId),
    Reply(JobId),
    Status(JobId),
    Cancel(JobId),
    Watch(JobId, TeamName),
    Ended(JobId, TeamName),
    Usage,
    Spending,
    #[serde(rename = "roll")]
    OwnershipSync,
    #[serde(rename = "present")]
    SyncAck,
    #[serde(rename = "reminder")]
    JobResync(JobId),
}

impl Entry for PeerEntry {
    type Key = PeerKey;

    fn key(&self) -> PeerKey {
        match self {
            Self::Prepare(prepare) => PeerKey::Handoff(prepare.job.clone()),
            Self::Offer(job) => PeerKey::Handoff(job.id.clone()),
            Self::Reply { job, .. } => PeerKey::Reply(job.clone()),
            Self::Status { job, .. } => PeerKey::Status(job.clone()),
            Self::Cancel { job } => PeerKey::Cancel(job.clone()),
            Self::Watch { job, team } => PeerKey::Watch(job.clone(), team.clone()),
            Self::Ended { job, team, .. } => PeerKey::Ended(job.clone(), team.clone()),
            Self::Usage(_) => PeerKey::Usage,
            Self::Spending(_) => PeerKey::Spending,
            Self::OwnershipSync(_) => PeerKey::OwnershipSync,
            Self::SyncAck { .. } => PeerKey::SyncAck,
            Self::JobResync(job) => PeerKey::JobResync(job.id.clone()),
        }
    }

    fn size_bound(&self) -> usize {
        match self {
            Self::OwnershipSync(OwnershipSync { lost, .. }) | Self::SyncAck { lost, .. } => {
                256 + 50 * lost.len()
            }
            Self::Offer(job) | Self::JobResync(job) => job.spec.size_bound() + job.progress.size_bound(),
            Self::Status { progress, .. } => progress.size_bound(),
            Self::Usage(rows) => 400 * rows.len(),
            Self::Spending(sums) => 256 + 80 * (sums.spent.teams.len() + sums.committed.teams.len()),
            Self::Prepare(_) | Self::Reply { .. } => 8192,
            Self::Cancel { .. } | Self::Watch { .. } | Self::Ended { .. } => 256,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Prepare {
    pub job: JobId,
    /// Tells this try from earlier ones.
    pub ticket: u64,
    #[serde(rename = "bid")]
    pub request: Arc<SchedulingRequest>,
    /// If so, its GPUs count against its quotas already.
    pub is_running: bool,
    /// Whether to hold room first. A job that is only changing queues needs none.
    pub hold_room: bool,
    /// Where the planner found the room. Without it, the target chooses.
    pub cluster: Option<ClusterName>,
    /// To copy from the job's home.
    pub inputs: Option<FileSet>,
    /// To copy from the holder. Named once the job has stopped.
    pub checkpoint: Option<FileSet>,
    /// How long the target should keep at it, from when it first sees this.
    #[serde(rename = "patience")]
    pub timeout: Duration,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Preparation {
        ticket: u64,
        state: Preparation,
    },
    /// Stored before it is sent, and kept until the offer is withdrawn.
    Answer {
        epoch: u32,
        accepted: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Preparation {
    /// The files are arriving, and this many bytes have.
    Copying {
        bytes: u64,
    },
    /// Room is held, and the inputs and this checkpoint are verified in the target's store.
    Ready {
        checkpoint: Option<FileSet>,
    },
    Refused {
        message: String,
    },
}
