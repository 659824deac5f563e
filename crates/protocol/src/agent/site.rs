//! The tables that a region, its clusters and their nodes keep for each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sunward_domain::{
    AttemptId, Bytes, Cpus, DatasetName, Duration, FileSet, Gpus, JobId, JobSpec, NodeName, Owner,
    SchedulingRequest, Shape, Slot, TeamName, Timestamp, Urgency, is_default,
};

use super::{Autosave, Entry, Noticed, Saves};

const SLOT_BYTES: usize = 300;

/// What a region has committed or wants, as one of its clusters needs to know it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClusterOrder {
    Candidate(Candidate),
    Ranking(Ranking),
    #[serde(rename = "closures")]
    Cordons(Vec<Cordon>),
    Claim(Claim),
    Attempt(Box<AttemptOrder>),
    /// A node to have, or with `wanted` off, to delete.
    Lease {
        node: NodeName,
        wanted: bool,
    },
    /// The region has been restored. Find out what runs and what is rented, and change none of it.
    #[serde(rename = "survey")]
    Inventory,
}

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
        }
    }

    fn size_bound(&self) -> usize {
        match self {
            Self::Claim(claim) => 512 + SLOT_BYTES * claim.slots.len(),
            Self::Attempt(attempt) => attempt.run.size_bound() + SLOT_BYTES * attempt.slots.len(),
            Self::Ranking(ranking) => 100 * (1 + ranking.admissions.len() + ranking.surplus.len()),
            Self::Cordons(cordons) => 256 * (1 + cordons.len()),
            Self::Candidate(_) => 6144,
            Self::Lease { .. } | Self::Inventory => 512,
        }
    }
}

/// A job from the head of the region's queue, for which the cluster should find room.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub job: JobId,
    /// New each time the region asks afresh. An answer counts only for the ticket that it names.
    pub ticket: u64,
    #[serde(rename = "bid")]
    pub request: Arc<SchedulingRequest>,
    pub may_preempt: bool,
}

/// The order in which the candidates should get room.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ranking {
    #[serde(rename = "turns")]
    pub admissions: Arc<[Admission]>,
    /// How far each team is over its share, which is what others may take back from it.
    pub surplus: BTreeMap<TeamName, Gpus>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    pub ticket: u64,
    /// As many as the job wants and its quotas allow.
    pub most_nodes: u16,
    pub within: Within,
}

/// What the job's team stays within if the job and those ahead of it start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Within {
    Nothing,
    Share,
    Guarantee,
}

/// A time in which a node, or with no `node` the whole cluster, takes no work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cordon {
    pub node: Option<NodeName>,
    pub from: Timestamp,
    /// `None` for a drain.
    pub until: Option<Timestamp>,
}

impl Cordon {
    pub fn is_in_the_way(&self, start: Timestamp, run: Duration) -> bool {
        start + run >= self.from && self.until.is_none_or(|until| start < until)
    }
}

/// How long a tenant stays, and who may end that.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PreemptionInfo {
    pub team: TeamName,
    pub ends_at: Timestamp,
    /// By its time limit.
    pub ends_by: Timestamp,
    /// Its priority, or `None` if it may not be preempted.
    pub yields_above: Option<u16>,
    /// `None` without a deadline.
    #[serde(rename = "haste")]
    pub urgency: Option<Urgency>,
    /// No other region may run it.
    #[serde(rename = "is_bound")]
    pub is_pinned: bool,
    /// Teams that may not take it for their share.
    pub safe_from: Vec<TeamName>,
    /// Nodes beyond the least that it needs.
    pub spare_nodes: u16,
    /// Preempting it would throw away its work since then. `None` if it saves when signalled.
    pub unsaved_since: Option<Timestamp>,
    pub restarts: u32,
}

/// Room held for a job that has not started in it yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub job: JobId,
    pub shape: Shape,
    pub slots: Arc<[Slot]>,
    #[serde(rename = "stay")]
    pub preemption: PreemptionInfo,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AttemptOrder {
    pub run: RunOrder,
    pub slots: Arc<[Slot]>,
    #[serde(rename = "stay")]
    pub preemption: PreemptionInfo,
}

