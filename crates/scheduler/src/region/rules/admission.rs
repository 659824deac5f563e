//! Checks a job at submit. A refusal gives the reason, and where it can, the nearest thing that would work.

use std::cmp::Reverse;
use std::fmt::Display;

use sunward_domain::reason::Unfit;
use sunward_domain::validation::nearest;
use sunward_domain::{
    Duration, GpuModels, GpuRequest, Gpus, Job, JobId, JobSpec, Needs, Owner, SchedulingRequest, SecretName,
    Shape, Timestamp, topology,
};
use sunward_protocol::api::{ApiError, Caller, ErrorCode};

use super::preemptibility;
use super::terms::QueueTerms;
use crate::region::env::Env;
use crate::region::state::{Estimates, Jobs};

/// The most bytes that an array's tasks may take together. Each task is stored with its own copy of the spec.
const MAX_ARRAY_BYTES: usize = 256 << 20;
/// The number in the id of a previewed job. No real job has it, so no region can mistake the preview for one.
pub const PREVIEW_SERIAL: u64 = 0;
const OBSTACLES_SHOWN: usize = 20;

fn invalid<T>(message: impl Display) -> Result<T, ApiError> {
    Err(ErrorCode::InvalidRequest.because(message))
}

fn unsatisfiable(message: impl Display) -> Result<(), ApiError> {
    Err(ErrorCode::Unsatisfiable.because(message))
}

/// The user who would own a job that `caller` submits.
pub fn owner(caller: &Caller) -> Result<&Owner, ApiError> {
    match caller {
        Caller::Member(owner) => Ok(owner),
        Caller::Operator(_) => {
            Err(ErrorCode::Forbidden
                .because("an operator belongs to no team; submit with a team's client file"))
        }
    }
}

/// The job as it would be stored, or the reason that it cannot be accepted.
pub fn admit(
    env: &Env,
    estimates: &Estimates,
    jobs: &Jobs,
    caller: &Caller,
    serial: u64,
    spec: JobSpec,
) -> Result<Job, ApiError> {
    spec.check_complete().or_else(invalid)?;
    let id = JobId { home: env.name.clone(), serial, task: None };
    let job = Job::new(id, owner(caller)?.clone(), spec, &env.policy, env.now);
    if let Some(deadline) = job.terms.deadline {
        check_in_future(env, "deadline", deadline)?;
    }
    if let Some(time) = job.progress.not_before {
        check_in_future(env, "start_after", time.max(env.now))?;
    }
    check_names(env, &job)?;
    check_dependencies(env, jobs, &job)?;
    check_quotas(env, jobs, &job)?;
    check_places(env, &job)?;
    check_borrowing(env, &job)?;
    check_maintenance(env, estimates, &job)?;
    Ok(job)
}

pub fn check_in_future(env: &Env, field: &str, time: Timestamp) -> Result<(), ApiError> {
    if (env.now..=env.now + Duration::LONGEST).contains(&time) {
        return Ok(());
    }
    invalid(format!("`{field}` {time} must lie in the next ten years; it is now {}", env.now))
}

/// Checks that the regions, datasets, secrets and project that the job names exist.
fn check_names(env: &Env, job: &Job) -> Result<(), ApiError> {
    let topology = &env.topology;
    let team = &job.owner.team;
    if let Some(problem) = job.spec.regions.iter().find_map(|name| topology.known_region(name).err()) {
        return invalid(format!("`regions`: {problem}"));
    }
    if let Some(name) = job.spec.datasets.iter().find(|name| topology.dataset(name).is_none()) {
        let hint = hint(name.as_str(), topology.datasets.iter().map(|dataset| dataset.name.as_str()));
        return invalid(format!("`datasets`: there is no dataset {name}; {hint}"));
    }
    let secrets =
        || topology.secrets.iter().filter(|secret| secret.teams.contains(team)).map(|secret| &secret.name);
    if let Some(name) = job.spec.secrets.values().find(|name| !secrets().any(|known| known == *name)) {
        let hint = hint(name.as_str(), secrets().map(SecretName::as_str));
        return invalid(format!("`secrets`: team {team} has no secret {name}; {hint}"));
    }
    let projects: Vec<_> = env.policy.team(team).iter().flat_map(|team| team.projects.keys()).collect();
    if let Some(project) = job.spec.project.as_ref().filter(|project| !projects.contains(project)) {
        let near = nearest(project.as_str(), projects.iter().map(|known| known.as_str()));
        let hint = near.map_or("the policy gives it none".into(), |near| format!("the nearest is {near}"));
        return invalid(format!("`project`: team {team} has no project {project}; {hint}"));
    }
    Ok(())
}

