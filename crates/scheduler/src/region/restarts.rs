//! What an attempt's end costs the job: the work that it does again, a retry, or its newest checkpoint.

use sunward_domain::reason::{Crashes, Stop};
use sunward_domain::{Attempt, Duration, Job, Outcome, Progress, Timestamp};

/// An attempt that ends by itself within this time has crashed.
const STEADY_RUN: Duration = Duration::minutes(1);
const LONGEST_RESTART_PAUSE: Duration = Duration::minutes(5);
/// A resume that fails within this time, before it has saved, may have failed because of its checkpoint.
/// A large model takes minutes to load.
const TRIAL: Duration = Duration::minutes(5);
/// How much work a move that nobody has asked for may cost a job that does not save on the signal.
const TOLERABLE_LOSS: Duration = Duration::minutes(5);

/// If the attempt has yet to show that the noticed save which it resumed from is sound: the size of that save's
/// largest file.
pub(super) fn save_on_trial(attempt: &Attempt, now: Timestamp) -> Option<u64> {
    let is_young = attempt.running_since.is_none_or(|since| now < since + TRIAL);
    attempt.resumed_from?.noticed_bytes.filter(|_| is_young && attempt.saved_after.is_none())
}

/// When the live attempt made its last committed save, or else when it was placed.
pub(super) fn last_saved_at(attempt: &Attempt) -> Timestamp {
    attempt.running_since.zip(attempt.saved_after).map_or(attempt.placed_at, |(since, after)| since + after)
}

/// Whether there is reason to expect that to stop the job now would keep nearly all its work.
pub(super) fn can_stop_without_loss(job: &Job, now: Timestamp) -> bool {
    let has_just_saved =
        |attempt: &Attempt| attempt.saved_after.is_some() && now - last_saved_at(attempt) <= TOLERABLE_LOSS;
    match job.is_watched() {
        true => job.saves_on_signal() || job.progress.live().is_some_and(has_just_saved),
        false => job.can_resume(),
    }
}

/// What becomes of a job whose last attempt has failed.
#[derive(PartialEq)]
pub(super) enum AfterFailure {
    /// It runs again from the checkpoint before, which spends no retry.
    FallsBack,
    Retries,
    Fails,
}

pub(super) fn after_failure(progress: &mut Progress, retries: u16, now: Timestamp) -> AfterFailure {
    let attempt = progress.attempts.last().expect("it has just failed");
    let is_damaged = matches!(attempt.stop, Some(Stop::Unprepared { damaged_checkpoint: true, .. }));
    let has_failed_at_once =
        matches!(attempt.stop, Some(Stop::RankFailed { .. })) && save_on_trial(attempt, now).is_some();
    if progress.has_fallen_back && attempt.saved_after.is_none() {
        // The older checkpoint has done no better, so the newer was not to blame.
        progress.has_fallen_back = false;
        progress.fall_back();
        progress.previous_checkpoint = None;
    } else if (is_damaged || has_failed_at_once) && progress.fall_back() {
        progress.has_fallen_back = has_failed_at_once;
        progress.previous_checkpoint.take_if(|_| is_damaged);
        return AfterFailure::FallsBack;
    }
    progress.failures += 1;
    if progress.failures <= retries { AfterFailure::Retries } else { AfterFailure::Fails }
}

/// Puts off a service's next start. One that keeps crashing waits twice as long each time.
pub(super) fn restart_later(progress: &mut Progress, ran: Duration, now: Timestamp) {
    progress.failures = if ran < STEADY_RUN { progress.failures.saturating_add(1) } else { 0 };
    let pause = Duration::seconds(1) * (2_f64.powi(progress.failures.min(16).into()) - 1.0);
    progress.not_before = Some(now + pause.min(LONGEST_RESTART_PAUSE));
}

/// The crashes that the job's latest attempts have ended in, unless the live one has outlasted them.
pub(super) fn crashes(progress: &Progress, now: Timestamp) -> Option<Crashes> {
    let is_brief = |attempt: &&Attempt| attempt.ended_at.unwrap_or(now) - attempt.placed_at < STEADY_RUN;
    let ended =
        progress.attempts.iter().rev().take_while(is_brief).skip_while(|attempt| attempt.outcome.is_none());
    let mut crashed =
        ended.take_while(|attempt| matches!(attempt.outcome, Some(Outcome::Failed | Outcome::Succeeded)));
    let last = crashed.next()?.stop.as_ref().map_or_else(|| "exited with code 0".into(), Stop::to_string);
    Some(Crashes { count: 1 + crashed.count(), last })
}
