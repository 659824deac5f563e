//! Copies the checkpoint that a job must resume from out of another region's store.
//!
//! A job needs this when its home has taken it back, when it falls back to the checkpoint before a move, and
//! when it is the resubmission of a job that ended elsewhere. The job's `left_behind` lists the stores to
//! try, newest last.

use sunward_domain::reason::Note;
use sunward_domain::{Checkpoint, Duration, FileSet, Job, JobId, JobState, RegionName};

use super::endings::JobEnd;
use crate::region::env::Env;
use crate::region::interface::{CopyFiles, Task};
use crate::region::outbox::Outbox;
use crate::region::state::{Billing, CheckpointCopies, Jobs, Ownership};

/// The time without progress after which a copy fails. It is long, because the next checkpoint may be days
/// older.
const STALL_TIMEOUT: Duration = Duration::hours(1);

/// Starts to copy the newest checkpoint that can be reached, unless a copy is under way. Returns `None`,
/// unless the job must fail because it is a resubmission and no checkpoint can be reached.
pub fn reconcile(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    copies: &mut CheckpointCopies,
    billing: &mut Billing,
    ownership: &Ownership,
    id: &JobId,
) -> Option<JobEnd> {
    while jobs[id].progress.is_recovering_checkpoint && !copies.is_under_way(id) {
        let job = &jobs[id];
        let newest =
            if job.progress.ending.is_none() { job.progress.left_behind.last().cloned() } else { None };
        match newest {
            Some((from, Checkpoint { files, .. })) if env.is_peer(&from) && !ownership.is_lost(&from) => {
                billing.charge_egress(
                    env,
                    Some(job.account()),
                    env.topology.transfer(&from, &env.name, files.bytes).cost,
                );
                copies.begin(id);
                let team = job.owner.team.clone();
                out.start(Task::Copy(CopyFiles {
                    job: id.clone(),
                    team,
                    from,
                    files,
                    timeout: STALL_TIMEOUT,
                }));
            }
            Some((from, _)) if from != env.name => _ = jobs.edit(env, id).left_behind.pop(),
            None if is_useless_without_checkpoint(job) => {
                jobs.edit(env, id).is_recovering_checkpoint = false;
                let cause =
                    copies.take_failure(id).map(|failure| format!(" ({failure})")).unwrap_or_default();
                let reason = format!(
                    "the checkpoint to resume from cannot be reached{cause}; resubmit the earlier job again, or submit a new one"
                );
                return Some(JobEnd::without_running(JobState::Failed, reason));
            }
            here_or_none => finish(env, out, jobs, copies, id, here_or_none),
        }
    }
    None
}

/// Handles the result of a copy. After a failure, the next older checkpoint is tried.
pub fn on_copied(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    copies: &mut CheckpointCopies,
    id: &JobId,
    files: FileSet,
    result: Result<(), String>,
) {
    let newest = jobs[id].progress.left_behind.last().filter(|(_, newest)| newest.files == files).cloned();
    let Some((from, checkpoint)) = newest else { return };
    if !copies.end(id) {
        return;
    }
    match result {
        Ok(()) => finish(env, out, jobs, copies, id, Some((from, checkpoint))),
        Err(message) => {
            copies.add_failure(id, Note::shorten(&format!("the copy from {from} failed: {message}")));
            jobs.edit(env, id).left_behind.pop();
        }
    }
    out.enqueue(id);
}

/// Whether the job is a resubmission that has not run yet. Its user asked for it to resume, not to start
/// over.
fn is_useless_without_checkpoint(Job { progress, .. }: &Job) -> bool {
    progress.continues.is_some()
        && progress.attempts.is_empty()
        && progress.epoch == 0
        && progress.ending.is_none()
}

/// Sets the checkpoint that was found. With none, the job starts over.
fn finish(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    copies: &mut CheckpointCopies,
    id: &JobId,
    found: Option<(RegionName, Checkpoint)>,
) {
    let (from, checkpoint) = found.unzip();
    let progress = jobs.edit(env, id);
    progress.checkpoint = checkpoint;
    progress.is_recovering_checkpoint = false;
    let note = Note::CheckpointRecovered { from, kept: progress.kept(), failure: copies.take_failure(id) };
    jobs.note(env, out, id, note);
}
