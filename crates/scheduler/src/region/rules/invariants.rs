//! What must hold between the region's parts after every input, unless the region is recovering.

use sunward_domain::JobId;

use super::phase::Phase;
use crate::allocation::AllocationId;
use crate::region::env::Env;
use crate::region::state::{Attempts, Capacity, Inbound, Jobs, Outbound, Queue};

/// # Panics
/// If a part has an entry for a job whose phase does not allow it, or lacks one that the phase requires.
pub fn check(
    env: &Env,
    jobs: &Jobs,
    queue: &Queue,
    capacity: &Capacity,
    attempts: &Attempts,
    outbound: &Outbound,
    inbound: &Inbound,
) {
    let running = jobs.ids_where(|job| Phase::of(env, jobs, &job.id) == Phase::Running);
    assert_eq!(
        attempts.ids().cloned().collect::<Vec<_>>(),
        running,
        "the live attempts are not the running jobs"
    );

    let may_want_capacity = |id: &JobId| match jobs.held(id).map(|_| Phase::of(env, jobs, id)) {
        Some(Phase::Waiting) => true,
        Some(Phase::Running) => outbound.is_moving(id),
        Some(_) => false,
        None => inbound.get(id).is_some(),
    };
    for id in queue.ids() {
        assert!(may_want_capacity(id), "{id} is queued, and wants no capacity");
        assert!(capacity.claim_of(id).is_none(), "{id} is queued, and has a claim");
    }

    let mut allocated = Vec::new();
    for (id, _) in env.clusters().flat_map(|cluster| capacity.table(cluster).allocations()) {
        match id {
            AllocationId::Attempt(id) => allocated.push(id.clone()),
            AllocationId::Claim(id) => {
                assert!(may_want_capacity(id), "{id} has a claim, and wants no capacity")
            }
        }
    }
    allocated.sort();
    assert_eq!(allocated, running, "the allocated attempts are not the running jobs");

    for (id, _) in outbound.iter() {
        assert!(
            jobs.held(id).is_some_and(|job| job.progress.ending.is_none()),
            "{id} is moving, and is not held here"
        );
    }
}
