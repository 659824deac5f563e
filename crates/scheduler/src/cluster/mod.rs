//! The cluster machine: proposes placements for the region's candidate jobs, forwards committed attempts to
//! the nodes, and reports the state of the nodes and of the provider. It stores nothing.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `proposals` | The candidates, and the verdict last given on each |
//! | `pass` | One scheduling pass over the candidates, with backfill |
//! | `packing`, `preemption` | The choice of nodes and GPUs; the choice of victims |
//! | `node_cache` | Which nodes could take a rank, cached between passes |
//! | `nodes` | The link to each node, and the detection of dead nodes |
//! | `leases` | The calls to the provider that create and delete rented nodes |
//! | `inventory` | Finding out what is running, after the region has been restored from a backup |
//! | `earlier_region` | Finding out whether a region that started empty has run before |

mod earlier_region;
mod inventory;
mod leases;
mod node_cache;
mod nodes;
mod packing;
mod pass;
mod preemption;
mod proposals;

use std::collections::BTreeSet;
use std::convert::Infallible;

use sunward_domain::policy::Backfill;
use sunward_domain::reason::Refusal;
use sunward_domain::{Duration, JobId, NodeName, Policy, RegionName, Timestamp, topology};
use sunward_protocol::agent::{
    Address, AttemptOrder, Candidate, ClusterFact, ClusterOrder, FactKey, Frame, Market, Message, NodeFact,
    NodeState, OrderKey, RankOrder, RankStatus,
};

use self::earlier_region::EarlierRegionSearch;
use self::inventory::Inventory;
use self::leases::Leases;
use self::nodes::{NodeRegistry, Withhold};
use self::pass::PassSettings;
use self::proposals::Proposals;
use crate::allocation::{Allocation, AllocationId, AllocationState, AllocationTable};
use crate::link::{Change, Link};
use crate::{Effects, Input, Machine, cost};

pub use self::packing::Packer;

/// The longest time after a start, in heartbeats, during which the cluster refuses no candidate. Nodes that
/// have not reported yet may have capacity.
const WARM_UP_HEARTBEATS: u32 = 3;
/// The interval, in heartbeats, at which a rented cluster asks its provider for a list of its nodes.
const HEARTBEATS_PER_LISTING: u32 = 5;

type RegionLink = Link<ClusterFact, ClusterOrder>;

/// A call to the provider. Any call may be repeated, and calls may overlap.
#[derive(Debug, Clone, PartialEq)]
pub enum Task {
    Create(NodeName),
    /// Deletes a node. No answer is needed, because the call is repeated for as long as listings show the
    /// node.
    Delete(NodeName),
    List,
}

/// The result of a call to the provider, or a change that the provider has reported.
#[derive(Debug, Clone)]
pub enum Event {
    Created(NodeName),
    CreateFailed(NodeName, Refusal),
    /// The node was deleted on request, or was reclaimed.
    Gone(NodeName),
    Listed(Vec<NodeName>),
    ListFailed,
    Market(Market),
}

pub struct Cluster {
    region: RegionName,
    spec: topology::Cluster,
    /// The nodes that the topology lists. A rented cluster has none.
    fixed_nodes: BTreeSet<NodeName>,
    link: RegionLink,
    /// The region's attempts and claims, with this cluster's unanswered proposals applied on top.
    table: AllocationTable,
    proposals: Proposals,
    nodes: NodeRegistry,
    leases: Leases,
    /// The inventory in progress, if the region has ordered one.
    inventory: Option<Inventory>,
    earlier_region: Option<EarlierRegionSearch>,
    market: Market,
    settings: PassSettings,
    heartbeat: Duration,
    /// When to send the next echo. An echo is a message that this machine sends to itself through NATS once
    /// per heartbeat. Timeouts are counted in echoes received, so that they do not run while NATS is down.
    next_echo: Timestamp,
    /// Whether an echo has been sent since one was last counted. This keeps duplicates from being counted.
    awaits_echo: bool,
    echoes_received: u32,
    out: Effects<Infallible, Task>,
}

