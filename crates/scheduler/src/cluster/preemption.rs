//! Chooses victims: elastic jobs that can shrink, then the lowest priorities, then the least work lost.

use sunward_domain::reason::Rule;
use sunward_domain::{Duration, Gpus, Haste, JobId, NodeName, Shape, Timestamp};

use crate::floor::{Floor, Node, Standing, Tenant, TenantId};
use crate::rights::{Claimant, most_packed_away};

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
    fn of(tenant: &Tenant, rule: &Rule, missing: usize, now: Timestamp) -> Self {
        let stay = &tenant.stay;
        let unsaved = stay.unsaved_since.map_or(Duration::ZERO, |since| (now - since).at_least_zero());
        let stop = DISRUPTION * (1.0 + f64::from(stay.restarts) * EACH_RESTART_ADDS);
        let stop = if stay.haste == Some(Haste::Tight) { stop * TIGHT_WEIGHT } else { stop };
        let gpus = tenant.shape.total_gpus().as_f64() + GPUS_PER_VICTIM;
        let seconds = (stop + unsaved).per(Duration::seconds(1));
        let nodes = usize::from(tenant.shape.nodes).min(missing);
        // A job with time to spare before its deadline loses nothing by waiting, whatever its class.
        let can_wait = stay.haste.is_some_and(|haste| haste < Haste::Due);
        let priority = stay.yields_above.map(|own| if can_wait { 0 } else { own });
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

pub(super) struct Eviction<'a> {
    pub claimant: Claimant<'a>,
    pub now: Timestamp,
}

impl Eviction<'_> {
    /// Marks victims as leaving until the claimant fits, and returns them. If it cannot, nothing changes.
    pub fn clear_room(
        &self,
        floor: &mut Floor,
        is_allowed: impl Fn(&NodeName) -> bool,
    ) -> Option<Vec<JobId>> {
        let mut victims = Vec::new();
        // One node at a time: a gang that leaves it frees other nodes too. An eviction never takes
        // another node's chance away, so only the first look can fail.
        while let Some(next) = self.next_victims(floor, &is_allowed)? {
            next.iter().for_each(|job| floor.set_standing(TenantId::Attempt(job.clone()), Standing::Leaving));
            victims.extend(next);
        }
        if self.is_too_dear(floor, &victims) {
            victims.into_iter().for_each(|job| floor.set_standing(TenantId::Attempt(job), Standing::Running));
            return None;
        }
        Some(victims)
    }

    /// Than renting, or for what packing gains.
    fn is_too_dear(&self, floor: &Floor, victims: &[JobId]) -> bool {
        let Claimant { bid, packs, .. } = self.claimant;
        let tenants = || victims.iter().filter_map(|job| floor.tenant(&TenantId::Attempt(job.clone())));
        packs.then(|| most_packed_away(bid)).or(bid.most_evicted).is_some_and(|most| {
            tenants().any(|tenant| tenant.stay.haste == Some(Haste::Due))
                || tenants().map(|tenant| tenant.shape.total_gpus()).sum::<Gpus>() > most
        })
    }

    /// Whether one rank would fit on `node` once all that must give way have.
    pub fn could_clear(&self, node: &Node) -> bool {
        let (shape, mut room) = (self.claimant.bid.needs.shape, None);
        for occupant in node.occupants.iter().filter(|it| self.claimant.right_to(&it.tenant).is_some()) {
            room.get_or_insert_with(|| node.soon.clone()).give_back(occupant.tenant.shape, occupant.gpus());
        }
        room.is_some_and(|room| room.fits(shape))
    }

    /// `None` if too few nodes can be cleared, and `Some(None)` if enough are clear already.
    fn next_victims(
        &self,
        floor: &Floor,
        is_allowed: &impl Fn(&NodeName) -> bool,
    ) -> Option<Option<Vec<JobId>>> {
        let shape = self.claimant.bid.needs.shape;
        let nodes = floor.ready_nodes().filter(|(name, _)| is_allowed(name));
        let (clear, full): (Vec<_>, Vec<_>) = nodes.partition(|(_, node)| node.soon.fits(shape));
        let missing = usize::from(shape.nodes).saturating_sub(clear.len());
        if missing == 0 {
            return Some(None);
        }
        let options: Vec<_> =
            full.into_iter().filter_map(|(_, node)| self.victims_on(node, shape, missing)).collect();
        (options.len() >= missing)
            .then(|| options.into_iter().min().map(|(_, jobs)| jobs.into_iter().cloned().collect()))
    }

    /// The cheapest jobs whose leaving makes room for one rank on `node`.
    fn victims_on<'a>(&self, node: &'a Node, shape: Shape, missing: usize) -> Option<(Loss, Vec<&'a JobId>)> {
        let mut eligible: Vec<_> = (node.occupants.iter())
            .filter_map(|occupant| {
                let loss =
                    Loss::of(&occupant.tenant, &self.claimant.right_to(&occupant.tenant)?, missing, self.now);
                Some((loss, occupant.id.job(), occupant.tenant.shape, occupant.gpus()))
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
                victims.push(job);
            }
        }
        Some((total, victims))
    }
}
