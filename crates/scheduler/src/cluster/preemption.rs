//! The choice of which jobs to preempt. Elastic jobs that can shrink are chosen first, then the jobs with the
//! lowest priority, and among those the jobs that lose the least work.

use std::collections::BTreeSet;

use sunward_domain::reason::Rule;
use sunward_domain::{Duration, Gpus, JobId, NodeName, Shape, Timestamp, Urgency};

use crate::allocation::{Allocation, AllocationId, AllocationState, AllocationTable, Claimant, Node};

/// The weight that is added to each victim's, so that of two equal losses the one with fewer victims is chosen.
const EXTRA_WEIGHT_PER_VICTIM: f64 = 0.1;

/// The cost of preempting one or more jobs. Costs are compared by priority first, and then by lost GPU time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Loss {
    /// The highest priority among the victims. `None` if they only shrink.
    priority: Option<u16>,
    gpu_millis: u64,
    /// The victims' earlier restarts, so that equal jobs take turns.
    restarts: u32,
}

impl Loss {
    /// The cost of preempting one job, per node that this clears. A gang's loss is divided among its nodes,
    /// but among no more than `nodes_needed`.
    fn of(allocation: &Allocation, rule: &Rule, nodes_needed: usize, selector: &VictimSelector) -> Self {
        let preemption = &allocation.preemption;
        let unsaved =
            preemption.unsaved_since.map_or(Duration::ZERO, |since| (selector.now - since).at_least_zero());
        let gpus = allocation.shape.total_gpus();
        // Only a job that has been stopped is known to restart quickly. Preferring it would make it the victim
        // every time.
        let weight = preemption.weight.max(gpus).as_f64() + EXTRA_WEIGHT_PER_VICTIM;
        let lost = selector.unit_restart * weight + unsaved * gpus.as_f64();
        let nodes = usize::from(allocation.shape.nodes).min(nodes_needed);

        // A job that has slack before its deadline loses nothing by waiting, so it counts as the lowest
        // priority.
        let has_slack = preemption.urgency.is_some_and(|urgency| urgency < Urgency::Critical);
        let priority = if *rule == Rule::Shrink {
            None
        } else {
            preemption.preemptible_priority.map(|priority| if has_slack { 0 } else { priority })
        };
        Self {
            priority,
            gpu_millis: lost.millis().unsigned_abs() / nodes as u64,
            restarts: preemption.restarts,
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            priority: self.priority.max(other.priority),
            gpu_millis: self.gpu_millis + other.gpu_millis,
            restarts: self.restarts + other.restarts,
        }
    }
}

/// The jobs whose preemption frees enough of one node for one rank. Sets are ordered by loss, and then by job
/// ids.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct VictimSet {
    loss: Loss,
    jobs: Vec<JobId>,
}

/// A node on which a rank does not fit, and the cheapest way to clear it.
struct FullNode {
    name: NodeName,
    /// `None` if preemption cannot free enough.
    victims: Option<VictimSet>,
    /// The most nodes that any job on this node spans. Once fewer nodes than this are needed, `victims` must
    /// be worked out again, because that job's loss per node changes.
    widest_gang: usize,
}

/// Chooses the victims for one candidate.
pub(super) struct VictimSelector<'a> {
    pub claimant: Claimant<'a>,
    pub now: Timestamp,
    /// The length of the restart that a weight of one GPU stands for.
    pub unit_restart: Duration,
}