impl Cluster {
    /// Creates a cluster that knows of no nodes or jobs yet. `session` is the session of the region that
    /// hosts it.
    pub fn new(
        region: RegionName,
        spec: topology::Cluster,
        policy: &Policy,
        session: u64,
        now: Timestamp,
    ) -> Self {
        Self {
            region,
            fixed_nodes: spec.fixed_nodes().into_iter().collect(),
            link: Link::new(session),
            table: AllocationTable::new(&spec),
            proposals: Proposals::default(),
            nodes: NodeRegistry::new(session, &policy.timing),
            leases: Leases::default(),
            inventory: None,
            earlier_region: None,
            market: Market { nodes: spec.nodes, usd_per_gpu_hour: spec.list_rent() },
            settings: pass_settings(&spec, policy),
            spec,
            heartbeat: policy.timing.heartbeat,
            next_echo: now,
            awaits_echo: false,
            echoes_received: 0,
            out: Effects::default(),
        }
    }

    fn is_rented(&self) -> bool {
        self.spec.purchase.is_rented()
    }

    fn on_orders(&mut self, now: Timestamp, frame: Frame<ClusterOrder>) {
        let was_synced = self.link.is_synced();
        for Change { old, new } in self.link.receive(now, frame) {
            match (old, new) {
                (old, Some(order)) => self.on_order_set(old, order, was_synced),
                (Some(order), None) => self.on_order_removed(order),
                (None, None) => {}
            }
        }
        self.end_inventory_if_withdrawn();
        if !was_synced && self.link.is_synced() {
            self.link.set(ClusterFact::Market(self.market));
            self.request_listing();
        }
    }

    /// Handles an order that is new, or that replaces `old`. `was_synced` is false for the orders that the
    /// region repeats after a restart.
    fn on_order_set(&mut self, old: Option<ClusterOrder>, order: ClusterOrder, was_synced: bool) {
        match order {
            ClusterOrder::Attempt(order) => {
                if let Some(ClusterOrder::Attempt(old)) = old
                    && old.run.attempt != order.run.attempt
                {
                    self.withdraw_attempt(&old);
                }
                self.forward_attempt(&order);
            }
            ClusterOrder::Candidate(candidate) => {
                if let Some(ClusterOrder::Candidate(old)) = &old {
                    self.withdraw_candidate(old);
                }
                self.proposals.add(candidate, old.is_none());
            }
            ClusterOrder::Cordons(cordons) => {
                self.table.cordons = cordons;
                self.proposals.request_pass();
            }
            ClusterOrder::Ranking(_) => self.proposals.request_pass(),
            ClusterOrder::Claim(claim) => self.sync_claim(&claim.job),
            ClusterOrder::Lease { node, wanted } => self.set_lease(node, wanted, was_synced),
            ClusterOrder::Inventory => self.inventory = Some(Inventory::new(&self.spec)),
            ClusterOrder::FindEarlierRegion { first_session } => {
                self.earlier_region = Some(EarlierRegionSearch::new(first_session..=self.link.session()))
            }
        }
    }

    fn on_order_removed(&mut self, order: ClusterOrder) {
        match order {
            ClusterOrder::Attempt(order) => self.withdraw_attempt(&order),
            ClusterOrder::Candidate(candidate) => self.withdraw_candidate(&candidate),
            ClusterOrder::Claim(claim) => self.sync_claim(&claim.job),
            ClusterOrder::Lease { node, .. } => self.forget_lease(node),
            ClusterOrder::FindEarlierRegion { .. } => self.earlier_region = None,
            ClusterOrder::Cordons(_) | ClusterOrder::Ranking(_) | ClusterOrder::Inventory => {}
        }
    }

    /// Sends each node of an attempt the order for its rank.
    fn forward_attempt(&mut self, order: &AttemptOrder) {
        self.sync_attempt(&order.run.attempt.job);
        for (slot, rank) in order.slots.iter().zip(0..) {
            self.nodes
                .set_order(&slot.node, RankOrder { run: order.run.clone(), rank, gpus: slot.gpus.clone() });
            // If the region has adopted a running attempt, the rank's status arrived before this order did.
            if let Some(status) = self.nodes.rank_status(&slot.node, &order.run.attempt)
                && status.rank == rank
            {
                self.link.set(ClusterFact::Rank(status.clone().into()));
            }
        }
    }

