//! For a region that has been restored: what runs on the nodes, and what the provider has.

use sunward_domain::{Duration, NodeName};
use sunward_protocol::agent::{ClusterFact, Entry, FactKey, OrderKey, RankOrder};

use super::Cluster;

pub(super) struct Inventory {
    /// It is known which nodes to wait for.
    has_listing: bool,
    waited: Duration,
    is_done: bool,
    found: Vec<FactKey>,
}

impl Inventory {
    pub fn wait(&mut self, time: Duration) {
        if self.has_listing {
            self.waited += time;
        }
    }
}

impl Cluster {
    pub(super) fn begin_survey(&mut self) {
        let has_listing = !self.spec.purchase.is_rented();
        self.survey =
            Some(Inventory { has_listing, waited: Duration::ZERO, is_done: false, found: Vec::new() });
    }

    /// A node without a lease is not a stray, since the lease may have been lost.
    pub(super) fn survey_listing(&mut self, nodes: &[NodeName]) {
        let Some(survey) = &mut self.survey else { return };
        survey.has_listing = true;
        for node in nodes {
            if !self.leases.knows(node) {
                self.follow_lease(node.clone(), true, false);
                self.link.set(ClusterFact::Listed(node.clone()));
            }
        }
    }

    pub(super) fn survey_rank(&mut self, node: &NodeName, order: Box<RankOrder>) {
        if let Some(survey) = &mut self.survey {
            let fact = ClusterFact::Found { node: node.clone(), order };
            survey.found.push(fact.key());
            self.link.set(fact);
        }
    }

    pub(super) fn report_survey(&mut self) {
        let Some(survey) = self.survey.as_mut().filter(|survey| survey.has_listing && !survey.is_done) else {
            return;
        };
        let (heard, watched) = self.roster.count_heard();
        let expected =
            if self.spec.purchase.is_rented() { watched } else { watched.max(self.spec.nodes as usize) };
        if heard >= expected || survey.waited > self.roster.timing.node_timeout {
            survey.is_done = true;
            self.link.set(ClusterFact::InventoryDone);
        }
    }

    /// Not before the orders for all that was adopted are here too.
    pub(super) fn end_survey_if_told(&mut self) {
        let is_told = self.link.is_whole() && self.link.mirrored(&OrderKey::Inventory).is_none();
        if let Some(survey) = self.survey.take_if(|_| is_told) {
            survey.found.into_iter().chain([FactKey::InventoryDone]).for_each(|key| self.link.remove(key));
        }
    }
}
