//! The time and the egress that it takes to bring a job to a cluster.

use sunward_domain::topology::Transfer;
use sunward_domain::{DatasetName, Duration};

use super::fleet::FleetModel;
use super::job::JobModel;
use super::region::{ClusterModel, RegionModel};

/// The time that is lost in starting a job in another cluster.
#[derive(Clone, Copy)]
pub(super) struct MoveTime {
    /// How long the destination's GPUs are held idle while nodes boot and files are copied.
    pub gpus_idle: Duration,
    /// How much later the job finishes than if it could run without a break from now.
    pub job_delay: Duration,
}

pub(super) fn move_time(fleet: &FleetModel, job: &JobModel, destination: ClusterModel) -> MoveTime {
    let [inputs, checkpoint] = transfers(fleet, job, destination.region);
    let preparation = destination.spec.boot().max(inputs.time);
    if job.is_running() {
        // The job keeps running during the preparation. Its checkpoint can be copied only after it has
        // stopped.
        let restart = job.figures.restart;
        MoveTime {
            gpus_idle: preparation + restart.save + checkpoint.time,
            job_delay: restart.total() + checkpoint.time,
        }
    } else {
        let wait = preparation.max(checkpoint.time);
        MoveTime { gpus_idle: wait, job_delay: wait }
    }
}

/// The egress, in dollars, of copying the job's inputs, its checkpoint and its share of each missing dataset.
/// The reported jobs that read a dataset share the cost of copying it equally.
pub(super) fn egress(fleet: &FleetModel, job: &JobModel, destination: &RegionModel) -> f64 {
    let share_of = |name: &DatasetName| {
        let source =
            fleet.topology.dataset(name).map(|data| data.source_for(destination.name(), fleet.topology));
        source.map_or(0.0, |(_, transfer)| transfer.cost.0) / f64::from(fleet.readers_of(name))
    };
    let [inputs, checkpoint] = transfers(fleet, job, destination);
    inputs.cost.0 + checkpoint.cost.0 + destination.missing_datasets(job).map(share_of).sum::<f64>()
}

/// Whether the job's files would cross a link on which the copies in progress exceed `planner.link_budget`.
pub(super) fn needs_saturated_link(fleet: &FleetModel, job: &JobModel, destination: &RegionModel) -> bool {
    let is_saturated = |source| {
        let bytes_in_progress = destination.report().inbound.get(source).copied().unwrap_or_default();
        fleet.topology.transfer(source, destination.name(), bytes_in_progress).time
            > fleet.policy.planner.link_budget
    };
    let copies = job.figures.copies(fleet.holder_of(job).name(), destination.name());
    copies.into_iter().any(|(source, bytes)| bytes > 0 && is_saturated(source))
}

/// The transfers of the job's inputs and of its checkpoint, in that order.
fn transfers(fleet: &FleetModel, job: &JobModel, destination: &RegionModel) -> [Transfer; 2] {
    let copies = job.figures.copies(fleet.holder_of(job).name(), destination.name());
    copies.map(|(source, bytes)| fleet.topology.transfer(source, destination.name(), bytes))
}
