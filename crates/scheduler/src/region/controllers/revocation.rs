//! Takes back a claim that a stay-home job needs.
//!
//! Preempting a gang for a small job frees far more GPUs than that job takes, and waiting jobs claim the rest
//! while the gang saves. The next stay-home job would find nothing free and nothing to preempt. Dropping a claim
//! costs no work, so it comes before preempting or renting.

use sunward_domain::{SchedulingRequest, Urgency};

use crate::allocation::{AllocationId, AllocationTable};
use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::rules::preemptibility;
use crate::region::state::{Capacity, Jobs, Outbound};

/// Drops the smallest claim of a lower class that would make room for the request, unless a paid-for cluster has
/// room already. A job that could rent leaves the claim of a due job alone.
pub fn make_room(
    env: &Env,
    out: &mut Outbox,
    jobs: &Jobs,
    outbound: &Outbound,
    capacity: &mut Capacity,
    request: &SchedulingRequest,
) {
    let shape = request.needs.shape;
    let tables = || {
        let paid_for = env.clusters_for(&request.needs).filter(|cluster| !env.is_rented(*cluster));
        paid_for.map(|cluster| capacity.table(cluster))
    };
    let has_room = |table: &AllocationTable| {
        let open = table.nodes_that_fit(shape).filter(|node| table.is_open(node, env.now, request.least_run));
        open.count() >= shape.nodes.into()
    };
    if tables().any(has_room) {
        return;
    }
    let revocable = tables().flat_map(|table| table.allocations()).filter(|(id, claim)| {
        matches!(id, AllocationId::Claim(_))
            && claim.shape.nodes >= shape.nodes
            && shape.per_rank().fits_in(claim.shape.per_rank())
            && (request.max_victim_gpus.is_none() || claim.preemption.urgency != Some(Urgency::Critical))
            && !outbound.is_moving(id.job())
            && jobs.held(id.job()).is_some_and(|job| {
                env.policy.class(job.spec.class).priority < request.preempts_below
                    && preemptibility::is_preemptible(env, job)
            })
    });
    if let Some(id) =
        revocable.min_by_key(|(_, claim)| claim.shape.total_gpus()).map(|(id, _)| id.job().clone())
    {
        capacity.drop_claim(env, &id);
        out.enqueue(&id);
    }
}
