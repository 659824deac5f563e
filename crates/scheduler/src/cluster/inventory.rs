//! The progress of an inventory. A region that has been restored from a backup orders one, to learn which
//! ranks are running on the cluster's nodes and which nodes the provider has.

use sunward_domain::{Duration, NodeName, Timestamp, topology};
use sunward_protocol::agent::{ClusterFact, Entry, FactKey, NodeFact};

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
    /// The keys of the facts that have reported results to the region.
    results: Vec<FactKey>,
}

impl Inventory {
    pub fn new(cluster: &topology::Cluster) -> Self {
        let is_rented = cluster.purchase.is_rented();
        Self {
            knows_nodes: !is_rented,
            min_nodes: if is_rented { 0 } else { cluster.nodes as usize },
            waited: Duration::ZERO,
            is_complete: false,
            results: Vec::new(),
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

    /// Turns what `node` has reported into a result of the inventory, if it is one.
    pub fn record(&mut self, now: Timestamp, node: NodeName, fact: NodeFact) -> Option<ClusterFact> {
        let result = match fact {
            NodeFact::Order(order) => ClusterFact::Found { node, order },
            NodeFact::LastOrders { attempts, silent_for } => {
                ClusterFact::LastOrders { node, attempts, heard_at: now - silent_for }
            }
            NodeFact::Hardware(_) | NodeFact::Busy(_) | NodeFact::Rank(_) => return None,
        };
        self.results.push(result.key());
        Some(result)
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
        self.results.into_iter().chain([FactKey::InventoryDone])
    }
}
