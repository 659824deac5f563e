//! Save detection: decides from the changes to a job's files whether the job is between two saves. This
//! module does no I/O and has no clock.
//!
//! A file has *settled* when it is closed and has not changed for the *settle time*. A job that saves more
//! often than that is compared with its previous save instead: it must have rewritten the same files in the
//! same order, and then paused for half as long as its longest pause since that save. Both rules ignore logs.
//! `docs/guides/checkpoints.md` describes these rules for users, with the cases that they miss.
//!
//! [`activity`] records the changes, [`rules`] judges them, and [`SaveDetector`] numbers the resulting
//! states.

mod activity;
mod change;
mod history;
mod logs;
mod naming;
mod rules;
mod series;
mod settle_time;

use sunward_domain::Duration;
use sunward_protocol::agent::{Saves, Settled};

use self::activity::{Activity, Affected};
pub(crate) use self::change::{Change, ChangeKind};
use self::rules::Rules;
use self::series::Series;

/// How long the files may stay unsettled before the job's log gets a warning, in settle times.
const STALLED_AFTER: f64 = 60.0;
/// The interval between commits when only logs change, in settle times.
const LOG_COMMIT_INTERVAL: f64 = 12.0;

/// Detects the saves of one rank. All times are measured from the start of the attempt.
pub(crate) struct SaveDetector {
    activity: Activity,
    /// The number of writes of a file after which its period is trusted.
    trusted_after: u32,
    /// The time of the latest poll.
    now: Duration,
    /// When the files were last found settled, or last reported as stalled.
    settled_at: Duration,
    /// A counter of the changes that would invalidate a snapshot (a local copy of the files) that is being
    /// taken.
    version: u64,
    /// When `version` was last incremented.
    version_at: Duration,
    /// Whether a log has changed since `version_at`.
    have_logs_changed: bool,
    signalled_at: Option<Duration>,
}

impl SaveDetector {
    /// Creates a detector that trusts a file's period from its second write, or from its third in a gang. A
    /// gang's ranks compare their save periods, which each rank knows only from its second save.
    pub fn new(settle: Duration, is_gang: bool, first_version: u64) -> Self {
        Self {
            activity: Activity::new(settle),
            trusted_after: if is_gang { 3 } else { 2 },
            now: Duration::ZERO,
            settled_at: Duration::ZERO,
            version: first_version,
            version_at: Duration::ZERO,
            have_logs_changed: false,
            signalled_at: None,
        }
    }

    /// Records the `changes` up to `now`, which are sorted oldest first. `is_open` returns whether a process
    /// has a path open for writing.
    pub fn observe(&mut self, now: Duration, changes: &[Change], is_open: impl FnMut(&str) -> bool) {
        let previous_poll = std::mem::replace(&mut self.now, now);
        self.add(changes);
        self.activity.refresh(previous_poll, now, is_open);
    }

    /// Starts a new version if only logs have changed and they are due for a commit. Do not call this while a
    /// snapshot of the files is being taken, because a new version would invalidate it.
    pub fn count_logs(&mut self) {
        if self.have_logs_changed && self.now >= self.version_at + self.settle() * LOG_COMMIT_INTERVAL {
            self.next_version();
        }
    }

    /// Whether a file other than a log has changed recently, in which case the caller should poll often.
    pub fn is_busy(&self) -> bool {
        let changed_at = self.activity.history().last().map_or(Duration::ZERO, |last| last.at);
        self.now < changed_at + self.settle() * LOG_COMMIT_INTERVAL
    }

    /// Whether a running job's files are still changing, or have settled into a save.
    pub fn saves(&self) -> Saves {
        match self.rules().unsettled() {
            Some(_) => Saves::Changing,
            None => self.settled(),
        }
    }

    /// Returns the path of a file that has kept the job's files from settling for [`STALLED_AFTER`] settle
    /// times, and otherwise `None`. Returning a path restarts that timer, so each stall is reported once in
    /// each such period.
    pub fn stalled_by(&mut self) -> Option<String> {
        let path = self.rules().unsettled().map(|unsettled| unsettled.path());
        let is_stalled = self.now - self.settled_at >= self.settle() * STALLED_AFTER;
        if path.is_some() && !is_stalled {
            return None;
        }
        self.settled_at = self.now;
        path
    }

    /// Records that the job is being signalled. Call this directly after [`Self::observe`].
    pub fn note_signal(&mut self) {
        self.signalled_at = Some(self.now);
        self.activity.note_signal();
    }

    /// Whether the job has, since the signal, written a file at least half as large as its largest.
    pub fn has_saved_on_signal(&self) -> bool {
        let largest = self.activity.save_files().map(|series| series.latest.bytes).max().unwrap_or(0);
        self.written_since_signal().any(|series| series.latest.bytes >= largest / 2)
    }

    /// Records the last `changes` of a job that has ended, and returns the state in which it left its files.
    /// `has_exited` is false if a signal killed the job.
    pub fn finish(&mut self, now: Duration, changes: &[Change], has_exited: bool) -> Saves {
        let previous_poll = std::mem::replace(&mut self.now, now);
        self.add(changes);
        self.activity.note_end(previous_poll, now, has_exited);
        if self.have_logs_changed {
            self.next_version();
        }
        let rules = Rules { has_ended: true, ..self.rules() };
        match rules.truncated_by_signal().or_else(|| rules.unsettled()) {
            Some(unsettled) => Saves::Unfinished {
                path: unsettled.path(),
                is_partial: unsettled.is_partial && self.written_since_signal().next().is_none(),
            },
            None => self.settled(),
        }
    }

    fn add(&mut self, changes: &[Change]) {
        for change in changes {
            match self.activity.add(change) {
                Affected::Log => self.have_logs_changed = true,
                Affected::Save => self.next_version(),
            }
        }
    }

    fn next_version(&mut self) {
        self.version += 1;
        self.version_at = self.now;
        self.have_logs_changed = false;
    }

    fn settle(&self) -> Duration {
        self.activity.settle().base()
    }

    /// The rules for a job that is still running.
    fn rules(&self) -> Rules<'_> {
        Rules { activity: &self.activity, now: self.now, trusted_after: self.trusted_after, has_ended: false }
    }

    fn settled(&self) -> Saves {
        Saves::Settled(Settled { version: self.version, last: self.rules().last_save() })
    }

    /// The files that the job has written since the signal, except those that were already open at that time.
    fn written_since_signal(&self) -> impl Iterator<Item = &Series> {
        let is_since = |series: &&Series| self.signalled_at.is_some_and(|time| series.latest.ended >= time);
        self.activity.save_files().filter(is_since).filter(|series| !series.was_open_at_signal)
    }
}

#[cfg(test)]
mod tests;
