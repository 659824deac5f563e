//! The cluster: finds room for the region's candidates, passes committed attempts on to its nodes,
//! and reports what they and its provider say. It stores nothing.

mod inventory;
mod leases;
mod node_cache;
mod nodes;
mod packing;
mod pass;
mod preemption;
mod proposals;

use std::convert::Infallible;

use sunward_domain::policy::Backfill;
use sunward_domain::{Duration, JobId, NodeName, Policy, RegionName, Timestamp, topology};
use sunward_protocol::agent::{
    Address, AttemptOrder, ClusterFact, ClusterOrder, FactKey, Frame, Market, Message, NodeFact, NodeState,
    OrderKey, RankOrder, RankStatus,
};

use self::inventory::Inventory;
use self::leases::Leases;
use self::nodes::Roster;
use self::proposals::Proposals;
use crate::allocation::{Allocation, AllocationId, AllocationState, AllocationTable};
use crate::link::{Change, Link};
use crate::{Effects, Input, Machine};

pub use self::packing::Packer;

/// After a start, "no room" waits this many heartbeats for nodes that have not spoken yet.
const WARM_UP_HEARTBEATS: u32 = 3;
const HEARTBEATS_PER_SWEEP: u32 = 5;

type RegionLink = Link<ClusterFact, ClusterOrder>;

/// A call to the provider. Each may be repeated, and calls may overlap. A deletion needs no answer: it is
/// asked for again for as long as a listing shows the node.
#[derive(Debug, Clone, PartialEq)]
pub enum Task {
    Create(NodeName),
    Delete(NodeName),
    List,
}

/// What the provider says.
#[derive(Debug, Clone)]
pub enum Event {
    Created(NodeName),
    CreateFailed(NodeName),
    /// Deleted at our request, or taken back.
    Gone(NodeName),
    Listed(Vec<NodeName>),
    ListFailed,
    Market(Market),
}

pub struct Cluster {
    region: RegionName,
    spec: topology::Cluster,
    link: RegionLink,
    table: AllocationTable,
    proposals: Proposals,
    roster: Roster,
    leases: Leases,
    survey: Option<Inventory>,
    market: Market,
    backfill: Backfill,
    heartbeat: Duration,
    next_echo: Timestamp,
    /// An echo counts once for each that was sent, however often it arrives.
    awaits_echo: bool,
    echoes_heard: u32,
    out: Effects<Infallible, Task>,
}

impl Cluster {
    /// `session` is that of the region that hosts this cluster.
    pub fn new(
        region: RegionName,
        spec: topology::Cluster,
        policy: &Policy,
        session: u64,
        now: Timestamp,
    ) -> Self {
        Self {
            region,
            link: Link::new(session),
            table: AllocationTable::new(&spec),
            proposals: Proposals::default(),
            roster: Roster::new(session, &policy.timing),
            leases: Leases::default(),
            survey: None,
            market: Market { nodes: spec.nodes, usd_per_gpu_hour: spec.list_rent() },
            spec,
            backfill: policy.queue.backfill,
            heartbeat: policy.timing.heartbeat,
            next_echo: now,
            awaits_echo: false,
            echoes_heard: 0,
            out: Effects::default(),
        }
    }

    fn follow_orders(&mut self, now: Timestamp, frame: Frame<ClusterOrder>) {
        let was_synced = self.link.is_synced();
        for Change { old, new } in self.link.receive(now, frame) {
            match (old, new) {
                (old, Some(ClusterOrder::Attempt(order))) => self.follow_attempt(old, &order),
                (Some(ClusterOrder::Attempt(order)), None) => self.withdraw_attempt(&order),
                (old, Some(ClusterOrder::Candidate(candidate))) => {
                    let is_new_job = old.is_none();
                    self.withdraw_candidate(old);
                    self.proposals.add(candidate, is_new_job);
                }
                (_, Some(ClusterOrder::Cordons(cordons))) => {
                    (self.table.cordons, self.proposals.is_round_due) = (cordons, true);
                }
                (_, Some(ClusterOrder::Ranking(_))) => self.proposals.is_round_due = true,
                (old @ Some(ClusterOrder::Candidate(_)), None) => self.withdraw_candidate(old),
                (_, Some(ClusterOrder::Claim(claim))) => self.restore_claim(&claim.job),
                (Some(ClusterOrder::Claim(claim)), None) => self.restore_claim(&claim.job),
                (_, Some(ClusterOrder::Lease { node, wanted })) => {
                    self.follow_lease(node, wanted, was_synced)
                }
                (Some(ClusterOrder::Lease { node, .. }), None) => self.forget_lease(node),
                (_, Some(ClusterOrder::Inventory)) => self.begin_survey(),
                (_, None) => {}
            }
        }
        self.end_survey_if_told();
        if !was_synced && self.link.is_synced() {
            self.link.set(ClusterFact::Market(self.market));
            self.sweep();
        }
    }

