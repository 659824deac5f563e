//! Commits what an attempt saves. A commit takes the parts of all its ranks, or none.

use sunward_domain::reason::{Note, Stop};
use sunward_domain::{
    Attempt, AttemptId, Checkpoint, Duration, FileSet, Job, JobId, Outcome, Progress, RegionName,
};

use crate::gc::Released;
use crate::region::env::Env;
use crate::region::interface::{CommitFiles, CommitKind, Committed, SaveKind, Task};
use crate::region::outbox::Outbox;
use crate::region::rules::{orders, work};
use crate::region::state::{Attempts, Jobs, LiveAttempt};

/// The longest that the stop signal waits for a save to settle, as a multiple of the settle time. It also
/// never waits for more than half the grace period.
const SIGNAL_DELAY_IN_SETTLE_TIMES: f64 = 3.0;
/// The longest that the signal waits when the node is about to be reclaimed, which may leave only 30 seconds
/// to save.
const SIGNAL_DELAY_BEFORE_RECLAIM: Duration = Duration::seconds(1);

/// Orders a snapshot (a local copy of the job's files) of a save that has settled. Starts to commit the
/// newest snapshot that every rank has uploaded.
pub fn reconcile(env: &Env, out: &mut Outbox, job: &Job, live: &mut LiveAttempt) {
    let Some(attempt) = job.progress.live() else { return };
    if job.is_watched() {
        live.advance_rounds(
            attempt,
            env.now,
            attempt.stop.as_ref().map(|why| longest_signal_delay(env, job, why)),
        );
        out.enqueue_at(&job.id, live.rounds().delays_signal_until());
    }
    if let Some((kind, parts)) = live.next_snapshot(attempt) {
        start_commit(out, job, live, kind, parts);
    }
}

fn longest_signal_delay(env: &Env, job: &Job, why: &Stop) -> Duration {
    let longest = (orders::settle_time(env, job) * SIGNAL_DELAY_IN_SETTLE_TIMES).min(job.terms.grace * 0.5);
    match why {
        _ if !why.is_ours() || job.saves_on_signal() => Duration::ZERO,
        Stop::Notice { .. } => longest.min(SIGNAL_DELAY_BEFORE_RECLAIM),
        _ => longest,
    }
}

/// Starts to commit the files that the ranks left when they exited. Returns true once nothing is left to
/// commit, and false while a commit is under way.
pub fn commit_final_files(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    live: &mut LiveAttempt,
    id: &JobId,
) -> bool {
    if live.is_committing() || !live.are_final_files_pending() {
        return !live.is_committing();
    }
    let job = &jobs[id];
    let attempt = job.progress.live().expect("only live attempts have final files");
    let is_requeued =
        |why: &Stop| !matches!(why.outcome(), Outcome::Failed | Outcome::Cancelled | Outcome::TimedOut);
    let is_last = job.progress.cancelled
        || live.has_succeeded(attempt.nodes)
        || !attempt.stop.as_ref().is_some_and(is_requeued);
    let save = match final_save(env, job, attempt, live) {
        FinalSave::Found(save) => Some(save),
        FinalSave::NotExpected => None,
        FinalSave::Unusable(message) => {
            jobs.note(env, out, id, Note::CheckpointRefused { attempt: attempt.number, message });
            None
        }
    };
    let parts = live.final_files();
    if parts.is_empty() || (save.is_none() && !is_last) {
        live.skip_final_files();
        return true;
    }
    let has_only_copy = save.is_none() && jobs[id].progress.checkpoint.is_none();
    start_commit(out, &jobs[id], live, CommitKind { serial: None, save, is_last, has_only_copy }, parts);
    false
}

/// Whether an attempt's final files are a checkpoint.
enum FinalSave {
    Found(SaveKind),
    NotExpected,
    /// The job should have left a save and did not, for this reason.
    Unusable(String),
}

fn final_save(env: &Env, job: &Job, attempt: &Attempt, live: &LiveAttempt) -> FinalSave {
    let (Some(since), None) = (attempt.running_since, live.last_lost_at()) else {
        return FinalSave::NotExpected;
    };
    if live.has_succeeded(attempt.nodes) {
        // A service that exits has finished nothing, and is started again.
        let is_save = live.all(attempt.nodes, |status| status.has_checkpoint_folder) && !env.is_service(job);
        return if is_save {
            FinalSave::Found(SaveKind::OnSuccess(env.now - since))
        } else {
            FinalSave::NotExpected
        };
    }
    let Some(why) = attempt.stop.as_ref().filter(|why| {
        why.is_ours() || matches!(why, Stop::RankFailed { .. } | Stop::NodeLost { fault: Some(_), .. })
    }) else {
        return FinalSave::NotExpected;
    };
    // A job that only exits on the signal has saved nothing since its last detected save.
    let is_unchanged = live.all(attempt.nodes, |status| {
        status.ignored_signal && status.saves.as_ref().is_some_and(|saves| saves.settled().is_some())
    });
    if why.is_ours()
        && !is_unchanged
        && let Some(elapsed) = live.stopped_cleanly_after(attempt.nodes)
    {
        return FinalSave::Found(SaveKind::OnSignal(elapsed));
    }
    let gang = live.gang(attempt, env.now);
    if job.is_watched() && gang.has_ended_settled() {
        return gang.last_save().map_or(FinalSave::NotExpected, FinalSave::Found);
    }
    let should_have_saved = why.is_ours() && !job.is_watched() && (why.wants_save() || job.can_resume());
    let unclean =
        "after the stop signal, not every process exited with code 0 or 143 within the grace period";
    let problem = gang.why_unsettled().or_else(|| should_have_saved.then(|| unclean.into()));
    problem.map_or(FinalSave::NotExpected, FinalSave::Unusable)
}

