//! The progress of an inventory. A region that has been restored from a backup orders one, to learn which
//! ranks are running on the cluster's nodes and which nodes the provider has.

use sunward_domain::{Duration, NodeName, topology};
use sunward_protocol::agent::{ClusterFact, Entry, FactKey, RankOrder};

use super::nodes::NodeRegistry;

pub(super) struct Inventory {
    /// Whether it is known which nodes to wait for. In a rented cluster, that takes a listing from the
    /// provider.
    knows_nodes: bool,
    /// The number of nodes to wait for even if fewer are known: the size of an owned or reserved cluster, or
    /// else 0.
    min_nodes: usize,
    /// The time since `knows_nodes` became true.
    waited: Duration,
    is_complete: bool,
    /// The keys of the facts that have reported running ranks to the region.
    found_ranks: Vec<FactKey>,
}

impl Inventory {
    pub fn new(cluster: &topology::Cluster) -> Self {
        let is_rented = cluster.purchase.is_rented();
        Self {
            knows_nodes: !is_rented,
            min_nodes: if is_rented { 0 } else { cluster.nodes as usize },
            waited: Duration::ZERO,
            is_complete: false,
            found_ranks: Vec::new(),
        }
    }

    pub fn on_listing(&mut self) {
        self.knows_nodes = true;
    }

    pub fn add_wait(&mut self, time: Duration) {
        if self.knows_nodes {
            self.waited += time;
        }
    }

    /// Records a rank that has started on `node`, and returns the fact that reports it to the region.
    pub fn record_rank(&mut self, node: NodeName, order: Box<RankOrder>) -> ClusterFact {
        let fact = ClusterFact::Found { node, order };
        self.found_ranks.push(fact.key());
        fact
    }

    /// Completes the inventory if every node has reported in full, or the node timeout has passed. Returns
    /// true only for the call that completes it.
    pub fn try_complete(&mut self, nodes: &NodeRegistry) -> bool {
        if !self.knows_nodes || self.is_complete {
            return false;
        }
        let expected = nodes.count().max(self.min_nodes);
        self.is_complete = nodes.count_up_to_date() >= expected || self.waited > nodes.timeout();
        self.is_complete
    }

    /// The keys of the facts to remove from the region's link when the inventory ends.
    pub fn into_reported_facts(self) -> impl Iterator<Item = FactKey> {
        self.found_ranks.into_iter().chain([FactKey::InventoryDone])
    }
}
