//! Sizes each rented cluster to the jobs that are to run there, and gives idle nodes back.

use std::collections::BTreeSet;

use sunward_domain::{Bytes, Cpus, Duration, Gpus, NodeName, Shape, Timestamp};
use sunward_protocol::agent::{ClusterOrder, OrderKey};

use super::pool::{Pool, PoolId};
use super::queue::Want;
use super::record::LeaseRecord;
use super::{Record, Region};
use crate::allocation::FreeResources;

/// Keeps a failing provider from being called in a loop.
const PAUSE_AFTER_FAILURE: Duration = Duration::seconds(10);

pub(super) struct Lease {
    pub is_wanted: bool,
    has_come_up: bool,
    has_notice: bool,
    idle_since: Option<Timestamp>,
}

impl Lease {
    /// Notes that the node is up, and returns whether it may be used.
    pub fn came_up(&mut self) -> bool {
        self.has_come_up = true;
        self.is_wanted
    }

    /// Notes that the node is about to be taken back, and returns whether that is news of a loss.
    pub fn got_notice(&mut self) -> bool {
        self.has_come_up = true;
        !std::mem::replace(&mut self.has_notice, true) && self.is_wanted
    }

    pub fn is_booting(&self) -> bool {
        self.is_wanted && !self.has_come_up
    }
}

/// A pool's nodes as they will be once all have booted, for trying renters on.
struct Sketch {
    /// A node without a name is one that would have to be leased.
    nodes: Vec<(Option<NodeName>, FreeResources)>,
    empty_node: FreeResources,
    leasable: usize,
    spoken_for: BTreeSet<NodeName>,
}

impl Sketch {
    fn of(pool: &Pool, now: Timestamp) -> Self {
        let empty_node = FreeResources::empty_node(&pool.spec);
        let booting =
            pool.leases.iter().filter(|(_, lease)| lease.is_booting()).map(|(name, _)| (name, &empty_node));
        let ready = pool.table.ready_nodes().map(|(name, node)| (name, &node.soon));
        let nodes = ready
            .chain(booting)
            .filter(|(name, _)| pool.table.is_open(name, now, Duration::ZERO))
            .map(|(name, room)| (Some(name.clone()), room.clone()))
            .collect();
        Self { nodes, leasable: pool.leasable() as usize, empty_node, spoken_for: BTreeSet::new() }
    }

    /// Places the whole gang, on new nodes where it must, or nothing.
    fn place(&mut self, shape: Shape) -> bool {
        let ranks = usize::from(shape.nodes);
        let mut chosen: Vec<_> =
            (0..self.nodes.len()).filter(|index| self.nodes[*index].1.fits(shape)).collect();
        chosen.sort_by_cached_key(|index| self.nodes[*index].1.free_gpus());
        chosen.truncate(ranks);
        let Some(leasable) = self.leasable.checked_sub(ranks - chosen.len()) else { return false };
        self.leasable = leasable;
        while chosen.len() < ranks {
            chosen.push(self.nodes.len());
            self.nodes.push((None, self.empty_node.clone()));
        }
        for index in chosen {
            let (name, room) = &mut self.nodes[index];
            room.take(shape, &room.choose(shape));
            self.spoken_for.extend(name.clone());
        }
        true
    }

    /// Speaks for this many nodes with nothing on them, or for as many as there can be.
    fn keep_empty(&mut self, nodes: usize) {
        let gpus = Gpus::whole(self.empty_node.whole_gpus() as u64);
        (0..nodes)
            .for_each(|_| _ = self.place(Shape { nodes: 1, gpus, cpus: Cpus::default(), memory: Bytes(0) }));
    }
}