    fn follow_attempt(&mut self, old: Option<ClusterOrder>, order: &AttemptOrder) {
        if let Some(ClusterOrder::Attempt(old)) = old
            && old.run.attempt != order.run.attempt
        {
            self.withdraw_attempt(&old);
        }
        self.restore_attempt(&order.run.attempt.job);
        for (slot, rank) in order.slots.iter().zip(0..) {
            self.roster
                .order(&slot.node, RankOrder { run: order.run.clone(), rank, gpus: slot.gpus.clone() });
            // A rank that was adopted has spoken before it was ordered.
            if let Some(status) =
                self.roster.status(&slot.node, &order.run.attempt).filter(|status| status.rank == rank)
            {
                self.link.set(ClusterFact::Rank(status.clone().into()));
            }
        }
    }

    fn withdraw_attempt(&mut self, order: &AttemptOrder) {
        self.restore_attempt(&order.run.attempt.job);
        for (slot, rank) in order.slots.iter().zip(0..) {
            self.roster.withdraw(&slot.node, order.run.attempt.clone());
            self.link.remove(FactKey::Rank(order.run.attempt.clone(), rank));
        }
    }

    /// Whatever became of a proposal, the region's orders now say so.
    fn withdraw_candidate(&mut self, old: Option<ClusterOrder>) {
        let Some(ClusterOrder::Candidate(candidate)) = old else { return };
        self.link.remove(FactKey::Answer(candidate.job.clone()));
        if let Some(victims) = self.proposals.withdraw(&candidate) {
            self.restore_claim(&candidate.job);
            victims.iter().for_each(|victim| self.restore_attempt(victim));
        }
    }

    /// Makes the floor show the job's attempt as the region has ordered it.
    fn restore_attempt(&mut self, job: &JobId) {
        let allocation = attempt_order(&self.link, job).map(|order| {
            let allocation = Allocation::from(order);
            if self.proposals.is_victim(job) {
                Allocation { state: AllocationState::Leaving, ..allocation }
            } else {
                allocation
            }
        });
        self.restore(AllocationId::Attempt(job.clone()), allocation);
    }

    fn restore_claim(&mut self, job: &JobId) {
        let allocation = match self.link.mirrored(&OrderKey::Claim(job.clone())) {
            Some(ClusterOrder::Claim(claim)) => Some(claim.into()),
            _ if self.proposals.is_proposed(job) => return,
            _ => None,
        };
        self.restore(AllocationId::Claim(job.clone()), allocation);
    }

    fn restore(&mut self, id: AllocationId, allocation: Option<Allocation>) {
        let has_changed = match allocation {
            Some(allocation) => self.table.put(id, allocation),
            None => self.table.remove(&id).is_some(),
        };
        self.proposals.is_round_due |= has_changed;
    }

    fn follow_lease(&mut self, node: NodeName, wanted: bool, is_new_order: bool) {
        if wanted {
            self.roster.expect(&node, self.spec.boot());
        } else {
            self.table.close(&node);
        }
        self.leases.follow(node, wanted, is_new_order, &mut self.out.tasks);
    }

    fn forget_lease(&mut self, node: NodeName) {
        self.leases.forget(&node);
        self.roster.forget(&node);
        self.table.close(&node);
        self.link.remove(FactKey::Busy(node.clone()));
        self.link.remove(FactKey::Listed(node.clone()));
        self.link.remove(FactKey::Node(node));
    }

    fn hear_provider(&mut self, event: Event) {
        if let Event::Market(market) = event {
            self.market = market;
            if self.link.is_synced() {
                self.link.set(ClusterFact::Market(market));
            }
        }
        if let Event::Listed(nodes) = &event {
            self.survey_listing(nodes);
        }
        for node in self.leases.hear(event, &mut self.out.tasks) {
            self.report_node(node, NodeState::Gone);
        }
    }

