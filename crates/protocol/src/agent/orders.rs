//! The tables within one region: the orders that go from the region to its clusters and on to their nodes,
//! and the facts that come back.
//!
//! To start a job, the region lists it as a [`Candidate`]. A cluster's state machine, the cluster
//! machine, answers with a [`Proposal`]. The region checks that and records it as a [`Claim`] or an
//! [`AttemptOrder`]. The cluster machine gives each node a [`RankOrder`], and each node reports a
//! [`RankStatus`].

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sunward_domain::reason::Refusal;
use sunward_domain::{
    AttemptId, DatasetName, Duration, FileSet, Gpus, JobId, JobSpec, NodeName, Owner, SchedulingRequest,
    Shape, Slot, TeamName, Timestamp, Urgency, is_default,
};

use super::{Autosave, Entry, Hardware, RankStatus};

/// An upper bound on the serialized size of one `Slot`.
const SLOT_BYTES: usize = 300;
const ATTEMPT_ID_BYTES: usize = 200;

/// A row of the table that a region keeps for one of its clusters: something that the region has decided or
/// wants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClusterOrder {
    Candidate(Candidate),
    Ranking(Ranking),
    #[serde(rename = "closures")]
    Cordons(Vec<Cordon>),
    Claim(Claim),
    Attempt(Box<AttemptOrder>),
    /// A leased node that should exist or, if `wanted` is false, should be deleted.
    Lease {
        node: NodeName,
        wanted: bool,
    },
    /// A request for an inventory after the region has been restored from a backup. The cluster machine
    /// reports what is running and what is leased, and changes none of it.
    #[serde(rename = "survey")]
    Inventory,
    /// A request to look for signs of an earlier region of this name. This one began in `first_session`, and has
    /// yet to start an attempt or lease a node.
    FindEarlierRegion {
        first_session: u64,
    },
}

/// The key of a [`ClusterOrder`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OrderKey {
    Candidate(JobId),
    Ranking,
    #[serde(rename = "closures")]
    Cordons,
    Claim(JobId),
    Attempt(JobId),
    Lease(NodeName),
    #[serde(rename = "survey")]
    Inventory,
    FindEarlierRegion,
}

impl Entry for ClusterOrder {
    type Key = OrderKey;

    fn key(&self) -> OrderKey {
        match self {
            Self::Candidate(candidate) => OrderKey::Candidate(candidate.job.clone()),
            Self::Ranking(_) => OrderKey::Ranking,
            Self::Cordons(_) => OrderKey::Cordons,
            Self::Claim(claim) => OrderKey::Claim(claim.job.clone()),
            Self::Attempt(attempt) => OrderKey::Attempt(attempt.run.attempt.job.clone()),
            Self::Lease { node, .. } => OrderKey::Lease(node.clone()),
            Self::Inventory => OrderKey::Inventory,
            Self::FindEarlierRegion { .. } => OrderKey::FindEarlierRegion,
        }
    }

    fn size_bound(&self) -> usize {
        match self {
            Self::Claim(claim) => 512 + SLOT_BYTES * claim.slots.len(),
            Self::Attempt(attempt) => attempt.run.size_bound() + SLOT_BYTES * attempt.slots.len(),
            Self::Ranking(ranking) => 100 * (1 + ranking.admissions.len() + ranking.surplus.len()),
            Self::Cordons(cordons) => 256 * (1 + cordons.len()),
            Self::Candidate(_) => 6144,
            Self::Lease { .. } | Self::Inventory | Self::FindEarlierRegion { .. } => 512,
        }
    }
}

/// A job near the front of the region's queue, for which the cluster should propose a placement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub job: JobId,
    /// A number that changes each time the region asks again. An answer is valid only for the ticket that it
    /// names.
    pub ticket: u64,
    #[serde(rename = "bid")]
    pub request: Arc<SchedulingRequest>,
    /// Whether the proposal may include jobs to preempt.
    pub may_preempt: bool,
}

/// The order in which a cluster should consider its candidates.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ranking {
    #[serde(rename = "turns")]
    pub admissions: Arc<[Admission]>,
    /// The GPUs that each team uses beyond its fair share. Other teams may reclaim that many by preemption.
    pub surplus: BTreeMap<TeamName, Gpus>,
}

