//! Chooses victims: elastic jobs that can shrink, then the lowest priorities, then the least work lost.

use std::collections::BTreeSet;

use sunward_domain::reason::Rule;
use sunward_domain::{Duration, Gpus, JobId, NodeName, Shape, Timestamp, Urgency};

use crate::allocation::{Allocation, AllocationId, AllocationState, AllocationTable, Node};
use crate::allocation::{Claimant, most_packed_away};

/// What any stop is taken to cost a job, so that few and small victims are preferred.
const DISRUPTION: Duration = Duration::minutes(5);
const EACH_RESTART_ADDS: f64 = 0.1;
/// A job that is tight will soon displace another in its turn.
const TIGHT_WEIGHT: f64 = 1.3;
/// Each victim counts as this many GPUs more than it has, so that of equal losses the fewer jobs are stopped.
/// It is small, since small jobs soon find room again, where a gang leaves a hole and waits.
const GPUS_PER_VICTIM: f64 = 0.1;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Loss {
    /// The highest priority that is evicted. `None` if jobs only shrink.
    priority: Option<u16>,
    gpu_seconds: u64,
}

impl Loss {
    /// Each restart that a job has had makes the next count for more, which spreads the pain. A gang's
    /// loss is shared among as many of its nodes as are `missing`.
    fn of(allocation: &Allocation, rule: &Rule, missing: usize, now: Timestamp) -> Self {
        let preemption = &allocation.preemption;
        let unsaved = preemption.unsaved_since.map_or(Duration::ZERO, |since| (now - since).at_least_zero());
        let stop = DISRUPTION * (1.0 + f64::from(preemption.restarts) * EACH_RESTART_ADDS);
        let stop = if preemption.urgency == Some(Urgency::High) { stop * TIGHT_WEIGHT } else { stop };
        let gpus = allocation.shape.total_gpus().as_f64() + GPUS_PER_VICTIM;
        let seconds = (stop + unsaved).per(Duration::seconds(1));
        let nodes = usize::from(allocation.shape.nodes).min(missing);
        // A job with time to spare before its deadline loses nothing by waiting, whatever its class.
        let can_wait = preemption.urgency.is_some_and(|urgency| urgency < Urgency::Critical);
        let priority = preemption.yields_above.map(|own| if can_wait { 0 } else { own });
        Self {
            priority: priority.filter(|_| *rule != Rule::Shrink),
            gpu_seconds: (seconds * gpus / nodes as f64) as u64,
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            priority: self.priority.max(other.priority),
            gpu_seconds: self.gpu_seconds + other.gpu_seconds,
        }
    }
}

/// What it would take to clear a node that is full.
struct Appraisal {
    name: NodeName,
    cheapest: Option<(Loss, Vec<JobId>)>,
    /// Its losses change once fewer nodes than this are missing.
    widest_gang: usize,
}

pub(super) struct Eviction<'a> {
    pub claimant: Claimant<'a>,
    pub now: Timestamp,
}

