//! The writes to one file, or to the files that stand for it in one save after another.

use sunward_domain::Duration;

use super::{Change, naming};

/// A file that is smaller than last time by more than a tenth, and by more than this, is taken for unfinished.
const SMALL_CHANGE_BYTES: u64 = 64;

pub(super) struct Series {
    /// Of the latest write.
    pub path: String,
    /// How many series were begun before it. Saves write their files in this order.
    pub order: usize,
    pub count: u32,
    pub latest: Write,
    pub previous: Option<Write>,
    pub is_text: bool,
    pub is_open: bool,
    /// The latest write was under way when the job was signalled.
    pub was_open_at_signal: bool,
    /// Its growth is no part of any save.
    pub is_log: bool,
    pub removed_at: Option<Duration>,
}

/// From a file's creation or replacement, through all that is added to it.
#[derive(Clone, Copy)]
pub(super) struct Write {
    pub began: Duration,
    pub ended: Duration,
    pub bytes: u64,
    /// How long it was until the job changed another file.
    pub pause_after: Duration,
}

impl Write {
    fn of(change: &Change) -> Self {
        Self { began: change.at, ended: change.at, bytes: change.bytes, pause_after: Duration::ZERO }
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

    pub fn period(&self) -> Option<Duration> {
        self.previous.map(|previous| self.latest.ended - previous.ended)
    }

    pub fn is_smaller(&self) -> bool {
        self.previous.is_some_and(|previous| self.latest.bytes < previous.bytes)
    }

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
