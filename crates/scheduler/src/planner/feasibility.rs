//! The conditions under which a job may run in a cluster, whatever that would cost.

use sunward_domain::{Duration, Purchase, Urgency};

use super::fleet::FleetModel;
use super::job::JobModel;
use super::region::ClusterModel;
use super::transfer;

/// Whether the job's requirements and its spending caps permit it to use `cluster` at all.
pub(super) fn is_allowed(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> bool {
    let figures = job.figures;
    let node_price = cluster.price() * f64::from(cluster.spec.gpus_per_node);
    is_compatible(job, cluster)
        && figures.needs.check_region(fleet.topology, &figures.id.home, cluster.region.spec()).is_ok()
        && figures.most_usd_per_node_hour.is_none_or(|cap| node_price <= cap)
}

/// Whether the cluster's kind of node and its purchase type suit the job.
pub(super) fn is_compatible(job: &JobModel, cluster: ClusterModel) -> bool {
    job.figures.needs.check_cluster(cluster.spec).is_ok()
}

/// Whether the job's holder has a compatible cluster whose purchase type passes `is_wanted`.
pub(super) fn holder_has_cluster(
    fleet: &FleetModel,
    job: &JobModel,
    is_wanted: impl Fn(Purchase) -> bool,
) -> bool {
    fleet
        .holder_of(job)
        .clusters()
        .any(|cluster| is_wanted(cluster.purchase()) && is_compatible(job, cluster))
}

/// Whether the job can be sent to `cluster` now, if that delays it by `delay`.
pub(super) fn can_go_now(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel, delay: Duration) -> bool {
    let has_slack = job.figures.slack.is_none_or(|slack| slack >= delay + safety_margin(fleet, job, cluster));
    (has_slack || must_start_anywhere(fleet, job))
        && (job.is_at_last_call() || !transfer::needs_saturated_link(fleet, job, cluster.region))
}

/// The slack that the job must still have after it has started in `cluster`.
fn safety_margin(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> Duration {
    let jobs = &fleet.policy.jobs;
    if cluster.purchase() == Purchase::Spot {
        // A reclaim can lose the work of one checkpoint interval.
        jobs.checkpoint_every.min(job.figures.remaining) + jobs.deadline_margin
    } else {
        Duration::ZERO
    }
}

/// Whether the job's holder has on-demand nodes for it.
pub(super) fn holder_can_rent(fleet: &FleetModel, job: &JobModel) -> bool {
    holder_on_demand(fleet, job).next().is_some()
}

/// The holder's on-demand clusters that could start the job now.
pub(super) fn holder_on_demand<'a>(
    fleet: &'a FleetModel,
    job: &JobModel,
) -> impl Iterator<Item = ClusterModel<'a>> {
    fleet.holder_of(job).clusters().filter(move |cluster| {
        cluster.purchase() == Purchase::OnDemand
            && cluster.has_capacity(job.shape(), Urgency::Low)
            && is_allowed(fleet, job, *cluster)
    })
}

/// Whether a waiting job is better off starting late than not being placed. That is so if it has no slack
/// left, or if it is at its last call and its holder has no on-demand nodes for it.
fn must_start_anywhere(fleet: &FleetModel, job: &JobModel) -> bool {
    let is_late = job.figures.slack == Some(Duration::ZERO);
    !job.is_running() && (is_late || (job.is_at_last_call() && !holder_can_rent(fleet, job)))
}
