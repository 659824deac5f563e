//! When a rank tells its region that the job's files have settled.
//!
//! It keeps that to itself for a while after each commit, so that commits take a small share of the node's time
//! and of the store, however often the job saves.

use sunward_domain::{Duration, Timestamp};
use sunward_protocol::agent::{Saves, Settled};

/// The pause after a commit is this many times what the commit took.
const PAUSE_PER_COST: f64 = 20.0;
/// It is at least this share of the attempt's age, which bounds what a lost node costs to that share.
const PAUSE_PER_AGE: f64 = 0.05;
const SHORTEST_PAUSE: Duration = Duration::seconds(2);
/// Unless the commit's own cost makes it longer.
const LONGEST_PAUSE_FOR_AGE: Duration = Duration::minutes(5);
const PAUSE_PER_FAILURE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE_FOR_FAILURES: Duration = Duration::seconds(10);

pub(super) struct Autosave {
    /// As the driver last found them.
    pub saves: Saves,
    /// The version that was last put in a snapshot.
    taken: Option<u64>,
    /// Snapshots of no use since the last commit.
    failures: u32,
    paused_until: Timestamp,
}

impl Autosave {
    pub fn new(saves: Saves, now: Timestamp) -> Self {
        Self { saves, taken: Some(0), failures: 0, paused_until: now }
    }

    /// Notes that the files are being put in a snapshot, and returns them, if they are settled at `version`.
    pub fn take(&mut self, version: u64) -> Option<Settled> {
        self.saves
            .settled()
            .filter(|settled| settled.version == version)
            .inspect(|_| self.taken = Some(version))
    }

    /// After a snapshot that was of no use, and took `cost`. The next builds on it, so that one comes at once.
    pub fn pause_after_failure(&mut self, now: Timestamp, cost: Duration, longest: Duration) {
        let in_a_row = (PAUSE_PER_FAILURE * f64::from(self.failures)).min(LONGEST_PAUSE_FOR_FAILURES);
        let pause = if self.failures == 0 { Duration::ZERO } else { in_a_row.max(cost * PAUSE_PER_COST) };
        self.paused_until = now + pause.min(longest);
        self.failures += 1;
        self.taken = None;
    }

    /// After a snapshot and its upload, which took `cost`, of an attempt that has run for `age`.
    pub fn pause_after_commit(&mut self, now: Timestamp, cost: Duration, age: Duration, longest: Duration) {
        self.failures = 0;
        let for_age = (age * PAUSE_PER_AGE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE_FOR_AGE);
        self.paused_until = now + for_age.max(cost * PAUSE_PER_COST).min(longest);
    }

    /// What to tell the region, and when that may change by itself.
    pub fn report(&self, now: Timestamp, is_uploading: bool, is_urgent: bool) -> (Saves, Option<Timestamp>) {
        let is_new = self.saves.settled().is_some_and(|settled| Some(settled.version) != self.taken);
        if is_new && !is_urgent && (is_uploading || now < self.paused_until) {
            return (Saves::Changing, Some(self.paused_until).filter(|time| *time > now));
        }
        (self.saves.clone(), None)
    }
}
