//! Makes the copies of jobs' files that [`rules::off_site`](crate::region::rules::off_site) asks for, and charges
//! their egress.

use sunward_domain::{Duration, Job, JobId, RegionName};

use super::checkpoints;
use crate::region::env::Env;
use crate::region::interface::{Copied, CopyPart, OffSiteCopy, Task};
use crate::region::outbox::Outbox;
use crate::region::rules::caps::Caps;
use crate::region::rules::off_site::{self, Need};
use crate::region::state::{Billing, CopyPurpose, CopyUnderWay, Jobs, OffSiteCopies, Ownership};

/// The pause after a copy has failed, or would have passed a spending cap.
const RETRY_DELAY: Duration = Duration::minutes(10);

/// Starts the job's next copy if it is due, and otherwise sets the job's timer for it.
pub fn reconcile(
    caps: Caps,
    out: &mut Outbox,
    jobs: &Jobs,
    ownership: &Ownership,
    copies: &mut OffSiteCopies,
    id: &JobId,
) {
    let (env, backoff) = (caps.env, copies.backoff(id));
    let Some((job, (due_at, need))) =
        jobs.get(id).and_then(|job| Some((job, off_site::next_need(env, ownership, job, backoff.failures)?)))
    else {
        return copies.forget_failure(id);
    };
    if copies.is_under_way(id) || !out.is_due_else_wait(env, id, due_at.max(backoff.until)) {
        return;
    }
    let send = |to, files| vec![CopyPart { from: env.name.clone(), to, what: Copied::Files(files) }];
    let (purpose, parts) = match need {
        Need::Inputs { to, files } => (CopyPurpose::Inputs, send(to, files)),
        Need::Checkpoint { to, checkpoint } => {
            (CopyPurpose::Checkpoint(checkpoint), send(to, checkpoint.files))
        }
        Need::Results => (CopyPurpose::Results, results_away(env, job)),
    };
    let cost = |CopyPart { from, to, what }: &CopyPart| match what {
        Copied::Files(files) => env.topology.transfer(from, to, files.bytes).cost.0,
        Copied::Logs(..) => 0.0,
    };
    let cost: f64 = parts.iter().map(cost).sum();
    if cost > 0.0 && caps.left_for(&job.owner.team).is_some_and(|left| left < cost) {
        copies.postpone(id, env.now + RETRY_DELAY);
        return out.enqueue_at(id, env.now + RETRY_DELAY);
    }
    let task = OffSiteCopy { job: id.clone(), team: job.owner.team.clone(), parts };
    out.start(Task::CopyOffSite(task.clone()));
    copies.begin(CopyUnderWay { task, account: job.account(), purpose });
}

fn results_away(env: &Env, Job { id, progress, .. }: &Job) -> Vec<CopyPart> {
    let outputs = progress.outputs.iter().map(|files| (&progress.holder, Copied::Files(**files)));
    let logs = progress
        .attempts
        .iter()
        .map(|attempt| (&attempt.region, Copied::Logs(attempt.id(id), attempt.nodes)));
    let part = |(from, what): (&RegionName, _)| CopyPart { from: from.clone(), to: env.name.clone(), what };
    outputs.chain(logs).filter(|(from, _)| env.is_peer(from)).map(part).collect()
}

/// The end of a copy, as the driver reports it.
pub struct CopyEnd {
    pub job: JobId,
    pub bytes: Vec<u64>,
    pub is_complete: bool,
}

pub fn on_copied(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    copies: &mut OffSiteCopies,
    billing: &mut Billing,
    end: CopyEnd,
) {
    let id = &end.job;
    let Some(CopyUnderWay { task, account, purpose }) = copies.end(id) else { return };
    for (CopyPart { from, to, .. }, bytes) in task.parts.iter().zip(end.bytes).filter(|(_, bytes)| *bytes > 0)
    {
        billing.charge_egress(env, Some(account.clone()), env.topology.transfer(from, to, bytes).cost);
    }
    out.enqueue(id);
    if !end.is_complete {
        return copies.postpone(id, env.now + RETRY_DELAY);
    }
    copies.forget_failure(id);
    let is_unfinished_here = jobs.held(id).is_some_and(|job| job.progress.ending.is_none());
    match (purpose, task.parts.into_iter().next().map(|part| part.to)) {
        (CopyPurpose::Results, _) if jobs.get(id).is_some() => jobs.edit(env, id).are_results_home = true,
        (CopyPurpose::Inputs, Some(to))
            if is_unfinished_here && !jobs[id].progress.inputs_in.contains(&to) =>
        {
            jobs.edit(env, id).inputs_in.push(to)
        }
        (CopyPurpose::Checkpoint(checkpoint), Some(to)) if is_unfinished_here => {
            let progress = &jobs[id].progress;
            let is_newest =
                progress.left_behind.iter().all(|(_, other)| other.committed_at <= checkpoint.committed_at);
            if is_newest && !progress.is_recovering_checkpoint {
                let before = progress.stored_checkpoints();
                let left_behind = &mut jobs.edit(env, id).left_behind;
                left_behind.retain(|(region, _)| *region != to);
                left_behind.push((to, checkpoint));
                checkpoints::release_superseded(out, &jobs[id], before);
            }
        }
        _ => {}
    }
}
