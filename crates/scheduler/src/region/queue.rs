//! The jobs that want room, in the order in which they should get it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{JobId, Shape, Timestamp};

use super::pool::PoolId;

/// Clusters see only this many jobs, so their rounds do not grow with the queue.
const HEAD: usize = 512;

/// Highest priority first, then least slack.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    priority: Reverse<u16>,
    start_by: Timestamp,
    pub job: JobId,
}

impl Rank {
    pub fn new(priority: u16, start_by: Timestamp, job: JobId) -> Self {
        Self { priority: Reverse(priority), start_by, job }
    }

    pub fn priority(&self) -> u16 {
        self.priority.0
    }

    pub fn start_by(&self) -> Timestamp {
        self.start_by
    }
}

/// One job's search for room. It escalates: free room that is paid for, then preemption, then rent.
#[derive(Debug, Clone)]
pub(super) struct Want {
    pub rank: Rank,
    pub shape: Shape,
    /// The paid-for pools that could run it.
    pub paid: Vec<PoolId>,
    pub ticket: u64,
    pub may_preempt: bool,
    /// The pools that have said "no room".
    pub refused: BTreeSet<PoolId>,
    /// The pool in which nodes are being rented for it.
    pub rent: Option<PoolId>,
    /// It should be renting, and no pool has the nodes on offer.
    pub is_unsupplied: bool,
}

impl Want {
    pub fn is_refused_everywhere(&self) -> bool {
        self.paid.iter().all(|pool| self.refused.contains(pool))
    }
}

#[derive(Default)]
pub(super) struct Queue {
    wants: BTreeMap<JobId, Want>,
    head: BTreeSet<Rank>,
    tail: BTreeSet<Rank>,
    unsupplied: BTreeSet<JobId>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.wants.len()
    }

    pub fn get(&self, job: &JobId) -> Option<&Want> {
        self.wants.get(job)
    }

    /// For changes that leave the rank as it is.
    pub fn get_mut(&mut self, job: &JobId) -> Option<&mut Want> {
        self.wants.get_mut(job)
    }

    pub fn is_in_head(&self, rank: &Rank) -> bool {
        self.tail.first().is_none_or(|first| rank < first)
    }

    /// Whether the paid-for pools have nothing for it, even by preempting.
    pub fn is_exhausted(&self, want: &Want) -> bool {
        want.paid.is_empty()
            || (want.may_preempt && want.is_refused_everywhere())
            || !self.is_in_head(&want.rank)
    }

    pub fn in_order(&self) -> impl Iterator<Item = &Want> {
        self.head.iter().chain(&self.tail).map(|rank| &self.wants[&rank.job])
    }

    /// How many jobs are ahead, counting no further than the head.
    pub fn ahead_of(&self, rank: &Rank) -> usize {
        self.head.range(..rank).count()
    }

    pub fn unsupplied(&self) -> impl Iterator<Item = JobId> {
        self.unsupplied.iter().cloned()
    }

    /// Returns the other job that this moved into or out of the head, if any.
    pub fn put(&mut self, want: Want) -> Option<JobId> {
        let (job, rank) = (want.rank.job.clone(), want.rank.clone());
        if want.is_unsupplied {
            self.unsupplied.insert(job.clone());
        } else {
            self.unsupplied.remove(&job);
        }
        match self.wants.insert(job, want) {
            Some(old) if old.rank == rank => return None,
            Some(old) => _ = self.head.remove(&old.rank) || self.tail.remove(&old.rank),
            None => {}
        }
        if self.is_in_head(&rank) {
            self.head.insert(rank);
        } else {
            self.tail.insert(rank);
        }
        self.rebalance()
    }

    /// Returns the job that took its place in the head, if any.
    pub fn remove(&mut self, job: &JobId) -> Option<JobId> {
        let rank = self.wants.remove(job)?.rank;
        self.unsupplied.remove(job);
        _ = self.head.remove(&rank) || self.tail.remove(&rank);
        self.rebalance()
    }

    fn rebalance(&mut self) -> Option<JobId> {
        let (moved, into) = match self.head.len() {
            HEAD => return None,
            ..HEAD => (self.tail.pop_first()?, &mut self.head),
            _ => (self.head.pop_last()?, &mut self.tail),
        };
        into.insert(moved.clone());
        Some(moved.job)
    }
}
