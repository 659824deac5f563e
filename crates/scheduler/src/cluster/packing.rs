//! The choice of nodes and GPUs for a job, so as to leave the fewest free GPUs that typical jobs could not
//! use.
//!
//! The method is fragmentation gradient descent (Weng et al., ATC '23). It is extended to count a GPU as
//! wasted if its node has too little CPU or memory left to use it. If all jobs take whole GPUs, and CPU and
//! memory are not limited, nothing is ever wasted and the method is the same as best fit.

use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::{NodeName, Resources, Shape, Slot, topology};
use sunward_protocol::agent::Hardware;

use crate::allocation::{AllocationTable, FreeResources, Node, WHOLE};

/// The job count at which all counts of a [`WorkloadProfile`] are halved, so that recent jobs weigh more.
const HALVE_AT_JOBS: f64 = 20_000.0;

/// Statistics on the sizes of the jobs that the cluster has been asked to place.
pub(super) struct WorkloadProfile {
    jobs: f64,
    /// Entry `n` is the number of jobs that needed more than `n` thousandths of a single GPU.
    jobs_needing_more: Vec<f64>,
    /// The sums of the GPUs, CPUs and memory that the jobs needed per rank.
    totals: Resources<f64>,
}

impl Default for WorkloadProfile {
    fn default() -> Self {
        Self { jobs: 0.0, jobs_needing_more: vec![0.0; WHOLE as usize + 1], totals: Resources::default() }
    }
}

impl WorkloadProfile {
    pub fn observe(&mut self, shape: Shape) {
        self.jobs += 1.0;
        for jobs in &mut self.jobs_needing_more[..shape.gpus.share() as usize] {
            *jobs += 1.0;
        }
        self.totals += shape.per_rank().as_f64();
        if self.jobs >= HALVE_AT_JOBS {
            self.jobs /= 2.0;
            self.totals = self.totals * 0.5;
            for count in &mut self.jobs_needing_more {
                *count /= 2.0;
            }
        }
    }

    /// The expected waste on a GPU of which `free` thousandths are left, in thousandths of a GPU. It is
    /// `free` times the probability that the next job needs more than that.
    fn fragment_waste(&self, free: i64) -> f64 {
        free as f64 * self.jobs_needing_more[free as usize] / self.jobs.max(1.0)
    }

    /// The thousandths of a node's free GPUs that are stranded, because the node's free CPU or memory would
    /// run out first. Jobs are assumed to need CPU and memory per GPU in the observed proportions.
    fn stranded_gpus(&self, free: Resources<i64>) -> f64 {
        let others = [(free.cpus, self.totals.cpus), (free.memory, self.totals.memory)].into_iter();
        let usable = others
            .filter(|(_, asked)| *asked > 0.0)
            .map(|(free, asked)| free as f64 * self.totals.gpus / asked);
        (free.gpus as f64 - usable.fold(f64::INFINITY, f64::min)).max(0.0)
    }

    /// The waste that one rank adds to a node, in millionths of a GPU. If the rank needs only a fraction of a
    /// GPU, the index of the best GPU for it is returned too.
    fn added_waste(&self, resources: &FreeResources, shape: Shape) -> (i64, Option<u16>) {
        let before = resources.free();
        let needed = shape.per_rank();
        let after = before - needed;
        let stranded = to_millionths(self.stranded_gpus(after) - self.stranded_gpus(before));

        let share = shape.gpus.share() as i64;
        if !(1..WHOLE).contains(&share) {
            return (stranded, None);
        }
        let devices = resources.devices_with(share).map(|(free, index)| {
            (to_millionths(self.fragment_waste(free - share) - self.fragment_waste(free)), free, index)
        });
        match devices.min() {
            Some((fragmented, _, index)) => (stranded + fragmented, Some(index)),
            None => (stranded, None),
        }
    }
}

fn to_millionths(thousandths: f64) -> i64 {
    (thousandths * 1e3) as i64
}

/// How well a node suits a rank. Scores are compared field by field, and the lowest is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    /// Whether the rank would have to wait for other jobs to leave the node.
    must_wait: bool,
    /// In millionths of a GPU.
    added_waste: i64,
    /// The node's free GPUs, in thousandths. Preferring the fullest node keeps others empty for large jobs.
    free_gpus: i64,
}

/// A node on which one rank fits.
struct ScoredNode<'a> {
    score: Score,
    name: &'a NodeName,
    node: &'a Node,
    /// The GPU to use, if the rank needs only a fraction of one.
    device: Option<u16>,
}

impl ScoredNode<'_> {
    fn slot(&self, shape: Shape) -> Slot {
        let resources = if self.score.must_wait { &self.node.soon } else { &self.node.now };
        Slot {
            node: self.name.clone(),
            gpus: self.device.map_or_else(|| resources.choose(shape), |device| vec![device]),
        }
    }
}

