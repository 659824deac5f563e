//! Providers of rented nodes, and the markets that limit them.

use std::collections::BTreeMap;

use sunward_domain::{ClusterName, Duration, NodeName, RegionName, Timestamp, Topology};
use sunward_protocol::agent::{Address, Market};
use sunward_scheduler::cluster::{Event, Task};

use super::agenda::Happening;
use super::{Delivery, Sighting, World};
use crate::ledger::LeaseRow;

const SLOW: Duration = Duration::seconds(40);

pub(super) struct Provider {
    region: RegionName,
    market: Market,
    /// Oldest first.
    leases: Vec<(NodeName, Timestamp)>,
}

impl Provider {
    pub fn for_each_rented(topology: &Topology) -> BTreeMap<ClusterName, Self> {
        let rented = topology.clusters().filter(|(_, cluster)| cluster.purchase.is_rented());
        rented
            .map(|(region, cluster)| {
                let market = Market { nodes: cluster.nodes, usd_per_gpu_hour: cluster.list_rent() };
                (cluster.name.clone(), Self { region: region.name.clone(), market, leases: Vec::new() })
            })
            .collect()
    }

    fn is_sold_out(&self) -> bool {
        self.leases.len() >= self.market.nodes as usize
    }

    fn has(&self, node: &NodeName) -> bool {
        self.leases.iter().any(|(leased, _)| leased == node)
    }
}

impl World {
    /// The scheduler learns of it at `time`, and no sooner.
    pub fn schedule_market(&mut self, time: Timestamp, cluster: ClusterName, market: Market) {
        self.agenda.add(time.max(self.now), Happening::Market(cluster, market));
    }

    pub fn leased_nodes(&self) -> usize {
        self.providers.values().map(|provider| provider.leases.len()).sum()
    }

    pub(super) fn change_market(&mut self, cluster: &ClusterName, market: Market) {
        let Some(provider) = self.providers.get_mut(cluster) else { return };
        provider.market = market;
        let excess: Vec<_> =
            provider.leases.iter().skip(market.nodes as usize).map(|(node, _)| node.clone()).collect();
        self.announce_market(cluster);
        excess.into_iter().for_each(|node| self.end_lease(cluster, node));
    }

    pub(super) fn announce_market(&mut self, cluster: &ClusterName) {
        if let Some(provider) = self.providers.get(cluster) {
            self.tell_cluster(cluster, Event::Market(provider.market));
        }
    }

    pub(super) fn call_provider(&mut self, cluster: &ClusterName, task: Task) {
        let (is_slow, fails) = (self.network.troubles_a_provider(), self.network.troubles_a_provider());
        let provider = self.providers.get(cluster).expect("only rented clusters call a provider");
        if let Task::Create(node) = &task {
            self.onlooker.see(self.now, Sighting::AskedFor(&provider.region, node));
        }
        let (address, answer) = (
            Address::Cluster(provider.region.clone(), cluster.clone()),
            match task {
                Task::Create(node) if provider.is_sold_out() => Event::CreateFailed(node),
                // A call that fails may have made the node all the same.
                Task::Create(node) => {
                    match is_slow {
                        true => self
                            .agenda
                            .add(self.now + SLOW, Happening::Creation(cluster.clone(), node.clone())),
                        false => self.create(cluster, node.clone()),
                    }
                    if fails { Event::CreateFailed(node) } else { Event::Created(node) }
                }
                Task::Delete(_) if fails => return,
                // Giving an old lease back must not save a newer one from a reclaim of the same instant.
                Task::Delete(node) if self.agenda.has_market(self.now, cluster) => {
                    return self.agenda.add(self.now, Happening::Deletion(cluster.clone(), node));
                }
                Task::Delete(node) => return self.end_lease(cluster, node),
                Task::List if fails => Event::ListFailed,
                Task::List => Event::Listed(provider.leases.iter().map(|(node, _)| node.clone()).collect()),
            },
        );
        match (is_slow, Delivery::Cluster(address, answer)) {
            (true, answer) => self.agenda.add(self.now + SLOW, Happening::Arrival(answer.into())),
            (false, answer) => self.inbox.push_back(answer),
        }
    }

    pub(super) fn create(&mut self, cluster: &ClusterName, node: NodeName) {
        let provider = self.providers.get_mut(cluster).expect("only rented clusters have leases");
        assert!(!provider.has(&node), "{node} was created twice");
        self.onlooker.see(self.now, Sighting::Rented(&node));
        provider.leases.push((node.clone(), self.now));
        let boot = self.topology.cluster(cluster).map(|(_, spec)| spec.boot()).unwrap_or_default();
        self.agenda.add(self.now + boot, Happening::Booted(cluster.clone(), node));
    }

    pub(super) fn boot(&mut self, cluster: &ClusterName, node: NodeName) {
        if self.providers[cluster].has(&node) {
            self.start_node(cluster, node);
        }
    }

    fn end_lease(&mut self, cluster: &ClusterName, node: NodeName) {
        let provider = self.providers.get_mut(cluster).expect("only rented clusters have leases");
        if let Some(index) = provider.leases.iter().position(|(leased, _)| *leased == node) {
            let (_, start) = provider.leases.remove(index);
            self.ledger.leases.push(LeaseRow {
                cluster: cluster.clone(),
                node: node.clone(),
                start,
                end: self.now,
            });
            let address = Address::Node(provider.region.clone(), node.clone());
            self.onlooker.see(self.now, Sighting::Returned(&node));
            self.destroy_node(&address);
        }
        self.tell_cluster(cluster, Event::Gone(node));
    }

    fn tell_cluster(&mut self, cluster: &ClusterName, event: Event) {
        let address = Address::Cluster(self.providers[cluster].region.clone(), cluster.clone());
        self.inbox.push_back(Delivery::Cluster(address, event));
    }
}
