//! The cost model. Every cost is in dollars, and covers the job's [costed work](JobModel::costed_work).

use sunward_domain::{Duration, Purchase};

use super::fleet::FleetModel;
use super::job::JobModel;
use super::region::{ClusterModel, RegionModel};
use super::{feasibility, transfer};

/// The number of hours over which congestion is counted, which is about one night. Over a whole day every
/// region has a peak, so a longer period would hide the differences between regions.
const CONGESTION_HOURS: f32 = 8.0;
/// The fraction of preempted jobs' work that is expected to end up on rented nodes.
const DISPLACED_WORK_RENTED: f64 = 0.1;
/// The lowest risk that is assumed for any spot cluster, in reclaims per node-hour.
const MIN_SPOT_RISK: f64 = 0.01;
/// The multiplier of a spot cluster's risk while none of its nodes is rented. It rises by 1 as the cluster
/// fills.
const EMPTY_CLUSTER_RISK_FACTOR: f64 = 0.5;

/// Whether `cost` is below `alternative` by more than the fraction `planner.min_gain`. The margin keeps small
/// changes in prices from moving jobs back and forth.
pub(super) fn is_clearly_cheaper(fleet: &FleetModel, cost: f64, alternative: f64) -> bool {
    cost < alternative * (1.0 - fleet.policy.planner.min_gain)
}

/// The rent, weighted egress and carbon of a run in `cluster` that starts in `start_hour`. The job's GPUs are
/// rented for `gpus_idle` before the run begins.
pub(super) fn of_run(
    fleet: &FleetModel,
    job: &JobModel,
    cluster: ClusterModel,
    start_hour: usize,
    gpus_idle: Duration,
) -> f64 {
    let rent = if cluster.is_rented() {
        let hours = (gpus_idle + job.costed_work()).as_hours();
        gpus_charged(fleet, job, cluster) * hours * risk_adjusted_price(fleet, job, cluster, start_hour)
    } else {
        0.0
    };
    let egress = transfer::egress(fleet, job, cluster.region) * fleet.policy.planner.egress_weight;
    rent + egress + of_carbon(fleet, job, cluster, start_hour)
}

