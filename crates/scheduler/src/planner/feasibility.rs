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

/// Whether the job can be sent to `cluster` now, preempting only what a job of this `urgency` may preempt.
pub(super) fn can_start_now(
    fleet: &FleetModel,
    job: &JobModel,
    cluster: ClusterModel,
    urgency: Urgency,
) -> bool {
    cluster.has_capacity(job.shape(), urgency)
        && !cluster.runs(job)
        && is_allowed(fleet, job, cluster)
        && (has_slack_to_move(fleet, job, cluster) || must_start_anywhere(fleet, job))
        && (job.is_at_last_call() || !transfer::needs_saturated_link(fleet, job, cluster.region))
}

fn has_slack_to_move(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> bool {
    job.figures.slack.is_none_or(|slack| {
        slack >= transfer::move_time(fleet, job, cluster).job_delay + safety_margin(fleet, job, cluster)
    })
}

/// The slack that the job must still have after it has started in `cluster`.
fn safety_margin(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> Duration {
    let jobs = &fleet.policy.jobs;
    if cluster.purchase() == Purchase::Spot {
        // A reclaim can lose the work of one checkpoint interval.
        jobs.checkpoint_every.min(job.figures.remaining) + jobs.deadline_margin
    } else if job.is_running() {
        // The job is on time where it runs, so a move must leave it enough slack to survive one preemption.
        jobs.save + jobs.restore
    } else {
        Duration::ZERO
    }
}

/// Whether a waiting job is better off starting late than not being placed. That is so if it has no slack
/// left, or if it has `Urgency::Critical` and its holder cannot rent on-demand nodes for it.
fn must_start_anywhere(fleet: &FleetModel, job: &JobModel) -> bool {
    let holder_can_rent = || holder_has_cluster(fleet, job, |purchase| purchase == Purchase::OnDemand);
    let is_late = job.figures.slack == Some(Duration::ZERO);
    !job.is_running() && (is_late || (job.is_at_last_call() && !holder_can_rent()))
}