/// What every rank of an attempt is told.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunOrder {
    pub attempt: AttemptId,
    pub owner: Owner,
    pub spec: Arc<JobSpec>,
    pub shape: Shape,
    pub grace: Duration,
    pub resume: Option<FileSet>,
    /// Where each of the job's datasets is in this region.
    pub datasets: Vec<(DatasetName, String)>,
    /// Set where reclaims make it worth asking for checkpoints more often than the policy does.
    pub checkpoint_every: Option<Duration>,
    pub master_addr: String,
    pub master_port: u16,
    /// The attempt has run. A node that has no record of it must not start it again.
    pub has_started: bool,
    pub stop: Option<StopOrder>,
    /// In a gang: rank 0 has asked for the checkpoint of this serial, and every rank should take its part.
    pub take: u32,
    /// In a gang: every rank has taken its part of this serial, so the job may go on.
    pub release: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub permits: Option<Arc<Permits>>,
    /// Set for a job whose own saves are to be noticed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub autosave: Option<Autosave>,
    /// The job that it continues, whose name its folders keep.
    #[serde(default, skip_serializing_if = "is_default")]
    pub continues: Option<JobId>,
    /// Its files could not all be committed, so each node is to keep its own for a time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keep_files: bool,
}

/// An exclusive job's leave to run. A permit is counted from when its node asked, by that node's clock, so
/// it has lapsed `length` after the region granted it at the latest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Permits {
    pub length: Duration,
    /// By rank, the request that is granted.
    pub granted: Vec<u64>,
}

