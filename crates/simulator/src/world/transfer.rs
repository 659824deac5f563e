//! The progress of one copy between two regions' stores.

use sunward_domain::{Duration, Timestamp};
use sunward_scheduler::region::CopyFiles;

/// The longest time between two progress reports.
const REPORT_INTERVAL: Duration = Duration::minutes(1);

pub(super) struct Transfer {
    task: CopyFiles,
    /// The time that the whole copy takes while the link is up.
    total: Duration,
    /// The part of `total` that is done.
    done: Duration,
    last_progress_at: Timestamp,
}

impl Transfer {
    pub fn new(task: CopyFiles, total: Duration, now: Timestamp) -> Self {
        Self { task, total, done: Duration::ZERO, last_progress_at: now }
    }

    pub fn task(&self) -> &CopyFiles {
        &self.task
    }

    /// The time until the copy ends or next reports its progress.
    pub fn next_step(&self) -> Duration {
        (self.total - self.done).min(REPORT_INTERVAL)
    }

    pub fn complete_step(&mut self, now: Timestamp) {
        self.done += self.next_step();
        self.last_progress_at = now;
    }

    pub fn is_complete(&self) -> bool {
        self.done >= self.total
    }

    pub fn has_timed_out(&self, now: Timestamp) -> bool {
        now >= self.last_progress_at + self.task.timeout
    }

    pub fn bytes_copied(&self) -> u64 {
        (self.task.files.bytes as f64 * self.done.per(self.total)) as u64
    }
}
