//! The nodes that the region has leased in each cluster, and the market that they come from.

mod market;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use sunward_domain::reason::Refusal;
use sunward_domain::{ClusterName, Daily, Duration, NodeName, Policy, Timestamp};
use sunward_protocol::api::PriceRequest;

use self::market::ClusterMarket;
use crate::region::env::{ClusterId, Env, PerCluster};
use crate::region::interface::Record;
use crate::region::outbox::Outbox;
use crate::region::stats::{Reclaims, Shortage, Supply};

/// The empty on-demand nodes to keep leased, because stay-home jobs such as notebooks (`Part::Urgent`) are
/// forecast.
#[derive(Clone, Copy)]
pub struct WarmPool {
    pub cluster: ClusterId,
    pub nodes: usize,
    pub until: Timestamp,
}

pub struct Leases {
    clusters: PerCluster<ClusterLeases>,
    warm_pool: Option<WarmPool>,
}

impl Index<ClusterId> for Leases {
    type Output = ClusterLeases;

    fn index(&self, cluster: ClusterId) -> &ClusterLeases {
        &self.clusters[cluster]
    }
}

impl IndexMut<ClusterId> for Leases {
    fn index_mut(&mut self, cluster: ClusterId) -> &mut ClusterLeases {
        &mut self.clusters[cluster]
    }
}

impl Leases {
    pub fn new(
        env: &Env,
        mut prices: BTreeMap<ClusterName, PriceRequest>,
        mut reclaims: BTreeMap<ClusterName, Reclaims>,
    ) -> Self {
        let clusters = PerCluster::new(env, |spec| ClusterLeases {
            market: ClusterMarket::new(spec.clone(), prices.remove(&spec.name)),
            reclaims: reclaims.remove(&spec.name).unwrap_or_default(),
            leases: BTreeMap::new(),
            review_at: None,
            supply: Supply::default(),
            failed_boots: 0,
        });
        Self { clusters, warm_pool: None }
    }

    /// Whether no node is leased in any cluster.
    pub fn is_empty(&self) -> bool {
        self.clusters.values().all(|cluster| cluster.count() == 0)
    }

    pub fn cluster_of(&self, node: &NodeName) -> Option<ClusterId> {
        self.clusters.iter().find(|(_, leases)| leases.contains(node)).map(|(cluster, _)| cluster)
    }

    pub fn next_review(&self) -> Option<Timestamp> {
        self.clusters.values().filter_map(|cluster| cluster.review_at).min()
    }

    /// Brings each spot cluster's reclaim rate up to the present.
    pub fn update_reclaim_rates(&mut self, now: Timestamp) {
        self.clusters.values_mut().for_each(|cluster| cluster.update_reclaim_rate(now));
    }

    pub fn warm_pool(&self, now: Timestamp) -> Option<WarmPool> {
        self.warm_pool.filter(|pool| pool.nodes > 0 && now < pool.until)
    }

    pub fn set_warm_pool(&mut self, now: Timestamp, pool: Option<WarmPool>) {
        let old = std::mem::replace(&mut self.warm_pool, pool);
        old.into_iter().chain(pool).for_each(|pool| self[pool.cluster].review_by(now));
    }
}

/// What the region knows of the provider's answer to its request for a node.
#[derive(Clone, Copy, PartialEq)]
pub enum Creation {
    /// The node was requested at this time, and the provider has not answered.
    Requested(Timestamp),
    /// The node may exist, because the request failed or was made before the region started.
    Unknown,
    Confirmed,
}

struct Lease {
    /// False once the region has asked for the node to be deleted.
    is_wanted: bool,
    creation: Creation,
    has_come_up: bool,
    /// Whether the cloud has announced that it will reclaim the node.
    has_notice: bool,
    idle_since: Option<Timestamp>,
}

impl Lease {
    fn is_booting(&self) -> bool {
        self.is_wanted && !self.has_come_up
    }
}

/// One cluster's leases. An owned or reserved cluster has a price, but never has a lease.
pub struct ClusterLeases {
    market: ClusterMarket,
    supply: Supply,
    reclaims: Reclaims,
    leases: BTreeMap<NodeName, Lease>,
    /// When the autoscaler must next run for this cluster, or `None` if no run is scheduled.
    review_at: Option<Timestamp>,
    /// The number of nodes in a row that never came up.
    failed_boots: u32,
}

impl ClusterLeases {
    pub fn market(&self) -> &ClusterMarket {
        &self.market
    }

    pub fn market_mut(&mut self) -> &mut ClusterMarket {
        &mut self.market
    }

    pub fn count(&self) -> usize {
        self.leases.len()
    }