impl RunOrder {
    fn size_bound(&self) -> usize {
        let permits = self.permits.as_ref().map_or(0, |permits| permits.granted.len());
        let round = self.autosave.as_ref().and_then(|autosave| autosave.round.as_ref());
        let versions = round.map_or(0, |round| round.versions.len());
        1024 + 3200 * self.datasets.len() + 21 * (permits + versions) + self.spec.size_bound()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopOrder {
    /// Signal it. It will run again, so its files matter only if they hold a save.
    Save,
    /// Signal it, and keep its results whether or not it saves.
    End,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankOrder {
    pub run: RunOrder,
    pub rank: u16,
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

/// What a cluster knows or proposes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClusterFact {
    Answer {
        job: JobId,
        ticket: u64,
        verdict: Verdict,
    },
    Node {
        node: NodeName,
        state: NodeState,
    },
    Busy {
        node: NodeName,
        gpus: Gpus,
    },
    Rank(Box<RankStatus>),
    Market(Market),
    /// In a survey: a rank that has started on this node, as it was ordered.
    Found {
        node: NodeName,
        order: Box<RankOrder>,
    },
    /// In a survey: the provider has this node.
    Listed(NodeName),
    /// Every node has said what it runs, or has had its time.
    #[serde(rename = "surveyed")]
    InventoryDone,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FactKey {
    Answer(JobId),
    Node(NodeName),
    Busy(NodeName),
    Rank(AttemptId, u16),
    Market,
    Found(AttemptId, u16),
    Listed(NodeName),
    #[serde(rename = "surveyed")]
    InventoryDone,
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
            Self::Listed(node) => FactKey::Listed(node.clone()),
            Self::InventoryDone => FactKey::InventoryDone,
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
            _ => 512,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Proposal(Proposal),
    NoRoom,
    /// No room yet, and nothing that could delay it beyond `by` will be started.
    Reserved {
        by: Timestamp,
    },
    /// There is room, but it is reserved.
    HeldFor {
        job: JobId,
        until: Timestamp,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub slots: Arc<[Slot]>,
    pub victims: Vec<JobId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Ready(Hardware),
    /// Not heard for the node timeout. Its attempts are lost.
    Silent,
    /// A leased node that the provider no longer has.
    Gone,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub gpus: u16,
    /// Where these differ from the cluster's.
    pub cpus: Option<Cpus>,
    pub memory: Option<Bytes>,
    /// Nodes of one rack or fabric have the fastest links between them.
    pub rack: Option<String>,
    /// Where the other nodes of a gang reach this one.
    pub address: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub faults: Vec<GpuFault>,
    /// Its cloud has said that it is about to take the machine back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_notice: bool,
}

impl Hardware {
    fn size_bound(&self) -> usize {
        1024 + 512 * self.faults.len()
    }
}

/// Why a device gets no new work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuFault {
    pub gpu: u16,
    pub why: String,
    /// What runs on it cannot be trusted either.
    pub is_fatal: bool,
}

/// What a provider offers now.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Market {
    /// The most that can be leased at once, counting those already leased.
    pub nodes: u32,
    pub usd_per_gpu_hour: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeFact {
    Hardware(Hardware),
    /// Its devices' utilisation, added up.
    Busy(Gpus),
    Rank(Box<RankStatus>),
    /// Of a rank that has started, until a cluster that has restarted has given its own orders. Its region may have none.
    Order(Box<RankOrder>),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeKey {
    Hardware,
    Busy,
    Rank(AttemptId),
    Order(AttemptId),
}

impl Entry for NodeFact {
    type Key = NodeKey;

    fn key(&self) -> Self::Key {
        match self {
            Self::Hardware(_) => NodeKey::Hardware,
            Self::Busy(_) => NodeKey::Busy,
            Self::Rank(status) => NodeKey::Rank(status.attempt.clone()),
            Self::Order(order) => NodeKey::Order(order.key()),
        }
    }

    fn size_bound(&self) -> usize {
        match self {
            Self::Hardware(hardware) => hardware.size_bound(),
            Self::Order(order) => order.size_bound(),
            Self::Busy(_) | Self::Rank(_) => RankStatus::SIZE_BOUND,
        }
    }
}

/// How one rank of an attempt stands. Its node repeats this until the order is withdrawn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub attempt: AttemptId,
    pub rank: u16,
    pub started: bool,
    /// For an exclusive job, the number of its latest request for a permit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wants_permit: u64,
    /// The serial of the latest checkpoint that the job has asked for here.
    pub asked: u32,
    /// The serial of the latest local snapshot.
    pub taken: u32,
    /// The serial of the latest snapshot that succeeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub whole: u32,
    /// `None` unless its files are watched.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saves: Option<Saves>,
    /// Its files are watched, and it wrote no save between our signal and its end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ignored_signal: bool,
    /// The latest snapshot that is whole in the region's store.
    pub part: Option<Part>,
    pub exit: Option<Exit>,
    /// The processes are gone, and their log and `final_files` are in the region's store.
    pub collected: bool,
    /// The results, and the checkpoint folder too if it holds a save. `None` if there are no files.
    #[serde(rename = "leftovers")]
    pub final_files: Option<FileSet>,
    /// Nothing of the checkpoint folder is missing from `final_files`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_checkpoint_folder: bool,
    /// What could not be stored, and why.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unstored: Option<String>,
    /// The node will keep the rank's folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kept: Option<Box<KeptFolder>>,
}

/// Where and until when a node keeps files that could not be stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeptFolder {
    pub path: String,
    pub until: Timestamp,
}

impl RankStatus {
    const SIZE_BOUND: usize = 6144;

    pub fn new(attempt: AttemptId, rank: u16) -> Self {
        Self {
            attempt,
            rank,
            started: false,
            wants_permit: 0,
            asked: 0,
            taken: 0,
            whole: 0,
            saves: None,
            ignored_signal: false,
            part: None,
            exit: None,
            collected: false,
            final_files: None,
            has_checkpoint_folder: false,
            unstored: None,
            kept: None,
        }
    }
}

/// One node's share of a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub serial: u32,
    pub files: FileSet,
    /// How long the rank had run, by its node's clock.
    pub elapsed: Duration,
    /// `None` if the job asked for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub noticed: Option<Noticed>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    /// It ended by itself, before any signal of ours.
    Finished {
        code: i32,
        /// A signal killed it, and `code` is 128 plus the signal's number.
        #[serde(default, skip_serializing_if = "is_default")]
        by_signal: bool,
    },
    /// It ended after our signal. `saved` if every process ended cleanly within the grace period.
    Stopped {
        code: i32,
        saved: bool,
        elapsed: Duration,
    },
    /// It was told to stop before it had started.
    NeverStarted,
    Unprepared {
        message: String,
        damaged_checkpoint: bool,
    },
    /// It was killed for taking this much of a disk that was nearly full.
    FilledDisk {
        bytes: Bytes,
    },
    /// Its supervisor is gone and left no result.
    Vanished,
}

impl Exit {
    pub const SUCCESS: Self = Self::with_code(0);

    /// The program called `exit`.
    pub const fn with_code(code: i32) -> Self {
        Self::Finished { code, by_signal: false }
    }
}