impl VictimSelector<'_> {
    /// Marks victims as leaving until the candidate fits on `nodes`, and returns the victims. If that is
    /// impossible or too costly, returns `None` and leaves the allocations as they were. `nodes` must be
    /// sorted by name.
    pub fn preempt(&self, table: &mut AllocationTable, nodes: &[&NodeName]) -> Option<Vec<JobId>> {
        let shape = self.shape();
        let full: Vec<_> =
            table.named(nodes.iter().copied()).filter(|(_, node)| !node.soon.fits(shape)).collect();
        let nodes_needed = usize::from(shape.nodes).saturating_sub(nodes.len() - full.len());
        let full: Vec<_> =
            full.into_iter().map(|(name, node)| self.assess(name, node, nodes_needed)).collect();
        // Clearing one node never makes another impossible to clear, so this one check is enough.
        if full.iter().filter(|node| node.victims.is_some()).count() < nodes_needed {
            return None;
        }
        let victims = self.clear_nodes(table, full, nodes_needed);
        if self.exceeds_limit(table, &victims) {
            for job in victims {
                table.set_state(AllocationId::Attempt(job), AllocationState::Running);
            }
            return None;
        }
        Some(victims)
    }

    /// Whether the node has jobs that the candidate may preempt, and one rank would fit if they all left.
    pub fn could_clear(&self, node: &Node) -> bool {
        // Most nodes have no such job, so their free resources are not copied.
        let mut free = None;
        for rank in node.ranks.iter().filter(|rank| self.claimant.rule_against(&rank.allocation).is_some()) {
            free.get_or_insert_with(|| node.soon.clone()).give_back(rank.allocation.shape, rank.gpus());
        }
        free.is_some_and(|free| free.fits(self.shape()))
    }

    fn shape(&self) -> Shape {
        self.claimant.request.needs.shape
    }

    /// Clears `nodes_needed` of the `full` nodes, cheapest first. The nodes are assessed again after each
    /// step, because preempting a gang frees GPUs on its other nodes too.
    fn clear_nodes(
        &self,
        table: &mut AllocationTable,
        mut full: Vec<FullNode>,
        mut nodes_needed: usize,
    ) -> Vec<JobId> {
        let mut victims = Vec::new();
        while nodes_needed > 0 {
            let cheapest = full.iter().filter_map(|node| node.victims.as_ref()).min();
            let jobs = cheapest.expect("enough nodes can be cleared").jobs.clone();
            let affected = mark_as_leaving(table, &jobs);
            victims.extend(jobs);
            for name in &affected {
                if table.node(name).is_some_and(|node| node.soon.fits(self.shape()))
                    && let Ok(index) = full.binary_search_by_key(&name, |node| &node.name)
                {
                    full.remove(index);
                    nodes_needed = nodes_needed.saturating_sub(1);
                }
            }
            if nodes_needed == 0 {
                break;
            }
            for node in &mut full {
                if node.widest_gang > nodes_needed || affected.contains(&node.name) {
                    let current = table.node(&node.name).expect("an assessed node is in the table");
                    *node = self.assess(&node.name, current, nodes_needed);
                }
            }
        }
        victims
    }

    /// Whether the victims are too costly for a candidate that has an alternative: they weigh more than its limit,
    /// or one of them has `Urgency::Critical`.
    fn exceeds_limit(&self, table: &AllocationTable, victims: &[JobId]) -> bool {
        let victims =
            || victims.iter().filter_map(|job| table.allocation(&AllocationId::Attempt(job.clone())));
        self.claimant.request.max_victim_gpus.is_some_and(|limit| {
            victims().any(|victim| victim.preemption.urgency == Some(Urgency::Critical))
                || victims().map(|victim| victim.preemption.weight).sum::<Gpus>() > limit
        })
    }

    fn assess(&self, name: &NodeName, node: &Node, nodes_needed: usize) -> FullNode {
        let widths = node.ranks.iter().map(|rank| usize::from(rank.allocation.shape.nodes));
        FullNode {
            name: name.clone(),
            victims: self.victims_on(node, nodes_needed),
            widest_gang: widths.max().unwrap_or(0),
        }
    }

    /// The victims that free enough of `node` for one rank, or `None` if preemption cannot. The search
    /// assumes that every eligible job is preempted, and then spares each one, costliest first, if the rank
    /// still fits without it.
    fn victims_on(&self, node: &Node, nodes_needed: usize) -> Option<VictimSet> {
        let mut eligible = Vec::new();
        for rank in &node.ranks {
            let has_enough_slack =
                rank.allocation.preemption.slack >= self.claimant.request.least_victim_slack;
            if let Some(rule) = self.claimant.rule_against(&rank.allocation)
                && (rule != Rule::Deadline || has_enough_slack)
            {
                eligible.push((Loss::of(&rank.allocation, &rule, nodes_needed, self), rank));
            }
        }
        if eligible.is_empty() {
            return None;
        }
        let mut free = node.soon.clone();
        for (_, rank) in &eligible {
            free.give_back(rank.allocation.shape, rank.gpus());
        }
        if !free.fits(self.shape()) {
            return None;
        }
        eligible.sort_unstable_by_key(|(loss, rank)| (*loss, rank.id.job()));
        let mut victims = VictimSet::default();
        for (loss, rank) in eligible.into_iter().rev() {
            free.take(rank.allocation.shape, rank.gpus());
            if !free.fits(self.shape()) {
                free.give_back(rank.allocation.shape, rank.gpus());
                victims.loss = victims.loss.plus(loss);
                victims.jobs.push(rank.id.job().clone());
            }
        }
        Some(victims)
    }
}

/// Marks the jobs' attempts as leaving, and returns the nodes that they run on.
fn mark_as_leaving(table: &mut AllocationTable, jobs: &[JobId]) -> BTreeSet<NodeName> {
    let mut nodes = BTreeSet::new();
    for job in jobs {
        let id = AllocationId::Attempt(job.clone());
        let allocation = table.allocation(&id).expect("a victim is in the table");
        nodes.extend(allocation.slots.iter().map(|slot| slot.node.clone()));
        table.set_state(id, AllocationState::Leaving);
    }
    nodes
}
