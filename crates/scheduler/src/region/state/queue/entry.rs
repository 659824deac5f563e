//! The values that the queue is made of. Their derived order is the order of the queue.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::reason::WhyPending;
use sunward_domain::{Account, Class, Gpus, JobId, SchedulingRequest, TeamName, Timestamp};
use sunward_protocol::agent::{Admission, Verdict};

use crate::region::env::ClusterId;

/// The sort key within a sub-queue: the user's own priority, then the earliest `start_by`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub own_priority: Reverse<i16>,
    pub start_by: Timestamp,
    pub job: JobId,
}

/// What the jobs of one sub-queue have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubQueue {
    /// The priority, and whether the jobs are express (short jobs that go first within their priority). Fair
    /// share orders only sub-queues of the same tier.
    pub tier: Reverse<(u16, bool)>,
    pub account: Account,
    pub class: Class,
    /// The clusters in which the jobs look for capacity without renting. These are the owned or reserved
    /// clusters, and any spot cluster in which the planner has advised them to preempt.
    pub clusters: Vec<ClusterId>,
    /// Whether the jobs already run somewhere and are only moving. If so, quotas count their GPUs already.
    pub is_running: bool,
}

/// One job's search for capacity. It escalates from free owned or reserved GPUs to preemption, and then to
/// renting.
#[derive(Debug, Clone)]
pub struct QueueEntry {
    pub request: Arc<SchedulingRequest>,
    pub sub_queue: Arc<SubQueue>,
    pub key: QueueKey,
    /// The number of the present question to the clusters. It changes whenever they must answer again.
    pub ticket: u64,
    pub may_preempt: bool,
    /// The answer of each cluster that cannot place the job now.
    pub refusals: BTreeMap<ClusterId, Verdict>,
    /// The cluster in which nodes are being leased for the job.
    pub renting_in: Option<ClusterId>,
    /// Whether the job should rent, and no cluster has the nodes on offer within the caps.
    pub is_unsupplied: bool,
}

impl QueueEntry {
    pub fn job(&self) -> &JobId {
        &self.key.job
    }

    pub fn is_refused_everywhere(&self) -> bool {
        self.sub_queue.clusters.iter().all(|cluster| self.refusals.contains_key(cluster))
    }
}

/// A job's place in the [`Head`], the ranked front of the queue.
#[derive(Debug, Clone, PartialEq)]
pub struct HeadEntry {
    pub position: usize,
    pub admission: Admission,
    /// Why the job may not use owned or reserved nodes, or `None` if it may. The job may still rent.
    pub paid_blocker: Option<Box<WhyPending>>,
}

/// The front of the queue, in ranked order. Clusters and the planner see only these jobs.
#[derive(Default)]
pub struct Head {
    pub entries: BTreeMap<JobId, HeadEntry>,
    /// The sub-queues in which a quota kept a job out of the head, each with the reason for the first such
    /// job.
    pub over_limit: BTreeMap<SubQueue, WhyPending>,
    /// The GPUs by which each team is over its share.
    pub surplus: BTreeMap<TeamName, Gpus>,
    /// For each sub-queue that did not fit in the head, the first job that was left out.
    pub cutoffs: BTreeMap<SubQueue, QueueKey>,
    /// Whether all jobs have one account and there are no quotas, so that no change in usage can reorder
    /// them.
    pub is_uncontested: bool,
    /// How many jobs may leave the head before it must be ranked again to fill their places. `None` if the
    /// head has every waiting job.
    pub removals_until_refill: Option<usize>,
}

impl Head {
    /// Whether ranking looked as far as this entry. An entry behind the cutoff can come and go without a new
    /// ranking.
    pub(super) fn covers(&self, entry: &QueueEntry) -> bool {
        self.cutoffs.get(&*entry.sub_queue).is_none_or(|cutoff| entry.key <= *cutoff)
    }
}