/// One candidate's entry in a [`Ranking`], with what its quotas allow.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    /// The ticket of the [`Candidate`].
    pub ticket: u64,
    /// The most nodes that the job may get: as many as it wants and its quotas allow.
    pub most_nodes: u16,
    pub within: Within,
}

/// The strongest entitlement that a job's team stays within, if the job and those ahead of it start. It
/// decides what the job may reclaim from other teams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Within {
    /// The team would be over both its fair share and its guarantee.
    Nothing,
    Share,
    Guarantee,
}

/// A period in which a node takes no work, because of a drain or a maintenance window.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cordon {
    /// The node, or `None` for the whole cluster.
    pub node: Option<NodeName>,
    pub from: Timestamp,
    /// The end of a maintenance window, or `None` for a drain.
    pub until: Option<Timestamp>,
}

impl Cordon {
    /// Whether a run of length `run` that begins at `start` would overlap the cordon.
    pub fn is_in_the_way(&self, start: Timestamp, run: Duration) -> bool {
        start + run >= self.from && self.until.is_none_or(|until| start < until)
    }
}

/// What a cluster machine needs to know about an allocation to preempt it or to backfill around it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PreemptionInfo {
    pub team: TeamName,
    /// When the allocation is expected to end.
    pub ends_at: Timestamp,
    /// The latest that the allocation can end, by the job's time limit.
    pub ends_by: Timestamp,
    /// The allocation's priority, or `None` if it may not be preempted.
    #[serde(rename = "yields_above")]
    pub preemptible_priority: Option<u16>,
    /// How close the job is to missing its deadline, or `None` if it has no deadline.
    #[serde(rename = "haste")]
    pub urgency: Option<Urgency>,
    /// Whether only one region is able to run the job.
    #[serde(rename = "is_bound")]
    pub is_pinned: bool,
    /// The teams that may not preempt the allocation to reclaim their fair share.
    pub safe_from: Vec<TeamName>,
    /// The number of nodes that an elastic job has beyond its minimum.
    pub spare_nodes: u16,
    /// The time since which the job has saved nothing, so that preemption would lose the work done since.
    /// `None` if the job saves when it is signalled.
    pub unsaved_since: Option<Timestamp>,
    pub restarts: u32,
    /// How long the job could wait after one more restart, or `None` if it has no deadline.
    #[serde(default, skip_serializing_if = "is_default")]
    pub slack: Option<Duration>,
    /// The cost of stopping the job, as the number of GPUs whose restart at the policy's allowances would cost
    /// as much. It does not include unsaved work.
    #[serde(default, skip_serializing_if = "is_default")]
    pub weight: Gpus,
}

/// GPUs that are held for a job that has not started on them yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub job: JobId,
    pub shape: Shape,
    pub slots: Arc<[Slot]>,
    #[serde(rename = "stay")]
    pub preemption: PreemptionInfo,
}

/// A region's order to run an attempt on particular nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AttemptOrder {
    pub run: RunOrder,
    pub slots: Arc<[Slot]>,
    #[serde(rename = "stay")]
    pub preemption: PreemptionInfo,
    /// Whether the ranks have exited and only wait for the store, so that their resources are free for others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_waiting_for_store: bool,
}

/// The part of an attempt's order that is the same for every rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunOrder {
    pub attempt: AttemptId,
    pub owner: Owner,
    pub spec: Arc<JobSpec>,
    pub shape: Shape,
    pub grace: Duration,
    /// The checkpoint to resume from.
    pub resume: Option<FileSet>,
    /// The path or URL of each of the job's datasets in this region.
    pub datasets: Vec<(DatasetName, String)>,
    /// A checkpoint interval that replaces the policy's. It is set where spot reclaims make more frequent
    /// checkpoints worthwhile.
    pub checkpoint_every: Option<Duration>,
    pub master_addr: String,
    pub master_port: u16,
    /// Whether the attempt has already started. A node that has no record of it must not start it again.
    pub has_started: bool,
    pub stop: Option<StopOrder>,
    /// The number of the snapshot (a local copy of a save) that every rank of a gang should take. It is rank
    /// 0's latest request, or 0 if there is none.
    pub take: u32,
    /// The number in `take` once every rank of the gang has taken that snapshot or never will, and 0 until
    /// then. The job waits for this before it continues.
    pub release: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub permits: Option<Arc<Permits>>,
    /// The order to detect the job's saves, if its files are watched.
    #[serde(default, skip_serializing_if = "is_default")]
    pub autosave: Option<Autosave>,
    /// The original job, if this one is a resubmission. The job's folders keep the original's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub continues: Option<JobId>,
    /// The job's image by its digest, if an attempt has already found that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned_image: Option<Box<str>>,
    /// Whether each node should keep the rank's folder for a time, because the files could not all be
    /// committed. A node that is still trying to store them stops.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keep_files: bool,
}