impl Region {
    pub(super) fn renters_of<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = &'a Want> {
        pool.renters.iter().filter_map(|job| self.queue.get(job))
    }

    /// The pool's nodes with its renters placed in rank order, and the renters for which there are too few.
    fn sketch<'a>(&'a self, pool: PoolId, newcomer: Option<&'a Want>) -> (Sketch, Vec<&'a Want>) {
        let mut sketch = Sketch::of(&self.pools[pool], self.now);
        let renters = self.renters_of(&self.pools[pool]);
        let mut renters: Vec<_> = renters.chain(newcomer).collect();
        renters.sort_by_key(|want| (want.lane.tier, &want.rank));
        renters.retain(|want| {
            !(self.stays_open(pool, want.request.least_run) && sketch.place(want.request.needs.shape))
        });
        (sketch, renters)
    }

    /// Whether a node leased now would get this long a run before the whole pool closes.
    pub(super) fn stays_open(&self, pool: PoolId, run: Duration) -> bool {
        let Pool { table, spec, .. } = &self.pools[pool];
        table
            .cordons
            .iter()
            .all(|cordon| cordon.node.is_some() || !cordon.is_in_the_way(self.now, spec.boot() + run))
    }

    /// Whether the pool has nodes for `want` without taking another renter's.
    pub(super) fn can_supply(&self, pool: PoolId, want: &Want) -> bool {
        let renters = self.renters_of(&self.pools[pool]);
        let most_needed: u32 =
            renters.chain([want]).map(|want| u32::from(want.request.needs.shape.nodes)).sum();
        self.stays_open(pool, want.request.least_run)
            && (most_needed <= self.pools[pool].leasable() || self.sketch(pool, Some(want)).1.is_empty())
    }

    /// Free whole GPUs on each node, after the renters, counting nodes that could still be leased.
    /// Those that have not been on offer for as long as a job needs to save any work are left out.
    pub(super) fn rentable_room(&self, pool: PoolId) -> impl Iterator<Item = usize> {
        let (sketch, _) = self.sketch(pool, None);
        let steady = self.pools[pool].offers.steady_nodes(self.now - self.policy.jobs.checkpoint_every);
        let fickle = self.pools[pool].offer().nodes.saturating_sub(steady) as usize;
        let unleased = std::iter::repeat_n(
            sketch.empty_node.whole_gpus(),
            if self.stays_open(pool, Duration::ZERO) { sketch.leasable.saturating_sub(fickle) } else { 0 },
        );
        sketch.nodes.into_iter().map(|(_, room)| room.whole_gpus()).chain(unleased)
    }

    pub(super) fn size_leases(&mut self) {
        for pool in 0..self.pools.len() {
            if self.pools[pool].review_at.take_if(|due| *due <= self.now).is_some() {
                self.size_pool(pool);
            }
        }
    }

    fn size_pool(&mut self, pool: PoolId) {
        let mut spoken_for = BTreeSet::new();
        let warmth = self.warmth().filter(|warmth| warmth.pool == pool);
        if !self.pools[pool].renters.is_empty() || warmth.is_some() {
            let (mut sketch, left_out) = self.sketch(pool, None);
            let left_out: Vec<_> = left_out.into_iter().map(|want| want.rank.job.clone()).collect();
            left_out.iter().for_each(|job| self.set_rental(job, None));
            if let Some(warmth) = warmth.filter(|_| self.stays_open(pool, Duration::ZERO)) {
                sketch.keep_empty(warmth.nodes);
                self.review_by(pool, warmth.until);
            }
            self.lease(pool, sketch.nodes.iter().filter(|(name, _)| name.is_none()).count());
            spoken_for = sketch.spoken_for;
        }
        self.release_idle(pool, &spoken_for);
        if self.pools[pool].leasable() > 0 {
            self.marked.extend(self.queue.unsupplied());
        }
    }

    fn lease(&mut self, pool: PoolId, count: usize) {
        let paused_until = self.pools[pool].paused_until;
        if count > 0 && self.now < paused_until {
            return self.review_by(pool, paused_until);
        }
        for _ in 0..count {
            self.open_accounts();
            self.counters.last_lease += 1;
            self.out.records.push(Record::Counters(self.counters));
            let node = self.pools[pool].spec.name.node(self.counters.last_lease);
            self.add_lease(pool, node);
        }
    }

    pub(super) fn add_lease(&mut self, pool: PoolId, node: NodeName) {
        let record = LeaseRecord { cluster: self.pools[pool].spec.name.clone(), is_wanted: true };
        self.out.records.push(Record::Lease(node.clone(), record.clone()));
        self.restore_lease(node, record);
    }

    pub(super) fn restore_lease(&mut self, node: NodeName, LeaseRecord { cluster, is_wanted }: LeaseRecord) {
        if let Some(pool) = self.pool_named(&cluster) {
            let pool = &mut self.pools[pool];
            pool.pass(self.now);
            pool.leases.insert(
                node.clone(),
                Lease { is_wanted, has_come_up: false, has_notice: false, idle_since: None },
            );
            pool.link.set(ClusterOrder::Lease { node, wanted: is_wanted });
            pool.review(self.now);
        }
    }

    fn release_idle(&mut self, pool: PoolId, spoken_for: &BTreeSet<NodeName>) {
        let Pool { leases, table, .. } = &mut self.pools[pool];
        let mut release_times = Vec::new();
        for (node, lease) in leases.iter_mut().filter(|(_, lease)| lease.is_wanted) {
            let is_idle =
                !spoken_for.contains(node) && table.node(node).is_none_or(|node| node.ranks.is_empty());
            lease.idle_since = is_idle.then(|| lease.idle_since.unwrap_or(self.now));
            let patience = if lease.has_notice { Duration::ZERO } else { self.policy.renting.idle_release };
            release_times.extend(lease.idle_since.map(|since| (node.clone(), since + patience)));
        }
        for (node, time) in release_times {
            if time <= self.now {
                self.release_lease(pool, &node);
            } else {
                self.review_by(pool, time);
            }
        }
    }

    fn review_by(&mut self, pool: PoolId, time: Timestamp) {
        let review_at = &mut self.pools[pool].review_at;
        *review_at = Some(review_at.map_or(time, |earlier| earlier.min(time)));
    }

    pub(super) fn release_lease(&mut self, pool: PoolId, node: &NodeName) {
        let pool = &mut self.pools[pool];
        if let Some(lease) = pool.leases.get_mut(node).filter(|lease| lease.is_wanted) {
            lease.is_wanted = false;
            pool.table.close(node);
            pool.link.set(ClusterOrder::Lease { node: node.clone(), wanted: false });
            let record = LeaseRecord { cluster: pool.spec.name.clone(), is_wanted: false };
            self.out.records.push(Record::Lease(node.clone(), record));
        }
    }

    pub(super) fn end_lease(&mut self, index: PoolId, node: &NodeName) {
        let pool = &mut self.pools[index];
        pool.pass(self.now);
        if let Some(lease) = pool.leases.remove(node) {
            if lease.is_booting() {
                pool.paused_until = self.now + PAUSE_AFTER_FAILURE;
                pool.failed_boots += 1;
            }
            pool.link.remove(OrderKey::Lease(node.clone()));
            self.out.records.push(Record::ForgetLease(node.clone()));
            if lease.is_wanted && !lease.has_notice {
                self.count_reclaim(index);
            }
        }
    }
}
