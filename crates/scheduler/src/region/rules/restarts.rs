//! What happens to a job after an attempt ends: it finishes, retries, falls back to an older checkpoint, or
//! requeues.

use sunward_domain::reason::{Crashes, Stop};
use sunward_domain::{Attempt, Duration, JobSpec, JobState, Outcome, Progress, Timestamp};

use crate::region::state::save_on_trial;

/// An attempt that exits within this time has crashed.
const STEADY_RUN: Duration = Duration::minutes(1);
const LONGEST_RESTART_PAUSE: Duration = Duration::minutes(5);
/// The attempts after which a job fails. It ends a job that takes its node down every time.
const MAX_ATTEMPTS: u32 = 1000;
/// The attempts in a row that may start and then fail for a fault of their node. It ends a job that fills the
/// disk of every node with files that cannot be traced to it.
const MAX_NODE_FAULTS: usize = 5;
/// The GPU-hours within which a job is unlikely to meet a faulty GPU by chance. At one fault in 50,000 GPU-hours, the
/// chance is 1%.
const FAULT_FREE_GPU_HOURS: f64 = 500.0;

#[derive(Debug, PartialEq)]
pub enum AfterAttempt {
    RunsAgain,
    /// The job runs again from its previous checkpoint, which uses up no retry.
    FallsBack,
    Ends {
        state: JobState,
        reason: String,
    },
}

/// Decides what follows the attempt that has just ended, and updates the job's counts and checkpoints to
/// match.
pub fn after_attempt(
    progress: &mut Progress,
    is_service: bool,
    spec: &JobSpec,
    now: Timestamp,
) -> AfterAttempt {
    let attempt = progress.attempts.last().expect("an attempt has just ended");
    let why_stopped = attempt.stop.as_ref().map(Stop::to_string).unwrap_or_default();
    let (state, reason) = match attempt.outcome.expect("an attempt has just ended") {
        Outcome::Lost if has_caused_quarantine(&progress.attempts, spec, now) => {
            let why =
                format!("{why_stopped}; the job has had a GPU quarantined before, so it is the likely cause");
            return after_failure(progress, spec.retries, why, now);
        }
        Outcome::Succeeded | Outcome::Failed | Outcome::Lost if is_service => {
            delay_restart(progress, now - attempt.placed_at, now);
            return AfterAttempt::RunsAgain;
        }
        Outcome::Succeeded => (JobState::Succeeded, "exited with code 0".into()),
        Outcome::Cancelled => (JobState::Cancelled, "cancelled while running".into()),
        Outcome::TimedOut => (JobState::Failed, why_stopped),
        Outcome::Failed => return after_failure(progress, spec.retries, why_stopped, now),
        _ if attempt.number >= MAX_ATTEMPTS && !is_service => {
            (JobState::Failed, format!("gave up after {} attempts; the last {why_stopped}", attempt.number))
        }
        Outcome::Lost if node_faults_in_a_row(progress) >= MAX_NODE_FAULTS => (
            JobState::Failed,
            format!(
                "gave up after {MAX_NODE_FAULTS} attempts in a row met a fault of their node; {why_stopped}"
            ),
        ),
        _ => return AfterAttempt::RunsAgain,
    };
    AfterAttempt::Ends { state, reason }
}

/// Whether the last of `attempts` ended in the job's second quarantine, or a later one, too soon for that to be
/// chance. Without a limit, such a job would take one GPU after another out of service.
fn has_caused_quarantine(attempts: &[Attempt], spec: &JobSpec, now: Timestamp) -> bool {
    let met_quarantine =
        |attempt: &Attempt| matches!(attempt.stop, Some(Stop::GpuFault { is_quarantine: true, .. }));
    let Some((last, earlier)) = attempts.split_last() else { return false };
    let gpus = spec.gpus.amount.as_f64() * f64::from(last.nodes);
    met_quarantine(last)
        && earlier.iter().any(met_quarantine)
        && gpus * (now - last.placed_at).per(Duration::hours(1)) < FAULT_FREE_GPU_HOURS
}

