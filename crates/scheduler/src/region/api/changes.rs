//! Checks and applies the changes that users make to a job after submitting it.

use sunward_domain::reason::Note;
use sunward_domain::{Duration, Job, JobId, RegionName, Terms};
use sunward_protocol::api::{ApiError, Caller, ErrorCode, UpdateRequest};

use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::rules::caps::Caps;
use crate::region::rules::{admission, phase, relocation};
use crate::region::state::{Estimates, Jobs, Outbound, Ownership};

fn conflict<T>(message: String) -> Result<T, ApiError> {
    Err(ErrorCode::Conflict.because(message))
}

pub fn check_permission(env: &Env, caller: &Caller, job: &Job) -> Result<(), ApiError> {
    if caller.oversees(&env.policy, &job.owner) {
        return Ok(());
    }
    Err(ErrorCode::Forbidden.because(format!(
        "{} belongs to {}; only they, an admin of the team or an operator may change it",
        job.id, job.owner.user
    )))
}

fn check_changeable(env: &Env, Job { id, progress, .. }: &Job) -> Result<(), ApiError> {
    if progress.ending.is_some() || progress.cancelled {
        return conflict(format!("{id} has ended or been cancelled"));
    }
    if progress.holder != env.name {
        return Err(ErrorCode::Unavailable
            .because(format!("{id} is being handed off to {}; try again", progress.holder)));
    }
    Ok(())
}

/// Checks that the job can go to region `to`. Returns false if it is there already, or on its way.
pub fn check_migration(
    env: &Env,
    outbound: &Outbound,
    ownership: &Ownership,
    job: &Job,
    to: &RegionName,
) -> Result<bool, ApiError> {
    let id = &job.id;
    let target =
        env.topology.known_region(to).map_err(|problem| ErrorCode::InvalidRequest.because(problem))?;
    if job.is_array() {
        return conflict(format!("{id} is an array; name one of its tasks, such as {id}.0"));
    }
    if relocation::is_lost_to(ownership, id, to) {
        return conflict(format!(
            "{id} cannot go to {to}: {to} has been declared lost; choose another region"
        ));
    }
    let heading_for = outbound.get(id).map_or(&job.progress.holder, |moving| moving.to());
    if job.progress.ending.is_none() && heading_for == to {
        return Ok(false);
    }
    check_changeable(env, job)?;
    if let Some(why) = phase::blocker(env, job) {
        return conflict(format!("{id} cannot move yet: {why}"));
    }
    if let Some(obstacles) = admission::describe_obstacles(env, job, std::slice::from_ref(target)) {
        return Err(ErrorCode::Unsatisfiable.because(format!("{id} cannot go to {to}:{obstacles}")));
    }
    match ownership.why_no_handoff(id, to) {
        Some(why) if *to != env.name => conflict(format!("{id} cannot go to {to}: {why}")),
        _ => Ok(true),
    }
}

/// Checks an update, and returns the jobs that it changes. For an array, these include its unfinished tasks
/// here.
pub fn check_update(
    caps: Caps,
    estimates: &Estimates,
    jobs: &Jobs,
    request: &UpdateRequest,
) -> Result<Vec<JobId>, ApiError> {
    let env = caps.env;
    let id = &request.id;
    let job = &jobs[id];
    check_changeable(env, job)?;
    if let Some(deadline) = request.deadline {
        admission::check_in_future(env, "deadline", deadline.resolve(env.now))?;
    }
    if request.time == Some(Duration::ZERO) {
        return Err(ErrorCode::InvalidRequest.because("`time` must be more than zero"));
    }
    let is_running = job.progress.live().is_some();
    if request.hold == Some(true) && is_running {
        return conflict(format!("{id} is running; only a job that waits can be held"));
    }
    let array = id.with_task(None);
    if request.hold == Some(false)
        && id.task.is_some()
        && jobs.get(&array).is_some_and(|array| array.progress.is_held)
    {
        return conflict(format!("the whole array is held; release {array}"));
    }
    let mut changed = Vec::new();
    if job.is_array() {
        changed.extend(jobs.tasks_of(id).filter(|task| check_changeable(env, task).is_ok()));
    }
    changed.push(job);
    if let Some(time) = request.time {
        if !is_running {
            admission::check_maintenance(
                env,
                estimates,
                &Job { terms: Terms { time, ..job.terms }, ..job.clone() },
            )?;
        }
        if let Some(why) = caps.why_over_with_limit(&changed, time) {
            return conflict(format!("{id} is on rented nodes, and {why}"));
        }
    }
    Ok(changed.into_iter().map(|job| job.id.clone()).collect())
}

/// Applies a checked update to one job. Returns true if it put the job on hold or released it.
pub fn apply_update(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    caller: &Caller,
    id: &JobId,
    request: &UpdateRequest,
) -> bool {
    let Job { terms, progress, .. } = &jobs[id];
    let mut terms = *terms;
    let mut changes = Vec::new();
    if let Some(time) = request.time {
        terms.time = time;
        changes.push(format!("set its time limit to {time}"));
    }
    if let Some(deadline) = request.deadline.map(|deadline| deadline.resolve(env.now)) {
        terms.deadline = Some(deadline);
        changes.push(format!("set its deadline to {deadline}"));
    }
    if let Some(priority) = request.priority {
        terms.priority = priority;
        changes.push(format!("set its priority to {priority}"));
    }
    let new_hold = request.hold.filter(|hold| *hold != progress.is_held && progress.live().is_none());
    if let Some(hold) = new_hold {
        changes.push(if hold { "held it" } else { "released it" }.into());
    }
    if !changes.is_empty() {
        let note = Note::Changed { by: caller.user().clone(), what: changes.join(", and ") };
        jobs.amend(env, out, id, terms, new_hold.unwrap_or(progress.is_held), note);
    }
    if request.time.is_some_and(|time| time > env.policy.queue.express) {
        jobs.remove_from_express(id);
    }
    new_hold.is_some()
}
