//! What preemption could free in a cluster, as the planner is told it.
//!
//! Only jobs with deadlines count as victims, because nothing bounds how long another job would then wait.

use sunward_domain::{Gpus, Urgency};
use sunward_protocol::agent::Victims;

use crate::allocation::{Allocation, AllocationState, Node};

/// The most entries that a cluster's report lists.
const VICTIMS_REPORTED: usize = 96;

fn yields_to(urgency: Urgency, allocation: &Allocation) -> bool {
    allocation.preemption.urgency.is_some_and(|own| own < urgency)
        && allocation.state == AllocationState::Running
        && allocation.preemption.preemptible_priority.is_some()
}

/// The whole GPUs on a node that are free, or that a job of this urgency could preempt.
pub fn gpus_available_to(urgency: Urgency, node: &Node) -> usize {
    let victims = node.ranks.iter().map(|rank| &rank.allocation).filter(|victim| yields_to(urgency, victim));
    let preemptible: Gpus = victims.map(|victim| victim.shape.gpus).sum();
    (node.soon.whole_gpus() + preemptible.as_f64() as usize).min(node.gpus())
}

/// The jobs on these nodes that free GPUs at the least weight for each. Each job is listed by itself, and the
/// small jobs that share a node are also listed together.
pub fn cheapest<'a>(nodes: impl Iterator<Item = &'a Node>) -> Vec<Victims> {
    let mut all = Vec::new();
    for node in nodes {
        let victims = || node.ranks.iter().filter(|rank| yields_to(Urgency::Critical, &rank.allocation));
        all.extend(
            victims().filter(|rank| rank.rank == 0).filter_map(|rank| group(node, [&*rank.allocation])),
        );
        let small = || {
            let allocations = victims().map(|rank| &*rank.allocation);
            allocations.filter(|victim| victim.shape.nodes == 1 && yields_to(Urgency::High, victim))
        };
        if small().nth(1).is_some() {
            all.extend(group(node, small()));
        }
    }
    if all.len() > VICTIMS_REPORTED {
        let weight_per_gpu = |victims: &Victims| {
            victims.weight.milli() / u64::from(victims.gpus_per_node.max(1)) / u64::from(victims.nodes)
        };
        all.sort_by_cached_key(|victims| (std::cmp::Reverse(victims.gpus_per_node), weight_per_gpu(victims)));
        all.truncate(VICTIMS_REPORTED);
    }
    all
}

/// What stopping these jobs would free, counting the GPUs that are free on `node` already.
fn group<'a>(node: &Node, jobs: impl IntoIterator<Item = &'a Allocation>) -> Option<Victims> {
    let mut freed = Gpus::whole(node.soon.whole_gpus() as u64);
    let mut group: Option<Victims> = None;
    for Allocation { shape, preemption, .. } in jobs {
        freed = [freed, shape.gpus].into_iter().sum();
        let slack = preemption.slack?;
        group = Some(Victims {
            nodes: shape.nodes,
            gpus_per_node: freed.as_f64() as u16,
            slack: group.map_or(slack, |group| group.slack.min(slack)),
            weight: group.iter().map(|group| group.weight).chain([preemption.weight]).sum(),
        });
    }
    group
}
