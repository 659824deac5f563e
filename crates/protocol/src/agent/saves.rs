//! What a region and its nodes say about the saves that a job makes by itself.
//!
//! Each rank reports when its files have settled. When all have, the region orders a round of snapshots, and
//! commits it if no rank's files have changed in between.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use sunward_domain::Duration;

/// The order to watch an attempt's files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Autosave {
    /// How long a file must be left alone to have settled.
    pub settle: Duration,
    /// The job is about to be signalled, so a save is to be reported however recent the last commit is.
    pub is_urgent: bool,
    pub round: Option<Round>,
}

/// One snapshot on every rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub serial: u32,
    /// By rank, the version of its files that is to be taken.
    pub versions: Arc<[u64]>,
}

impl Round {
    /// Tells it from another round that was given the same serial by a region that has restarted since.
    pub fn stamp(&self) -> u64 {
        self.versions.iter().fold(0, |sum, version| sum.wrapping_add(*version))
    }
}

/// How one rank's files stand.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Saves {
    /// There is nothing to take now.
    Changing,
    Settled(Settled),
    /// The job ended before the file at `path` had settled. With `is_partial`, it was in the middle of a save.
    Unfinished {
        path: String,
        is_partial: bool,
    },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Settled {
    /// Rises with each change to the files. It is 0 while they are as the attempt found them.
    pub version: u64,
    /// `None` if only logs have changed.
    pub last: Option<Save>,
}

/// A rank's latest save, as told by its largest file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Save {
    /// How long the attempt had run when it was written.
    pub after: Duration,
    pub bytes: u64,
    /// How often the attempt has written that file.
    pub count: u32,
    /// The time between the last two of those writes.
    pub period: Option<Duration>,
    /// Another rank may still be about to write its part of the same save.
    pub is_recent: bool,
}

/// What a part of a checkpoint holds, if it was taken in a round.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Noticed {
    /// The round's [`Round::stamp`].
    pub stamp: u64,
    pub last: Option<Save>,
}

impl Saves {
    pub fn settled(&self) -> Option<Settled> {
        if let Self::Settled(settled) = self { Some(*settled) } else { None }
    }
}
