//! The jobs that wait for capacity.
//!
//! Similar jobs of one account wait in a sub-queue, in a fixed order. Ranking merges the sub-queues by fair
//! share, and keeps only the first part of the result: the head. Clusters and the planner see nothing but the
//! head.

mod entry;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use sunward_domain::reason::WhyPending;
use sunward_domain::{JobId, SchedulingRequest, TeamName};
use sunward_protocol::agent::{Verdict, Within};

use crate::region::env::{ClusterId, Env, PerCluster};

pub use self::entry::{Head, HeadEntry, QueueEntry, QueueKey, SubQueue};

/// The number of recent requests that are kept, so that entries with equal requests can use one copy.
const REQUESTS_KEPT: usize = 64;

pub struct Queue {
    entries: BTreeMap<JobId, Box<QueueEntry>>,
    sub_queues: BTreeMap<Arc<SubQueue>, BTreeSet<QueueKey>>,
    head: Head,
    /// Whether `head`, the first jobs in ranked order, is out of date.
    is_stale: bool,
    /// For each cluster, the jobs that nodes are being leased for.
    renters: PerCluster<BTreeSet<JobId>>,
    /// The clusters whose renters have changed since the leases were last sized.
    changed_renters: BTreeSet<ClusterId>,
    /// The jobs that should rent, and that no cluster can supply now.
    unsupplied: BTreeSet<JobId>,
    recent_requests: VecDeque<Arc<SchedulingRequest>>,
}

/// Methods that read the queue.
impl Queue {
    pub fn new(env: &Env) -> Self {
        Self {
            entries: BTreeMap::new(),
            sub_queues: BTreeMap::new(),
            head: Head::default(),
            is_stale: false,
            renters: PerCluster::new(env, |_| BTreeSet::new()),
            changed_renters: BTreeSet::new(),
            unsupplied: BTreeSet::new(),
            recent_requests: VecDeque::new(),
        }
    }

