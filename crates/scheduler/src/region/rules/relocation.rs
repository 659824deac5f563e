//! When a job leaves for another region without the planner, and what the target is asked to prepare.

use sunward_domain::reason::WhyMove;
use sunward_domain::{ClusterName, Duration, Job, JobId, RegionName, SchedulingRequest, Timestamp, topology};
use sunward_protocol::agent::Prepare;

use super::phase::Phase;
use crate::region::env::Env;
use crate::region::state::{Datasets, Jobs, Outbound, Ownership, Queue};

/// The target of a handoff, and the reason for it.
pub struct Destination {
    pub region: RegionName,
    /// The cluster in which the planner found capacity. Without it, the target chooses.
    pub cluster: Option<ClusterName>,
    pub why: WhyMove,
}

/// What to do for a waiting job that this region cannot run as things are.
pub enum Relocation {
    FetchDatasets,
    HandOff {
        to: RegionName,
        not_before: Timestamp,
    },
    /// Only regions that have been declared lost could run the job. This is the first of them.
    AwaitLost(RegionName),
}

/// Whether this region or the job's home has declared `region` lost, so that the job must not go there.
pub fn is_lost_to(ownership: &Ownership, id: &JobId, region: &RegionName) -> bool {
    ownership.is_lost(region) || ownership.of(&id.home).lost.contains(region)
}

/// Finds a way to run a waiting job that no cluster here fits, or whose datasets are not here. Returns `None`
/// if the job needs no such help, or no region can run it. A job is smaller than its data, so it tries each
/// region that has the datasets before they are fetched.
pub fn of(
    env: &Env,
    jobs: &Jobs,
    queue: &Queue,
    datasets: &Datasets,
    outbound: &Outbound,
    ownership: &Ownership,
    id: &JobId,
) -> Option<Relocation> {
    let can_use_paid_gpus = queue.get(id).is_some_and(|entry| !entry.sub_queue.clusters.is_empty());
    if can_use_paid_gpus || Phase::of(env, jobs, id) != Phase::Waiting {
        return None;
    }
    let job = &jobs[id];
    let needs = job.needs(&env.policy);
    let can_run =
        |region: &&topology::Region| needs.obstacles(&env.topology, &job.id.home, region).is_empty();
    let can_run_here = can_run(&env.spec());
    if can_run_here && datasets.has_all(env, &needs.datasets) {
        return None;
    }
    let has_replicas = |region: &&topology::Region| {
        let mut wanted = needs.datasets.iter().filter_map(|name| env.topology.dataset(name));
        wanted.all(|dataset| dataset.replicas.contains_key(&region.name))
    };
    let is_lost = |region: &&topology::Region| is_lost_to(ownership, id, &region.name);
    let able = || env.topology.regions.iter().filter(can_run).filter(|region| !is_lost(region));
    if able().next().is_none() {
        return env
            .topology
            .regions
            .iter()
            .find(can_run)
            .map(|lost| Relocation::AwaitLost(lost.name.clone()));
    }
    let must_fetch = !able().any(|region| has_replicas(&region));
    let targets: Vec<_> = able().filter(|region| must_fetch || has_replicas(region)).collect();
    let backoff = outbound.backoff(&job.id);
    if can_run_here && (must_fetch || backoff.failures >= targets.len()) {
        return Some(Relocation::FetchDatasets);
    }
    let target = targets[backoff.failures.checked_rem(targets.len())?];
    Some(Relocation::HandOff { to: target.name.clone(), not_before: backoff.retry_at })
}

/// What the target of a handoff is asked to prepare.
pub fn prepare(env: &Env, job: &Job, request: SchedulingRequest, to: &Destination, ticket: u64) -> Prepare {
    let is_running = job.progress.live().is_some();
    let has_inputs = to.region == job.id.home || job.progress.inputs_in.contains(&to.region);
    // A job that will preempt there joins the queue instead of claiming GPUs now, if its files take longer to
    // copy than a save does. Its victims then keep running until the files have arrived.
    let input_bytes = if has_inputs { 0 } else { job.spec.inputs().map_or(0, |files| files.bytes) };
    let checkpoint_bytes = job.progress.checkpoint.map_or(0, |checkpoint| checkpoint.files.bytes);
    let copying = env.topology.transfer(&env.name, &to.region, input_bytes.max(checkpoint_bytes)).time;
    let preempts = matches!(to.why, WhyMove::Deadline { .. });
    let can_queue = preempts && copying > env.policy.jobs.save + env.policy.timing.plan_every;
    Prepare {
        job: job.id.clone(),
        ticket,
        request: request.into(),
        is_running,
        needs_claim: (to.cluster.is_some() && !can_queue) || is_running,
        cluster: to.cluster.clone(),
        preempts,
        inputs: if has_inputs { None } else { job.spec.inputs() },
        checkpoint: None,
        timeout: timeout(env, job, to),
    }
}

/// The time that a handoff is given: enough for the target to boot and clear nodes, for the job to save, and
/// for its files to be copied at half the link's speed.
fn timeout(env: &Env, job: &Job, to: &Destination) -> Duration {
    let clusters = env.topology.region(&to.region).into_iter().flat_map(|region| &region.clusters);
    let boot = clusters.map(topology::Cluster::boot).max().unwrap_or_default();
    let input_bytes = job.spec.inputs().map_or(0, |files| files.bytes);
    let mut copying = env.topology.transfer(&job.id.home, &to.region, input_bytes).time;
    // The planner sends a job only where its datasets already are.
    if to.cluster.is_none() {
        let datasets = job.spec.datasets.iter().filter_map(|name| env.topology.dataset(name));
        copying = datasets
            .map(|dataset| dataset.source_for(&to.region, &env.topology).1.time)
            .fold(copying, Duration::max);
    }
    env.policy.timing.handoff_timeout + boot + env.policy.jobs.grace + job.terms.grace + copying * 2.0
}