/// The permits that allow an exclusive job's ranks to keep running.
///
/// A node counts a permit from the time of its request, by its own clock. So a permit expires no later than
/// `length` after the region granted it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Permits {
    pub length: Duration,
    /// The number of the latest request that is granted, for each rank.
    pub granted: Vec<u64>,
}

impl RunOrder {
    fn size_bound(&self) -> usize {
        let permits = self.permits.as_ref().map_or(0, |permits| permits.granted.len());
        let round = self.autosave.as_ref().and_then(|autosave| autosave.round.as_ref());
        let versions = round.map_or(0, |round| round.versions.len());
        let image = self.pinned_image.as_ref().map_or(0, |image| 6 * image.len());
        1024 + image + 3200 * self.datasets.len() + 21 * (permits + versions) + self.spec.size_bound()
    }
}

/// An order to send the job its stop signal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopOrder {
    /// The job will run again, so its files matter only if they contain a save.
    Save,
    /// The job will not run again. Its results are kept whether or not it saves.
    End,
}

/// A cluster's order to one node, to run one rank of an attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankOrder {
    pub run: RunOrder,
    pub rank: u16,
    /// The indices of the node's GPUs that the rank may use.
    pub gpus: Vec<u16>,
}

impl Entry for RankOrder {
    type Key = AttemptId;

    fn key(&self) -> AttemptId {
        self.run.attempt.clone()
    }

    fn size_bound(&self) -> usize {
        self.run.size_bound() + SLOT_BYTES
    }
}

/// A row of the table that a cluster machine keeps for its region: something that it has observed or
/// proposes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClusterFact {
    /// The cluster's answer to the [`Candidate`] with this `ticket`.
    Answer {
        job: JobId,
        ticket: u64,
        verdict: Verdict,
    },
    Node {
        node: NodeName,
        state: NodeState,
    },
    /// The sum of the utilisation of a node's GPUs.
    Busy {
        node: NodeName,
        gpus: Gpus,
    },
    Rank(Box<RankStatus>),
    Market(Market),
    /// An inventory result: a rank that has started on this node, with the order that started it.
    Found {
        node: NodeName,
        order: Box<RankOrder>,
    },
    /// An inventory result: when this node last heard from the region as it was before, and the attempts that
    /// it was given in the minute before that.
    LastOrders {
        node: NodeName,
        attempts: Vec<AttemptId>,
        heard_at: Timestamp,
    },
    /// An inventory result: a node that the provider has.
    Listed(NodeName),
    /// The end of an inventory: every node has reported what it runs, or has timed out.
    #[serde(rename = "surveyed")]
    InventoryDone,
    /// A node, or the provider, has something from an earlier region of this name.
    EarlierRegion,
}

/// The key of a [`ClusterFact`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FactKey {
    Answer(JobId),
    Node(NodeName),
    Busy(NodeName),
    Rank(AttemptId, u16),
    Market,
    Found(AttemptId, u16),
    LastOrders(NodeName),
    Listed(NodeName),
    #[serde(rename = "surveyed")]
    InventoryDone,
    EarlierRegion,
}

impl Entry for ClusterFact {
    type Key = FactKey;

