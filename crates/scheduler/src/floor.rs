//! Who has which devices on a cluster's nodes. The cluster packs against its floor, and the region
//! checks each proposal against its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::topology::Cluster;
use sunward_domain::{Gpus, JobId, NodeName, Shape, Slot};

const WHOLE: i64 = 1000;
const UNLIMITED: i64 = i64::MAX / 2;

/// What is free on one node. Amounts run negative where a claim overlaps an attempt that is leaving.
#[derive(Debug, Clone)]
pub struct Room {
    /// Thousandths of each device.
    devices: Vec<i64>,
    /// Devices from this index on are not there.
    usable: usize,
    cpus: i64,
    memory: i64,
}

impl Room {
    pub fn empty_node(cluster: &Cluster) -> Self {
        Self {
            devices: vec![WHOLE; cluster.gpus_per_node.into()],
            usable: cluster.gpus_per_node.into(),
            cpus: cluster.cpus_per_node.map_or(UNLIMITED, |cpus| cpus.milli() as i64),
            memory: cluster.memory_per_node.map_or(UNLIMITED, |memory| memory.0 as i64),
        }
    }

    fn devices_with(&self, share: i64) -> impl Iterator<Item = (i64, u16)> {
        self.devices[..self.usable].iter().copied().zip(0..).filter(move |(free, _)| *free >= share)
    }

    fn has_cpus_and_memory(&self, shape: Shape) -> bool {
        self.cpus >= shape.cpus.milli() as i64 && self.memory >= shape.memory.0 as i64
    }

    pub fn fits(&self, shape: Shape) -> bool {
        self.has_cpus_and_memory(shape)
            && self.devices_with(shape.gpus.share() as i64).count() >= shape.gpus.devices()
    }

    fn fits_on(&self, shape: Shape, gpus: &[u16]) -> bool {
        let has_share =
            |gpu: &u16| self.devices_with(shape.gpus.share() as i64).any(|(_, index)| index == *gpu);
        self.has_cpus_and_memory(shape) && gpus.iter().all(has_share)
    }

    /// The fullest devices that will do, so that fractions share and whole devices stay whole.
    pub fn choose(&self, shape: Shape) -> Vec<u16> {
        let mut devices: Vec<_> = self.devices_with(shape.gpus.share() as i64).collect();
        devices.sort_unstable();
        devices.into_iter().take(shape.gpus.devices()).map(|(_, index)| index).collect()
    }

    pub fn free_gpus(&self) -> Gpus {
        Gpus::from_milli(self.devices_with(0).map(|(free, _)| free.unsigned_abs()).sum())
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
        self.cpus += sign * shape.cpus.milli() as i64;
        self.memory += sign * shape.memory.0 as i64;
        for gpu in gpus {
            if let Some(free) = self.devices.get_mut(usize::from(*gpu)) {
                *free += sign * shape.gpus.share() as i64;
            }
        }
    }
}

/// A job has at most one of each on a floor.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum TenantId {
    Attempt(JobId),
    Claim(JobId),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    Running,
    /// Told to stop. Its room may be claimed, but not used yet.
    Leaving,
    Claimed,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tenant {
    pub shape: Shape,
    pub slots: Arc<[Slot]>,
    pub standing: Standing,
}

#[derive(Debug)]
pub struct Node {
    pub is_ready: bool,
    /// Free of every tenant.
    pub now: Room,
    /// Free once those leaving have left. Nothing is ever promised beyond this.
    pub soon: Room,
    /// Free of processes, whatever is claimed.
    vacant: Room,
    /// Each tenant, and the index of its slot here.
    pub tenants: Vec<(TenantId, usize)>,
}

impl Node {
    pub fn gpus(&self) -> usize {
        self.now.usable
    }

    fn rooms_used_by(&mut self, standing: Standing) -> impl Iterator<Item = &mut Room> {
        let soon = (standing != Standing::Leaving).then_some(&mut self.soon);
        let vacant = (standing != Standing::Claimed).then_some(&mut self.vacant);
        [Some(&mut self.now), soon, vacant].into_iter().flatten()
    }
}

#[derive(Debug)]
pub struct Floor {
    empty_node: Room,
    nodes: BTreeMap<NodeName, Node>,
    tenants: BTreeMap<TenantId, Tenant>,
}

impl Floor {
    pub fn new(cluster: &Cluster) -> Self {
        Self { empty_node: Room::empty_node(cluster), nodes: BTreeMap::new(), tenants: BTreeMap::new() }
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn ready_nodes(&self) -> impl Iterator<Item = (&NodeName, &Node)> {
        self.nodes.iter().filter(|(_, node)| node.is_ready)
    }

    pub fn tenant(&self, id: &TenantId) -> Option<&Tenant> {
        self.tenants.get(id)
    }

    pub fn open(&mut self, name: &NodeName, gpus: u16) {
        let node = self.node_mut(name);
        node.is_ready = true;
        for room in [&mut node.now, &mut node.soon, &mut node.vacant] {
            room.usable = room.devices.len().min(gpus.into());
        }
    }

    /// Nothing new lands on the node. Its tenants stay until they are removed.
    pub fn close(&mut self, name: &NodeName) {
        self.node_mut(name).is_ready = false;
        self.forget_if_unused(name);
    }

    /// Returns whether anything changed.
    pub fn put(&mut self, id: TenantId, tenant: Tenant) -> bool {
        if self.tenants.get(&id) == Some(&tenant) {
            return false;
        }
        self.remove(&id);
        for (index, slot) in tenant.slots.iter().enumerate() {
            let node = self.node_mut(&slot.node);
            node.rooms_used_by(tenant.standing).for_each(|room| room.take(tenant.shape, &slot.gpus));
            node.tenants.push((id.clone(), index));
        }
        self.tenants.insert(id, tenant);
        true
    }

    pub fn remove(&mut self, id: &TenantId) -> Option<Tenant> {
        let tenant = self.tenants.remove(id)?;
        for slot in tenant.slots.iter() {
            let node = self.node_mut(&slot.node);
            node.rooms_used_by(tenant.standing).for_each(|room| room.give_back(tenant.shape, &slot.gpus));
            node.tenants.retain(|(other, _)| other != id);
            self.forget_if_unused(&slot.node);
        }
        Some(tenant)
    }

    pub fn set_standing(&mut self, id: TenantId, standing: Standing) {
        if let Some(tenant) = self.tenants.get(&id) {
            self.put(id, Tenant { standing, ..tenant.clone() });
        }
    }

    /// Whether `slots` are a whole, well-formed placement of `shape` in room that nobody is promised.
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
    pub fn is_vacant(&self, claim: &Tenant) -> bool {
        claim.slots.iter().all(|slot| self.nodes[&slot.node].vacant.fits_on(claim.shape, &slot.gpus))
    }

    fn node_mut(&mut self, name: &NodeName) -> &mut Node {
        let room = || self.empty_node.clone();
        let node =
            || Node { is_ready: false, now: room(), soon: room(), vacant: room(), tenants: Vec::new() };
        self.nodes.entry(name.clone()).or_insert_with(node)
    }

    fn forget_if_unused(&mut self, name: &NodeName) {
        if self.nodes.get(name).is_some_and(|node| !node.is_ready && node.tenants.is_empty()) {
            self.nodes.remove(name);
        }
    }
}

fn are_distinct<T: Ord>(items: impl Iterator<Item = T>) -> bool {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items.windows(2).all(|pair| pair[0] != pair[1])
}
