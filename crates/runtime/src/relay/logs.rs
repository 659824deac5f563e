//! The values that the calls about job logs carry.

use serde::{Deserialize, Serialize};
use sunward_domain::{AttemptId, TeamName, Timestamp};
use sunward_protocol::api::Base64;

/// Identifies the logs of one attempt in a region's store.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct LogId {
    pub team: TeamName,
    pub attempt: AttemptId,
}

/// When the region must write a log's last page to its store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Writing {
    /// Before it replies.
    #[default]
    Now,
    /// When it chooses. The node still has the page, and will ask for it to be written when the rank ends.
    MayWait,
}

/// The result of one read: the next part of each rank's log.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LogRead {
    #[serde(rename = "texts")]
    pub pieces: Vec<LogPiece>,
    /// The byte offset at which the next read of each rank starts.
    pub offsets: Vec<u64>,
    /// True if some rank has stored output beyond its offset.
    pub more: bool,
    /// True if the store has no output of an attempt that has ended, and is newer than that attempt.
    #[serde(default)]
    pub may_be_lost: bool,
}

/// A stretch of one rank's output: the rank, the output as text, and any detail. Its JSON form is an array.
#[derive(Serialize, Deserialize)]
pub(crate) struct LogPiece(
    pub u16,
    pub String,
    #[serde(default, skip_serializing_if = "Option::is_none")] pub Option<PieceDetail>,
);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PieceDetail {
    /// The exact output, if it is not valid UTF-8.
    pub bytes: Option<Base64>,
    /// The second in which the output was written, if the reader asked for timestamps.
    pub at: Option<Timestamp>,
}

impl LogPiece {
    pub fn new(rank: u16, output: &[u8], at: Option<Timestamp>) -> Self {
        let text = String::from_utf8_lossy(output).into_owned();
        let bytes = (text.as_bytes() != output).then(|| Base64(output.into()));
        let has_detail = bytes.is_some() || at.is_some();
        Self(rank, text, has_detail.then_some(PieceDetail { bytes, at }))
    }
}

/// The position of the last lines of an attempt's logs.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LogTail {
    /// The byte offset at which the last lines of each rank begin.
    pub offsets: Vec<u64>,
    /// The largest number of lines that any rank has after its offset.
    /// The number is less than the one requested if every rank's log is shorter than that.
    pub lines: u32,
}
