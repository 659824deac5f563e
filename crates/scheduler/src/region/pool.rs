//! The region's view of one of its clusters, and what it makes of that cluster's facts.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::Stop;
use sunward_domain::{ClusterName, Gpus, JobId, NodeName, Purchase, TeamName, Timestamp, topology};
use sunward_protocol::agent::{ClusterFact, ClusterOrder, FactKey, Frame, Hardware, Market, NodeState};
use sunward_protocol::api::PriceRequest;

use super::Region;
use super::reclaims::{Offers, Reclaims};
use super::renting::Lease;
use super::tabs::Tabs;
use crate::allocation::{AllocationId, AllocationTable, RankAllocation};
use crate::link::Link;

/// An index into the region's pools.
pub(super) type PoolId = usize;

pub(super) struct Pool {
    pub spec: topology::Cluster,
    pub link: Link<ClusterOrder, ClusterFact>,
    pub table: AllocationTable,
    pub leases: BTreeMap<NodeName, Lease>,
    pub offers: Offers,
    pub reclaims: Reclaims,
    /// An operator's word on its market, which overrides the provider's.
    pub quote: Option<PriceRequest>,
    /// Of the region's day.
    pub hour: usize,
    /// Rent that is not in the region's accounts yet, up to when the accounts were last metered.
    pub unbilled_usd: f64,
    /// The teams that were last billed for it.
    pub payers: BTreeSet<TeamName>,
    pub tabs: Tabs,
    /// Jobs that are to be run on nodes rented here.
    pub renters: BTreeSet<JobId>,
    /// Paid-for GPUs that are up and not drained, which is what shares are of.
    pub paid_gpus: Gpus,
    /// When the leases must be sized again.
    pub review_at: Option<Timestamp>,
    /// No lease is taken before this, after one that never came up.
    pub paused_until: Timestamp,
    /// Since a node last came up.
    pub failed_boots: u32,
}

impl Pool {
    pub fn new(spec: topology::Cluster, session: u64) -> Self {
        Self {
            link: Link::new(session),
            table: AllocationTable::new(&spec),
            spec,
            leases: BTreeMap::new(),
            offers: Offers::default(),
            reclaims: Reclaims::default(),
            quote: None,
            hour: 0,
            unbilled_usd: 0.0,
            payers: BTreeSet::new(),
            tabs: Tabs::default(),
            renters: BTreeSet::new(),
            paid_gpus: Gpus::default(),
            review_at: None,
            paused_until: Timestamp::default(),
            failed_boots: 0,
        }
    }

    /// Call it before the number of leases changes.
    pub fn pass(&mut self, now: Timestamp) {
        if self.spec.purchase == Purchase::Spot {
            self.reclaims.pass(now, self.hour, self.leases.len());
        }
    }

    pub fn is_rented(&self) -> bool {
        self.spec.purchase.is_rented()
    }

    /// Before any off-peak discount. Nothing is on offer until the cluster has spoken.
    pub fn offer(&self) -> Market {
        let said = match self.link.mirrored(&FactKey::Market) {
            Some(ClusterFact::Market(market)) => *market,
            _ => Market { nodes: 0, usd_per_gpu_hour: self.spec.list_rent() },
        };
        let (nodes, usd) =
            self.quote.as_ref().map_or((None, None), |quote| (quote.nodes, quote.usd_per_gpu_hour));
        Market {
            nodes: said.nodes.min(self.spec.nodes).min(nodes.unwrap_or(u32::MAX)),
            usd_per_gpu_hour: usd.unwrap_or(said.usd_per_gpu_hour),
        }
    }

    pub fn usd_per_gpu_hour(&self) -> f64 {
        self.offer().usd_per_gpu_hour * self.spec.tariff(self.hour)
    }

    pub fn usd_per_node_hour(&self) -> f64 {
        self.usd_per_gpu_hour() * f64::from(self.spec.gpus_per_node)
    }

    /// How many more nodes could be leased now.
    pub fn leasable(&self) -> u32 {
        if self.is_rented() { self.offer().nodes.saturating_sub(self.leases.len() as u32) } else { 0 }
    }

    pub fn node_state(&self, node: &NodeName) -> Option<&NodeState> {
        match self.link.mirrored(&FactKey::Node(node.clone())) {
            Some(ClusterFact::Node { state, .. }) => Some(state),
            _ => None,
        }
    }