/// Chooses a slot for each rank, or returns `None` if fewer than `shape.nodes` ranks fit.
///
/// Capacity that is free now is preferred to capacity that other jobs are still leaving. An elastic job gets
/// up to `most_nodes` ranks, but gets more than its minimum only if none of them has to wait.
pub(super) fn pack<'a>(
    nodes: impl Iterator<Item = (&'a NodeName, &'a Node)>,
    workload: &WorkloadProfile,
    shape: Shape,
    most_nodes: u16,
) -> Option<Arc<[Slot]>> {
    let mut scored: Vec<_> = nodes
        .filter(|(_, node)| node.soon.fits(shape))
        .map(|(name, node)| {
            let must_wait = !node.now.fits(shape);
            let resources = if must_wait { &node.soon } else { &node.now };
            let (added_waste, device) = workload.added_waste(resources, shape);
            let score = Score { must_wait, added_waste, free_gpus: node.soon.free().gpus };
            ScoredNode { score, name, node, device }
        })
        .collect();
    let free_now = scored.iter().filter(|node| !node.score.must_wait).count();
    let ranks = free_now.min(most_nodes.into()).max(shape.nodes.into());
    if ranks == 1 {
        return scored.iter().min_by_key(|node| node.score).map(|best| [best.slot(shape)].into());
    }
    scored.sort_by_key(|node| node.score);
    if free_now >= ranks {
        scored.truncate(free_now);
    }
    sort_by_rack(&mut scored, ranks);
    Some(scored.get(..ranks)?.iter().map(|node| node.slot(shape)).collect())
}

/// Orders the nodes so that a gang spans few racks. The smallest rack that can hold all `ranks` comes first.
/// If no rack can, the largest racks come first. Nodes without a rack come last.
fn sort_by_rack(nodes: &mut [ScoredNode], ranks: usize) {
    let mut rack_sizes: BTreeMap<Option<&String>, usize> = BTreeMap::new();
    for scored in nodes.iter() {
        *rack_sizes.entry(scored.node.rack.as_ref()).or_default() += 1;
    }
    nodes.sort_by_key(|scored| {
        let rack = scored.node.rack.as_ref();
        let size = rack_sizes[&rack];
        (rack.is_none(), size < ranks, size.abs_diff(ranks), rack)
    });
}

/// The cluster's packing algorithm on its own, for benchmarks. Tasks arrive one at a time and never leave.
pub struct Packer {
    table: AllocationTable,
    workload: WorkloadProfile,
}

impl Packer {
    /// Creates a packer for empty nodes. No node may have more than `cluster.gpus_per_node` GPUs.
    pub fn new(cluster: &topology::Cluster, nodes: &[(NodeName, Hardware)]) -> Self {
        let mut table = AllocationTable::new(cluster);
        for (name, hardware) in nodes {
            table.open(name, hardware);
        }
        Self { table, workload: WorkloadProfile::default() }
    }

    /// Places a task on nodes that pass `is_allowed`, or returns `None` if it does not fit.
    pub fn place(&mut self, shape: Shape, is_allowed: impl Fn(&NodeName) -> bool) -> Option<Arc<[Slot]>> {
        self.workload.observe(shape);
        let allowed = self.table.ready_nodes().filter(|(name, _)| is_allowed(name));
        let slots = pack(allowed, &self.workload, shape, shape.nodes)?;
        for slot in slots.iter() {
            self.table.take_permanently(shape, slot);
        }
        Some(slots)
    }
}

#[cfg(test)]
mod tests {
    use sunward_domain::{Bytes, Cpus, Gpus};
    use sunward_formats::document;

    use super::*;

    /// A packer for nodes that are given as (GPUs, CPUs, rack).
    fn packer(nodes: &[(u16, u64, &str)]) -> Packer {
        let cluster =
            br#"{"name": "n", "purchase": "owned", "gpu_model": "x", "gpus_per_node": 8, "nodes": 9}"#;
        let cluster: topology::Cluster = document::from_json(cluster).unwrap();
        let node = |((gpus, cpus, rack), index): (&(u16, u64, &str), u64)| {
            let hardware = Hardware {
                gpus: *gpus,
                cpus: Some(Cpus::whole(*cpus)),
                rack: Some(rack.to_string()),
                ..Hardware::default()
            };
            (cluster.name.node(index), hardware)
        };
        Packer::new(&cluster, &nodes.iter().zip(0..).map(node).collect::<Vec<_>>())
    }

    /// Places a task, and returns its slots as "NODE[GPU, ...]".
    fn place(packer: &mut Packer, nodes: u16, milli_gpus: u64, cpus: u64) -> String {
        let shape =
            Shape { nodes, gpus: Gpus::from_milli(milli_gpus), cpus: Cpus::whole(cpus), memory: Bytes(0) };
        let slots = packer.place(shape, |_| true).unwrap();
        slots.iter().map(|slot| format!("{}{:?}", slot.node, slot.gpus)).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_fraction_goes_where_what_is_left_can_still_be_used() {
        let mut packer = packer(&[(8, 64, "")]);
        let halves = [(); 3].map(|()| place(&mut packer, 1, 500, 0));
        assert_eq!(halves, ["n-0[0]", "n-0[0]", "n-0[1]"]);

        // Best fit would choose GPU 1 and leave 0.2 of it, which is too little for any job so far.
        assert_eq!(place(&mut packer, 1, 300, 0), "n-0[2]");
    }

    #[test]
    fn a_job_that_needs_many_cpus_does_not_strand_gpus() {
        let mut packer = packer(&[(4, 20, ""), (8, 200, "")]);
        place(&mut packer, 1, 1000, 4);

        assert_eq!(place(&mut packer, 1, 1000, 16), "n-1[0]");
    }

    #[test]
    fn a_gang_takes_the_smallest_rack_that_holds_it() {
        let mut packer = packer(&["a", "b", "c", "b", "c", "b"].map(|rack| (1, 8, rack)));

        assert_eq!(place(&mut packer, 2, 1000, 0), "n-2[0] n-4[0]");
        assert_eq!(place(&mut packer, 4, 1000, 0), "n-1[0] n-3[0] n-5[0] n-0[0]");
    }
}
