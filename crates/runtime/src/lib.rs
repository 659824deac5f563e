//! The production driver. It runs the state machines as actix actors, with NATS between them, sled as the
//! region's state database, and real processes and stores. Scheduling decisions belong to the machines.

mod bus;
mod cipher;
mod command;
mod config;
pub mod diagnostics;
mod direct_store;
mod driver;
mod global;
mod leadership;
mod lease_keys;
mod monitoring;
mod node;
mod objects;
mod policy_file;
mod provider;
mod region;
mod relay;
mod remote_store;
mod retry;
mod window;

use std::path::{Path, PathBuf};

pub use config::{AgentConfig, AgentFile};
pub use driver::wall_clock;
pub use global::run_global;
pub use monitoring::{METRICS_VARIABLE, serve_metrics};
pub use node::{NodeFolder, NodeOptions, run_node};
pub use policy_file::PolicyFile;
pub use provider::leased_nodes;
pub use region::{NEW_REGION, RegionOptions, admin, run_region};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {error}", path.display())]
    File { path: PathBuf, error: std::io::Error },
    #[error(transparent)]
    Document(#[from] sunward_formats::document::FileError),
    #[error("{} is in use by another agent; stop that one, or choose another folder", .0.display())]
    InUse(PathBuf),
    #[error("{} is damaged: {problem}. Nothing is run from it; run `sunward record restore` to rebuild it from its second copy or its newest backup", path.display())]
    Damaged { path: PathBuf, problem: String },
    #[error("the region's store failed: {0}")]
    Store(std::io::Error),
    #[error("{0}")]
    Config(String),
    #[error(transparent)]
    Login(#[from] sunward_connection::LoginError),
    #[error("NATS: {0}")]
    Nats(#[from] async_nats::Error),
}

impl Error {
    fn at<E: Into<std::io::Error>>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self::File { path: path.into(), error: error.into() }
    }
}

/// Creates a state folder that jobs can traverse to reach their own folders, and locks it for this process.
fn claim_folder(folder: &Path, lock: &Path) -> Result<sunward_executor::PidLock, Error> {
    sunward_files::make_traversable_folder(folder).map_err(Error::at(folder))?;
    sunward_executor::PidLock::acquire(lock)
        .map_err(Error::at(lock))?
        .ok_or_else(|| Error::InUse(folder.into()))
}

/// Formats an error with its chain of causes, which an HTTP error's own message leaves out.
fn with_causes(error: impl std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}
