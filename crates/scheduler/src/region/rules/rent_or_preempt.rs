//! Decides whether a job that cannot wait should preempt other jobs or rent on-demand nodes, by which wastes
//! less. Such a job is near its deadline (`Urgency::Critical`), or is a stay-home job with no deadline.

use sunward_domain::{Gpus, Job, Needs, Policy, Purchase, Timestamp, topology};

use super::caps::Caps;
use super::terms::QueueTerms;
use super::work;
use crate::region::env::{ClusterId, Env};
use crate::region::state::Estimates;

/// The job's present scheduling request and queue times, with `max_victim_gpus` set if it could rent instead
/// of preempting.
pub fn terms(caps: Caps, estimates: &Estimates, job: &Job) -> QueueTerms {
    let mut terms = QueueTerms::new(caps.env, estimates, job, caps.env.now);
    let needs = &terms.request.needs;
    if let Some(cluster) = terms.may_rent_until.and_then(|until| on_demand_in_time(caps, job, needs, until))
        && caps.why_over(Some(&job.id), &terms.request, cluster).is_none()
    {
        let price = caps.leases[cluster].market().usd_per_gpu_hour();
        terms.request.max_victim_gpus =
            Some(break_even_gpus(caps.env, estimates, job, needs, cluster, price));
    }
    terms
}

/// The first on-demand cluster that has the nodes for the job, and can boot them before `last_start`. `None`
/// if there is none.
fn on_demand_in_time(caps: Caps, job: &Job, needs: &Needs, last_start: Timestamp) -> Option<ClusterId> {
    let Caps { env, leases, queue, .. } = caps;
    env.clusters_for(needs).find(|cluster| {
        let spec = env.cluster(*cluster);
        spec.purchase == Purchase::OnDemand
            && (leases[*cluster].leasable() >= needs.shape.nodes.into()
                || queue.is_renting(&job.id, *cluster))
            && job.progress.waiting_since() + spec.boot() <= last_start
            && env.now < last_start
    })
}

/// The number of victims' GPUs at which their restarts waste as many GPU-hours as renting does. Renting
/// wastes the leased GPU-hours that stay idle, and whatever `price` exceeds the fleet's lowest on-demand
/// price by.
fn break_even_gpus(
    env: &Env,
    estimates: &Estimates,
    job: &Job,
    needs: &Needs,
    cluster: ClusterId,
    price: f64,
) -> Gpus {
    let Policy { jobs, renting, .. } = &*env.policy;
    let spec = env.cluster(cluster);
    let used_gpus = needs.shape.total_gpus().as_f64();
    let leased_gpus = f64::from(needs.shape.nodes) * f64::from(spec.gpus_per_node);
    let hours = work::remaining_limit(job).as_hours() * estimates.demand.usual_share_of_limit();
    let idle_gpu_hours =
        (leased_gpus - used_gpus) * hours + leased_gpus * (spec.boot() + renting.idle_release).as_hours();
    // The victims' work could itself be rented for, wherever this GPU model is cheapest.
    let similar = env.topology.clusters().map(|(_, other)| other).filter(|other| {
        other.purchase == Purchase::OnDemand && other.gpu_model.eq_ignore_ascii_case(&spec.gpu_model)
    });
    let lowest_price = similar.map(topology::Cluster::list_rent).fold(price, f64::min);
    let price_ratio = if lowest_price > 0.0 { price / lowest_price } else { 1.0 };
    let wasted_gpu_hours =
        used_gpus * hours * (renting.premium + price_ratio - 1.0) + idle_gpu_hours * price_ratio;
    Gpus::from_milli((1000.0 * (wasted_gpu_hours / (jobs.save + jobs.restore).as_hours())) as u64)
}
