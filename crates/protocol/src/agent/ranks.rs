//! What a node reports about each rank that it has been ordered to run.

use serde::{Deserialize, Serialize};
use sunward_domain::{AttemptId, Bytes, Duration, FileSet, Timestamp, is_default};

use super::{Detected, Saves};

/// The state of one rank of an attempt. The node keeps reporting it until the rank's order is withdrawn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub attempt: AttemptId,
    pub rank: u16,
    pub started: bool,
    /// The rank's image by its digest, or `None` if it has no image that came from a registry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<Box<str>>,
    /// The number of the rank's latest request for a permit, if the job is exclusive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wants_permit: u64,
    /// The number of the latest snapshot (a local copy of a save) that the job has requested on this node, or
    /// 0 if it has requested none.
    pub asked: u32,
    /// The number of the latest snapshot that the node has finished with, whether it was taken intact, failed
    /// or was skipped.
    pub taken: u32,
    /// The number of the latest snapshot (a local copy of a save) that was taken intact. It is lowered if the
    /// upload fails, so that the region orders another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub whole: u32,
    /// The state of the rank's files, or `None` if they are not watched.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saves: Option<Saves>,
    /// Whether the rank's files are watched and it wrote no save between the stop signal and its exit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ignored_signal: bool,
    /// The latest snapshot that has been completely uploaded to the region's store, or `None` before the
    /// first.
    pub part: Option<Part>,
    pub exit: Option<Exit>,
    /// What was wrong with the node when the rank failed. If it is set, the failure is not the job's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_fault: Option<String>,
    /// Why the region's store is refusing the rank's files or log. The node keeps trying.
    #[serde(default, skip_serializing_if = "is_default")]
    pub store_refusal: Option<String>,
    /// Whether the rank's processes have ended, and its log and `final_files` are in the region's store.
    pub collected: bool,
    /// The rank's results, and also its checkpoint folder if that contains a save. `None` if there are no
    /// files.
    #[serde(rename = "leftovers")]
    pub final_files: Option<FileSet>,
    /// Whether `final_files` contains the whole checkpoint folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_checkpoint_folder: bool,
    /// A message about the files that could not be stored, and why.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unstored: Option<String>,
    /// The rank's folder, if the node is keeping it because files could not be stored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kept: Option<Box<KeptFolder>>,
}

/// Where and until when a node keeps files that could not be stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeptFolder {
    pub path: String,
    pub until: Timestamp,
}

impl RankStatus {
    pub(super) const SIZE_BOUND: usize = 8192;

    pub fn new(attempt: AttemptId, rank: u16) -> Self {
        Self {
            attempt,
            rank,
            started: false,
            image: None,
            wants_permit: 0,
            asked: 0,
            taken: 0,
            whole: 0,
            saves: None,
            ignored_signal: false,
            part: None,
            exit: None,
            node_fault: None,
            store_refusal: None,
            collected: false,
            final_files: None,
            has_checkpoint_folder: false,
            unstored: None,
            kept: None,
        }
    }
}

/// One rank's part of a checkpoint.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub serial: u32,
    pub files: FileSet,
    /// How long the rank had run, by its node's clock.
    pub elapsed: Duration,
    /// The details of a detected save, or `None` if the job requested the checkpoint.
    #[serde(rename = "noticed", default, skip_serializing_if = "is_default")]
    pub detected: Option<Detected>,
}

/// How a rank ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    /// The rank exited before Sunward sent it any signal.
    Finished {
        code: i32,
        /// Whether a signal killed the process. If so, `code` is 128 plus the signal's number.
        #[serde(default, skip_serializing_if = "is_default")]
        by_signal: bool,
        /// Whether the rank failed after the kernel had killed one of its processes for lack of memory.
        #[serde(default, skip_serializing_if = "is_default")]
        out_of_memory: bool,
    },
    /// The rank exited after the stop signal. `saved` means that every process exited cleanly within the
    /// grace period.
    Stopped { code: i32, saved: bool, elapsed: Duration },
    /// The rank was ordered to stop before it had started.
    NeverStarted,
    /// The node could not prepare the rank to start. `damaged_checkpoint` means that the checkpoint was the
    /// cause.
    Unprepared { message: String, damaged_checkpoint: bool },
    /// The node killed the rank because it had filled the disk, of which it used `bytes`.
    FilledDisk { bytes: Bytes },
    /// The rank's supervisor process disappeared without recording a result.
    Vanished,
}

impl Exit {
    pub const SUCCESS: Self = Self::with_code(0);

    /// A normal exit of the program with this code.
    pub const fn with_code(code: i32) -> Self {
        Self::Finished { code, by_signal: false, out_of_memory: false }
    }

    /// Whether the rank ended badly without being told to stop.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Finished { code, .. } => *code != 0,
            Self::Unprepared { .. } | Self::FilledDisk { .. } | Self::Vanished => true,
            Self::Stopped { .. } | Self::NeverStarted => false,
        }
    }
}
