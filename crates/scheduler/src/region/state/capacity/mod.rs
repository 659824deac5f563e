//! Each cluster's nodes and who holds their GPUs, with the link on which the cluster gets its orders.
//!
//! An allocation is added or removed only through [`Capacity::set`], which also updates fair-share usage and
//! cost accrual. So the three always agree on who holds what.

mod accrual;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sunward_domain::{Duration, Gpus, Job, JobId, NodeName, SchedulingRequest, Slot, Timestamp};
use sunward_protocol::agent::{
    Address, AttemptOrder, Claim, ClusterFact, ClusterOrder, Cordon, FactKey, Frame, Hardware, Market,
    Message, NodeState, OrderKey, Usage,
};

use self::accrual::CostAccrual;
use self::usage::{Charge, UsageKey, UsageOwner, UsageTracker};
use crate::allocation::{Allocation, AllocationId, AllocationState, AllocationTable};
use crate::link::Link;
use crate::region::env::{ClusterId, Env, PerCluster};
use crate::region::outbox::Outbox;

pub use self::accrual::GpuRates;

type ClusterLink = Link<ClusterOrder, ClusterFact>;

struct ClusterState {
    link: ClusterLink,
    table: AllocationTable,
    accrual: CostAccrual,
    /// The GPUs that fair share divides: those of an owned or reserved cluster's nodes that are up and not
    /// drained.
    shared_gpus: Gpus,
    /// The nodes that `link` shows to be unhealthy, each with the reason.
    unhealthy: BTreeMap<NodeName, String>,
}

/// What has changed since the queue was last ranked and the leases were last sized.
#[derive(Default)]
pub struct CapacityChanges {
    /// The clusters in which an allocation has changed.
    pub allocations: BTreeSet<ClusterId>,
    /// Whether the GPUs that count towards fair share have been counted again.
    pub shared_gpus: bool,
}

pub struct Capacity {
    clusters: PerCluster<ClusterState>,
    usage: UsageTracker,
    changes: CapacityChanges,
}

/// Methods that track the links to the clusters, and their nodes.
impl Capacity {
    /// `usage` is each account's stored average usage, and the time at which it was stored.
    pub fn new(env: &Env, session: u64, usage: (Timestamp, Vec<Usage>)) -> Self {
        let clusters = PerCluster::new(env, |spec| ClusterState {
            link: Link::new(session),
            table: AllocationTable::new(spec),
            accrual: CostAccrual::default(),
            shared_gpus: Gpus::default(),
            unhealthy: BTreeMap::new(),
        });
        Self { clusters, usage: UsageTracker::new(usage), changes: CapacityChanges::default() }
    }

    pub fn table(&self, cluster: ClusterId) -> &AllocationTable {
        &self.clusters[cluster].table
    }

    pub fn link(&self, cluster: ClusterId) -> &ClusterLink {
        &self.clusters[cluster].link
    }

    pub fn order(&mut self, cluster: ClusterId, order: ClusterOrder) {
        self.clusters[cluster].link.set(order);
    }

    pub fn withdraw(&mut self, cluster: ClusterId, key: OrderKey) {
        self.clusters[cluster].link.remove(key);
    }

    /// Applies a frame from a cluster, and returns the facts that are new or changed.
    pub fn receive(&mut self, env: &Env, cluster: ClusterId, frame: Frame<ClusterFact>) -> Vec<ClusterFact> {
        let ClusterState { link, unhealthy, .. } = &mut self.clusters[cluster];
        let changes = link.receive(env.now, frame);
        for change in &changes {
            if let Some(ClusterFact::Node { node, .. }) = &change.old {
                unhealthy.remove(node);
            }
            if let Some(ClusterFact::Node { node, state: NodeState::Ready(hardware) }) = &change.new {
                unhealthy.extend(hardware.unhealthy.clone().map(|why| (node.clone(), why)));
            }
        }
        changes.into_iter().filter_map(|change| change.new).collect()
    }

    pub fn flush(&mut self, env: &Env, out: &mut Outbox) {
        for cluster in env.clusters() {
            let link = &mut self.clusters[cluster].link;
            if let Some(frame) = link.flush(env.now) {
                let to = Address::Cluster(env.name.clone(), env.cluster(cluster).name.clone());
                out.send(to, Message::ClusterOrders(frame));
            }
            out.wake_by(link.wake_at());
        }
    }

