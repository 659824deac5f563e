//! The region's view of one of its clusters, and what it makes of that cluster's facts.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::Stop;
use sunward_domain::wire::{ClusterFact, ClusterOrder, FactKey, Frame, Market, NodeState};
use sunward_domain::{ClusterName, NodeName, Timestamp, topology};

use super::renting::Lease;
use super::{Rank, Region};
use crate::floor::{Floor, TenantId};
use crate::link::Link;

/// An index into the region's pools.
pub(super) type PoolId = usize;

pub(super) struct Pool {
    pub spec: topology::Cluster,
    pub link: Link<ClusterOrder, ClusterFact>,
    pub floor: Floor,
    pub leases: BTreeMap<NodeName, Lease>,
    /// Jobs that are to be run on nodes rented here.
    pub renters: BTreeSet<Rank>,
    /// When the leases must be sized again.
    pub review_at: Option<Timestamp>,
    /// No lease is taken before this, after one that never came up.
    pub paused_until: Timestamp,
}

impl Pool {
    pub fn new(spec: topology::Cluster, session: u64) -> Self {
        Self {
            link: Link::new(session),
            floor: Floor::new(&spec),
            spec,
            leases: BTreeMap::new(),
            renters: BTreeSet::new(),
            review_at: None,
            paused_until: Timestamp::default(),
        }
    }

    pub fn is_rented(&self) -> bool {
        self.spec.purchase.is_rented()
    }

    /// Nothing is on offer until the cluster has spoken.
    pub fn market(&self) -> Market {
        match self.link.mirrored(&FactKey::Market) {
            Some(ClusterFact::Market(market)) => {
                Market { nodes: market.nodes.min(self.spec.nodes), ..*market }
            }
            _ => Market { nodes: 0, usd_per_gpu_hour: self.spec.list_rent() },
        }
    }

    /// How many more nodes could be leased now.
    pub fn leasable(&self) -> u32 {
        if self.is_rented() { self.market().nodes.saturating_sub(self.leases.len() as u32) } else { 0 }
    }

    pub fn node_state(&self, node: &NodeName) -> Option<&NodeState> {
        match self.link.mirrored(&FactKey::Node(node.clone())) {
            Some(ClusterFact::Node { state, .. }) => Some(state),
            _ => None,
        }
    }

    pub fn review(&mut self, now: Timestamp) {
        if self.is_rented() {
            self.review_at = Some(now);
        }
    }
}

impl Region {
    pub(super) fn pool_named(&self, cluster: &ClusterName) -> Option<PoolId> {
        self.pools.iter().position(|pool| pool.spec.name == *cluster)
    }

    pub(super) fn hear_cluster(&mut self, cluster: &ClusterName, frame: Frame<ClusterFact>) {
        let Some(pool) = self.pool_named(cluster) else { return };
        let mut answers = Vec::new();
        for fact in self.pools[pool].link.receive(self.now, frame).into_iter().filter_map(|change| change.new)
        {
            match fact {
                ClusterFact::Answer { job, ticket, proposal } => answers.push((job, ticket, proposal)),
                ClusterFact::Node { node, state } => self.hear_node(pool, &node, state),
                ClusterFact::Rank(status) => self.hear_rank(status),
                ClusterFact::Market(_) => self.hear_market(pool),
            }
        }
        for (job, ticket, proposal) in answers {
            self.hear_answer(pool, &job, ticket, proposal);
        }
    }

    fn hear_market(&mut self, pool: PoolId) {
        self.pools[pool].review(self.now);
        self.marked.extend(self.queue.unsupplied());
    }

    fn hear_node(&mut self, pool: PoolId, node: &NodeName, state: NodeState) {
        self.pools[pool].review(self.now);
        match state {
            NodeState::Ready(hardware) => {
                let pool = &mut self.pools[pool];
                if pool.leases.get_mut(node).is_none_or(Lease::came_up) {
                    pool.floor.open(node, hardware.gpus);
                }
            }
            NodeState::Silent => {
                self.write_off_node(pool, node, Stop::NodeLost { node: node.clone() });
                self.release_lease(pool, node);
            }
            NodeState::Gone => {
                self.write_off_node(pool, node, Stop::Reclaimed { node: node.clone() });
                self.end_lease(pool, node);
            }
        }
    }

    fn write_off_node(&mut self, pool: PoolId, node: &NodeName, why: Stop) {
        let floor = &mut self.pools[pool].floor;
        floor.close(node);
        for (tenant, rank) in floor.node(node).map(|node| node.tenants.clone()).unwrap_or_default() {
            match tenant {
                TenantId::Attempt(job) => self.lose_rank(&job, rank, why.clone()),
                TenantId::Claim(job) => {
                    self.drop_claim(&job);
                    self.mark(&job);
                }
            }
        }
    }
}
