//! The description of a rank that the node agent writes, and that the rank's supervisor reads.

use std::{fs, io};

use serde::{Deserialize, Serialize};
use sunward_domain::validation::Version;
use sunward_domain::{Duration, Signal};

use crate::{AttemptFolder, Confinement, Container, Program};

/// The program that a supervisor runs, and how it confines and stops the program.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub version: Version,
    pub program: Program,
    /// The signal that asks the job to save and exit.
    pub signal: Signal,
    pub grace: Duration,
    /// The size in bytes beyond which the log is only sampled.
    pub log_limit: u64,
    /// Whether the job may run only while it has a permit.
    pub is_exclusive: bool,
    /// Whether the node is leased, so that its provider may signal every process on it.
    #[serde(default)]
    pub is_on_leased_node: bool,
    pub confinement: Confinement,
    pub container: Option<Container>,
}

impl Launch {
    pub(crate) fn read(folder: &AttemptFolder) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.launch_file())?)?)
    }

    pub(crate) fn write(&self, folder: &AttemptFolder) -> io::Result<()> {
        fs::write(folder.launch_file(), serde_json::to_vec(self)?)
    }
}