    fn key(&self) -> FactKey {
        match self {
            Self::Answer { job, .. } => FactKey::Answer(job.clone()),
            Self::Node { node, .. } => FactKey::Node(node.clone()),
            Self::Busy { node, .. } => FactKey::Busy(node.clone()),
            Self::Rank(status) => FactKey::Rank(status.attempt.clone(), status.rank),
            Self::Market(_) => FactKey::Market,
            Self::Found { order, .. } => FactKey::Found(order.key(), order.rank),
            Self::LastOrders { node, .. } => FactKey::LastOrders(node.clone()),
            Self::Listed(node) => FactKey::Listed(node.clone()),
            Self::InventoryDone => FactKey::InventoryDone,
            Self::EarlierRegion => FactKey::EarlierRegion,
        }
    }

    fn size_bound(&self) -> usize {
        match self {
            Self::Answer { verdict: Verdict::Proposal(proposal), .. } => {
                256 + SLOT_BYTES * proposal.slots.len() + 64 * proposal.victims.len()
            }
            Self::Node { state: NodeState::Ready(hardware), .. } => hardware.size_bound(),
            Self::Rank(_) => RankStatus::SIZE_BOUND,
            Self::Found { order, .. } => order.size_bound(),
            Self::LastOrders { attempts, .. } => 256 + ATTEMPT_ID_BYTES * attempts.len(),
            _ => 512,
        }
    }
}

/// A cluster's answer to a [`Candidate`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Proposal(Proposal),
    /// The cluster cannot place the job now, and has made no reservation for it.
    #[serde(rename = "no_room")]
    NoCapacity,
    /// The job does not fit yet, but has a backfill reservation. The cluster starts nothing that could delay
    /// it beyond `by`.
    Reserved {
        by: Timestamp,
    },
    /// The job would fit, but the capacity is reserved for another `job`.
    HeldFor {
        job: JobId,
        until: Timestamp,
    },
}

/// A placement that a cluster proposes. The region checks it again before it commits to it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub slots: Arc<[Slot]>,
    /// The jobs that must be preempted to free the slots.
    pub victims: Vec<JobId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// A leased node that the provider has created, and that has not reported yet.
    Booting,
    Ready(Hardware),
    /// The node has not reported within the node timeout. Its attempts are lost.
    Silent,
    /// A leased node that the provider no longer has.
    Gone,
    /// A leased node that the provider did not create.
    Refused(Refusal),
}

/// What a provider publishes about a cluster. Clouds publish prices and not their stock, so in production
/// `nodes` is the topology's limit.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Market {
    /// The most nodes that can be leased at the same time, including those already leased.
    pub nodes: u32,
    pub usd_per_gpu_hour: f64,
}

impl Market {
    /// The prices of a GPU-hour that an operator or a provider may give.
    pub const PRICES: std::ops::RangeInclusive<f64> = 0.0..=1e6;
}

/// A row of the table that a node keeps for its cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeFact {
    Hardware(Hardware),
    /// The sum of the utilisation of the node's GPUs.
    Busy(Gpus),
    Rank(Box<RankStatus>),
    /// The order of a rank that has started, reported back to a cluster that has restarted until that cluster
    /// has sent its own orders. A restored region may have no other record of the rank.
    Order(Box<RankOrder>),
    /// What the node last did for the cluster's previous session. It is reported for as long as `Order` is.
    LastOrders {
        /// The attempts that the node was given in the last minute of that session.
        attempts: Vec<AttemptId>,
        /// The time since that session was last heard.
        silent_for: Duration,
    },
}

/// The key of a [`NodeFact`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeKey {
    Hardware,
    Busy,
    Rank(AttemptId),
    Order(AttemptId),
    LastOrders,
}

impl Entry for NodeFact {
    type Key = NodeKey;

    fn key(&self) -> Self::Key {
        match self {
            Self::Hardware(_) => NodeKey::Hardware,
            Self::Busy(_) => NodeKey::Busy,
            Self::Rank(status) => NodeKey::Rank(status.attempt.clone()),
            Self::Order(order) => NodeKey::Order(order.key()),
            Self::LastOrders { .. } => NodeKey::LastOrders,
        }
    }

    fn size_bound(&self) -> usize {
        match self {
            Self::Hardware(hardware) => hardware.size_bound(),
            Self::Order(order) => order.size_bound(),
            Self::LastOrders { attempts, .. } => 256 + ATTEMPT_ID_BYTES * attempts.len(),
            Self::Busy(_) | Self::Rank(_) => RankStatus::SIZE_BOUND,
        }
    }
}
