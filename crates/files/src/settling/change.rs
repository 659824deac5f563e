//! The input of save detection: one observed change to one file.

use sunward_domain::Duration;

#[derive(Debug, Clone)]
pub(crate) struct Change {
    pub path: String,
    /// When the change happened, measured from the start of the attempt.
    pub at: Duration,
    pub kind: ChangeKind,
    /// The size of the file after the change.
    pub bytes: u64,
    pub is_text: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ChangeKind {
    NewFolder,
    /// The file was created, or its content was replaced.
    Written,
    /// The file was appended to.
    Grown,
    Removed,
}
