//! Fetches datasets into this region, and wakes the jobs that wait for them.

use sunward_domain::{DatasetName, Timestamp};

use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::rules::caps::Caps;
use crate::region::state::{Billing, Datasets, Inbound, Jobs};

/// Starts to fetch those of `names` that are missing. Returns when to try again if a fetch cannot start yet,
/// and otherwise `None`.
pub fn start(
    caps: Caps,
    out: &mut Outbox,
    datasets: &mut Datasets,
    names: &[DatasetName],
) -> Option<Timestamp> {
    names.iter().filter_map(|name| datasets.fetch(caps.env, out, name, || caps.left_for_fleet())).min()
}

/// Handles the result of a fetch. Returns false if that fetch was not under way.
pub fn on_fetched(
    env: &Env,
    out: &mut Outbox,
    datasets: &mut Datasets,
    billing: &mut Billing,
    name: &DatasetName,
    result: Result<(), String>,
) -> bool {
    let Some(dataset) = env.topology.dataset(name).filter(|dataset| datasets.is_under_way(&dataset.name))
    else {
        return false;
    };
    match result {
        Ok(()) => {
            billing.charge_egress(env, None, dataset.source_for(&env.name, &env.topology).1.cost);
            datasets.on_fetched(env, out, name, dataset.prefetch_to[&env.name].clone());
        }
        Err(message) => datasets.on_failed(env, out, name, message),
    }
    true
}

/// Enqueues the jobs that may be waiting for this dataset.
pub fn wake_users(out: &mut Outbox, jobs: &Jobs, inbound: &Inbound, name: &DatasetName) {
    let users = jobs.iter().filter(|job| job.progress.ending.is_none() && job.spec.datasets.contains(name));
    out.enqueue_all(users.map(|job| &job.id).chain(inbound.ids()));
}
