//! The production driver: runs the state machines as actix actors, with NATS between them, sled behind
//! the region, and real processes and stores. It decides nothing.

mod bus;
mod driver;
mod global;
mod node;
mod policy_file;
mod region;
mod relay;
mod site;

use std::path::{Path, PathBuf};

pub use bus::subjects;
pub use global::run_global;
pub use node::{NodeFolder, NodeOptions, run_node};
pub use policy_file::PolicyFile;
pub use region::{RegionOptions, leased_nodes, run_region};
pub use site::{AgentFile, Site};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {error}", path.display())]
    File { path: PathBuf, error: std::io::Error },
    #[error(transparent)]
    Document(#[from] sunward_domain::document::FileError),
    #[error("{} is in use by another agent; stop that one, or choose another folder", .0.display())]
    InUse(PathBuf),
    #[error("{0}")]
    Config(String),
    #[error("NATS: {0}")]
    Nats(#[from] async_nats::Error),
}

impl Error {
    fn at<E: Into<std::io::Error>>(path: &Path) -> impl FnOnce(E) -> Self {
        move |error| Self::File { path: path.into(), error: error.into() }
    }
}

/// Serves this process's metrics for Prometheus.
pub fn serve_metrics(address: std::net::SocketAddr) -> Result<(), Error> {
    let exporter = metrics_exporter_prometheus::PrometheusBuilder::new().with_http_listener(address);
    exporter.install().map_err(|error| Error::Config(format!("cannot serve metrics on {address}: {error}")))
}

/// Makes a state folder that only its owner can enter, and locks it for this process.
fn claim_folder(folder: &Path, lock: &Path) -> Result<sunward_executor::PidLock, Error> {
    use std::os::unix::fs::DirBuilderExt;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(Error::at(folder))?;
    sunward_executor::PidLock::acquire(lock)
        .map_err(Error::at(lock))?
        .ok_or_else(|| Error::InUse(folder.into()))
}
