//! Chooses nodes and devices so as to leave the fewest GPUs that the jobs seen so far could not use.
//!
//! This follows fragmentation gradient descent (Weng et al., ATC '23), and also counts as waste the
//! GPUs that a node has too little CPU or memory left to feed. With whole GPUs and no such limits
//! nothing is ever wasted, and it is best fit.

use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::{NodeName, Shape, Slot, topology};
use sunward_protocol::agent::Hardware;

use crate::allocation::{AllocationTable, FreeResources, Node, WHOLE, amount_of};

/// After this many jobs, the older ones count half.
const MEMORY: f64 = 20_000.0;

/// The jobs that a cluster has been asked to place.
pub(super) struct Mix {
    jobs: f64,
    /// For each number of thousandths, the jobs that want more than that of a device.
    wanting_more: Vec<f64>,
    /// GPUs, CPUs and memory asked for in all.
    totals: [f64; 3],
}

impl Default for Mix {
    fn default() -> Self {
        Self { jobs: 0.0, wanting_more: vec![0.0; WHOLE as usize + 1], totals: [0.0; 3] }
    }
}

impl Mix {
    pub fn observe(&mut self, shape: Shape) {
        self.jobs += 1.0;
        self.wanting_more[..shape.gpus.share() as usize].iter_mut().for_each(|jobs| *jobs += 1.0);
        self.totals.iter_mut().zip(amount_of(shape)).for_each(|(total, amount)| *total += amount as f64);
        if self.jobs >= MEMORY {
            self.wanting_more
                .iter_mut()
                .chain(&mut self.totals)
                .chain([&mut self.jobs])
                .for_each(|count| *count /= 2.0);
        }
    }

    /// What is left of a device, times the chance that the next job needs more.
    fn sliver(&self, free: i64) -> f64 {
        free as f64 * self.wanting_more[free as usize] / self.jobs.max(1.0)
    }

    /// Free GPUs beyond what the free CPUs and memory could feed, at the rates that jobs ask for.
    fn starved(&self, free: [i64; 3]) -> f64 {
        let fed = [1, 2].into_iter().filter(|other| self.totals[*other] > 0.0);
        let fed = fed.map(|other| free[other] as f64 * self.totals[0] / self.totals[other]);
        (free[0] as f64 - fed.fold(f64::INFINITY, f64::min)).max(0.0)
    }

    /// How much a rank adds to the node's waste, in millionths of a GPU, and the device for a fraction.
    fn cost(&self, room: &FreeResources, shape: Shape) -> (i64, Option<u16>) {
        let (share, before, taken) = (shape.gpus.share() as i64, room.free(), amount_of(shape));
        let starving =
            self.starved(std::array::from_fn(|kind| before[kind] - taken[kind])) - self.starved(before);
        let slivers = room.devices_with(share).filter(|_| (1..WHOLE).contains(&share));
        let slivers = slivers.map(|(free, index)| {
            (((self.sliver(free - share) - self.sliver(free)) * 1e3) as i64, free, index)
        });
        let best = slivers.min();
        ((starving * 1e3) as i64 + best.map_or(0, |(rise, ..)| rise), best.map(|(.., index)| index))
    }
}

struct Choice<'a> {
    /// Whether it must wait, its waste, and what is free there: the lower the better.
    order: (bool, i64, i64),
    name: &'a NodeName,
    node: &'a Node,
    device: Option<u16>,
}

impl Choice<'_> {
    fn slot(&self, shape: Shape) -> Slot {
        let room = if self.order.0 { &self.node.soon } else { &self.node.now };
        Slot {
            node: self.name.clone(),
            gpus: self.device.map_or_else(|| room.choose(shape), |device| vec![device]),
        }
    }
}

/// Slots for at least `shape.nodes` ranks, or none, and for up to `most_nodes` where that needs no waiting.
/// Room that is free now beats room that others are still leaving.
pub(super) fn pack<'a>(
    among: impl Iterator<Item = (&'a NodeName, &'a Node)>,
    mix: &Mix,
    shape: Shape,
    most_nodes: u16,
) -> Option<Arc<[Slot]>> {
    let fitting = among.filter(|(_, node)| node.soon.fits(shape));
    let mut choices: Vec<_> = fitting
        .map(|(name, node)| {
            let must_wait = !node.now.fits(shape);
            let (waste, device) = mix.cost(if must_wait { &node.soon } else { &node.now }, shape);
            Choice { order: (must_wait, waste, node.soon.free()[0]), name, node, device }
        })
        .collect();
    let at_once = choices.iter().filter(|choice| !choice.order.0).count();
    let ranks = at_once.min(most_nodes.into()).max(shape.nodes.into());
    if ranks == 1 {
        return choices.iter().min_by_key(|choice| choice.order).map(|best| [best.slot(shape)].into());
    }
    choices.sort_by_key(|choice| choice.order);
    if at_once >= ranks {
        choices.truncate(at_once);
    }
    keep_together(&mut choices, ranks);
    Some(choices.get(..ranks)?.iter().map(|choice| choice.slot(shape)).collect())
}

/// Puts first the smallest rack that holds the whole gang, or else the largest racks.
fn keep_together(choices: &mut [Choice], ranks: usize) {
    let mut sizes: BTreeMap<Option<&String>, usize> = BTreeMap::new();
    choices.iter().for_each(|choice| *sizes.entry(choice.node.rack.as_ref()).or_default() += 1);
    choices.sort_by_key(|choice| {
        let (rack, size) = (choice.node.rack.as_ref(), sizes[&choice.node.rack.as_ref()]);
        (rack.is_none(), size < ranks, size.abs_diff(ranks), rack)
    });
}

/// The cluster's packer by itself, for measuring it: tasks arrive one by one and never leave.
pub struct Packer {
    table: AllocationTable,
    mix: Mix,
}

impl Packer {
    /// No node may have more GPUs than `cluster` says.
    pub fn new(cluster: &topology::Cluster, nodes: &[(NodeName, Hardware)]) -> Self {
        let mut table = AllocationTable::new(cluster);
        nodes.iter().for_each(|(name, hardware)| table.open(name, hardware));
        Self { table, mix: Mix::default() }
    }

    pub fn place(&mut self, shape: Shape, is_allowed: impl Fn(&NodeName) -> bool) -> Option<Arc<[Slot]>> {
        self.mix.observe(shape);
        let allowed = self.table.ready_nodes().filter(|(name, _)| is_allowed(name));
        let slots = pack(allowed, &self.mix, shape, shape.nodes)?;
        slots.iter().for_each(|slot| self.table.take_permanently(shape, slot));
        Some(slots)
    }
}

#[cfg(test)]
mod tests {
    use sunward_domain::{Bytes, Cpus, Gpus};
    use sunward_formats::document;

    use super::*;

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

        // Best fit would take device 1 and leave 0.2 of it, which no job has wanted.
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