    /// The number of leases that cost rent. A request costs none, since the provider may refuse it.
    pub fn count_billed(&self) -> usize {
        self.leases.values().filter(|lease| !matches!(lease.creation, Creation::Requested(_))).count()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.leases.keys()
    }

    pub fn booting(&self) -> impl Iterator<Item = &NodeName> {
        self.leases.iter().filter(|(_, lease)| lease.is_booting()).map(|(node, _)| node)
    }

    pub fn contains(&self, node: &NodeName) -> bool {
        self.leases.contains_key(node)
    }

    pub fn is_wanted(&self, node: &NodeName) -> bool {
        self.leases.get(node).is_some_and(|lease| lease.is_wanted)
    }

    /// Whether the provider has created every node that is wanted.
    pub fn are_all_created(&self) -> bool {
        self.leases.values().all(|lease| lease.creation == Creation::Confirmed || !lease.is_wanted)
    }

    /// The limit that the provider's latest refusal or reclaim has set, while it is in force.
    pub fn shortage(&self, now: Timestamp) -> Option<Shortage> {
        self.supply.shortage(now)
    }

    /// The most nodes that the region would try to lease now, counting those already leased.
    pub fn limit(&self, now: Timestamp) -> u32 {
        self.market.offer().nodes.min(self.shortage(now).map_or(u32::MAX, |shortage| shortage.nodes))
    }

    /// The number of nodes that can be expected on average, counting those already leased.
    pub fn expected_nodes(&self, now: Timestamp) -> f64 {
        self.supply.mean_nodes(now).unwrap_or(f64::MAX).min(self.market.offer().nodes.into())
    }

    /// The number of further nodes that the region would try to lease now.
    pub fn leasable(&self, now: Timestamp) -> u32 {
        if self.market.is_rented() { self.limit(now).saturating_sub(self.count() as u32) } else { 0 }
    }

    pub fn failed_boots(&self) -> u32 {
        self.failed_boots
    }

    /// The nodes that the provider has supplied, and that the region is keeping.
    fn count_supplied(&self) -> u32 {
        let is_kept =
            |lease: &&Lease| lease.creation == Creation::Confirmed && lease.is_wanted && !lease.has_notice;
        self.leases.values().filter(is_kept).count() as u32
    }

    /// Has the autoscaler run for this cluster at `time` at the latest. Does nothing for a cluster that is
    /// not rented.
    pub fn review_by(&mut self, time: Timestamp) {
        if self.market.is_rented() {
            self.review_at = Some(self.review_at.map_or(time, |earlier| earlier.min(time)));
        }
    }

    /// Returns whether the autoscaler is due to run for this cluster. If so, clears `review_at`, so that the
    /// next call returns false.
    pub fn take_due_review(&mut self, now: Timestamp) -> bool {
        self.review_at.take_if(|due| *due <= now).is_some()
    }

    pub fn add(&mut self, now: Timestamp, node: NodeName, is_wanted: bool, creation: Creation) {
        self.update_reclaim_rate(now);
        let lease = Lease { is_wanted, creation, has_come_up: false, has_notice: false, idle_since: None };
        self.leases.insert(node, lease);
        self.review_by(now);
    }

    /// Records that the provider has created a node.
    pub fn on_created(&mut self, now: Timestamp, node: &NodeName) {
        if let Some(lease) = self.leases.get_mut(node)
            && std::mem::replace(&mut lease.creation, Creation::Confirmed) != Creation::Confirmed
        {
            self.supply.on_supplied(now, self.count_supplied());
        }
    }

    /// Records that the request for a node has failed, and returns how long that took.
    pub fn on_request_failed(&mut self, now: Timestamp, node: &NodeName) -> Duration {
        match self.leases.get_mut(node).map(|lease| std::mem::replace(&mut lease.creation, Creation::Unknown))
        {
            Some(Creation::Requested(at)) => now - at,
            _ => Duration::ZERO,
        }
    }

    /// Records that the provider has refused a node after `took`, so that it has no more than the region still
    /// holds. Call it once that node's lease has been released or removed.
    pub fn on_refusal(&mut self, now: Timestamp, why: Refusal, took: Duration) {
        self.failed_boots += u32::from(why == Refusal::Fault && self.shortage(now).is_none());
        // A job that rents on demand is due, and cannot afford a longer pause.
        let took = if self.market.is_spot() { took } else { Duration::ZERO };
        self.supply.on_refusal(now, why, self.count_supplied(), took);
    }

    /// Records that a node is up. Returns false if it must not be used, because its lease is being released.
    pub fn on_ready(&mut self, node: &NodeName) -> bool {
        if let Some(lease) = self.leases.get_mut(node) {
            lease.has_come_up = true;
            if !lease.is_wanted {
                return false;
            }
        }
        self.failed_boots = 0;
        true
    }