    fn hear_node(&mut self, now: Timestamp, node: NodeName, frame: Frame<NodeFact>) {
        let is_ours = !self.spec.purchase.is_rented() || self.leases.is_live(&node);
        if !is_ours || !self.link.is_synced() {
            return;
        }
        let heard = self.roster.hear(now, &node, frame);
        for fact in heard.facts {
            match fact {
                NodeFact::Rank(status) if self.is_ordered_on(&node, &status) => {
                    self.link.set(ClusterFact::Rank(status))
                }
                NodeFact::Busy(gpus) => self.link.set(ClusterFact::Busy { node: node.clone(), gpus }),
                NodeFact::Order(order) => self.survey_rank(&node, order),
                NodeFact::Rank(_) | NodeFact::Hardware(_) => {}
            }
        }
        if let Some(hardware) = heard.became_ready {
            self.report_node(node, NodeState::Ready(hardware));
        }
    }

    /// What a replaced attempt has to say counts for nothing.
    fn is_ordered_on(&self, node: &NodeName, status: &RankStatus) -> bool {
        attempt_order(&self.link, &status.attempt.job).is_some_and(|order| {
            order.run.attempt == status.attempt
                && order.slots.get(usize::from(status.rank)).is_some_and(|slot| slot.node == *node)
        })
    }

    fn report_node(&mut self, node: NodeName, state: NodeState) {
        match &state {
            NodeState::Ready(hardware) if !(hardware.has_notice || self.leases.is_released(&node)) => {
                self.table.open(&node, hardware)
            }
            _ => self.table.close(&node),
        }
        self.proposals.is_round_due = true;
        self.link.set(ClusterFact::Node { node, state });
    }

    /// Silence is counted in echoes, so it does not add up while NATS itself is down.
    fn hear_echo(&mut self) {
        if !std::mem::take(&mut self.awaits_echo) || !self.link.is_synced() {
            return;
        }
        self.echoes_heard = self.echoes_heard.saturating_add(1);
        self.proposals.is_round_due |= self.echoes_heard == WARM_UP_HEARTBEATS;
        let silent = match &mut self.survey {
            Some(survey) => {
                survey.wait(self.heartbeat);
                Vec::new()
            }
            None => self.roster.count_silence(),
        };
        for node in silent {
            if !self.leases.is_gone(&node) {
                self.report_node(node, NodeState::Silent);
            }
        }
        if self.echoes_heard.is_multiple_of(HEARTBEATS_PER_SWEEP) {
            self.sweep();
        }
    }

    fn sweep(&mut self) {
        if self.spec.purchase.is_rented() {
            self.leases.sweep(&mut self.out.tasks);
        }
    }

    fn knows_its_nodes(&self) -> bool {
        self.echoes_heard >= WARM_UP_HEARTBEATS
            || self.spec.purchase.is_rented()
            || self.table.ready_nodes().count() >= self.spec.nodes as usize
    }

    fn flush(&mut self, now: Timestamp) {
        if now >= self.next_echo {
            (self.next_echo, self.awaits_echo) = (now + self.heartbeat, true);
            self.out.send(Address::Cluster(self.region.clone(), self.spec.name.clone()), Message::Echo);
        }
        // A node kills what it has no order for, so it hears nothing until the orders are all here.
        if self.link.is_synced() {
            for (node, frame) in self.roster.flush(now, self.survey.is_some()) {
                self.out.send(Address::Node(self.region.clone(), node), Message::NodeOrders(frame));
            }
            self.out.wake_by(self.roster.wake_at());
        }
        if let Some(frame) = self.link.flush(now) {
            self.out.send(Address::Region(self.region.clone()), Message::ClusterFacts(frame));
        }
        self.out.wake_by(self.next_echo);
        self.out.wake_by(self.link.wake_at());
    }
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
                self.follow_orders(now, frame);
            }
            Input::Message(Address::Node(site, node), Message::NodeFacts(frame)) if site == self.region => {
                self.hear_node(now, node, frame);
            }
            Input::Message(Address::Cluster(..), Message::Echo) => self.hear_echo(),
            Input::Policy(policy) => {
                (self.heartbeat, self.backfill) = (policy.timing.heartbeat, policy.queue.backfill);
                (self.roster.timing, self.proposals.is_round_due) = (policy.timing.clone(), true);
            }
            Input::Event(event) => self.hear_provider(event),
            Input::Message(..) | Input::Tick => {}
        }
        if self.link.is_synced() && self.proposals.is_round_due {
            let may_refuse = self.knows_its_nodes();
            // Rented nodes are sized to the jobs that they are for, so none need a reservation.
            let backfill = if self.spec.purchase.is_rented() { Backfill::Off } else { self.backfill };
            self.proposals.hold_round(now, &mut self.table, &mut self.link, backfill, may_refuse);
        }
        self.report_survey();
        self.flush(now);
        std::mem::take(&mut self.out)
    }
}