fn hint<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> String {
    nearest(unknown, known).map_or("ask an operator to add it to the topology".into(), |near| {
        format!("the nearest name is {near}")
    })
}

/// Checks the dependencies on jobs of this home. Another team's job looks like one that does not exist.
fn check_dependencies(env: &Env, jobs: &Jobs, job: &Job) -> Result<(), ApiError> {
    let is_known = |id: &JobId| env.is_peer(&id.home) || jobs.end_state(id, &job.owner.team).is_some();
    match job.spec.after.iter().find(|after| !is_known(&after.job)) {
        Some(after) => Err(ErrorCode::NotFound.because(format!("`after`: there is no job {}", after.job))),
        None => Ok(()),
    }
}

fn check_quotas(env: &Env, jobs: &Jobs, job: &Job) -> Result<(), ApiError> {
    let tasks = job.spec.array.as_ref().map_or(1, |array| array.indices().len());
    if tasks * job.spec.size_bound() > MAX_ARRAY_BYTES {
        return invalid(
            "`array` has too many tasks for so long a `command` and `env`; put long text in the workdir",
        );
    }
    let asked = job.shape().total_gpus();
    let team = env.policy.team(&job.owner.team);
    for (holder, limit) in
        [("team", team.and_then(|team| team.limit)), ("class", env.policy.class(job.spec.class).limit)]
    {
        if let Some(limit) = limit.filter(|limit| *limit < asked) {
            return unsatisfiable(format!(
                "the job asks for {asked} GPUs, and its {holder} may use at most {limit}"
            ));
        }
    }
    let unfinished = jobs.unfinished(&job.owner.team);
    match team.filter(|team| unfinished + tasks > team.max_queued) {
        Some(team) => Err(ErrorCode::QueueFull.because(format!(
            "team {} has {unfinished} unfinished jobs in {} and may have {}, so {tasks} more do not fit; \
             try again when some have ended",
            job.owner.team, env.name, team.max_queued
        ))),
        None => Ok(()),
    }
}

/// Checks that this region may be the job's home, and that some cluster of the fleet could run it.
fn check_places(env: &Env, job: &Job) -> Result<(), ApiError> {
    let needs = job.needs(&env.policy);
    if let Err(why) =
        needs.check_jurisdiction(&env.spec().jurisdictions, |residency| Unfit::OutsideResidency { residency })
    {
        return unsatisfiable(format!(
            "{} cannot be this job's home, because {why}; submit it to a region in that jurisdiction",
            env.name
        ));
    }
    let Some(obstacles) = describe_obstacles(env, job, &env.topology.regions) else { return Ok(()) };
    let nearest = nearest_runnable(env, &needs).map(|flags| format!("\nThe nearest that could run: {flags}"));
    unsatisfiable(format!("no cluster can ever run this job:{obstacles}{}", nearest.unwrap_or_default()))
}

/// One line for each place in `regions` that cannot run the job. `None` if some cluster there can.
pub fn describe_obstacles(env: &Env, job: &Job, regions: &[topology::Region]) -> Option<String> {
    let needs = job.needs(&env.policy);
    let mut lines = Vec::new();
    for region in regions {
        let obstacles = needs.obstacles(&env.topology, &job.id.home, region);
        if obstacles.is_empty() {
            return None;
        }
        lines.extend(obstacles.into_iter().map(|(place, why)| format!("\n  {place}: {why}")));
    }
    lines.truncate(OBSTACLES_SHOWN);
    Some(lines.concat())
}

/// The fleet's clusters in the regions that the job may go to from here.
fn reachable_clusters<'a>(
    env: &'a Env,
    needs: &'a Needs,
) -> impl Iterator<Item = (&'a topology::Region, &'a topology::Cluster)> {
    env.topology.clusters().filter(|(region, _)| needs.check_region(&env.topology, &env.name, region).is_ok())
}

