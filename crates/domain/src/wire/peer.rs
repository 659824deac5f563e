//! The table that a region keeps for each other region: handoffs, and news of jobs away from home.

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::{ClusterName, Duration, FileSet, Job, JobId, Needs, Progress, TeamName};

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
    Status { job: JobId, progress: Box<Progress> },
    /// Home to holder.
    Cancel { job: JobId },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerKey {
    /// `Prepare`, and then the `Offer` that replaces it.
    Handoff(JobId),
    Reply(JobId),
    Status(JobId),
    Cancel(JobId),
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
        }
    }

    fn size_bound(&self) -> usize {
        match self {
            Self::Offer(job) => job.spec.size_bound() + job.progress.size_bound(),
            Self::Status { progress, .. } => progress.size_bound(),
            Self::Prepare(_) | Self::Reply { .. } | Self::Cancel { .. } => 4096,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Prepare {
    pub job: JobId,
    /// Tells this try from earlier ones.
    pub ticket: u64,
    pub team: TeamName,
    pub needs: Needs,
    pub priority: u16,
    /// Whether to hold room first. A job that is only changing queues needs none.
    pub hold_room: bool,
    /// Where the planner found the room. Without it, the target chooses.
    pub cluster: Option<ClusterName>,
    /// To copy from the job's home.
    pub inputs: Option<FileSet>,
    /// To copy from the holder. Named once the job has stopped.
    pub checkpoint: Option<FileSet>,
    /// How long the target should keep at it, from when it first sees this.
    pub patience: Duration,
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
    /// Room is held, and the inputs and this checkpoint are verified in the target's store.
    Ready {
        checkpoint: Option<FileSet>,
    },
    Refused {
        message: String,
    },
}
