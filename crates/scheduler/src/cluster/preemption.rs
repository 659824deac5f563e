//! Chooses victims: the lowest priorities first, then the least work thrown away.

use sunward_domain::wire::AttemptOrder;
use sunward_domain::{Duration, JobId, Shape, Timestamp};

use crate::floor::{Floor, Node, Standing, TenantId};

/// What any stop is taken to cost a job, so that few and small victims are preferred.
const DISRUPTION: Duration = Duration::minutes(5);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Loss {
    priority: u16,
    gpu_seconds: u64,
}

impl Loss {
    fn and(self, other: Self) -> Self {
        Self {
            priority: self.priority.max(other.priority),
            gpu_seconds: self.gpu_seconds + other.gpu_seconds,
        }
    }
}

/// What stopping this attempt would cost, or `None` if a job of `priority` may not stop it.
pub(super) fn loss(order: &AttemptOrder, priority: u16, now: Timestamp) -> Option<Loss> {
    let own = order.yields_above.filter(|own| *own < priority)?;
    let unsaved = order.unsaved_since.map_or(Duration::ZERO, |since| (now - since).at_least_zero());
    let seconds = (DISRUPTION + unsaved).per(Duration::seconds(1));
    Some(Loss { priority: own, gpu_seconds: (seconds * order.run.shape.total_gpus().as_f64()) as u64 })
}

/// Marks victims as leaving until `shape` fits, and returns them. If it cannot, nothing changes.
pub(super) fn clear_room(
    floor: &mut Floor,
    shape: Shape,
    loss: impl Fn(&JobId) -> Option<Loss>,
) -> Option<Vec<JobId>> {
    let mut victims = Vec::new();
    loop {
        let with_room = floor.ready_nodes().filter(|(_, node)| node.soon.fits(shape)).count();
        let missing = usize::from(shape.nodes).saturating_sub(with_room);
        if missing == 0 {
            return Some(victims);
        }
        let full_nodes = floor.ready_nodes().filter(|(_, node)| !node.soon.fits(shape));
        let options: Vec<_> =
            full_nodes.filter_map(|(_, node)| victims_on(floor, node, shape, &loss)).collect();
        if options.len() < missing {
            // Evictions never take a node's chance away, so this can only be the first pass.
            return None;
        }
        // One node at a time: a gang that leaves it frees other nodes too.
        for job in options.into_iter().min()?.1 {
            floor.set_standing(TenantId::Attempt(job.clone()), Standing::Leaving);
            victims.push(job);
        }
    }
}

/// The cheapest jobs whose leaving makes room for one rank on `node`.
fn victims_on(
    floor: &Floor,
    node: &Node,
    shape: Shape,
    loss: impl Fn(&JobId) -> Option<Loss>,
) -> Option<(Loss, Vec<JobId>)> {
    let mut eligible: Vec<_> = (node.tenants.iter())
        .filter_map(|(id, slot)| {
            let TenantId::Attempt(job) = id else { return None };
            let loss = loss(job)?;
            let tenant = floor.tenant(id).filter(|tenant| tenant.standing == Standing::Running)?;
            Some((loss, job, tenant.shape, &tenant.slots[*slot].gpus))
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
