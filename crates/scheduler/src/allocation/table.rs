//! Which job holds which GPUs on a cluster's nodes. The cluster and its region each keep one such table.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use sunward_domain::topology::Cluster;
use sunward_domain::{Duration, Gpus, JobId, NodeName, Resources, SchedulingRequest, Shape, Slot, Timestamp};
use sunward_protocol::agent::{AttemptOrder, Claim, Cordon, Hardware, PreemptionInfo};

/// One device, in thousandths.
pub const WHOLE: i64 = 1000;
/// The amount that is subtracted from a faulty device. It is so large that no release makes the device look
/// free.
const OUT_OF_ORDER: i64 = 1 << 32;
const UNLIMITED: i64 = i64::MAX / 2;
/// The length of the log of changed nodes.
const CHANGES_KEPT: usize = 512;

/// The free resources of one node. An amount is negative where a claim overlaps an attempt that is stopping.
#[derive(Debug, Clone)]
pub struct FreeResources {
    /// The free thousandths of each device.
    devices: Vec<i64>,
    /// The number of devices that the node really has, which may be fewer than the topology states.
    usable: usize,
    cpus: i64,
    memory: i64,
    /// The number of further ranks that the node can run.
    ranks: i64,
}

impl FreeResources {
    pub fn empty_node(cluster: &Cluster) -> Self {
        Self {
            devices: vec![WHOLE; cluster.gpus_per_node.into()],
            usable: cluster.gpus_per_node.into(),
            cpus: cluster.cpus_per_node.map_or(UNLIMITED, |cpus| cpus.milli() as i64),
            memory: cluster.memory_per_node.map_or(UNLIMITED, |memory| memory.0 as i64),
            ranks: UNLIMITED,
        }
    }

    pub fn devices_with(&self, share: i64) -> impl Iterator<Item = (i64, u16)> {
        self.devices[..self.usable].iter().copied().zip(0..).filter(move |(free, _)| *free >= share)
    }

    fn has_cpus_and_memory(&self, shape: Shape) -> bool {
        self.cpus >= shape.cpus.milli() as i64 && self.memory >= shape.memory.0 as i64
    }

    pub fn fits(&self, shape: Shape) -> bool {
        self.ranks > 0 && self.has_resources_for(shape)
    }

    /// Whether one rank would fit if the node could run any number of ranks.
    pub fn has_resources_for(&self, shape: Shape) -> bool {
        let share = shape.gpus.share() as i64;
        self.has_cpus_and_memory(shape)
            && self.devices[..self.usable].iter().filter(|free| **free >= share).count()
                >= shape.gpus.devices()
    }

    fn fits_on(&self, shape: Shape, gpus: &[u16]) -> bool {
        let has_share =
            |gpu: &u16| self.devices_with(shape.gpus.share() as i64).any(|(_, index)| index == *gpu);
        self.ranks > 0 && self.has_cpus_and_memory(shape) && gpus.iter().all(has_share)
    }

    /// The fullest devices on which one rank fits. So fractional jobs share devices, and whole devices stay
    /// free.
    pub fn choose(&self, shape: Shape) -> Vec<u16> {
        let mut devices: Vec<_> = self.devices_with(shape.gpus.share() as i64).collect();
        devices.sort_unstable();
        devices.into_iter().take(shape.gpus.devices()).map(|(_, index)| index).collect()
    }

    pub fn free_gpus(&self) -> Gpus {
        Gpus::from_milli(self.devices_with(0).map(|(free, _)| free.unsigned_abs()).sum())
    }

    pub fn free(&self) -> Resources<i64> {
        Resources { gpus: self.free_gpus().milli() as i64, cpus: self.cpus, memory: self.memory }
    }

    pub fn whole_gpus(&self) -> usize {
        self.devices_with(WHOLE).count()
    }

    pub fn take(&mut self, shape: Shape, gpus: &[u16]) {
        self.add(-1, shape, gpus);
    }

    pub fn give_back(&mut self, shape: Shape, gpus: &[u16]) {
        self.add(1, shape, gpus);
    }

    fn add(&mut self, sign: i64, shape: Shape, gpus: &[u16]) {
        self.ranks += sign;
        self.cpus += sign * shape.cpus.milli() as i64;
        self.memory += sign * shape.memory.0 as i64;
        for gpu in gpus {
            if let Some(free) = self.devices.get_mut(usize::from(*gpu)) {
                *free += sign * shape.gpus.share() as i64;
            }
        }
    }
}