    pub fn get(&self, id: &JobId) -> Option<&QueueEntry> {
        self.entries.get(id).map(Box::as_ref)
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = &JobId> {
        self.entries.keys()
    }

    /// The sub-queues in order of priority, each with its jobs in order.
    pub fn sub_queues(&self) -> impl Iterator<Item = (&SubQueue, &BTreeSet<QueueKey>)> {
        self.sub_queues.iter().map(|(sub_queue, keys)| (&**sub_queue, keys))
    }

    /// Whether any job looks for capacity in `cluster` without renting there.
    pub fn is_wanted(&self, cluster: ClusterId) -> bool {
        self.sub_queues.keys().any(|sub_queue| sub_queue.clusters.contains(&cluster))
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    /// Whether the job is in the head, and no quota keeps it from owned or reserved nodes.
    pub fn may_use_paid_gpus(&self, id: &JobId) -> bool {
        self.head.entries.get(id).is_some_and(|place| place.paid_blocker.is_none())
    }

    pub fn head_in_order(&self) -> Vec<&QueueEntry> {
        let entries =
            self.head.entries.iter().filter_map(|(id, place)| Some((place.position, self.get(id)?)));
        let mut entries: Vec<_> = entries.collect();
        entries.sort_unstable_by_key(|(position, _)| *position);
        entries.into_iter().map(|(_, entry)| entry).collect()
    }

    /// A sample of all waiting jobs, each with the number of jobs that it stands for. It has every job in the head.
    /// The rest of a sub-queue is stood for by its first and its last job, unless a quota holds them back.
    pub fn sample(&self) -> Vec<(&QueueEntry, f64)> {
        let mut sample: Vec<_> =
            self.head.entries.keys().filter_map(|id| Some((self.get(id)?, 1.0))).collect();
        if self.head.cutoffs.is_empty() {
            return sample;
        }
        let mut in_head = BTreeMap::<&SubQueue, usize>::new();
        sample.iter().for_each(|(entry, _)| *in_head.entry(&entry.sub_queue).or_default() += 1);
        for (sub_queue, cutoff) in &self.head.cutoffs {
            let keys =
                self.sub_queues.get(sub_queue).filter(|_| !self.head.over_limit.contains_key(sub_queue));
            let Some(keys) = keys else { continue };
            let rest = keys.len() - in_head.get(sub_queue).unwrap_or(&0);
            let ends = [keys.range(cutoff..).next(), keys.range(cutoff..).next_back()].into_iter().flatten();
            sample.extend(ends.map(|key| (&*self.entries[&key.job], rest as f64 / 2.0)));
        }
        sample
    }

    pub fn renters(&self, cluster: ClusterId) -> impl Iterator<Item = &QueueEntry> {
        self.renters[cluster].iter().filter_map(|id| self.get(id))
    }

    pub fn count_renters(&self, cluster: ClusterId) -> usize {
        self.renters[cluster].len()
    }

    pub fn is_renting(&self, id: &JobId, cluster: ClusterId) -> bool {
        self.renters[cluster].contains(id)
    }

    pub fn unsupplied(&self) -> impl Iterator<Item = &JobId> {
        self.unsupplied.iter()
    }

    /// Whether the job is in the head (the ranked front of the queue), and no cluster can place it without
    /// renting, even by preempting.
    pub fn is_exhausted(&self, entry: &QueueEntry) -> bool {
        let is_refused =
            entry.sub_queue.clusters.is_empty() || (entry.may_preempt && entry.is_refused_everywhere());
        self.head.entries.get(entry.job()).is_some_and(|place| is_refused || place.paid_blocker.is_some())
    }

    /// The quota that keeps this job, or one ahead of it in its sub-queue, out of the head. `None` if the job
    /// is in the head, or no quota is the cause.
    pub fn limit_on(&self, entry: &QueueEntry) -> Option<&WhyPending> {
        if self.head.entries.contains_key(entry.job()) {
            None
        } else {
            self.head.over_limit.get(&*entry.sub_queue)
        }
    }

    /// Whether the job has been considered, and has found neither capacity nor nodes to rent.
    pub fn is_unschedulable(&self, id: &JobId) -> bool {
        self.get(id).is_some_and(|entry| {
            entry.renting_in.is_none() && (self.is_exhausted(entry) || self.limit_on(entry).is_some())
        })
    }

    /// The teams other than `except` that have a ranked waiting job which is within their fair share.
    pub fn teams_owed(&self, except: &TeamName) -> Vec<TeamName> {
        if self.sub_queues.keys().all(|sub_queue| sub_queue.account.team == *except) {
            return Vec::new();
        }
        let owed = self.head.entries.iter().filter(|(_, place)| place.admission.within != Within::Nothing);
        let teams: BTreeSet<_> = owed.map(|(id, _)| &self.entries[id].request.account.team).collect();
        teams.into_iter().filter(|team| *team != except).cloned().collect()
    }

    /// # Panics
    /// If an index disagrees with the entries.
    pub fn check_invariants(&self) {
        assert_eq!(self.sub_queues.values().map(BTreeSet::len).sum::<usize>(), self.entries.len());
        for (id, entry) in &self.entries {
            assert!(self.sub_queues[&entry.sub_queue].contains(&entry.key), "{id} is not in its sub-queue");
            assert_eq!(self.unsupplied.contains(id), entry.is_unsupplied, "{id} is indexed wrongly");
        }
        for (cluster, renters) in self.renters.iter() {
            let renting = self.entries.iter().filter(|(_, entry)| entry.renting_in == Some(cluster));
            assert!(renting.map(|(id, _)| id).eq(renters), "the index of renters is wrong");
        }
        assert!(
            self.head.entries.keys().all(|id| self.entries.contains_key(id)),
            "the head has a job that left"
        );
    }
}

/// Methods that change the queue.
impl Queue {
    /// Returns the queue's own copy of an equal sub-queue, so that its entries use one copy. If there is
    /// none, returns `sub_queue`.
    pub fn intern_sub_queue(&self, sub_queue: SubQueue) -> Arc<SubQueue> {
        self.sub_queues.get_key_value(&sub_queue).map_or_else(|| sub_queue.into(), |(known, _)| known.clone())
    }

    /// Returns a recent request that is equal, or else remembers and returns `request`. This saves memory,
    /// because a long queue is mostly sweeps of identical jobs.
    pub fn intern_request(&mut self, request: &Arc<SchedulingRequest>) -> Arc<SchedulingRequest> {
        self.recent_requests.iter().find(|known| *known == request).cloned().unwrap_or_else(|| {
            self.recent_requests.truncate(REQUESTS_KEPT - 1);
            self.recent_requests.push_front(request.clone());
            request.clone()
        })
    }

    pub fn put(&mut self, entry: QueueEntry) {
        let id = entry.job().clone();
        let is_as_ranked =
            |old: &QueueEntry| old.ticket == entry.ticket && old.renting_in == entry.renting_in;
        if !self.get(&id).is_some_and(is_as_ranked) {
            self.is_stale |=
                self.head.covers(&entry) || self.get(&id).is_some_and(|old| self.head.covers(old));
            self.set_renter(&id, entry.renting_in);
            self.leave_sub_queue(&id);
            self.sub_queues.entry(entry.sub_queue.clone()).or_default().insert(entry.key.clone());
        }
        if entry.is_unsupplied {
            self.unsupplied.insert(id.clone());
        } else {
            self.unsupplied.remove(&id);
        }
        self.entries.insert(id, entry.into());
    }

    pub fn remove(&mut self, id: &JobId) {
        if self.get(id).is_some_and(|entry| self.head.covers(entry)) {
            self.on_usage_changed();
            self.is_stale |= self.head.removals_until_refill == Some(0);
            self.head.removals_until_refill =
                self.head.removals_until_refill.map(|left| left.saturating_sub(1));
        }
        self.set_renter(id, None);
        self.leave_sub_queue(id);
        self.entries.remove(id);
        self.head.entries.remove(id);
        self.unsupplied.remove(id);
    }

    fn set_renter(&mut self, id: &JobId, cluster: Option<ClusterId>) {
        let before = self.get(id).and_then(|entry| entry.renting_in);
        if before == cluster {
            return;
        }
        if let Some(before) = before {
            self.renters[before].remove(id);
        }
        if let Some(cluster) = cluster {
            self.renters[cluster].insert(id.clone());
        }
        self.changed_renters.extend(before.into_iter().chain(cluster));
    }

    fn leave_sub_queue(&mut self, id: &JobId) {
        let Some(QueueEntry { sub_queue, key, .. }) = self.entries.get(id).map(Box::as_ref) else { return };
        if self.sub_queues.get_mut(sub_queue).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
            self.sub_queues.remove(sub_queue);
        }
    }

    /// Records that a cluster cannot place a job now. Returns false if the cluster had already refused it.
    pub fn add_refusal(&mut self, id: &JobId, cluster: ClusterId, refusal: Verdict) -> bool {
        self.entries.get_mut(id).is_some_and(|entry| entry.refusals.insert(cluster, refusal).is_none())
    }

    pub fn take_changed_renters(&mut self) -> BTreeSet<ClusterId> {
        std::mem::take(&mut self.changed_renters)
    }

    /// Marks the ranking as stale, so that the queue is ranked again.
    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Marks the ranking as stale, unless a change in usage cannot change the order.
    pub fn on_usage_changed(&mut self) {
        self.is_stale |= !self.head.is_uncontested;
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Replaces the head. Returns the jobs that entered it, left it, or gained or lost the use of owned or
    /// reserved nodes.
    pub fn set_head(&mut self, head: Head) -> Vec<JobId> {
        self.is_stale = false;
        let before = std::mem::replace(&mut self.head, head).entries;
        let is_changed = |(id, new): &(&JobId, &HeadEntry)| {
            before.get(*id).is_none_or(|old| old.paid_blocker.is_some() != new.paid_blocker.is_some())
        };
        let changed = self.head.entries.iter().filter(is_changed).map(|(id, _)| id);
        changed.chain(before.keys().filter(|id| !self.head.entries.contains_key(*id))).cloned().collect()
    }
}
