//! Starts an attempt in a job's claim, and ends it when its ranks have exited and its files are committed.

use sunward_domain::reason::{Note, Stop};
use sunward_domain::{Attempt, Duration, Job, JobId, Outcome, Placement, RestartTimes, Slot};
use sunward_protocol::agent::NodeState;

use super::checkpoints;
use super::endings::JobEnd;
use crate::allocation::{AllocationId, AllocationState};
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::restarts::AfterAttempt;
use crate::region::rules::stops::{PERMIT_MARGIN, PlannedStop};
use crate::region::rules::terms::QueueTerms;
use crate::region::rules::{orders, restarts};
use crate::region::state::{Capacity, Estimates, Jobs, LiveAttempt, Queue};

/// How long a cancelled job waits for a store that refuses its files. It outlasts a brief failure.
const WAIT_WHEN_CANCELLED: Duration = Duration::seconds(5);

/// How a live attempt has ended.
pub struct AttemptEnd {
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
}

impl AttemptEnd {
    pub const LOST: Self = Self { outcome: Outcome::Lost, exit_code: None };
}

/// Replaces the job's claim with a new attempt. Returns false if rank 0's node has gone, and the job must
/// queue again.
pub fn begin(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    capacity: &mut Capacity,
    queue: &Queue,
    estimates: &Estimates,
    id: &JobId,
) -> bool {
    let (cluster, claim) = capacity.claim_of(id).expect("only a job with a claim starts");
    let first_node = claim.slots[0].node.clone();
    let Some(NodeState::Ready(hardware)) = capacity.node_state(cluster, &first_node) else {
        capacity.drop_claim(env, id);
        out.enqueue(id);
        return false;
    };
    let job = &jobs[id];
    let number = job.progress.attempts_made() + 1;
    // A job's slack does not change while it runs. So if one more restart would make it due, it runs as a due
    // job.
    let after_one_restart = env.now + RestartTimes::of(job, &env.policy).total();
    let placement = Placement {
        slots: claim.slots.clone(),
        priority: QueueTerms::new(env, estimates, job, after_one_restart).request.priority,
        safe_from: queue.teams_owed(&job.owner.team),
        master_addr: hardware.address.clone(),
        master_port: orders::master_port(jobs, capacity.table(cluster).node(&first_node), id, number),
    };
    let cluster = env.cluster(cluster).name.clone();
    let resumed_from = job.progress.checkpoint;
    let attempt = Attempt {
        resumed_from,
        ..Attempt::new(number, env.name.clone(), cluster.clone(), placement, env.now)
    };
    let waited = env.now - job.progress.waiting_since();
    jobs.note(
        env,
        out,
        id,
        Note::Placed { attempt: number, cluster, first_node, waited, resumes: resumed_from.is_some() },
    );
    let progress = jobs.edit(env, id);
    progress.settled_at = env.now;
    progress.outputs = None;
    progress.add_attempt(attempt);
    capacity.drop_claim(env, id);
    true
}

/// Once every rank has reported that it runs, starts the clock of the job's time limit, and pins its image.
pub fn note_start(env: &Env, jobs: &mut Jobs, live: &LiveAttempt, id: &JobId) {
    let has_just_started = |attempt: &Attempt| {
        attempt.running_since.is_none() && live.all(attempt.nodes, |status| status.started)
    };
    if jobs[id].progress.live().is_some_and(has_just_started) {
        jobs.edit_live_attempt(env, id).running_since = Some(env.now);
        let pinned_image = &mut jobs.edit(env, id).pinned_image;
        *pinned_image = pinned_image.take().or_else(|| live.image());
    }
}

/// Returns the reason for a planned stop if the stop is due. If it is due later, sets the job's timer for it
/// and returns `None`.
pub fn stop_if_due(env: &Env, out: &mut Outbox, id: &JobId, stop: Option<PlannedStop>) -> Option<Stop> {
    let PlannedStop { at, why } = stop?;
    out.is_due_else_wait(env, id, at).then_some(why)
}

/// Handles an attempt whose ranks have exited, and whose files the store refuses. Its GPUs go to other jobs at
/// once. It stops waiting after `jobs.wait_for_store`, or soon if the job is cancelled.
pub fn wait_for_store(env: &Env, out: &mut Outbox, capacity: &Capacity, job: &Job, live: &mut LiveAttempt) {
    let Some(Attempt { placement: Some(placement), nodes, .. }) = job.progress.live() else { return };
    if live.begin_wait_for_store(*nodes, env.now)
        && let Some(cluster) = env.cluster_running(job)
    {
        wake_claims_on(out, capacity, cluster, &placement.slots);
    }
    let patience = if job.progress.cancelled { WAIT_WHEN_CANCELLED } else { env.policy.jobs.wait_for_store };
    if live.waits_for_store_since().is_some_and(|since| out.is_due_else_wait(env, &job.id, since + patience))
    {
        live.stop_waiting_for_store(env.now);
    }
}