impl Eviction<'_> {
    /// Marks victims as leaving until the claimant fits, and returns them. If it cannot, nothing changes.
    /// `among` is in order.
    pub fn clear_room(&self, table: &mut AllocationTable, among: &[&NodeName]) -> Option<Vec<JobId>> {
        let shape = self.claimant.request.needs.shape;
        let full: Vec<_> =
            table.named(among.iter().copied()).filter(|(_, node)| !node.soon.fits(shape)).collect();
        let missing = usize::from(shape.nodes).saturating_sub(among.len() - full.len());
        let full: Vec<_> = full.into_iter().map(|(name, node)| self.appraise(name, node, missing)).collect();
        // An eviction never takes another node's chance away, so only this first look can fail.
        if full.iter().filter(|node| node.cheapest.is_some()).count() < missing {
            return None;
        }
        let victims = self.evict(table, full, missing);
        if self.is_too_dear(table, &victims) {
            victims
                .into_iter()
                .for_each(|job| table.set_state(AllocationId::Attempt(job), AllocationState::Running));
            return None;
        }
        Some(victims)
    }

    /// Clears `missing` of the `full` nodes, one at a time: a gang that leaves one frees others too.
    fn evict(&self, table: &mut AllocationTable, mut full: Vec<Appraisal>, mut missing: usize) -> Vec<JobId> {
        let (shape, mut victims) = (self.claimant.request.needs.shape, Vec::new());
        while missing > 0 {
            let cheapest = full.iter().filter_map(|node| node.cheapest.as_ref()).min();
            let (_, next) = cheapest.expect("enough nodes can be cleared").clone();
            let mut touched = BTreeSet::new();
            for id in next.iter().cloned().map(AllocationId::Attempt) {
                let victim = table.allocation(&id).expect("a victim is on the floor");
                touched.extend(victim.slots.iter().map(|slot| slot.node.clone()));
                table.set_state(id, AllocationState::Leaving);
            }
            victims.extend(next);
            let is_clear = |name| table.node(name).is_some_and(|node| node.soon.fits(shape));
            for name in touched.iter().filter(|name| is_clear(name)) {
                if let Ok(at) = full.binary_search_by_key(&name, |node| &node.name) {
                    full.remove(at);
                    missing = missing.saturating_sub(1);
                }
            }
            let is_outdated =
                |node: &&mut Appraisal| node.widest_gang > missing || touched.contains(&node.name);
            for node in full.iter_mut().take_while(|_| missing > 0).filter(is_outdated) {
                let as_it_is = table.node(&node.name).expect("an appraised node is on the floor");
                *node = self.appraise(&node.name, as_it_is, missing);
            }
        }
        victims
    }

    /// Than renting, or for what packing gains.
    fn is_too_dear(&self, table: &AllocationTable, victims: &[JobId]) -> bool {
        let Claimant { request, packs, .. } = self.claimant;
        let allocations =
            || victims.iter().filter_map(|job| table.allocation(&AllocationId::Attempt(job.clone())));
        packs.then(|| most_packed_away(request)).or(request.most_evicted).is_some_and(|most| {
            allocations().any(|allocation| allocation.preemption.urgency == Some(Urgency::Critical))
                || allocations().map(|allocation| allocation.shape.total_gpus()).sum::<Gpus>() > most
        })
    }

    /// Whether one rank would fit on `node` once all that must give way have.
    pub fn could_clear(&self, node: &Node) -> bool {
        let (shape, mut room) = (self.claimant.request.needs.shape, None);
        for rank_allocation in
            node.ranks.iter().filter(|it| self.claimant.rule_against(&it.allocation).is_some())
        {
            room.get_or_insert_with(|| node.soon.clone())
                .give_back(rank_allocation.allocation.shape, rank_allocation.gpus());
        }
        room.is_some_and(|room| room.fits(shape))
    }

    fn appraise(&self, name: &NodeName, node: &Node, missing: usize) -> Appraisal {
        let widths =
            node.ranks.iter().map(|rank_allocation| usize::from(rank_allocation.allocation.shape.nodes));
        let cheapest = self.victims_on(node, self.claimant.request.needs.shape, missing);
        Appraisal { name: name.clone(), cheapest, widest_gang: widths.max().unwrap_or(0) }
    }

    /// The cheapest jobs whose leaving makes room for one rank on `node`.
    fn victims_on(&self, node: &Node, shape: Shape, missing: usize) -> Option<(Loss, Vec<JobId>)> {
        let mut eligible: Vec<_> = (node.ranks.iter())
            .filter_map(|rank_allocation| {
                let loss = Loss::of(
                    &rank_allocation.allocation,
                    &self.claimant.rule_against(&rank_allocation.allocation)?,
                    missing,
                    self.now,
                );
                Some((
                    loss,
                    rank_allocation.id.job(),
                    rank_allocation.allocation.shape,
                    rank_allocation.gpus(),
                ))
            })
            .collect();
        if eligible.is_empty() {
            return None;
        }
        let mut room = node.soon.clone();
        eligible.iter().for_each(|(.., theirs, gpus)| room.give_back(*theirs, gpus));
        if !room.fits(shape) {
            return None;
        }
        // With all of them out, take back the dearest for as long as the newcomer still fits.
        eligible.sort_unstable();
        let (mut total, mut victims) = (Loss::default(), Vec::new());
        for (loss, job, theirs, gpus) in eligible.into_iter().rev() {
            room.take(theirs, gpus);
            if !room.fits(shape) {
                room.give_back(theirs, gpus);
                total = total.and(loss);
                victims.push(job.clone());
            }
        }
        Some((total, victims))
    }
}