    fn withdraw_attempt(&mut self, order: &AttemptOrder) {
        self.sync_attempt(&order.run.attempt.job);
        for (slot, rank) in order.slots.iter().zip(0..) {
            self.nodes.withdraw_order(&slot.node, order.run.attempt.clone());
            self.link.remove(FactKey::Rank(order.run.attempt.clone(), rank));
        }
    }

    /// Forgets a candidate, and removes its proposal from the allocation table. If the region accepted the
    /// proposal, its orders now contain the claim and the preemptions.
    fn withdraw_candidate(&mut self, candidate: &Candidate) {
        self.link.remove(FactKey::Answer(candidate.job.clone()));
        if let Some(victims) = self.proposals.withdraw(candidate) {
            self.sync_claim(&candidate.job);
            for victim in &victims {
                self.sync_attempt(victim);
            }
        }
    }

    /// Makes the job's attempt in the allocation table match the region's order. The victim of an unanswered
    /// proposal stays marked as leaving.
    fn sync_attempt(&mut self, job: &JobId) {
        let mut allocation = attempt_order(&self.link, job).map(Allocation::from);
        if let Some(allocation) = &mut allocation
            && self.proposals.is_victim(job)
        {
            allocation.state = AllocationState::Leaving;
        }
        self.set_allocation(AllocationId::Attempt(job.clone()), allocation);
    }

    /// Makes the job's claim in the allocation table match the region's order. The claim of an unanswered
    /// proposal stays in the table.
    fn sync_claim(&mut self, job: &JobId) {
        let allocation = match self.link.mirrored(&OrderKey::Claim(job.clone())) {
            Some(ClusterOrder::Claim(claim)) => Some(claim.into()),
            _ if self.proposals.is_proposed(job) => return,
            _ => None,
        };
        self.set_allocation(AllocationId::Claim(job.clone()), allocation);
    }

    fn set_allocation(&mut self, id: AllocationId, allocation: Option<Allocation>) {
        let has_changed = match allocation {
            Some(allocation) => self.table.put(id, allocation),
            None => self.table.remove(&id).is_some(),
        };
        if has_changed {
            self.proposals.request_pass();
        }
    }

    fn set_lease(&mut self, node: NodeName, is_wanted: bool, may_create: bool) {
        if is_wanted {
            self.nodes.expect_boot(&node, self.spec.boot());
        } else {
            self.table.close(&node);
        }
        self.leases.set(node, is_wanted, may_create, &mut self.out.tasks);
    }

    fn forget_lease(&mut self, node: NodeName) {
        self.leases.forget(&node);
        self.nodes.forget(&node);
        self.table.close(&node);
        self.link.remove(FactKey::Busy(node.clone()));
        self.link.remove(FactKey::Listed(node.clone()));
        self.link.remove(FactKey::Node(node));
    }

    fn on_provider_event(&mut self, event: Event) {
        match &event {
            Event::Market(market) => {
                self.market = *market;
                if self.link.is_synced() {
                    self.link.set(ClusterFact::Market(*market));
                }
            }
            // A listing would otherwise delete the earlier region's nodes.
            Event::Listed(nodes) if let Some(search) = &mut self.earlier_region => {
                search.on_listing(nodes);
                return self.leases.ignore_listing();
            }
            Event::Listed(nodes) => self.adopt_listed_nodes(nodes),
            _ => {}
        }
        for (node, state) in self.leases.on_event(event, &mut self.out.tasks) {
            // A node can report before the call that created it has returned.
            if state != NodeState::Booting || !self.nodes.has_reported(&node) {
                self.report_node(node, state);
            }
        }
    }