/// The key of an allocation. A job has at most one attempt and one claim in a table.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum AllocationId {
    Attempt(JobId),
    Claim(JobId),
}

impl AllocationId {
    pub fn job(&self) -> &JobId {
        let (Self::Attempt(job) | Self::Claim(job)) = self;
        job
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AllocationState {
    Running,
    /// The attempt has been told to stop. Another job may claim its GPUs, but cannot use them yet.
    Leaving,
    Claimed,
}

/// The GPUs, CPUs and memory that an attempt or a claim holds.
#[derive(Debug, Clone, PartialEq)]
pub struct Allocation {
    pub shape: Shape,
    pub slots: Arc<[Slot]>,
    pub state: AllocationState,
    pub preemption: PreemptionInfo,
}

impl Allocation {
    pub fn claim(request: &SchedulingRequest, slots: Arc<[Slot]>, now: Timestamp) -> Self {
        let preemption = PreemptionInfo {
            team: request.account.team.clone(),
            ends_at: now + request.estimate,
            ends_by: now + request.limit,
            preemptible_priority: None,
            urgency: request.urgency,
            is_pinned: request.is_pinned,
            safe_from: Vec::new(),
            spare_nodes: 0,
            unsaved_since: None,
            restarts: 0,
            slack: None,
            weight: Gpus::default(),
        };
        Self {
            shape: Shape { nodes: slots.len() as u16, ..request.needs.shape },
            slots,
            state: AllocationState::Claimed,
            preemption,
        }
    }
}

impl From<&Claim> for Allocation {
    fn from(claim: &Claim) -> Self {
        Self {
            shape: claim.shape,
            slots: claim.slots.clone(),
            state: AllocationState::Claimed,
            preemption: claim.preemption.clone(),
        }
    }
}

impl From<&AttemptOrder> for Allocation {
    fn from(order: &AttemptOrder) -> Self {
        let state =
            if order.run.stop.is_some() { AllocationState::Leaving } else { AllocationState::Running };
        let nothing = Shape {
            nodes: order.run.shape.nodes,
            gpus: Gpus::default(),
            cpus: Default::default(),
            memory: Default::default(),
        };
        Self {
            shape: if order.is_waiting_for_store { nothing } else { order.run.shape },
            slots: order.slots.clone(),
            state,
            preemption: order.preemption.clone(),
        }
    }
}

/// The part of an allocation that is on one node.
#[derive(Debug, Clone)]
pub struct RankAllocation {
    pub id: AllocationId,
    pub rank: usize,
    pub allocation: Arc<Allocation>,
}

impl RankAllocation {
    pub fn gpus(&self) -> &[u16] {
        &self.allocation.slots[self.rank].gpus
    }
}

#[derive(Debug)]
pub struct Node {
    pub is_ready: bool,
    /// The resources that no allocation holds.
    pub now: FreeResources,
    /// The resources that will be free once the stopping attempts have ended. No claim ever exceeds them.
    pub soon: FreeResources,
    /// The resources that no attempt holds, whether or not they are claimed.
    vacant: FreeResources,
    pub capacity: Resources<i64>,
    /// The most ranks that the node can run at once.
    pub max_ranks: i64,
    faulty: BTreeSet<u16>,
    pub rack: Option<String>,
    pub ranks: Vec<RankAllocation>,
}

impl Node {
    pub fn gpus(&self) -> usize {
        self.now.usable - self.faulty.len()
    }

    /// Those of `now`, `soon` and `vacant` from which an allocation in this state is subtracted.
    fn views_reduced_by(&mut self, state: AllocationState) -> impl Iterator<Item = &mut FreeResources> {
        let soon = (state != AllocationState::Leaving).then_some(&mut self.soon);
        let vacant = (state != AllocationState::Claimed).then_some(&mut self.vacant);
        [Some(&mut self.now), soon, vacant].into_iter().flatten()
    }
}

#[derive(Debug)]
pub struct AllocationTable {
    empty_node: FreeResources,
    nodes: BTreeMap<NodeName, Node>,
    allocations: BTreeMap<AllocationId, Arc<Allocation>>,
    /// The number of changes so far.
    revision: usize,
    /// The nodes of the latest changes, newest first.
    changed: VecDeque<NodeName>,
    /// The cached result of [`Self::idle`].
    idle: OnceCell<Gpus>,
    /// The cluster's cordons, earliest first.
    pub cordons: Vec<Cordon>,
}

impl AllocationTable {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            empty_node: FreeResources::empty_node(cluster),
            nodes: BTreeMap::new(),
            allocations: BTreeMap::new(),
            revision: 0,
            changed: VecDeque::new(),
            idle: OnceCell::new(),
            cordons: Vec::new(),
        }
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn named<'a>(
        &'a self,
        names: impl IntoIterator<Item = &'a NodeName>,
    ) -> impl Iterator<Item = (&'a NodeName, &'a Node)> {
        names.into_iter().filter_map(|name| self.nodes.get_key_value(name))
    }

