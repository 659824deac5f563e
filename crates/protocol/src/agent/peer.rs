//! The table that a region keeps for each other region: handoffs, the status of jobs away from home, usage,
//! spending and ownership syncs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Entry;
use sunward_domain::{
    Account, Class, ClusterName, Duration, FileSet, Job, JobId, JobState, Progress, RegionName, Resources,
    SchedulingRequest, TeamName, Terms, Timestamp, is_default,
};

/// A row of the table that one region keeps for another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerEntry {
    /// Step one of a handoff, from holder to target: claim capacity and copy the job's files. The job still
    /// belongs to the holder.
    Prepare(Box<Prepare>),
    /// Step two of a handoff, from holder to target: the job at its new epoch. It belongs to the target
    /// unless the target refuses it.
    Offer(Box<Job>),
    /// The target's reply to a `Prepare` or an `Offer`.
    Reply { job: JobId, reply: Reply },
    /// A job's current state, from its holder to its home.
    Status { job: JobId, terms: Terms, progress: Box<Progress> },
    /// A request to cancel a job, from its home to its holder.
    Cancel { job: JobId },
    /// A request to the home of `job` to report when it ends, because a job of `team` depends on it.
    Watch { job: JobId, team: TeamName },
    /// The reply to `Watch`: the job's final state, or `None` if that team has no such job.
    Ended { job: JobId, team: TeamName, state: Option<JobState> },
    /// Each account's usage of the sender's resources, for fair share across the fleet.
    Usage(Arc<[Usage]>),
    /// The sender's spend in the current period. It is sent only if the policy has spending caps.
    Spending(Arc<Spending>),
    /// The sender's latest ownership sync of the jobs that it is the home of.
    #[serde(rename = "roll")]
    OwnershipSync(OwnershipSync),
    /// The acknowledgement of ownership sync `number`. It confirms that the sender's `Status` rows cover
    /// every job of that home that the sender holds, and that none of them is in a handoff.
    ///
    /// `has_sent_jobs` means that the sender's `JobResync` rows are complete too. `lost` repeats the regions
    /// that the home declared lost, in case a restore has made the home forget them.
    #[serde(rename = "present")]
    SyncAck {
        number: u64,
        #[serde(rename = "has_reminded")]
        has_sent_jobs: bool,
        lost: BTreeSet<RegionName>,
    },
    /// A whole job, sent again to a region that is recovering from a backup. One of the two regions is the
    /// job's home and the other is its holder.
    #[serde(rename = "reminder")]
    JobResync(Box<Job>),
}

/// An exchange in which a home region finds out which regions hold its jobs, and takes back the jobs that no
/// region holds. It runs after a region is lost or restored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OwnershipSync {
    /// The number of this sync, which a `SyncAck` must match.
    pub number: u64,
    /// Whether the sync is still in progress. No job of this home is handed off while it is.
    pub is_open: bool,
    /// The regions that were declared lost. Their copies of this home's jobs are void. Each region stays in
    /// the set until it has acknowledged the sync.
    pub lost: BTreeSet<RegionName>,
    /// A value that changes each time the home is restored from a backup.
    pub incarnation: u64,
    /// Whether the home is still finding out what has happened since that backup.
    pub is_recovering: bool,
}

/// An amount of rent and egress in US dollars, for the fleet and for each team.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spend {
    /// The total, which includes the teams' amounts and the cost of idle nodes and dataset copies.
    pub fleet: f64,
    pub teams: BTreeMap<TeamName, f64>,
}

impl Spend {
    /// A team's amount, or with `None` the fleet's.
    pub fn of(&self, team: Option<&TeamName>) -> f64 {
        team.map_or(self.fleet, |team| self.teams.get(team).copied().unwrap_or_default())
    }

    /// Adds to the fleet's amount, and to the team's if there is one.
    pub fn add(&mut self, team: Option<&TeamName>, usd: f64) {
        self.fleet += usd;
        if let Some(team) = team {
            *self.teams.entry(team.clone()).or_default() += usd;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.fleet += other.fleet;
        other.teams.iter().for_each(|(team, usd)| *self.teams.entry(team.clone()).or_default() += usd);
    }
}

/// One region's part of the fleet's spend, in the cap period that began at `since`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spending {
    pub since: Timestamp,
    pub spent: Spend,
    /// The further cost of the region's rented nodes if their jobs run to their time limits.
    pub committed: Spend,
}

/// The resources that one account uses for one class of job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub account: Account,
    pub class: Class,
    pub now: Resources<f64>,
    /// An exponential moving average of `now`, with the policy's `queue.half_life`.
    pub average: Resources<f64>,
}

/// The key of a [`PeerEntry`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerKey {
    /// The key of a `Prepare`, and then of the `Offer` that replaces it.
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

/// A holder's request that a target region get ready to receive a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Prepare {
    pub job: JobId,
    /// A number that distinguishes this handoff from earlier tries with the same job.
    pub ticket: u64,
    #[serde(rename = "bid")]
    pub request: Arc<SchedulingRequest>,
    /// Whether the job is running at the holder, in which case its GPUs already count against its quotas.
    pub is_running: bool,
    /// Whether the target should claim capacity for the job first. A job that only moves from one queue to
    /// another needs none.
    #[serde(rename = "hold_room")]
    pub needs_claim: bool,
    /// The cluster in which the planner found capacity. If it is `None`, the target chooses.
    pub cluster: Option<ClusterName>,
    /// Whether the planner has advised the job to preempt in that cluster.
    #[serde(default)]
    pub preempts: bool,
    /// The job's inputs, to copy from its home.
    pub inputs: Option<FileSet>,
    /// The checkpoint to copy from the holder. It is set once the job has stopped.
    pub checkpoint: Option<FileSet>,
    /// How long the target should keep trying, counted from when it first sees this entry.
    #[serde(rename = "patience")]
    pub timeout: Duration,
}

/// A target region's reply to a step of a handoff.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The progress of the `Prepare` with this `ticket`.
    Preparation { ticket: u64, state: Preparation },
    /// The decision on the `Offer` at this `epoch`. The target stores it before sending it, and keeps it
    /// until the offer is withdrawn.
    Answer { epoch: u32, accepted: bool },
}

/// How far a target region is in getting ready for a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Preparation {
    /// The files are being copied, and `bytes` have arrived so far.
    Copying { bytes: u64 },
    /// Capacity is claimed, and the job's inputs and this checkpoint are verified in the target's store.
    Ready { checkpoint: Option<FileSet> },
    Refused {
        message: String,
        /// Whether a provider had no nodes for the job. The planner hears of that too, so the holder need not
        /// pause before it follows other advice.
        #[serde(default, skip_serializing_if = "is_default")]
        is_sold_out: bool,
    },
}