    fn on_node_facts(&mut self, now: Timestamp, node: NodeName, frame: Frame<NodeFact>) {
        if let Some(search) = &mut self.earlier_region {
            search.on_node_frame(&frame);
        }
        let is_member = !self.is_rented() || self.leases.is_live(&node);
        // A region that is about to be restored must start no job, since it could not tell later whether that ran.
        if !is_member || !self.link.is_synced() || self.has_found_earlier_region() {
            return;
        }
        let update = self.nodes.receive(now, &node, frame);
        for fact in update.facts {
            match fact {
                NodeFact::Rank(status) if self.is_ordered_on(&node, &status) => {
                    self.link.set(ClusterFact::Rank(status))
                }
                NodeFact::Busy(gpus) => self.link.set(ClusterFact::Busy { node: node.clone(), gpus }),
                NodeFact::Order(_) | NodeFact::LastOrders { .. } => {
                    let result = self
                        .inventory
                        .as_mut()
                        .and_then(|inventory| inventory.record(now, node.clone(), fact));
                    result.into_iter().for_each(|result| self.link.set(result));
                }
                NodeFact::Rank(_) | NodeFact::Hardware(_) => {}
            }
        }
        if let Some(mut hardware) = update.became_ready {
            // A removed node whose login still works finishes its jobs, and gets no more.
            if !self.is_rented() && !self.fixed_nodes.contains(&node) {
                hardware.unhealthy = Some("it is no longer in the topology; stop its agent".into());
            }
            self.report_node(node, NodeState::Ready(hardware));
        }
    }

    /// Whether the region's current order puts this rank on `node`. The status of a replaced attempt is
    /// ignored.
    fn is_ordered_on(&self, node: &NodeName, status: &RankStatus) -> bool {
        attempt_order(&self.link, &status.attempt.job).is_some_and(|order| {
            order.run.attempt == status.attempt
                && order.slots.get(usize::from(status.rank)).is_some_and(|slot| slot.node == *node)
        })
    }

    /// Reports a node's new state to the region, and opens the node to new work or closes it.
    fn report_node(&mut self, node: NodeName, state: NodeState) {
        match &state {
            NodeState::Ready(hardware)
                if !hardware.has_notice
                    && hardware.unhealthy.is_none()
                    && !self.leases.is_released(&node) =>
            {
                self.table.open(&node, hardware)
            }
            _ => self.table.close(&node),
        }
        self.proposals.request_pass();
        self.link.set(ClusterFact::Node { node, state });
    }

    /// Advances the timeouts by one heartbeat. No node times out during an inventory.
    fn on_echo(&mut self) {
        if !std::mem::take(&mut self.awaits_echo) || !self.link.is_synced() {
            return;
        }
        self.echoes_received = self.echoes_received.saturating_add(1);
        if self.echoes_received == WARM_UP_HEARTBEATS {
            self.proposals.request_pass();
        }
        if let Some(inventory) = &mut self.inventory {
            inventory.add_wait(self.heartbeat);
        } else {
            for node in self.nodes.advance_timeouts() {
                if !self.leases.is_gone(&node) {
                    self.report_node(node, NodeState::Silent);
                }
            }
        }
        if self.echoes_received.is_multiple_of(HEARTBEATS_PER_LISTING) {
            self.request_listing();
        }
    }

    fn on_policy(&mut self, policy: &Policy) {
        self.heartbeat = policy.timing.heartbeat;
        self.settings = pass_settings(&self.spec, policy);
        self.nodes.set_timing(&policy.timing);
        self.proposals.request_pass();
    }

    fn request_listing(&mut self) {
        if self.is_rented() {
            self.leases.request_listing(&mut self.out.tasks);
        }
    }

    /// During an inventory, keeps and reports the listed nodes that have no lease. At other times such nodes
    /// are deleted, but a restored region may have lost their leases.
    fn adopt_listed_nodes(&mut self, nodes: &[NodeName]) {
        let Some(inventory) = &mut self.inventory else { return };
        inventory.on_listing();
        for node in nodes {
            if !self.leases.contains(node) {
                self.set_lease(node.clone(), true, false);
                self.link.set(ClusterFact::Listed(node.clone()));
            }
        }
    }

    fn has_found_earlier_region(&self) -> bool {
        self.earlier_region.as_ref().is_some_and(EarlierRegionSearch::has_found)
    }