    pub fn ready_nodes(&self) -> impl Iterator<Item = (&NodeName, &Node)> {
        self.nodes.iter().filter(|(_, node)| node.is_ready)
    }

    /// The GPUs of ready nodes that no running attempt or claim holds.
    pub fn idle(&self) -> Gpus {
        *self.idle.get_or_init(|| self.ready_nodes().map(|(_, node)| node.soon.free_gpus()).sum())
    }

    pub fn revision(&self) -> usize {
        self.revision
    }

    /// The nodes that have changed since `revision`. `None` if the log does not go back that far, or if
    /// checking every node would be quicker.
    pub fn changed_since(&self, revision: usize) -> Option<impl Iterator<Item = &NodeName>> {
        let changes = self.revision - revision;
        (changes <= self.changed.len().min(self.nodes.len())).then(|| self.changed.range(..changes))
    }

    pub fn allocation(&self, id: &AllocationId) -> Option<&Allocation> {
        self.allocations.get(id).map(Arc::as_ref)
    }

    pub fn allocations(&self) -> impl Iterator<Item = (&AllocationId, &Allocation)> {
        self.allocations.iter().map(|(id, allocation)| (id, allocation.as_ref()))
    }

    /// The job of each allocation.
    pub fn jobs(&self) -> impl Iterator<Item = &JobId> {
        self.allocations.keys().map(AllocationId::job)
    }

    pub fn nodes_that_fit(&self, shape: Shape) -> impl Iterator<Item = &NodeName> {
        self.ready_nodes().filter(move |(_, node)| node.soon.fits(shape)).map(|(name, _)| name)
    }

    /// The cordon that is in force on the node, or else the next one.
    pub fn cordon_of(&self, node: &NodeName) -> Option<&Cordon> {
        self.cordons.iter().find(|cordon| cordon.node.as_ref().is_none_or(|only| only == node))
    }

    /// Whether a job that starts now can `run` on the node before a cordon begins.
    pub fn is_open(&self, node: &NodeName, now: Timestamp, run: Duration) -> bool {
        self.cordon_of(node).is_none_or(|cordon| !cordon.is_in_the_way(now, run))
    }

    /// The ready nodes on which a job that starts now can `run`.
    pub fn open_nodes(&self, now: Timestamp, run: Duration) -> impl Iterator<Item = &Node> {
        self.ready_nodes().filter(move |(name, _)| self.is_open(name, now, run)).map(|(_, node)| node)
    }

    pub fn closed_to(&self, now: Timestamp, run: Duration) -> BTreeSet<NodeName> {
        if self.cordons.is_empty() {
            return BTreeSet::new();
        }
        self.nodes.keys().filter(|node| !self.is_open(node, now, run)).cloned().collect()
    }

    /// Takes resources without making an allocation. Only the benchmark of the packer uses it.
    pub fn take_permanently(&mut self, shape: Shape, slot: &Slot) {
        self.node_mut(&slot.node)
            .views_reduced_by(AllocationState::Running)
            .for_each(|free| free.take(shape, &slot.gpus));
    }

