//! The orders and facts with which a region and its nodes detect a job's saves.
//!
//! Each rank reports when its files have *settled*, which means that they have stopped changing. When every
//! rank's files have settled, the region orders a *round*: every rank takes a *snapshot*, which is a local
//! copy of its files. The region commits those snapshots as a checkpoint if no rank's files changed in
//! between.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use sunward_domain::Duration;

/// The order to watch an attempt's files for saves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Autosave {
    /// How long a file must stay unchanged to count as settled.
    pub settle: Duration,
    /// Whether the job is about to be signalled. If so, the node reports a save no matter how recent the last
    /// commit is.
    #[serde(rename = "is_urgent")]
    pub is_stop_imminent: bool,
    /// The round of snapshots that the region wants, if any.
    pub round: Option<Round>,
}

/// An order for every rank to take one snapshot of its files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub serial: u32,
    /// The version of the files that each rank should snapshot, in rank order.
    pub versions: Arc<[u64]>,
}

impl Round {
    /// A checksum of the versions. It distinguishes two rounds with the same `serial` number, which a region
    /// can issue if it restarts between them.
    pub fn stamp(&self) -> u64 {
        self.versions.iter().fold(0, |sum, version| sum.wrapping_add(*version))
    }
}

/// The state of one rank's watched files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Saves {
    /// The files are still changing, so there is no save to snapshot yet.
    Changing,
    Settled(Settled),
    /// The job ended before the file at `path` had settled. `is_partial` means that it was in the middle of a
    /// save.
    Unfinished {
        path: String,
        is_partial: bool,
    },
}

/// A rank's files at a time when they have stopped changing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Settled {
    /// A counter that increases with each change to the files. It is 0 while they are as the attempt found
    /// them.
    pub version: u64,
    /// The latest save, or `None` if only log files have changed.
    pub last: Option<Save>,
}

/// A rank's latest save, described by its largest file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Save {
    /// How long the attempt had run when the file was written.
    pub after: Duration,
    pub bytes: u64,
    /// How many times the attempt has written the file.
    pub count: u32,
    /// The time between the last two of those writes.
    pub period: Option<Duration>,
    /// Whether the save is so recent that another rank may still be about to write its part of it.
    pub is_recent: bool,
}

/// The details of a checkpoint part that was taken in a [`Round`], rather than at the job's request.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Detected {
    /// The round's [`Round::stamp`].
    pub stamp: u64,
    pub last: Option<Save>,
}

impl Saves {
    pub fn settled(&self) -> Option<Settled> {
        if let Self::Settled(settled) = self { Some(*settled) } else { None }
    }
}