    fn report_findings(&mut self) {
        if self.has_found_earlier_region() {
            self.link.set(ClusterFact::EarlierRegion);
        }
        if let Some(inventory) = &mut self.inventory
            && inventory.try_complete(&self.nodes)
        {
            self.link.set(ClusterFact::InventoryDone);
        }
    }

    /// Ends the inventory once the region has withdrawn its order for one. The link must be up to date, so
    /// that the orders for all adopted attempts have arrived before the nodes are sent orders again.
    fn end_inventory_if_withdrawn(&mut self) {
        if self.link.is_whole()
            && self.link.mirrored(&OrderKey::Inventory).is_none()
            && let Some(inventory) = self.inventory.take()
        {
            for key in inventory.into_reported_facts() {
                self.link.remove(key);
            }
        }
    }

    fn run_pass_if_due(&mut self, now: Timestamp) {
        if !self.link.is_synced() || !self.proposals.is_pass_due() {
            return;
        }
        let may_refuse = self.is_warmed_up();
        self.proposals.run_pass(now, &mut self.table, &mut self.link, self.settings, may_refuse);
    }

    /// Whether the cluster has finished waiting for its nodes to report after a start.
    fn is_warmed_up(&self) -> bool {
        self.echoes_received >= WARM_UP_HEARTBEATS
            || self.is_rented()
            || self.table.ready_nodes().count() >= self.spec.nodes as usize
    }

    /// Sends the messages that are due, and sets the next wake-up time.
    fn flush(&mut self, now: Timestamp) {
        if now >= self.next_echo {
            self.next_echo = now + self.heartbeat;
            self.awaits_echo = true;
            self.out.send(Address::Cluster(self.region.clone(), self.spec.name.clone()), Message::Echo);
        }
        // A node kills every rank for which it has no order, so it is sent nothing until all orders have
        // arrived.
        if self.link.is_synced() {
            let withhold = match &self.earlier_region {
                _ if self.inventory.is_some() => Withhold::FromAll,
                Some(_) => Withhold::UntilReported,
                None => Withhold::FromNone,
            };
            for (node, frame) in self.nodes.flush(now, withhold) {
                self.out.send(Address::Node(self.region.clone(), node), Message::NodeOrders(frame));
            }
            self.out.wake_by(self.nodes.wake_at());
        }
        if let Some(frame) = self.link.flush(now) {
            self.out.send(Address::Region(self.region.clone()), Message::ClusterFacts(frame));
        }
        self.out.wake_by(self.next_echo);
        self.out.wake_by(self.link.wake_at());
    }
}

fn pass_settings(spec: &topology::Cluster, policy: &Policy) -> PassSettings {
    // The region rents as many nodes as its jobs need, so no job needs a reservation in a rented cluster.
    let backfill = if spec.purchase.is_rented() { Backfill::Off } else { policy.queue.backfill };
    PassSettings { backfill, unit_restart: cost::unit_restart(policy) }
}

fn attempt_order<'a>(link: &'a RegionLink, job: &JobId) -> Option<&'a AttemptOrder> {
    match link.mirrored(&OrderKey::Attempt(job.clone())) {
        Some(ClusterOrder::Attempt(order)) => Some(order),
        _ => None,
    }
}

impl Machine for Cluster {
    type Event = Event;
    type Record = Infallible;
    type Task = Task;

    fn handle(&mut self, now: Timestamp, input: Input<Event>) -> Effects<Infallible, Task> {
        match input {
            Input::Message(Address::Region(from), Message::ClusterOrders(frame)) if from == self.region => {
                self.on_orders(now, frame);
            }
            Input::Message(Address::Node(region, node), Message::NodeFacts(frame))
                if region == self.region =>
            {
                self.on_node_facts(now, node, frame);
            }
            Input::Message(Address::Cluster(..), Message::Echo) => self.on_echo(),
            Input::Policy(policy) => self.on_policy(&policy),
            Input::Event(event) => self.on_provider_event(event),
            Input::Message(..) | Input::Tick => {}
        }
        self.run_pass_if_due(now);
        self.report_findings();
        self.flush(now);
        std::mem::take(&mut self.out)
    }
}
