//! How long a provider's on-demand nodes have been unavailable, which deadlines must allow for.

use sunward_domain::{Duration, Timestamp};

use crate::tuning;

#[derive(Default)]
pub struct Outages {
    longest: Duration,
    /// When there was last an outage of any length.
    seen_at: Timestamp,
}

impl Outages {
    /// Records an outage that has lasted `length` so far.
    pub fn record(&mut self, now: Timestamp, length: Duration) {
        *self = Self { longest: self.allowance(now).max(length.min(tuning::LONGEST_OUTAGE)), seen_at: now };
    }

    /// The time by which a job should ask for its nodes earlier than it needs them.
    pub fn allowance(&self, now: Timestamp) -> Duration {
        if now - self.seen_at < tuning::OUTAGE_MEMORY { self.longest } else { Duration::ZERO }
    }
}
