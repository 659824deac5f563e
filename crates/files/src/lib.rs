//! Folders as content-addressed chunks. Working directories, checkpoints and outputs all travel this way.
//!
//! A file is cut into chunks, each named by its hash. A manifest lists the files and is itself stored
//! as chunks, under one root chunk. Every chunk is checked against its name when read, so a file set
//! arrives whole or not at all, and only chunks that a store lacks are ever sent.
//!
//! [`upload`] and [`download`] are the user's side, [`JobFiles`] and [`Watcher`] are the node's, and
//! [`merge`] and [`copy`] are the region's.

mod cursor;
mod download;
mod folder_store;
mod format;
mod ignore_rules;
mod job_files;
mod layout;
mod manifest;
mod merge;
mod names;
mod private;
mod restore;
mod scan;
mod settling;
mod snapshot;
mod transfer;
mod upload;
mod watcher;

use std::path::{Path, PathBuf};

use bytes::Bytes;
use sunward_domain::Digest;

pub use download::{Downloaded, download};
pub use folder_store::FolderStore;
pub use job_files::{FileScan, JobFiles, Selection, Snapshot};
pub use merge::{Conflicts, Results, merge, results_of};
pub use private::{make_private_folder, make_traversable_folder, write_atomically};
pub use scan::Unstored;
pub use transfer::{chunks_of, copy, verify, verify_contents};
pub use upload::{Upload, upload};
pub use watcher::Watcher;

/// Fits a NATS message, so that any chunk can be relayed.
pub const CHUNK_BYTES: usize = 512 << 10;
/// The most digests that one call of [`Store::missing`] is given.
pub const DIGESTS_PER_QUERY: usize = 1024;
/// Chunks in flight at once. It bounds memory, and the share of a link that a transfer takes.
const WINDOW: usize = 8;

/// The top folders of a checkpoint. A job's results have the last two.
pub const CHECKPOINT: &str = "checkpoint";
pub const OUTPUT: &str = "output";
/// What the job has created or changed in its working directory.
pub const WORKDIR: &str = "workdir";

/// One team's chunks, wherever they are kept.
#[expect(async_fn_in_trait, reason = "stores are used on one thread, so their futures need not be Send")]
pub trait Store {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error>;

    /// The store names the chunk itself, so nobody can file one under a wrong name.
    async fn put(&self, chunk: Bytes) -> Result<(), Error>;

    async fn get(&self, digest: Digest) -> Result<Bytes, Error>;

    async fn get_verified(&self, digest: Digest) -> Result<Bytes, Error> {
        verified(self.get(digest).await?, digest)
    }

    /// Hears how far a transfer into it or out of it has come.
    fn report(&self, _: Progress) {}
}

/// In bytes of the files' content. What the store has already counts as sent.
#[derive(Debug, Clone, Copy)]
pub enum Progress {
    Began { bytes: u64 },
    Advanced { bytes: u64 },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Worth trying again.
    #[error("the store cannot be reached: {0}")]
    Unavailable(String),
    #[error("chunk {0} is missing from the store")]
    Missing(Digest),
    #[error("chunk {0} is damaged")]
    Damaged(Digest),
    #[error("the list of files is not valid: {0}")]
    BadManifest(String),
    #[error("ranks {} and {} changed {path:?} in different ways; give each rank its own file", ranks.0, ranks.1)]
    Conflict { path: String, ranks: (u16, u16) },
    #[error("{0}")]
    Unstored(Unstored),
    #[error("{}: {error}", path.display())]
    Local { path: PathBuf, error: std::io::Error },
}

impl Error {
    fn at(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::Local { path: path.into(), error }
    }
}

pub fn digest(chunk: &[u8]) -> Digest {
    Digest(blake3::hash(chunk).into())
}

pub fn verified(chunk: Bytes, wanted: Digest) -> Result<Bytes, Error> {
    if digest(&chunk) == wanted { Ok(chunk) } else { Err(Error::Damaged(wanted)) }
}

/// Runs `work` on a thread for blocking calls, so that the caller's thread goes on serving.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic ends the process")
}

/// The same for work that `is_long`. Any other costs less than the change of threads.
async fn blocking_if<T: Send + 'static>(is_long: bool, work: impl FnOnce() -> T + Send + 'static) -> T {
    if is_long { blocking(work).await } else { work() }
}

#[cfg(test)]
mod tests;
