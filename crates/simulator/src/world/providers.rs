//! Providers of rented nodes, and the markets that limit them.

use std::collections::BTreeMap;

use sunward_domain::reason::Refusal;
use sunward_domain::{ClusterName, Duration, NodeName, RegionName, Timestamp, Topology};
use sunward_protocol::agent::{Address, Market};
use sunward_scheduler::cluster::{self, Task};

use super::events::{Delivery, Event, EventQueue};
use super::network::Network;
use super::observer::TraceEvent;
use super::outputs::Outputs;
use crate::ledger::LeaseRow;

/// The time that a slow call to a provider takes.
const SLOW_CALL: Duration = Duration::seconds(40);

/// What the providers tell the scheduler about their markets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MarketView {
    /// Prices only, as real clouds do. The scheduler learns of supply from refusals and reclaims.
    #[default]
    Observed,
    /// Prices, and the number of nodes on offer.
    Announced,
}

/// One provider for each rented cluster.
pub(super) struct Providers(BTreeMap<ClusterName, Provider>);

impl Providers {
    pub fn new(topology: &Topology) -> Self {
        let rented = topology.clusters().filter(|(_, cluster)| cluster.purchase.is_rented());
        let providers = rented.map(|(region, cluster)| {
            let provider = Provider {
                region: region.name.clone(),
                cluster: cluster.name.clone(),
                boot_time: cluster.boot(),
                market: Market { nodes: cluster.nodes, usd_per_gpu_hour: cluster.list_rent() },
                most_nodes: cluster.nodes,
                view: MarketView::default(),
                leases: Vec::new(),
            };
            (cluster.name.clone(), provider)
        });
        Self(providers.collect())
    }

    /// The provider of a cluster, or `None` if the cluster is not rented.
    pub fn find(&mut self, cluster: &ClusterName) -> Option<&mut Provider> {
        self.0.get_mut(cluster)
    }

    /// The provider of a cluster that is known to be rented.
    pub fn of(&mut self, cluster: &ClusterName) -> &mut Provider {
        self.find(cluster).expect("only rented clusters use a provider")
    }

    pub fn set_view(&mut self, view: MarketView, events: &mut EventQueue) {
        self.0.values_mut().for_each(|provider| provider.publish(events, |provider| provider.view = view));
    }

    pub fn leased_nodes(&self) -> usize {
        self.0.values().map(|provider| provider.leases.len()).sum()
    }
}

pub(super) struct Provider {
    region: RegionName,
    cluster: ClusterName,
    boot_time: Duration,
    market: Market,
    /// The topology's limit on the cluster's nodes.
    most_nodes: u32,
    view: MarketView,
    /// The nodes that exist, each with the time of its creation, oldest first.
    leases: Vec<(NodeName, Timestamp)>,
}

impl Provider {
    pub fn has(&self, node: &NodeName) -> bool {
        self.leases.iter().any(|(leased, _)| leased == node)
    }

    /// Changes the market, and returns the nodes that the provider reclaims: the newest ones above the new supply.
    pub fn change_market(&mut self, market: Market, events: &mut EventQueue) -> Vec<NodeName> {
        self.publish(events, |provider| provider.market = market);
        self.leases.iter().skip(market.nodes as usize).map(|(node, _)| node.clone()).collect()
    }

    /// Makes a change, and tells the cluster only if what is published has changed. Even a message that said
    /// nothing new would give away that the supply had changed.
    fn publish(&mut self, events: &mut EventQueue, change: impl FnOnce(&mut Self)) {
        let before = self.published();
        change(self);
        if self.published() != before {
            self.announce_market(events);
        }
    }

    fn published(&self) -> Market {
        match self.view {
            MarketView::Observed => Market { nodes: self.most_nodes, ..self.market },
            MarketView::Announced => self.market,
        }
    }

    pub fn announce_market(&self, events: &mut EventQueue) {
        events.deliver_now(self.to_cluster(cluster::Event::Market(self.published())));
    }

    pub fn announce_deletion(&self, node: NodeName, events: &mut EventQueue) {
        events.deliver_now(self.to_cluster(cluster::Event::Gone(node)));
    }

    /// Serves a call from the cluster, which may be slow or fail. Returns the node that the caller must now delete.
    pub fn call(&mut self, task: Task, network: &mut Network, out: &mut Outputs) -> Option<NodeName> {
        let is_slow = network.draw_provider_trouble();
        let fails = network.draw_provider_trouble();
        if let Task::Create(node) = &task {
            out.trace(TraceEvent::NodeRequested(&self.region, node));
        }
        let answer = match task {
            Task::Create(node) if self.is_sold_out() => {
                out.ledger.refusals.push((out.now(), self.cluster.clone()));
                cluster::Event::CreateFailed(node, Refusal::SoldOut)
            }
            Task::Create(node) => {
                if is_slow {
                    out.events.schedule_in(SLOW_CALL, Event::CreateNode(self.cluster.clone(), node.clone()));
                } else {
                    self.create(node.clone(), out);
                }
                // A call that reports a failure may have created the node nevertheless.
                if fails {
                    cluster::Event::CreateFailed(node, Refusal::Fault)
                } else {
                    cluster::Event::Created(node)
                }
            }
            Task::Delete(_) if fails => return None,
            // Returning an old lease must not save a newer one from a reclaim in the same instant.
            Task::Delete(node) if out.events.is_market_change_due(&self.cluster) => {
                out.events.schedule_in(Duration::ZERO, Event::DeleteNode(self.cluster.clone(), node));
                return None;
            }
            Task::Delete(node) => return Some(node),
            Task::List if fails => cluster::Event::ListFailed,
            Task::List => cluster::Event::Listed(self.leases.iter().map(|(node, _)| node.clone()).collect()),
        };
        if is_slow {
            out.events.deliver_at(out.now() + SLOW_CALL, self.to_cluster(answer));
        } else {
            out.events.deliver_now(self.to_cluster(answer));
        }
        None
    }

    pub fn create(&mut self, node: NodeName, out: &mut Outputs) {
        assert!(!self.has(&node), "{node} was created twice");
        out.trace(TraceEvent::Rented(&node));
        self.leases.push((node.clone(), out.now()));
        out.events.schedule_in(self.boot_time, Event::NodeBooted(self.cluster.clone(), node));
    }

    /// Stops charging for a node, and returns its address. Returns `None` if the node does not exist.
    pub fn end_lease(&mut self, node: &NodeName, out: &mut Outputs) -> Option<Address> {
        let index = self.leases.iter().position(|(leased, _)| leased == node)?;
        let (_, start) = self.leases.remove(index);
        let row = LeaseRow { cluster: self.cluster.clone(), node: node.clone(), start, end: out.now() };
        out.ledger.leases.push(row);
        out.trace(TraceEvent::Returned(node));
        Some(Address::Node(self.region.clone(), node.clone()))
    }

    fn is_sold_out(&self) -> bool {
        self.leases.len() >= self.market.nodes as usize
    }

    fn to_cluster(&self, event: cluster::Event) -> Delivery {
        Delivery::Cluster(Address::Cluster(self.region.clone(), self.cluster.clone()), event)
    }
}
