//! The write history of one file, or of the files that share a pattern across successive saves.

use sunward_domain::Duration;

use super::change::{Change, ChangeKind};
use super::naming;

/// The number of bytes that a file may lose between saves without counting as shrunk, if that is more than a
/// tenth of its size.
const SMALL_CHANGE_BYTES: u64 = 64;

/// The last two writes of the files that share one pattern.
pub(super) struct Series {
    /// The path of the latest write.
    pub path: String,
    /// The position of this series among all series, in order of first write. Later saves are expected to
    /// write their files in the same order.
    pub order: usize,
    /// The number of writes so far.
    pub count: u32,
    pub latest: Write,
    pub previous: Option<Write>,
    pub is_text: bool,
    pub is_open: bool,
    /// Whether the latest write was in progress when the job was signalled.
    pub was_open_at_signal: bool,
    /// Whether the file behaves as a log, in which case appends to it are not part of any save.
    pub is_log: bool,
    pub removed_at: Option<Duration>,
}

/// One write of a file, from its creation or replacement to its last append.
#[derive(Clone, Copy)]
pub(super) struct Write {
    pub began: Duration,
    pub ended: Duration,
    pub bytes: u64,
    /// The time from this write until the job's next change to a file.
    pub pause_after: Duration,
}

impl Write {
    fn of(change: &Change) -> Self {
        Self { began: change.at, ended: change.at, bytes: change.bytes, pause_after: Duration::ZERO }
    }

    pub fn duration(self) -> Duration {
        self.ended - self.began
    }
}

impl Series {
    pub fn begin(change: &Change, order: usize) -> Self {
        Self {
            path: change.path.clone(),
            order,
            count: 1,
            latest: Write::of(change),
            previous: None,
            is_text: is_text(change),
            is_open: false,
            was_open_at_signal: false,
            is_log: false,
            removed_at: None,
        }
    }

    pub fn write_again(&mut self, change: &Change) {
        *self =
            Self { count: self.count + 1, previous: Some(self.latest), ..Self::begin(change, self.order) };
    }

    pub fn grow(&mut self, change: &Change) {
        self.latest.ended = self.latest.ended.max(change.at);
        self.latest.bytes = change.bytes;
        self.is_text = is_text(change);
    }

    /// Whether the file may be part of a save: it exists, and is not a log.
    pub fn is_save_file(&self) -> bool {
        !self.is_log && self.removed_at.is_none()
    }

    pub fn is_appended_to_by(&self, change: &Change) -> bool {
        change.kind == ChangeKind::Grown && self.path == change.path
    }

    /// Whether the file was removed and no replacement is expected. A replacement is expected until the file
    /// has been absent for as long as it existed, up to `settle`. None is expected for a temporary file.
    pub fn is_permanently_removed(&self, now: Duration, settle: Duration) -> bool {
        self.removed_at.is_some_and(|removed_at| {
            naming::is_temporary(&self.path)
                || now - removed_at >= (removed_at - self.latest.began).min(settle)
        })
    }

    /// The time between the ends of the last two writes.
    pub fn period(&self) -> Option<Duration> {
        self.previous.map(|previous| self.latest.ended - previous.ended)
    }

    pub fn is_smaller(&self) -> bool {
        self.previous.is_some_and(|previous| self.latest.bytes < previous.bytes)
    }

    /// Whether the file is much smaller than after its previous write, which suggests that it is unfinished.
    pub fn has_shrunk(&self) -> bool {
        let least =
            |previous: Write| previous.bytes.saturating_sub(SMALL_CHANGE_BYTES.max(previous.bytes / 10));
        let is_emptied = |previous: Write| self.latest.bytes == 0 && previous.bytes > 0;
        self.previous.is_some_and(|previous| self.latest.bytes < least(previous) || is_emptied(previous))
    }
}

fn is_text(change: &Change) -> bool {
    if change.bytes == 0 { naming::is_text(&change.path) } else { change.is_text }
}