/// Returns how the attempt has ended, or `None` while a rank may still be running or the final files are not
/// dealt with. Starts the commit of those files, sets the job's timer for any wait, and records on the job
/// which files could not be stored.
pub fn conclude(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    live: &mut LiveAttempt,
    id: &JobId,
) -> Option<AttemptEnd> {
    let job = &jobs[id];
    // A lost rank may still be running, so an exclusive job's attempt lasts until the rank's permit has
    // lapsed.
    let permits_lapse_at =
        live.last_lost_at().zip(job.terms.permit).map(|(lost_at, permit)| lost_at + permit * PERMIT_MARGIN);
    let is_over = live.is_over(job.progress.live()?.nodes)
        && permits_lapse_at.is_none_or(|time| out.is_due_else_wait(env, id, time))
        && checkpoints::commit_final_files(env, out, jobs, live, id)
        && live.awaits_kept_folders_until().is_none_or(|time| out.is_due_else_wait(env, id, time));
    if !is_over {
        return None;
    }
    let job = &jobs[id];
    let attempt = job.progress.live()?;
    let (outcome, exit_code) = match &attempt.stop {
        _ if job.progress.cancelled => (Outcome::Cancelled, live.exit_code()),
        _ if live.has_succeeded(attempt.nodes) => (Outcome::Succeeded, Some(0)),
        Some(Stop::RankFailed { code, .. }) => (Outcome::Failed, Some(*code)),
        why => (why.as_ref().map_or(Outcome::Lost, Stop::outcome), live.exit_code()),
    };
    let may_end_job = match outcome {
        Outcome::Failed => job.progress.failures >= job.spec.retries,
        _ => matches!(outcome, Outcome::Succeeded | Outcome::Cancelled | Outcome::TimedOut),
    };
    // Files that are missing from the store matter only if the job ends with them, or resumes from them.
    if (may_end_job || live.are_final_files_checkpointed())
        && let Some(unstored) = live.describe_unstored(attempt)
    {
        jobs.edit(env, id).unstored = Some(unstored.into());
    }
    Some(AttemptEnd { outcome, exit_code })
}

/// Frees the GPUs of the job's live attempt, and wakes the jobs that have claimed them.
pub fn release(env: &Env, out: &mut Outbox, capacity: &mut Capacity, estimates: &mut Estimates, job: &Job) {
    let Some(cluster) = env.cluster_running(job) else { return };
    let Some(allocation) = capacity.release_attempt(env, cluster, &job.id) else { return };
    if allocation.state == AllocationState::Running && !env.is_rented(cluster) {
        estimates.on_gpus_freed(env.now, allocation.shape.gpus.devices());
    }
    wake_claims_on(out, capacity, cluster, &allocation.slots);
}

fn wake_claims_on(out: &mut Outbox, capacity: &Capacity, cluster: ClusterId, slots: &[Slot]) {
    let nodes = slots.iter().filter_map(|slot| capacity.table(cluster).node(&slot.node));
    let claims = nodes.flat_map(|node| &node.ranks).filter(|rank| matches!(rank.id, AllocationId::Claim(_)));
    out.enqueue_all(claims.map(|rank| rank.id.job()));
}

/// Records the end of the job's live attempt. Returns how the job ends, or `None` if it is to run again.
pub fn end(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    live: &LiveAttempt,
    id: &JobId,
    end: AttemptEnd,
) -> Option<JobEnd> {
    let AttemptEnd { outcome, exit_code } = end;
    let is_service = env.is_service(&jobs[id]);
    let spec = jobs[id].spec.clone();
    let progress = jobs.edit(env, id);
    progress.settled_at = env.now;
    progress.end_live_attempt(outcome, env.now);
    let next = restarts::after_attempt(progress, is_service, &spec, env.now);
    let attempt = progress.attempts.last_mut().expect("an attempt has just ended");
    attempt.exit_code = exit_code;
    // Work is lost only if it must be repeated, and a service has none to repeat.
    if !is_service && !matches!(next, AfterAttempt::Ends { .. }) {
        attempt.lost = live.unsaved_work(attempt, env.now);
    }
    let note = Note::Ended {
        attempt: attempt.number,
        outcome,
        lost: attempt.lost,
        falls_back: next == AfterAttempt::FallsBack,
    };
    jobs.note(env, out, id, note);
    match next {
        AfterAttempt::Ends { state, reason } => Some(JobEnd { state, exit_code, reason }),
        AfterAttempt::RunsAgain | AfterAttempt::FallsBack => None,
    }
}
