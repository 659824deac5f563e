//! The jobs that want room. Each account's like jobs wait in a lane, in a fixed order; which lane goes
//! next is for the ranking to say.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use sunward_domain::reason::WhyPending;
use sunward_domain::{Account, Class, Gpus, JobId, SchedulingRequest, TeamName, Timestamp};
use sunward_protocol::agent::{Admission, Verdict};

use super::pool::PoolId;

/// Within a lane: the user's own priority, then least slack.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub own_priority: Reverse<i16>,
    pub start_by: Timestamp,
    pub job: JobId,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    /// The priority, and whether the express lane.
    pub tier: Reverse<(u16, bool)>,
    pub account: Account,
    pub class: Class,
    /// Where its jobs look for room without a lease: the paid-for pools, and for a tight job spot ones too.
    pub pools: Vec<PoolId>,
    /// Its jobs run somewhere already, and are only moving.
    pub is_counted: bool,
}

/// One job's search for room. It escalates: free room that is paid for, then preemption, then rent.
#[derive(Debug, Clone)]
pub(super) struct Want {
    pub request: Arc<SchedulingRequest>,
    pub lane: Arc<Lane>,
    pub rank: Rank,
    pub ticket: u64,
    pub may_preempt: bool,
    /// What each pool that has no room for it has said.
    pub refusals: BTreeMap<PoolId, Verdict>,
    /// The pool in which nodes are being rented for it.
    pub rent: Option<PoolId>,
    /// It should be renting, and no pool has the nodes on offer.
    pub is_unsupplied: bool,
}

impl Want {
    pub fn is_refused_everywhere(&self) -> bool {
        self.lane.pools.iter().all(|pool| self.refusals.contains_key(pool))
    }
}

/// A job in the head of the queue, which is all that clusters and the planner see of it.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Place {
    pub position: usize,
    pub turn: Admission,
    /// Why it may not use paid-for nodes.
    pub bar: Option<Box<WhyPending>>,
}

#[derive(Default)]
pub(super) struct Queue {
    pub wants: BTreeMap<JobId, Box<Want>>,
    pub lanes: BTreeMap<Arc<Lane>, BTreeSet<Rank>>,
    pub head: BTreeMap<JobId, Place>,
    /// Lanes in which a limit keeps a job out, and why the first.
    pub stopped: BTreeMap<Lane, WhyPending>,
    pub surplus: BTreeMap<TeamName, Gpus>,
    /// The head must be ranked again.
    pub is_stale: bool,
    /// Every job is of one account and under no quota, so no change of usage can reorder them.
    pub is_uncontested: bool,
    /// For each lane that the head could not hold, its first job that was left out.
    pub cuts: BTreeMap<Lane, Rank>,
    /// How many jobs may leave an uncontested head before it is filled up. `None` if it has every job.
    pub departures_left: Option<usize>,
    unsupplied: BTreeSet<JobId>,
    /// Newest first.
    recent_bids: VecDeque<Arc<SchedulingRequest>>,
}

impl Queue {
    pub fn get(&self, job: &JobId) -> Option<&Want> {
        self.wants.get(job).map(Box::as_ref)
    }

    /// Whether its turn has come and the paid-for pools have nothing for it, even by preempting.
    pub fn is_exhausted(&self, want: &Want) -> bool {
        let is_refused = want.lane.pools.is_empty() || (want.may_preempt && want.is_refused_everywhere());
        self.head.get(&want.rank.job).is_some_and(|place| is_refused || place.bar.is_some())
    }

    pub fn head_in_order(&self) -> Vec<&Want> {
        let mut head: Vec<_> =
            self.head.iter().filter_map(|(job, place)| Some((place.position, self.get(job)?))).collect();
        head.sort_unstable_by_key(|(position, _)| *position);
        head.into_iter().map(|(_, want)| want).collect()
    }

    pub fn share_lane(&self, lane: Lane) -> Arc<Lane> {
        self.lanes.get_key_value(&lane).map_or_else(|| lane.into(), |(known, _)| known.clone())
    }

    /// A long queue is mostly sweeps, whose jobs ask for the same.
    pub fn share_bid(&mut self, request: SchedulingRequest) -> Arc<SchedulingRequest> {
        const BIDS_KEPT: usize = 64;
        self.recent_bids.iter().find(|known| ***known == request).cloned().unwrap_or_else(|| {
            self.recent_bids.truncate(BIDS_KEPT - 1);
            self.recent_bids.push_front(request.into());
            self.recent_bids[0].clone()
        })
    }

    pub fn unsupplied(&self) -> impl Iterator<Item = JobId> {
        self.unsupplied.iter().cloned()
    }

    pub fn put(&mut self, want: Want) {
        let job = want.rank.job.clone();
        let is_as_ranked = |old: &Want| (old.ticket, old.rent) == (want.ticket, want.rent);
        if !self.get(&job).is_some_and(is_as_ranked) {
            self.is_stale |=
                self.is_in_sight(&want) || self.get(&job).is_some_and(|old| self.is_in_sight(old));
            self.leave_lane(&job);
            self.lanes.entry(want.lane.clone()).or_default().insert(want.rank.clone());
        }
        if want.is_unsupplied {
            self.unsupplied.insert(job.clone());
        } else {
            self.unsupplied.remove(&job);
        }
        self.wants.insert(job, want.into());
    }

    /// A job behind its lane's cut has no part in the ranking, so its coming and going cost none.
    fn is_in_sight(&self, want: &Want) -> bool {
        self.cuts.get(&*want.lane).is_none_or(|cut| want.rank <= *cut)
    }

    /// Shares, usage or the jobs that wait are not what they were when the head was ranked.
    pub fn note_change(&mut self) {
        self.is_stale |= !self.is_uncontested;
    }

    pub fn remove(&mut self, job: &JobId) {
        if self.get(job).is_some_and(|want| self.is_in_sight(want)) {
            self.note_change();
            self.is_stale |= self.departures_left == Some(0);
            self.departures_left = self.departures_left.map(|left| left.saturating_sub(1));
        }
        self.leave_lane(job);
        self.wants.remove(job);
        self.head.remove(job);
        self.unsupplied.remove(job);
    }

    fn leave_lane(&mut self, job: &JobId) {
        let Some(Want { lane, rank, .. }) = self.wants.get(job).map(Box::as_ref) else { return };
        if self.lanes.get_mut(lane).is_some_and(|ranks| ranks.remove(rank) && ranks.is_empty()) {
            self.lanes.remove(lane);
        }
    }
}
