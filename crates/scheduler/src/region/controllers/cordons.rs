//! Turns drains and maintenance windows into each cluster's cordons.

use sunward_domain::{Duration, JobId, Slot, Timestamp};
use sunward_protocol::agent::Cordon;

use crate::allocation::{AllocationId, AllocationTable};
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::stops;
use crate::region::state::{Capacity, Drains, Leases, Queue};

/// Works the cordons out again when a drain or the policy has changed, or a window has ended.
pub fn reconcile(
    env: &Env,
    out: &mut Outbox,
    drains: &mut Drains,
    capacity: &mut Capacity,
    leases: &mut Leases,
    queue: &Queue,
) {
    if !drains.take_due_review(env.now) {
        return;
    }
    for cluster in env.clusters() {
        let cordons = cordons_of(env, drains, cluster);
        cordons.iter().filter_map(|cordon| cordon.until).for_each(|end| drains.review_by(end));
        capacity.set_cordons(cluster, cordons);
        leases[cluster].review_by(env.now);
        out.enqueue_all(capacity.table(cluster).jobs().chain(queue.unsupplied()));
        for id in cordoned_claims(env, capacity.table(cluster)) {
            capacity.drop_claim(env, &id);
        }
        capacity.count_shared_gpus(env, cluster);
    }
}

/// A cordon for each drain, and for the next occurrence of each maintenance window. The earliest comes first.
fn cordons_of(env: &Env, drains: &Drains, cluster: ClusterId) -> Vec<Cordon> {
    let drained = drains.places().map(|place| {
        let node = (!stops::covers_cluster(env, place, cluster)).then(|| place.clone());
        Cordon { node, from: Timestamp::default(), until: None }
    });
    let windows =
        env.policy.maintenance.iter().filter(|window| window.covers(&env.name, &env.cluster(cluster).name));
    let windows = windows.filter_map(|window| {
        let (from, until) = window.upcoming(env.spec().timezone, env.now).next()?;
        Some(Cordon { node: window.node.clone(), from, until: Some(until) })
    });
    let mut cordons: Vec<_> = drained.chain(windows).collect();
    cordons.sort_by_key(|cordon| cordon.from);
    cordons
}

/// The jobs that have a claim on a node which is cordoned now.
fn cordoned_claims(env: &Env, table: &AllocationTable) -> Vec<JobId> {
    let is_cordoned = |slot: &Slot| !table.is_open(&slot.node, env.now, Duration::ZERO);
    let claims = table
        .allocations()
        .filter(|(id, claim)| matches!(id, AllocationId::Claim(_)) && claim.slots.iter().any(is_cordoned));
    claims.map(|(id, _)| id.job().clone()).collect()
}
