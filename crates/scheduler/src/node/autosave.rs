//! The rate limit on committing automatically detected saves.
//!
//! The region orders a snapshot (a local copy of the job's files) when every rank reports that the job's
//! files have settled. After each commit, a rank pauses those reports. Commits then take only a small share
//! of the node's time and of the store, however often the job saves.

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::{Saves, Settled};

/// The pause after a snapshot, as a multiple of the time that the snapshot and any upload took. It limits
/// commits to about 5% of the time.
const PAUSE_PER_COST: f64 = 20.0;
/// The pause after a commit, as a fraction of the time for which the attempt has run. A save that is made
/// during a pause is lost if the node fails, so this part of the pause puts at most 5% of the attempt's work
/// at risk.
const PAUSE_PER_RUN_TIME: f64 = 0.05;
/// The lower limit on the pause that `PAUSE_PER_RUN_TIME` gives.
const MIN_RUN_TIME_PAUSE: Duration = Duration::seconds(2);
/// The upper limit on the pause that `PAUSE_PER_RUN_TIME` gives. A slow commit can still cause a longer
/// pause.
const MAX_RUN_TIME_PAUSE: Duration = Duration::minutes(5);
/// The back-off that each consecutive failed snapshot adds, up to `MAX_FAILURE_BACKOFF`.
const BACKOFF_PER_FAILURE: Duration = Duration::from_millis(50);
const MAX_FAILURE_BACKOFF: Duration = Duration::seconds(10);

pub(super) struct Autosave {
    /// The state of the job's files, as the driver last reported it.
    saves: Saves,
    /// The version of the files in the latest snapshot, or 0 before the first. `None` if that snapshot
    /// failed.
    snapshot_version: Option<u64>,
    /// The number of snapshots that have failed since the last commit.
    failures: u32,
    paused_until: Timestamp,
}

impl Autosave {
    pub fn new(saves: Saves, now: Timestamp) -> Self {
        Self { saves, snapshot_version: Some(0), failures: 0, paused_until: now }
    }

    pub fn set_saves(&mut self, saves: Saves) {
        self.saves = saves;
    }

    /// Records that a snapshot of `version` begins, and returns the state of the files. Returns `None` if the
    /// files are no longer settled at that version.
    pub fn begin_snapshot(&mut self, version: u64) -> Option<Settled> {
        let settled = self.saves.settled().filter(|settled| settled.version == version)?;
        self.snapshot_version = Some(version);
        Some(settled)
    }

    /// Pauses for at most `max_pause` after a snapshot or upload that took `cost` and failed.
    ///
    /// The first failure causes no pause. The driver keeps a spoiled snapshot as a draft, and the next
    /// snapshot reads only the files that have changed since, so an immediate retry is cheap.
    pub fn pause_after_failure(&mut self, now: Timestamp, cost: Duration, max_pause: Duration) {
        let backoff = (BACKOFF_PER_FAILURE * f64::from(self.failures)).min(MAX_FAILURE_BACKOFF);
        let pause = if self.failures == 0 { Duration::ZERO } else { backoff.max(cost * PAUSE_PER_COST) };
        self.paused_until = now + pause.min(max_pause);
        self.failures += 1;
        self.snapshot_version = None;
    }

    /// Pauses for at most `max_pause` after a snapshot and its upload, which together took `cost`. The
    /// attempt has run for `run_time`.
    pub fn pause_after_commit(
        &mut self,
        now: Timestamp,
        cost: Duration,
        run_time: Duration,
        max_pause: Duration,
    ) {
        self.failures = 0;
        let run_time_pause = (run_time * PAUSE_PER_RUN_TIME).clamp(MIN_RUN_TIME_PAUSE, MAX_RUN_TIME_PAUSE);
        self.paused_until = now + run_time_pause.max(cost * PAUSE_PER_COST).min(max_pause);
    }

    /// The state of the files to report to the region, and the end of the pause if that will change the
    /// report, or else `None`.
    ///
    /// A new save is reported as still changing during a pause, and while a snapshot or upload is in progress
    /// (`is_busy`). `is_stop_imminent` overrides both, because the job is about to be stopped.
    pub fn report(
        &self,
        now: Timestamp,
        is_busy: bool,
        is_stop_imminent: bool,
    ) -> (Saves, Option<Timestamp>) {
        let is_new_save =
            self.saves.settled().is_some_and(|settled| Some(settled.version) != self.snapshot_version);
        let is_paused = now < self.paused_until;
        if is_new_save && !is_stop_imminent && (is_busy || is_paused) {
            return (Saves::Changing, is_paused.then_some(self.paused_until));
        }
        (self.saves.clone(), None)
    }
}