    pub fn knows(&self, node: &NodeName) -> bool {
        self.node_state(node).is_some() || self.leases.contains_key(node)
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
        let (mut answers, mut has_node_news) = (Vec::new(), false);
        for fact in self.pools[pool].link.receive(self.now, frame).into_iter().filter_map(|change| change.new)
        {
            match fact {
                ClusterFact::Answer { job, ticket, verdict } => answers.push((job, ticket, verdict)),
                ClusterFact::Node { node, state } => {
                    self.hear_node(pool, &node, state);
                    has_node_news = true;
                }
                ClusterFact::Rank(status) => self.hear_rank(*status),
                ClusterFact::Market(_) => self.hear_market(pool),
                ClusterFact::Listed(node) => self.adopt_lease(pool, node),
                ClusterFact::Busy { .. } | ClusterFact::Found { .. } | ClusterFact::InventoryDone => {}
            }
        }
        if has_node_news {
            self.count_capacity(pool);
        }
        for (job, ticket, verdict) in answers {
            self.hear_answer(pool, &job, ticket, verdict);
        }
    }

    pub(super) fn count_capacity(&mut self, pool: PoolId) {
        let pool = &mut self.pools[pool];
        if pool.spec.is_shared_out() {
            let undrained = pool
                .table
                .ready_nodes()
                .filter(|(name, _)| pool.table.cordon_of(name).is_none_or(|cordon| cordon.until.is_some()));
            pool.paid_gpus = undrained.map(|(_, node)| Gpus::whole(node.gpus() as u64)).sum();
            self.queue.is_stale = true;
        }
    }

    pub(super) fn hear_market(&mut self, pool: PoolId) {
        let pool = &mut self.pools[pool];
        let nodes = pool.offer().nodes;
        pool.offers.hear(self.now, nodes);
        pool.review(self.now);
        self.marked.extend(self.queue.unsupplied());
    }

    fn hear_node(&mut self, pool: PoolId, node: &NodeName, state: NodeState) {
        self.pools[pool].review(self.now);
        match state {
            NodeState::Ready(hardware) if hardware.has_notice => self.hear_notice(pool, node),
            NodeState::Ready(hardware) => {
                if self.pools[pool].leases.get_mut(node).is_none_or(Lease::came_up) {
                    self.pools[pool].table.open(node, &hardware);
                    self.pools[pool].failed_boots = 0;
                }
                self.leave_bad_gpus(pool, node, &hardware);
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

    fn leave_bad_gpus(&mut self, pool: PoolId, node: &NodeName, hardware: &Hardware) {
        let has_lost_a_gpu =
            |rank_allocation: &RankAllocation| rank_allocation.gpus().iter().any(|gpu| *gpu >= hardware.gpus);
        self.turn_out(pool, node, has_lost_a_gpu, |region, job, _| {
            region.stop(job, Stop::NodeLost { node: node.clone() })
        });
        for fault in &hardware.faults {
            let why = Stop::GpuFault { node: node.clone(), gpu: fault.gpu, why: fault.why.clone() };
            let must_go = |rank_allocation: &RankAllocation| {
                rank_allocation.gpus().contains(&fault.gpu)
                    && (fault.is_fatal || matches!(rank_allocation.id, AllocationId::Claim(_)))
            };
            self.turn_out(pool, node, must_go, |region, job, _| region.stop(job, why.clone()));
        }
    }

    /// Its jobs save while they can, and its lease is given back once they have.
    fn hear_notice(&mut self, pool: PoolId, node: &NodeName) {
        if self.pools[pool].leases.get_mut(node).is_some_and(Lease::got_notice) {
            self.pools[pool].pass(self.now);
            self.count_reclaim(pool);
        }
        self.pools[pool].table.close(node);
        self.turn_out(
            pool,
            node,
            |_| true,
            |region, job, _| region.stop(job, Stop::Notice { node: node.clone() }),
        );
    }

    fn write_off_node(&mut self, pool: PoolId, node: &NodeName, why: Stop) {
        self.pools[pool].table.close(node);
        self.turn_out(pool, node, |_| true, |region, job, rank| region.lose_rank(job, rank, why.clone()));
    }

    /// A gang goes whole: its claim is dropped, or `end_rank` is told of its rank here.
    fn turn_out(
        &mut self,
        pool: PoolId,
        node: &NodeName,
        must_go: impl Fn(&RankAllocation) -> bool,
        end_rank: impl Fn(&mut Self, &JobId, usize),
    ) {
        let ranks = self.pools[pool].table.node(node).map(|node| node.ranks.clone()).unwrap_or_default();
        for rank_allocation in ranks.iter().filter(|rank_allocation| must_go(rank_allocation)) {
            match &rank_allocation.id {
                AllocationId::Attempt(job) => end_rank(self, job, rank_allocation.rank),
                AllocationId::Claim(job) => self.drop_claim(job),
            }
            self.mark(rank_allocation.id.job());
        }
    }
}