    /// Records the cloud's notice that it will reclaim a node. Returns whether this is a new reclaim.
    pub fn on_notice(&mut self, now: Timestamp, node: &NodeName) -> bool {
        let Some(lease) = self.leases.get_mut(node) else { return false };
        lease.creation = Creation::Confirmed;
        lease.has_come_up = true;
        let is_new = !std::mem::replace(&mut lease.has_notice, true) && lease.is_wanted;
        if is_new {
            self.update_reclaim_rate(now);
        }
        is_new
    }

    /// Marks a lease as no longer wanted. Returns false if there is none, or it was already so.
    pub fn release(&mut self, node: &NodeName) -> bool {
        self.leases.get_mut(node).is_some_and(|lease| std::mem::replace(&mut lease.is_wanted, false))
    }

    /// Removes the lease of a node that the provider no longer has. Returns `None` if there was no such
    /// lease.
    pub fn remove(&mut self, now: Timestamp, node: &NodeName) -> Option<LeaseEnd> {
        self.update_reclaim_rate(now);
        let lease = self.leases.remove(node)?;
        Some(if lease.is_wanted && !lease.has_notice { LeaseEnd::Reclaimed } else { LeaseEnd::Expected })
    }

    /// Records which nodes are idle, and returns those that have been idle for long enough to release. Has
    /// the autoscaler run again when the next idle node is due. A node that is still booting is released at
    /// once if the provider is short of nodes, because it then belongs to a gang that cannot be completed.
    pub fn take_idle(&mut self, env: &Env, is_idle: impl Fn(&NodeName) -> bool) -> Vec<NodeName> {
        let mut release_times = Vec::new();
        let is_short = self.shortage(env.now).is_some();
        for (node, lease) in self.leases.iter_mut().filter(|(_, lease)| lease.is_wanted) {
            lease.idle_since = is_idle(node).then(|| lease.idle_since.unwrap_or(env.now));
            let is_useless = lease.has_notice || (is_short && lease.is_booting());
            let wait = if is_useless { Duration::ZERO } else { env.policy.renting.idle_release };
            release_times.extend(lease.idle_since.map(|since| (node.clone(), since + wait)));
        }
        let (due, later): (Vec<_>, Vec<_>) =
            release_times.into_iter().partition(|(_, time)| *time <= env.now);
        later.into_iter().for_each(|(_, time)| self.review_by(time));
        due.into_iter().map(|(node, _)| node).collect()
    }

    /// Counts the node-hours since the last update. Every method that changes the number of leases calls it
    /// first.
    fn update_reclaim_rate(&mut self, now: Timestamp) {
        if self.market.is_spot() {
            self.reclaims.advance(now, self.market.hour(), self.count());
        }
    }

    /// Records that the provider has taken a node away, or has given notice that it will.
    pub fn count_reclaim(&mut self, now: Timestamp) {
        let why = if self.market.is_spot() { Refusal::SoldOut } else { Refusal::Fault };
        self.supply.on_refusal(now, why, self.count_supplied(), Duration::ZERO);
        self.reclaims.count(self.market.hour());
    }

    /// The expected reclaims per node-hour, for each of the next 24 hours.
    pub fn reclaims_per_hour(&self) -> Daily {
        if self.market.is_spot() { self.reclaims.coming_day(self.market.hour()) } else { Daily::Flat(0.0) }
    }

    /// The checkpoint interval in this cluster for a job that takes `save` to save, or `None` unless its reclaims
    /// call for a shorter one than the policy's.
    pub fn checkpoint_every(&self, policy: &Policy, save: Duration) -> Option<Duration> {
        if self.market.is_spot() {
            self.reclaims.checkpoint_every(self.market.hour(), save, policy.jobs.checkpoint_every)
        } else {
            None
        }
    }

    /// Sets the hour of the region's day. Returns true if that may have changed the checkpoint interval. In
    /// that case it also stores the reclaim rates.
    pub fn set_hour(&mut self, now: Timestamp, out: &mut Outbox, hour: usize) -> bool {
        self.update_reclaim_rate(now);
        let has_new_risk = self.market.hour() != hour && self.market.is_spot();
        self.market.set_hour(hour);
        if has_new_risk {
            out.store(Record::Reclaims(self.market.name().clone(), self.reclaims.clone().into()));
        }
        has_new_risk
    }
}

#[derive(Debug, PartialEq)]
pub enum LeaseEnd {
    /// The region had released the node, or the cloud had given notice.
    Expected,
    /// The provider took the node without notice, or never delivered it.
    Reclaimed,
}
