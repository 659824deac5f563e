//! The settle time, which grows with the size of the save that is being written.

use sunward_domain::Duration;

use super::change::Change;

/// The size of save that adds one second to the settle time. A large save has long pauses, in which the job
/// gathers the next part of its state.
const BYTES_PER_EXTRA_SECOND: u64 = 100_000_000;
const MAX_EXTRA_TIME: Duration = Duration::minutes(2);
/// The smallest file that counts towards the size of a save.
const LARGE_FILE_BYTES: u64 = 1 << 20;

/// The time for which a file must stay unchanged in order to settle.
pub(super) struct SettleTime {
    base: Duration,
    /// The bytes written to large files since the last pause that lasted a whole settle time.
    burst_bytes: u64,
    /// When a large file was last written.
    written_at: Duration,
}

impl SettleTime {
    pub fn new(base: Duration) -> Self {
        Self { base, burst_bytes: 0, written_at: Duration::ZERO }
    }

    /// The job's `settle` setting.
    pub fn base(&self) -> Duration {
        self.base
    }

    /// The base time, plus the extra time for the size of the latest save.
    pub fn current(&self) -> Duration {
        let extra = Duration::seconds((self.burst_bytes / BYTES_PER_EXTRA_SECOND) as i64);
        self.base + extra.min(MAX_EXTRA_TIME)
    }

    /// Counts a write towards the size of the save. For an append, `grown_from` is the file's earlier size.
    pub fn record(&mut self, change: &Change, grown_from: Option<u64>) {
        if change.bytes < LARGE_FILE_BYTES {
            return;
        }
        if change.at - self.written_at >= self.current() {
            self.burst_bytes = 0;
        }
        self.burst_bytes += change.bytes.saturating_sub(grown_from.unwrap_or(0));
        self.written_at = change.at;
    }
}
