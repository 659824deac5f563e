//! Chooses victims: elastic jobs that can shrink, then the lowest priorities, then the least work lost.

use sunward_domain::reason::Rule;
use sunward_domain::{Duration, JobId, NodeName, Shape, Timestamp};

use crate::floor::{Floor, Node, Standing, Tenant, TenantId};
use crate::rights::Claimant;

/// What any stop is taken to cost a job, so that few and small victims are preferred.
const DISRUPTION: Duration = Duration::minutes(5);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Loss {
    /// The highest priority that is evicted. `None` if jobs only shrink.
    priority: Option<u16>,
    gpu_seconds: u64,
}

impl Loss {
    /// Each restart that a job has had makes the next count for more, which spreads the pain.
    fn of(tenant: &Tenant, rule: &Rule, now: Timestamp) -> Self {
        let unsaved = tenant.stay.unsaved_since.map_or(Duration::ZERO, |since| (now - since).at_least_zero());
        let seconds = (DISRUPTION * f64::from(1 + tenant.stay.restarts) + unsaved).per(Duration::seconds(1));
        let priority = tenant.stay.yields_above.filter(|_| *rule != Rule::Shrink);
        Self { priority, gpu_seconds: (seconds * tenant.shape.total_gpus().as_f64()) as u64 }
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
        Some(victims)
    }

    pub fn could_clear_room(&self, floor: &Floor) -> bool {
        self.next_victims(floor, &|_| true).is_some()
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
        let options: Vec<_> = full.into_iter().filter_map(|(_, node)| self.victims_on(node, shape)).collect();
        (options.len() >= missing)
            .then(|| options.into_iter().min().map(|(_, jobs)| jobs.into_iter().cloned().collect()))
    }

    /// The cheapest jobs whose leaving makes room for one rank on `node`.
    fn victims_on<'a>(&self, node: &'a Node, shape: Shape) -> Option<(Loss, Vec<&'a JobId>)> {
        let mut eligible: Vec<_> = (node.occupants.iter())
            .filter_map(|occupant| {
                let loss = Loss::of(&occupant.tenant, &self.claimant.right_to(&occupant.tenant)?, self.now);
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
