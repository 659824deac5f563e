//! Works out how many nodes a rented cluster needs, by packing its *renters* (the waiting jobs for which
//! nodes are being leased) onto its present and future nodes.

use std::collections::BTreeSet;

use sunward_domain::{Bytes, Cpus, Duration, Gpus, JobId, NodeName, Shape};

use crate::allocation::FreeResources;
use crate::region::env::{ClusterId, Env};
use crate::region::state::{Capacity, Leases, Queue, QueueEntry};

/// A view of one rented cluster.
#[derive(Clone, Copy)]
pub struct RentedCluster<'a> {
    pub env: &'a Env,
    pub capacity: &'a Capacity,
    pub leases: &'a Leases,
    pub queue: &'a Queue,
    pub cluster: ClusterId,
}

impl<'a> RentedCluster<'a> {
    fn stays_open(self, run: Duration) -> bool {
        self.capacity.stays_open(self.env, self.cluster, run)
    }

    /// Packs the cluster's renters, and `newcomer` with them, in the order of the queue.
    pub fn simulate(self, newcomer: Option<&'a QueueEntry>) -> ScaleUpSimulation {
        let mut simulation = ScaleUpSimulation::new(self);
        let mut renters: Vec<_> = self.queue.renters(self.cluster).chain(newcomer).collect();
        renters.sort_by_key(|entry| (entry.sub_queue.tier, &entry.key));
        for entry in renters {
            if !(self.stays_open(entry.request.least_run) && simulation.place(entry.request.needs.shape)) {
                simulation.unplaced.push(entry.job().clone());
            }
        }
        simulation
    }

    /// Whether the cluster can supply nodes for `entry` as well as for all its present renters.
    pub fn can_supply(self, entry: &'a QueueEntry) -> bool {
        let renters = self.queue.renters(self.cluster).chain([entry]);
        let most_needed: u32 = renters.map(|entry| u32::from(entry.request.needs.shape.nodes)).sum();
        self.stays_open(entry.request.least_run)
            && (most_needed <= self.leases[self.cluster].leasable(self.env.now)
                || self.simulate(Some(entry)).unplaced.is_empty())
    }

    /// The jobs that no cluster could supply, and for which the nodes that this one has already leased now have room.
    /// The list ends at the first job that does not fit, so that small jobs cannot keep a large one waiting.
    pub fn unsupplied_that_fit(self) -> Vec<JobId> {
        let spec = self.env.cluster(self.cluster);
        let waiting = self.queue.unsupplied().filter_map(|id| self.queue.get(id));
        let mut waiting: Vec<_> =
            waiting.filter(|entry| entry.request.needs.check_cluster(spec).is_ok()).collect();
        if waiting.is_empty() {
            return Vec::new();
        }
        waiting.sort_by_key(|entry| (entry.sub_queue.tier, &entry.key));
        let mut simulation = self.simulate(None);
        let fitting = waiting.into_iter().take_while(|entry| simulation.place(entry.request.needs.shape));
        fitting.map(|entry| entry.job().clone()).collect()
    }

    /// Whether the provider has created all the nodes that the renters need.
    pub fn is_supplied(self) -> bool {
        self.leases[self.cluster].are_all_created() && self.simulate(None).nodes_to_lease() == 0
    }

    /// The free whole GPUs on each node once the renters are placed, counting nodes that could still be
    /// leased.
    pub fn free_gpus_by_node(self) -> impl Iterator<Item = usize> {
        let simulation = self.simulate(None);
        let leasable = if self.stays_open(Duration::ZERO) { simulation.leasable } else { 0 };
        let unleased = std::iter::repeat_n(simulation.empty_node.whole_gpus(), leasable);
        simulation.nodes.into_iter().map(|node| node.free.whole_gpus()).chain(unleased)
    }
}

struct SimulatedNode {
    /// `None` for a node that would have to be leased.
    name: Option<NodeName>,
    free: FreeResources,
}

/// A cluster's nodes as they will be once all have booted, with jobs placed on them for trial.
pub struct ScaleUpSimulation {
    nodes: Vec<SimulatedNode>,
    empty_node: FreeResources,
    leasable: usize,
    /// The leased nodes on which something has been placed.
    needed: BTreeSet<NodeName>,
    /// The renters for which there are too few nodes.
    unplaced: Vec<JobId>,
}

impl ScaleUpSimulation {
    fn new(RentedCluster { env, capacity, leases, cluster, .. }: RentedCluster) -> Self {
        let table = capacity.table(cluster);
        let empty_node = FreeResources::empty_node(env.cluster(cluster));
        let ready = table.ready_nodes().map(|(name, node)| (name, &node.soon));
        let booting = leases[cluster].booting().map(|name| (name, &empty_node));
        let open = ready.chain(booting).filter(|(name, _)| table.is_open(name, env.now, Duration::ZERO));
        let nodes =
            open.map(|(name, free)| SimulatedNode { name: Some(name.clone()), free: free.clone() }).collect();
        Self {
            nodes,
            empty_node,
            leasable: leases[cluster].leasable(env.now) as usize,
            needed: BTreeSet::new(),
            unplaced: Vec::new(),
        }
    }

    /// Places all of a job's ranks on the fullest nodes that fit, and on new nodes where it must. Returns
    /// false, and places nothing, if too few nodes can be leased.
    fn place(&mut self, shape: Shape) -> bool {
        let ranks = usize::from(shape.nodes);
        let mut chosen: Vec<_> =
            (0..self.nodes.len()).filter(|index| self.nodes[*index].free.fits(shape)).collect();
        chosen.sort_by_cached_key(|index| self.nodes[*index].free.free_gpus());
        chosen.truncate(ranks);
        let Some(leasable) = self.leasable.checked_sub(ranks - chosen.len()) else { return false };
        self.leasable = leasable;
        while chosen.len() < ranks {
            chosen.push(self.nodes.len());
            self.nodes.push(SimulatedNode { name: None, free: self.empty_node.clone() });
        }
        for index in chosen {
            let SimulatedNode { name, free } = &mut self.nodes[index];
            free.take(shape, &free.choose(shape));
            self.needed.extend(name.clone());
        }
        true
    }

    /// Sets aside this many empty nodes, or as many as can be leased.
    pub fn keep_empty(&mut self, nodes: usize) {
        let gpus = Gpus::whole(self.empty_node.whole_gpus() as u64);
        for _ in 0..nodes {
            self.place(Shape { nodes: 1, gpus, cpus: Cpus::default(), memory: Bytes(0) });
        }
    }

    pub fn unplaced(&self) -> &[JobId] {
        &self.unplaced
    }

    pub fn nodes_to_lease(&self) -> usize {
        self.nodes.iter().filter(|node| node.name.is_none()).count()
    }

    pub fn into_needed_nodes(self) -> BTreeSet<NodeName> {
        self.needed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn small_renters_share_a_node_and_a_gang_that_the_market_cannot_supply_gets_none() {
        let env = env("");
        let cluster = spot(&env);
        let leases = leases(&env, 3);
        let mut queue = Queue::new(&env);
        for (serial, yaml) in [(1, "gpus: 4"), (2, "gpus: 4"), (3, "gpus: 8, nodes: 3")] {
            queue.put(QueueEntry { renting_in: Some(cluster), ..entry(&env, &job(&env, serial, yaml)) });
        }

        let rented =
            RentedCluster { env: &env, capacity: &capacity(&env), leases: &leases, queue: &queue, cluster };
        let simulation = rented.simulate(None);

        assert_eq!(simulation.nodes_to_lease(), 1);
        assert_eq!(simulation.unplaced(), [job_id(3)]);
    }
}
