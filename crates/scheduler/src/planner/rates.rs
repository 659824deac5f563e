//! What a job pays for each GPU-hour in a cluster, apart from the one-off costs of getting there.

use sunward_domain::{Duration, Purchase};

use super::feasibility;
use super::fleet::FleetModel;
use super::job::JobModel;
use super::region::ClusterModel;
use crate::tuning;

/// The price of the CO₂ of one GPU-hour in `cluster`, over a run that starts in `start_hour`.
pub(super) fn carbon(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel, start_hour: usize) -> f64 {
    let usd_per_tonne = fleet.policy.planner.carbon_usd_per_tonne;
    if usd_per_tonne == 0.0 {
        return 0.0;
    }
    cluster.spec.tonnes(fleet.carbon_intensity(cluster.region).mean(start_hour, job.hours)) * usd_per_tonne
}

/// The mean marginal price of the cluster's paid-for GPUs over a run of this `length`. The job's own load is left
/// out, or every other region would look cheaper than its holder.
pub(super) fn marginal(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel, length: Duration) -> f64 {
    let hours = length.per(fleet.policy.planner.hour);
    // A holder's load has no jobs that are on on-demand nodes.
    let is_in_load = cluster.is_in_holder_of(job)
        && fleet
            .cluster_of(job)
            .is_some_and(|own| own.purchase() != Purchase::OnDemand && own.pool.model == cluster.pool.model);
    if !is_in_load {
        return cluster.pool.mean_price(hours);
    }
    let mut pool = cluster.pool.clone();
    pool.add_job(-job.gpus(), job.hours as f32, job.slack_hours);
    pool.mean_price(hours)
}

/// The mean rent of a GPU-hour over a run that starts in `start_hour`. A spot price is raised by the time that
/// reclaims are expected to waste: half a checkpoint interval, a boot and a restore for each reclaim.
pub(super) fn rent(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel, start_hour: usize) -> f64 {
    let report = cluster.report;
    let price = report.usd_per_gpu_hour.mean(start_hour, job.hours);
    if cluster.purchase() != Purchase::Spot {
        return price;
    }
    // The last nodes that a provider has are the first to be reclaimed, so the risk rises as the cluster fills.
    let fullness = (f64::from(report.nodes_leased) / f64::from(report.nodes_offered.max(1))).min(1.0);
    let risk =
        report.reclaims_per_hour.mean(start_hour, job.hours).max(tuning::MIN_SPOT_RISK) * (1.0 + fullness);
    let waste = fleet.policy.jobs.checkpoint_every * 0.5 + cluster.spec.boot() + job.figures.restart.restore;
    price * (1.0 + risk * waste.as_hours())
}

/// The fraction of each rented node's rent that is charged to the job.
///
/// A job that needs only part of a new node is also charged for the rest, if it has an alternative to renting.
/// A running job is charged for all of it, as it will be if it stays there alone. A job that can wait for its
/// holder's paid-for nodes is charged for its share of the part that waiting jobs would not fill.
pub(super) fn share_of_node(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> f64 {
    let shape = job.shape();
    let own = shape.gpus.as_f64();
    let node = f64::from(cluster.spec.gpus_per_node).max(f64::MIN_POSITIVE);
    if own >= node || cluster.fits_on_partly_used_nodes(shape) {
        return own / node;
    }
    if job.is_running() {
        return 1.0;
    }
    if !(job.has_deadline() && feasibility::holder_has_cluster(fleet, job, |purchase| !purchase.is_rented()))
    {
        return own / node;
    }
    // The mean number of GPUs that small waiting jobs could use during this job's run.
    let mut in_use = 0.0;
    for other in fleet.waiting_jobs().iter().filter(|other| other.gpus_per_rank < node) {
        in_use += other.gpus_per_rank * other.remaining.per(job.run.length).min(1.0);
        if in_use >= node {
            break;
        }
    }
    own / in_use.clamp(own, node).max(f64::MIN_POSITIVE)
}
