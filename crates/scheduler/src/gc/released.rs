//! Files that a region has said it no longer needs. Unlike unknown objects, they cannot be part of an upload
//! that is still under way, so they need not wait for two rounds.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use sunward_domain::{Digest, Duration, FileSet, JobId, TeamName, Timestamp};

/// The most releases that wait. Further ones are left to the ordinary rounds.
const MAX_WAITING: usize = 100_000;

/// One team's files and logs that may be deleted, unless some job still needs them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Released {
    pub team: TeamName,
    pub files: Vec<FileSet>,
    /// Chunks that belong to no file set, such as those of an upload that was abandoned.
    pub chunks: Vec<Digest>,
    pub logs: Vec<JobId>,
    /// Whether somebody waits for the space. If not, the files stay until no recent backup names them.
    pub is_urgent: bool,
}

impl Released {
    pub fn nothing(team: TeamName) -> Self {
        Self { team, files: Vec::new(), chunks: Vec::new(), logs: Vec::new(), is_urgent: false }
    }
}

/// The releases that have not been acted on.
#[derive(Default)]
pub(super) struct Releases {
    urgent: Vec<Released>,
    /// The others, each with the time of its arrival, oldest first.
    delayed: VecDeque<(Timestamp, Released)>,
}

impl Releases {
    pub fn add(&mut self, now: Timestamp, released: Released) {
        match released.is_urgent {
            _ if self.urgent.len() + self.delayed.len() >= MAX_WAITING => {}
            true => self.urgent.push(released),
            false => self.delayed.push_back((now, released)),
        }
    }

    pub fn make_all_urgent(&mut self) {
        self.urgent.extend(self.delayed.drain(..).map(|(_, released)| released));
    }

    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    pub fn oldest_delayed(&self) -> Option<Timestamp> {
        self.delayed.front().map(|(at, _)| *at)
    }

    /// Takes the urgent releases, and those that have waited for `delay`.
    pub fn take_due(&mut self, now: Timestamp, delay: Duration) -> Vec<Released> {
        let due = self.delayed.partition_point(|(at, _)| *at + delay <= now);
        self.urgent.drain(..).chain(self.delayed.drain(..due).map(|(_, released)| released)).collect()
    }
}