    /// What the cluster last reported of its provider's market.
    pub fn reported_market(&self, cluster: ClusterId) -> Option<Market> {
        match self.link(cluster).mirrored(&FactKey::Market)? {
            ClusterFact::Market(market) => Some(*market),
            _ => None,
        }
    }

    pub fn node_state(&self, cluster: ClusterId, node: &NodeName) -> Option<&NodeState> {
        match self.link(cluster).mirrored(&FactKey::Node(node.clone()))? {
            ClusterFact::Node { state, .. } => Some(state),
            _ => None,
        }
    }

    /// The nodes that have taken themselves out of service, each with the reason.
    pub fn unhealthy_nodes(&self, cluster: ClusterId) -> impl Iterator<Item = (&NodeName, &String)> {
        self.clusters[cluster].unhealthy.iter()
    }

    pub fn open_node(&mut self, cluster: ClusterId, node: &NodeName, hardware: &Hardware) {
        self.clusters[cluster].table.open(node, hardware);
    }

    /// Stops new work from being placed on a node. Its allocations stay until they are released.
    pub fn close_node(&mut self, cluster: ClusterId, node: &NodeName) {
        self.clusters[cluster].table.close(node);
    }

    pub fn set_cordons(&mut self, cluster: ClusterId, cordons: Vec<Cordon>) {
        self.order(cluster, ClusterOrder::Cordons(cordons.clone()));
        self.clusters[cluster].table.cordons = cordons;
    }

    /// Whether a node that is leased now could boot and then `run` before the whole cluster is cordoned.
    pub fn stays_open(&self, env: &Env, cluster: ClusterId, run: Duration) -> bool {
        let needed = env.cluster(cluster).boot() + run;
        let mut cordons = self.table(cluster).cordons.iter();
        cordons.all(|cordon| cordon.node.is_some() || !cordon.is_in_the_way(env.now, needed))
    }

    pub fn shared_gpus(&self, cluster: ClusterId) -> Gpus {
        self.clusters[cluster].shared_gpus
    }

    /// Counts again the cluster's GPUs that count towards fair share, after its nodes or cordons have
    /// changed. The queue is then ranked again.
    pub fn count_shared_gpus(&mut self, env: &Env, cluster: ClusterId) {
        if !env.cluster(cluster).is_fair_shared() {
            return;
        }
        let ClusterState { table, shared_gpus, .. } = &mut self.clusters[cluster];
        let is_drained = |node: &NodeName| table.cordon_of(node).is_some_and(|cordon| cordon.until.is_none());
        let undrained = table.ready_nodes().filter(|(name, _)| !is_drained(name));
        *shared_gpus = undrained.map(|(_, node)| Gpus::whole(node.gpus() as u64)).sum();
        self.changes.shared_gpus = true;
    }

    pub fn take_changes(&mut self) -> CapacityChanges {
        std::mem::take(&mut self.changes)
    }
}

/// Methods that track the resources that attempts and claims hold.
impl Capacity {
    pub fn claim_of(&self, id: &JobId) -> Option<(ClusterId, &Allocation)> {
        let claim = AllocationId::Claim(id.clone());
        self.clusters.iter().find_map(|(cluster, state)| Some((cluster, state.table.allocation(&claim)?)))
    }

    /// Whether the job has a claim, and the attempts that were in its way have all ended.
    pub fn has_vacant_claim(&self, id: &JobId) -> bool {
        self.claim_of(id).is_some_and(|(cluster, claim)| self.table(cluster).is_vacant(claim))
    }

    /// Reserves `slots` for a job that has not started in them yet.
    pub fn claim(
        &mut self,
        env: &Env,
        cluster: ClusterId,
        id: &JobId,
        request: &SchedulingRequest,
        slots: Arc<[Slot]>,
    ) {
        let claim = Allocation::claim(request, slots.clone(), env.now);
        let order =
            Claim { job: id.clone(), shape: claim.shape, slots, preemption: claim.preemption.clone() };
        self.order(cluster, ClusterOrder::Claim(order));
        let owner = UsageOwner {
            account: request.account.clone(),
            class: request.class,
            is_non_preemptible: request.is_non_preemptible,
        };
        self.set(env, cluster, AllocationId::Claim(id.clone()), Some((claim, owner)));
    }