/// The rent and carbon of leaving a running job on its current rented nodes.
pub(super) fn of_staying_on_rented(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> f64 {
    let gpu_hours = job.figures.rented_gpus * job.costed_work().as_hours();
    gpu_hours * risk_adjusted_price(fleet, job, cluster, 0) + of_carbon(fleet, job, cluster, 0)
}

/// The cost of the job's work at the reference price, plus its carbon in the holder's first cluster. This
/// estimates what the holder would pay to run the job on on-demand nodes without the planner's help.
pub(super) fn at_reference_price(fleet: &FleetModel, job: &JobModel) -> f64 {
    let carbon =
        fleet.holder_of(job).clusters().next().map_or(0.0, |cluster| of_carbon(fleet, job, cluster, 0));
    job.gpu_hours(job.costed_work()) * fleet.reference_price() + carbon
}

/// The GPU time that is wasted by starting the job now, at the reference price.
///
/// A running job has to save and restore. If the job `preempts`, victims with as many GPUs have to do the
/// same, their GPUs are unused for `gpus_idle`, and part of their work ends up on rented nodes.
pub(super) fn of_disruption(fleet: &FleetModel, job: &JobModel, preempts: bool, gpus_idle: Duration) -> f64 {
    let jobs = &fleet.policy.jobs;
    let restarts = u8::from(job.is_running()) + u8::from(preempts);
    let mut wasted = (jobs.save + jobs.restore) * f64::from(restarts);
    if preempts {
        wasted += gpus_idle + job.costed_work() * DISPLACED_WORK_RENTED;
    }
    job.gpu_hours(wasted) * fleet.reference_price()
}

/// The CO₂ of a run in `cluster` that starts in `start_hour`, priced at `planner.carbon_usd_per_tonne`.
pub(super) fn of_carbon(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel, start_hour: usize) -> f64 {
    let grams_per_kwh = fleet.carbon_intensity(cluster.region).mean(start_hour, job.hours);
    let tonnes = cluster.spec.tonnes(grams_per_kwh) * job.gpu_hours(job.costed_work());
    tonnes * fleet.policy.planner.carbon_usd_per_tonne
}

/// The congestion cost of adding the job to a region's owned or reserved GPUs.
pub(super) fn of_congestion(fleet: &FleetModel, job: &JobModel, region: &RegionModel) -> f64 {
    congestion(fleet, job, region, 0.0)
}

/// The congestion cost of leaving a job on its holder's owned or reserved GPUs, whose reported load already
/// includes it.
pub(super) fn of_congestion_at_holder(fleet: &FleetModel, job: &JobModel) -> f64 {
    congestion(fleet, job, fleet.holder_of(job), -job.gpus())
}

/// Congestion cost = the GPU-hours of shortfall that the job causes × the reference price × `planner.toll`.
/// The last factor is a fraction, because the jobs that find no GPU can still move or rent.
fn congestion(fleet: &FleetModel, job: &JobModel, region: &RegionModel, load_offset: f32) -> f64 {
    let planner = &fleet.policy.planner;
    let hours = if planner.looks_ahead { CONGESTION_HOURS.min(job.hours as f32) } else { 0.0 };
    let shortfall = f64::from(region.added_shortfall(job.gpus(), hours, load_offset));
    shortfall * planner.hour.as_hours() * fleet.reference_price() * planner.toll
}

/// The mean price of a GPU-hour over a run that starts in `start_hour`. A spot price is raised by the time
/// that reclaims are expected to waste: half a checkpoint interval, a boot and a restore for each reclaim.
fn risk_adjusted_price(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel, start_hour: usize) -> f64 {
    let report = cluster.report;
    let price = report.usd_per_gpu_hour.mean(start_hour, job.hours);
    if cluster.purchase() != Purchase::Spot {
        return price;
    }
    // The last nodes on offer are the first to be reclaimed. Scaling by fullness spreads work over spot
    // clusters.
    let fullness = (f64::from(report.nodes_leased) / f64::from(report.nodes_offered.max(1))).min(1.0);
    let reported_risk = report.reclaims_per_hour.mean(start_hour, job.hours).max(MIN_SPOT_RISK);
    let risk = reported_risk * (EMPTY_CLUSTER_RISK_FACTOR + fullness);
    let jobs = &fleet.policy.jobs;
    let waste_per_reclaim = jobs.checkpoint_every * 0.5 + cluster.spec.boot() + jobs.restore;
    price * (1.0 + risk * waste_per_reclaim.as_hours())
}

/// The number of GPUs whose rent is charged to the job.
///
/// A job that needs only part of a newly rented node is also charged for its share of the part that waiting
/// jobs would not fill. That applies only if the job has an alternative to renting: it is running already, or
/// it has a deadline and can wait for its holder's owned or reserved nodes.
fn gpus_charged(fleet: &FleetModel, job: &JobModel, cluster: ClusterModel) -> f64 {
    let shape = job.shape();
    let node_gpus = f64::from(cluster.spec.gpus_per_node);
    let has_alternative = job.is_running()
        || (job.has_deadline()
            && feasibility::holder_has_cluster(fleet, job, |purchase| !purchase.is_rented()));
    if shape.gpus.as_f64() >= node_gpus || !has_alternative || cluster.fits_on_partly_used_nodes(shape) {
        return shape.total_gpus().as_f64();
    }
    // The mean number of GPUs that small waiting jobs could use during this job's run.
    let small_jobs = fleet.waiting_jobs().iter().filter(|other| other.gpus_per_rank < node_gpus);
    let demand: f64 =
        small_jobs.map(|other| other.gpus_per_rank * other.remaining.per(job.costed_work()).min(1.0)).sum();
    let gpus_in_use = demand.max(shape.gpus.as_f64()).min(node_gpus).max(f64::MIN_POSITIVE);
    shape.total_gpus().as_f64() * node_gpus / gpus_in_use
}