/// The flags that would make the job fit some cluster, keeping as many of its GPUs as possible.
fn nearest_runnable(env: &Env, needs: &Needs) -> Option<String> {
    let with_gpus = reachable_clusters(env, needs)
        .map(|(_, cluster)| cluster)
        .filter(|cluster| cluster.gpus_per_node > 0);
    let options = with_gpus.filter_map(|cluster| {
        let fitted = fit_to(needs, cluster);
        fitted.check_cluster(cluster).ok()?;
        Some((fitted.shape.total_gpus(), changed_flags(needs, &fitted), cluster))
    });
    let (_, flags, cluster) = options.min_by_key(|(gpus, flags, _)| (Reverse(*gpus), flags.len()))?;
    Some(format!("{} in {}", flags.join(" "), cluster.name))
}

/// The needs reduced to what the cluster's nodes have, on more nodes where that keeps the total of GPUs.
fn fit_to(needs: &Needs, cluster: &topology::Cluster) -> Needs {
    let asked = needs.shape;
    let gpus = asked.gpus.min(Gpus::whole(cluster.gpus_per_node.into()));
    let nodes = asked.total_gpus().milli().div_ceil(gpus.milli().max(1)).max(asked.nodes.into());
    let shape = Shape {
        nodes: nodes.min(cluster.nodes.clamp(1, 1024).into()) as u16,
        gpus,
        cpus: asked.cpus.min(cluster.cpus_per_node.unwrap_or(asked.cpus)),
        memory: asked.memory.min(cluster.memory_per_node.unwrap_or(asked.memory)),
    };
    Needs {
        shape,
        gpu_models: needs.gpu_models.clone().map(|models| {
            if models.includes(&cluster.gpu_model) { models } else { GpuModels::only(&cluster.gpu_model) }
        }),
        ..needs.clone()
    }
}

fn changed_flags(asked: &Needs, fitted: &Needs) -> Vec<String> {
    let flags = |Needs { shape, gpu_models, .. }: &Needs| {
        [
            format!("--gpus {}", GpuRequest { amount: shape.gpus, models: gpu_models.clone() }),
            format!("--nodes {}", shape.nodes),
            format!("--cpus {}", shape.cpus),
            format!("--memory {}", shape.memory),
        ]
    };
    flags(fitted).into_iter().zip(flags(asked)).filter(|(new, old)| new != old).map(|(new, _)| new).collect()
}

fn check_borrowing(env: &Env, job: &Job) -> Result<(), ApiError> {
    if preemptibility::is_preemptible(env, job) || !preemptibility::must_borrow(env, job) {
        return Ok(());
    }
    unsatisfiable(format!(
        "the job's {} GPUs would have to be borrowed from others' guarantees, which only a preemptible job may do; \
         ask for fewer, or submit it as resumable training",
        job.shape().total_gpus()
    ))
}

/// Checks that some cluster has a gap between its maintenance windows that is long enough for the job.
pub fn check_maintenance(env: &Env, estimates: &Estimates, job: &Job) -> Result<(), ApiError> {
    let SchedulingRequest { needs, least_run, .. } = QueueTerms::new(env, estimates, job, env.now).request;
    // `None` for a cluster that has no windows.
    let longest_gap = |(region, cluster): (&topology::Region, &topology::Cluster)| {
        let windows = env.policy.maintenance.iter();
        let windows =
            windows.filter(|window| window.node.is_none() && window.covers(&region.name, &cluster.name));
        windows.map(|window| window.longest_gap(region.timezone, env.now)).min()
    };
    let clusters =
        reachable_clusters(env, &needs).filter(|(_, cluster)| needs.check_cluster(cluster).is_ok());
    let Some(gaps) = clusters.map(longest_gap).collect::<Option<Vec<_>>>() else { return Ok(()) };
    match gaps.into_iter().max().filter(|gap| *gap <= least_run) {
        Some(gap) => unsatisfiable(format!(
            "maintenance windows are at most {gap} apart, and the job needs {least_run} with its grace; \
             shorten `time`, or make it `resumable`"
        )),
        None => Ok(()),
    }
}