    pub fn drop_claim(&mut self, env: &Env, id: &JobId) {
        if let Some((cluster, _)) = self.claim_of(id) {
            self.set(env, cluster, AllocationId::Claim(id.clone()), None);
            self.withdraw(cluster, OrderKey::Claim(id.clone()));
        }
    }

    /// Marks the running attempts of `victims` as leaving, if the cluster then passes `test`. Returns whether
    /// it did. Their fair-share usage is updated later, when they are ordered to stop.
    pub fn evict_if(
        &mut self,
        cluster: ClusterId,
        victims: &[JobId],
        test: impl FnOnce(&AllocationTable) -> bool,
    ) -> bool {
        let table = &mut self.clusters[cluster].table;
        let set_all = |table: &mut AllocationTable, state| {
            victims.iter().for_each(|job| table.set_state(AllocationId::Attempt(job.clone()), state));
        };
        set_all(table, AllocationState::Leaving);
        let has_passed = test(table);
        if !has_passed {
            set_all(table, AllocationState::Running);
        }
        has_passed
    }

    /// Gives the cluster the current order for the job's live attempt, and allocates its GPUs.
    pub fn order_attempt(&mut self, env: &Env, cluster: ClusterId, job: &Job, order: AttemptOrder) {
        let is_non_preemptible = order.preemption.preemptible_priority.is_none();
        let owner = UsageOwner { account: job.account(), class: job.spec.class, is_non_preemptible };
        self.set(
            env,
            cluster,
            AllocationId::Attempt(job.id.clone()),
            Some((Allocation::from(&order), owner)),
        );
        self.order(cluster, ClusterOrder::Attempt(order.into()));
    }

    /// Withdraws the order for the job's attempt, and returns the allocation that it had, or `None` if it had
    /// none.
    pub fn release_attempt(&mut self, env: &Env, cluster: ClusterId, id: &JobId) -> Option<Arc<Allocation>> {
        self.withdraw(cluster, OrderKey::Attempt(id.clone()));
        self.set(env, cluster, AllocationId::Attempt(id.clone()), None)
    }

    /// Adds, replaces or removes an allocation. Updates fair-share usage and cost accrual to match. Returns
    /// the allocation if it was removed, and otherwise `None`.
    fn set(
        &mut self,
        env: &Env,
        cluster: ClusterId,
        id: AllocationId,
        allocation: Option<(Allocation, UsageOwner)>,
    ) -> Option<Arc<Allocation>> {
        let ClusterState { table, accrual, .. } = &mut self.clusters[cluster];
        let charge = allocation.as_ref().map(|(allocation, owner)| Charge {
            key: UsageKey {
                owner: owner.clone(),
                is_shared: env.cluster(cluster).is_fair_shared(),
                state: allocation.state,
            },
            amount: allocation.shape.total(),
        });
        self.usage.decay(env);
        let before = self.usage.charge_of(&id);
        if before != charge.as_ref() {
            if let AllocationId::Attempt(_) = id {
                before.iter().for_each(|old| accrual.add_gpus(&old.key.owner.account, -old.amount.gpus));
                charge.iter().for_each(|new| accrual.add_gpus(&new.key.owner.account, new.amount.gpus));
            }
            self.usage.set(&id, charge);
            self.changes.allocations.insert(cluster);
        }
        match allocation {
            Some((allocation, _)) => {
                table.put(id, allocation);
                None
            }
            None => table.remove(&id),
        }
    }

    /// # Panics
    /// If fair-share usage does not match the allocations.
    pub fn check_invariants(&self) {
        let allocations = self.clusters.values().flat_map(|cluster| cluster.table.allocations());
        self.usage.check_invariants(allocations.map(|(id, allocation)| (id, allocation.shape.total())));
    }
}

/// The sums that follow from the allocations. Only [`Capacity::set`] can change who is charged for what.
impl Capacity {
    pub fn usage(&self) -> &UsageTracker {
        &self.usage
    }

    pub fn usage_mut(&mut self) -> &mut UsageTracker {
        &mut self.usage
    }

    pub fn accrual_mut(&mut self, cluster: ClusterId) -> &mut CostAccrual {
        &mut self.clusters[cluster].accrual
    }

    /// Whether any account has GPU time that has not been posted to the chargeback.
    pub fn is_accruing(&self) -> bool {
        self.clusters.values().any(|cluster| cluster.accrual.has_accounts())
    }
}
