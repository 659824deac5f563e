//! Sizes the warm pool: on-demand nodes that are leased just before stay-home jobs are forecast to need them.
//! Those are the jobs of classes with `stays_home`, such as notebooks (`Part::Urgent` in the forecast).

use sunward_domain::demand::Part;
use sunward_domain::demand::{Forecast, Step};
use sunward_domain::{Gpus, Job, JobId, Needs, Purchase, topology};

use super::caps::Caps;
use super::preemptibility;
use crate::region::env::{ClusterId, Env};
use crate::region::state::{Capacity, Demand, Leases, Queue, WarmPool};

/// How long nodes stay warm without a newer forecast, in five-minute forecast steps.
const STEPS_WARM: i64 = 2;
/// The hours of arrivals from which the GPU model of the warm nodes is chosen.
const HOURS_OF_HISTORY: i64 = 24;

/// Whether a cluster has this GPU model. For jobs that accept any model, every cluster without MIG slices
/// does.
fn has_model(cluster: &topology::Cluster, gpu_model: Option<&str>) -> bool {
    gpu_model.map_or(!cluster.mig, |model| model.eq_ignore_ascii_case(&cluster.gpu_model))
}

/// The warm pool for a five-minute forecast, or `None` if the fleet's cap is used up or no on-demand cluster
/// has the GPU model. `running` are the jobs that have a live attempt here.
pub fn size<'a>(
    caps: Caps,
    demand: &Demand,
    running: impl Iterator<Item = &'a Job>,
    forecast: &Forecast,
) -> Option<WarmPool> {
    let env = caps.env;
    if caps.left_for_fleet().is_some_and(|left| left <= 0.0) {
        return None;
    }
    let gpu_model = most_wanted_model(env, demand);
    let cluster = cheapest_on_demand(env, caps.leases, gpu_model.as_deref())?;
    let spec = env.cluster(cluster);
    // The number of five-minute steps to provide for now. A node that is leased at the next forecast would be
    // up too late for them.
    let steps = 1 + (spec.boot().per(env.clock.hour) * Step::FiveMinutes.per_hour() as f64).ceil() as usize;
    let arriving: f32 =
        forecast.arrivals.urgent.iter().take(steps).map(|step| step.expect(|gpus| gpus)).sum();
    let shortfall =
        (f64::from(arriving) - available_gpus(env, caps.capacity, running, gpu_model.as_deref())).max(0.0);
    let nodes = (shortfall / f64::from(spec.gpus_per_node.max(1))).round() as usize;
    let until = env.clock.start_of_step(Step::FiveMinutes, forecast.first + STEPS_WARM);
    Some(WarmPool { cluster, nodes: nodes.min(env.policy.renting.warm_nodes as usize), until })
}

/// The GPU model that stay-home jobs have recently asked for most, or `None` if most accept any.
fn most_wanted_model(env: &Env, demand: &Demand) -> Option<String> {
    let mut totals = demand.recent_arrivals(env, HOURS_OF_HISTORY);
    totals.retain(|total| env.policy.part_of(total.class) == Part::Urgent);
    totals.into_iter().max_by(|a, b| a.gpus.total_cmp(&b.gpus))?.gpu_model
}

fn cheapest_on_demand(env: &Env, leases: &Leases, gpu_model: Option<&str>) -> Option<ClusterId> {
    let is_suitable =
        |spec: &topology::Cluster| spec.purchase == Purchase::OnDemand && has_model(spec, gpu_model);
    let price = |cluster: &ClusterId| leases[*cluster].market().usd_per_gpu_hour();
    env.clusters()
        .filter(|cluster| is_suitable(env.cluster(*cluster)))
        .min_by(|a, b| price(a).total_cmp(&price(b)))
}

/// The owned or reserved GPUs of this model that are free, or whose jobs can be preempted.
fn available_gpus<'a>(
    env: &Env,
    capacity: &Capacity,
    running: impl Iterator<Item = &'a Job>,
    gpu_model: Option<&str>,
) -> f64 {
    let counts = |cluster: ClusterId| !env.is_rented(cluster) && has_model(env.cluster(cluster), gpu_model);
    let all: Gpus =
        env.clusters().filter(|cluster| counts(*cluster)).map(|cluster| capacity.shared_gpus(cluster)).sum();
    let staying = running.filter(|job| {
        !preemptibility::is_preemptible(env, job) && env.cluster_running(job).is_some_and(counts)
    });
    let taken: Gpus = staying.map(|job| job.shape().total_gpus()).sum();
    (all.as_f64() - taken.as_f64()).max(0.0)
}

/// The warm pool's cluster, if this is a stay-home job and the pool has nodes ready for it, and otherwise
/// `None`. The job then rents now, and does not wait beside an idle node until its `max_wait` is nearly over.
pub fn ready_for(
    env: &Env,
    capacity: &Capacity,
    leases: &Leases,
    queue: &Queue,
    id: &JobId,
    needs: &Needs,
) -> Option<ClusterId> {
    let cluster = leases.warm_pool(env.now)?.cluster;
    if !needs.stays_home || needs.check_cluster(env.cluster(cluster)).is_err() {
        return None;
    }
    let ready = capacity.table(cluster).nodes_that_fit(needs.shape).count();
    let ahead = queue.count_renters(cluster) - usize::from(queue.is_renting(id, cluster));
    (ready >= ahead + usize::from(needs.shape.nodes)).then_some(cluster)
}