    pub fn open(&mut self, name: &NodeName, hardware: &Hardware) {
        let usable = self.empty_node.usable.min(hardware.gpus.into());
        let cpus = hardware.cpus.map_or(self.empty_node.cpus, |cpus| cpus.milli() as i64);
        let memory = hardware.memory.map_or(self.empty_node.memory, |memory| memory.0 as i64);
        let max_ranks = hardware.max_ranks.map_or(UNLIMITED, i64::from);
        let faulty: BTreeSet<_> =
            hardware.faults.iter().map(|fault| fault.gpu).filter(|gpu| usize::from(*gpu) < usable).collect();
        let node = self.node_mut(name);
        for free in [&mut node.now, &mut node.soon, &mut node.vacant] {
            free.usable = usable;
            node.faulty.iter().for_each(|gpu| free.devices[usize::from(*gpu)] += OUT_OF_ORDER);
            faulty.iter().for_each(|gpu| free.devices[usize::from(*gpu)] -= OUT_OF_ORDER);
            free.cpus += cpus - node.capacity.cpus;
            free.memory += memory - node.capacity.memory;
            free.ranks += max_ranks - node.max_ranks;
        }
        node.max_ranks = max_ranks;
        node.faulty = faulty;
        node.is_ready = true;
        node.capacity = Resources { gpus: node.gpus() as i64 * WHOLE, cpus, memory };
        node.rack = hardware.rack.clone();
    }

    /// Stops new work from being placed on the node. Its allocations stay until they are removed.
    pub fn close(&mut self, name: &NodeName) {
        self.node_mut(name).is_ready = false;
        self.forget_if_unused(name);
    }

    /// Adds or replaces an allocation, and returns whether that changed anything.
    pub fn put(&mut self, id: AllocationId, allocation: Allocation) -> bool {
        if self.allocation(&id) == Some(&allocation) {
            return false;
        }
        self.remove(&id);
        let allocation = Arc::new(allocation);
        for (rank, slot) in allocation.slots.iter().enumerate() {
            let node = self.node_mut(&slot.node);
            node.views_reduced_by(allocation.state).for_each(|free| free.take(allocation.shape, &slot.gpus));
            node.ranks.push(RankAllocation { id: id.clone(), rank, allocation: allocation.clone() });
        }
        self.allocations.insert(id, allocation);
        true
    }

    pub fn remove(&mut self, id: &AllocationId) -> Option<Arc<Allocation>> {
        let allocation = self.allocations.remove(id)?;
        for slot in allocation.slots.iter() {
            let node = self.node_mut(&slot.node);
            node.views_reduced_by(allocation.state)
                .for_each(|free| free.give_back(allocation.shape, &slot.gpus));
            node.ranks.retain(|other| other.id != *id);
            self.forget_if_unused(&slot.node);
        }
        Some(allocation)
    }

    pub fn set_state(&mut self, id: AllocationId, state: AllocationState) {
        if let Some(allocation) = self.allocation(&id) {
            self.put(id, Allocation { state, ..allocation.clone() });
        }
    }

    /// Whether `slots` are a whole, well-formed placement of `shape` on resources that can be claimed.
    pub fn can_claim(&self, shape: Shape, slots: &[Slot]) -> bool {
        let is_free = |slot: &Slot| {
            let node = self.nodes.get(&slot.node).filter(|node| node.is_ready);
            slot.gpus.len() == shape.gpus.devices()
                && are_distinct(slot.gpus.iter())
                && node.is_some_and(|node| node.soon.fits_on(shape, &slot.gpus))
        };
        slots.len() == usize::from(shape.nodes)
            && are_distinct(slots.iter().map(|slot| &slot.node))
            && slots.iter().all(is_free)
    }

    /// Whether the attempts that a claim waits for have all ended.
    pub fn is_vacant(&self, claim: &Allocation) -> bool {
        claim.slots.iter().all(|slot| self.nodes[&slot.node].vacant.fits_on(claim.shape, &slot.gpus))
    }

    fn node_mut(&mut self, name: &NodeName) -> &mut Node {
        self.idle.take();
        self.revision += 1;
        self.changed.truncate(CHANGES_KEPT - 1);
        self.changed.push_front(name.clone());

        let empty = || self.empty_node.clone();
        let node = || Node {
            is_ready: false,
            now: empty(),
            soon: empty(),
            vacant: empty(),
            capacity: empty().free(),
            max_ranks: UNLIMITED,
            faulty: BTreeSet::new(),
            rack: None,
            ranks: Vec::new(),
        };
        self.nodes.entry(name.clone()).or_insert_with(node)
    }

    fn forget_if_unused(&mut self, name: &NodeName) {
        if self.nodes.get(name).is_some_and(|node| !node.is_ready && node.ranks.is_empty()) {
            self.nodes.remove(name);
        }
    }
}

fn are_distinct<T: Ord>(items: impl Iterator<Item = T>) -> bool {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items.windows(2).all(|pair| pair[0] != pair[1])
}