fn start_commit(
    out: &mut Outbox,
    job: &Job,
    live: &mut LiveAttempt,
    kind: CommitKind,
    parts: Vec<(u16, FileSet)>,
) {
    let attempt = job.progress.live().expect("only live attempts commit");
    let base =
        if job.spec.nodes.most > 1 { attempt.resumed_from.map(|checkpoint| checkpoint.files) } else { None };
    live.begin_commit(kind);
    out.start(Task::CommitFiles(CommitFiles {
        attempt: attempt.id(&job.id),
        kind,
        team: job.owner.team.clone(),
        base,
        parts,
    }));
}

/// Handles the driver's result for a commit.
pub fn on_committed(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    attempts: &mut Attempts,
    attempt: &AttemptId,
    kind: CommitKind,
    result: Result<Committed, String>,
) {
    let id = &attempt.job;
    let Some(live) = attempts.get_mut(id) else { return };
    let result = result.map_err(|message| Note::shorten(&message));
    if !jobs.is_live(attempt) || !live.end_commit(kind, result.as_ref().err(), env.now) {
        return;
    }
    if let Some(serial) = kind.serial {
        jobs.edit_live_attempt(env, id).last_request = serial;
    }
    match result {
        Ok(committed) => accept(env, out, jobs, live, id, kind, committed),
        Err(message) => jobs.note(env, out, id, Note::CheckpointRefused { attempt: attempt.number, message }),
    }
    out.enqueue(id);
}

/// Makes committed files the job's results, its checkpoint, or both.
fn accept(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    live: &mut LiveAttempt,
    id: &JobId,
    kind: CommitKind,
    committed: Committed,
) {
    if kind.is_last {
        jobs.edit(env, id).outputs = committed.results.map(Box::new);
    }
    let Some(save) = kind.save else { return };
    let is_on_success = matches!(save, SaveKind::OnSuccess(_));
    if is_on_success && !committed.has_checkpoint && !jobs[id].can_resume() {
        return;
    }
    let before = jobs[id].progress.stored_checkpoints();
    set_checkpoint(env, jobs.edit(env, id), committed.files, save);
    release_superseded(out, &jobs[id], before);
    let progress = jobs.edit(env, id);
    progress.asks_for_commits |= matches!(save, SaveKind::OnRequest(_));
    progress.has_saved_on_signal |= matches!(save, SaveKind::OnSignal(_)) && !live.has_ignored_signal();
    let attempt = progress.live().expect("only live attempts commit");
    live.on_checkpoint(kind, attempt.stop.is_some());
    if kind.serial.is_none() && !is_on_success {
        let note = Note::Saved { attempt: attempt.number, bytes: committed.files.bytes };
        jobs.note(env, out, id, note);
    }
}

/// Lets the stores delete those of the job's earlier checkpoints that it no longer needs.
pub fn release_superseded(out: &mut Outbox, job: &Job, before: Vec<(RegionName, FileSet)>) {
    let progress = &job.progress;
    let needed = match progress.ending {
        Some(_) => progress.checkpoint.iter().map(|last| (progress.holder.clone(), last.files)).collect(),
        None => progress.stored_checkpoints(),
    };
    for (store, files) in before.into_iter().filter(|stored| !needed.contains(stored)) {
        out.start(Task::Release(
            store,
            Released { files: vec![files], ..Released::nothing(job.owner.team.clone()) },
        ));
    }
}

fn set_checkpoint(env: &Env, progress: &mut Progress, files: FileSet, save: SaveKind) {
    let last_detected_bytes = progress.checkpoint.map_or(Some(0), |last| last.detected_bytes);
    let attempt = progress.live_mut().expect("only live attempts commit");
    let (saved_after, detected_bytes) = match save {
        SaveKind::OnRequest(after) | SaveKind::OnSignal(after) | SaveKind::OnSuccess(after) => {
            (Some(after), None)
        }
        SaveKind::Detected(Some(save)) => (Some(save.after), Some(save.bytes)),
        SaveKind::Detected(None) => (attempt.saved_after, last_detected_bytes),
    };
    if let Some((first, second)) =
        attempt.saved_after.zip(saved_after).filter(|(first, second)| first < second)
        && attempt.resumed_from.is_some()
        && attempt.stop.is_none()
        && !matches!(save, SaveKind::OnSuccess(_))
    {
        // The first save comes later than the interval by the time that loading took. A longer delay than the
        // interval itself means only that the job does not save regularly.
        let interval = second - first;
        let delay = (first - interval).at_least_zero();
        attempt.load_took.get_or_insert(if delay < interval { delay } else { Duration::ZERO });
    }
    let is_new_save = std::mem::replace(&mut attempt.saved_after, saved_after) != saved_after;
    let saving = if matches!(save, SaveKind::OnSignal(_)) { env.policy.jobs.save } else { Duration::ZERO };
    let worked = saved_after.unwrap_or_default() - saving - work::restore_time(&env.policy, attempt);
    let kept = attempt.kept_before() + worked.at_least_zero();
    let replaced =
        progress.checkpoint.replace(Checkpoint { files, kept, committed_at: env.now, detected_bytes });
    // A commit of the same save with longer logs must not displace the previous save, which is the fallback.
    if let Some(replaced) = replaced.filter(|replaced| is_new_save && replaced.files != files) {
        progress.previous_checkpoint = Some(replaced.into());
        progress.previous_in = None;
        progress.has_fallen_back = false;
    }
}