/// The number of the latest attempts that failed for a fault of their node without having saved. An attempt that
/// never started is passed over, since it cannot have caused the fault.
fn node_faults_in_a_row(progress: &Progress) -> usize {
    let started = progress.attempts.iter().rev().filter(|attempt| attempt.running_since.is_some());
    let met_a_fault = |attempt: &&Attempt| {
        attempt.saved_after.is_none() && matches!(attempt.stop, Some(Stop::NodeLost { fault: Some(_), .. }))
    };
    started.take_while(met_a_fault).count()
}

fn after_failure(progress: &mut Progress, retries: u16, why_stopped: String, now: Timestamp) -> AfterAttempt {
    let attempt = progress.attempts.last().expect("an attempt has just failed");
    let is_damaged = matches!(attempt.stop, Some(Stop::Unprepared { damaged_checkpoint: true, .. }));
    let has_failed_on_resume =
        matches!(attempt.stop, Some(Stop::RankFailed { .. })) && save_on_trial(attempt, now).is_some();
    if progress.has_fallen_back && attempt.saved_after.is_none() {
        // The older checkpoint did no better, so the newer one was not the cause. The job returns to the
        // newer.
        progress.has_fallen_back = false;
        progress.fall_back();
        progress.previous_checkpoint = None;
    } else if (is_damaged || has_failed_on_resume) && progress.fall_back() {
        progress.has_fallen_back = has_failed_on_resume;
        if is_damaged {
            progress.previous_checkpoint = None;
        }
        return AfterAttempt::FallsBack;
    } else if is_damaged && may_use_second_copy(progress) {
        progress.checkpoint = None;
        progress.is_recovering_checkpoint = true;
        return AfterAttempt::FallsBack;
    }
    progress.failures += 1;
    if progress.failures <= retries {
        return AfterAttempt::RunsAgain;
    }
    let crash_loop = crashes(progress, now).filter(|crashes| crashes.count > 2);
    AfterAttempt::Ends {
        state: JobState::Failed,
        reason: crash_loop.map_or(why_stopped, |crashes| crashes.to_string()),
    }
}

/// Whether a job whose checkpoints here are damaged or lost has a copy elsewhere that it has not tried.
fn may_use_second_copy(progress: &Progress) -> bool {
    let is_damaged =
        |attempt: &&Attempt| matches!(attempt.stop, Some(Stop::Unprepared { damaged_checkpoint: true, .. }));
    let mut tried =
        progress.attempts.iter().rev().take_while(is_damaged).filter_map(|attempt| attempt.resumed_from);
    progress
        .left_behind
        .last()
        .is_some_and(|(_, copy)| tried.all(|checkpoint| checkpoint.files != copy.files))
}

/// Delays a service's next start by 2ⁿ − 1 seconds after n crashes in a row, up to [`LONGEST_RESTART_PAUSE`].
fn delay_restart(progress: &mut Progress, ran: Duration, now: Timestamp) {
    progress.failures = if ran < STEADY_RUN { progress.failures.saturating_add(1) } else { 0 };
    let pause = Duration::seconds(1) * (2_f64.powi(progress.failures.min(16).into()) - 1.0);
    progress.not_before = Some(now + pause.min(LONGEST_RESTART_PAUSE));
}

/// The job's latest run of crashes. `None` if its last attempt did not crash, or its live attempt runs
/// steadily.
pub fn crashes(progress: &Progress, now: Timestamp) -> Option<Crashes> {
    let is_brief = |attempt: &&Attempt| attempt.ended_at.unwrap_or(now) - attempt.placed_at < STEADY_RUN;
    let ended =
        progress.attempts.iter().rev().take_while(is_brief).skip_while(|attempt| attempt.outcome.is_none());
    let mut crashed =
        ended.take_while(|attempt| matches!(attempt.outcome, Some(Outcome::Failed | Outcome::Succeeded)));
    let last = crashed.next()?.stop.as_ref().map_or_else(|| "exited with code 0".into(), Stop::to_string);
    Some(Crashes { count: 1 + crashed.count(), last })
}
