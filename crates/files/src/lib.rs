//! Stores folders as content-addressed chunks. Working directories, checkpoints and outputs are all
//! transferred in this form.
//!
//! A file is split into chunks, each named by its hash. A manifest lists the files, and is itself stored as
//! chunks under one root chunk. Every chunk is verified against its hash when it is read, so a file set
//! arrives complete or not at all. Only the chunks that a store lacks are sent.
//!
//! Clients use [`upload`] and [`download`], node agents use [`JobFiles`] and [`Watcher`], and regions use
//! [`merge`] and [`copy`].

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

/// The maximum size of a chunk. A chunk fits in one NATS message, so that any chunk can be relayed.
pub const CHUNK_BYTES: usize = 512 << 10;
/// The maximum number of digests in one call of [`Store::missing`].
pub const DIGESTS_PER_QUERY: usize = 1024;
/// The number of chunks in flight in one transfer. The limit bounds the transfer's memory and its share of a
/// network link.
const CHUNKS_IN_FLIGHT: usize = 8;

/// The top-level folder for the job's `$SUNWARD_CHECKPOINT_DIR`. A checkpoint has this folder, [`OUTPUT`] and
/// [`WORKDIR`]; a job's results have the last two.
pub const CHECKPOINT: &str = "checkpoint";
/// The top-level folder for the job's `$SUNWARD_OUTPUT_DIR`.
pub const OUTPUT: &str = "output";
/// The top-level folder for what the job has created or changed in its working directory.
pub const WORKDIR: &str = "workdir";

/// Storage for one team's chunks, whether local or remote.
#[expect(async_fn_in_trait, reason = "stores are used on one thread, so their futures need not be Send")]
pub trait Store {
    /// Returns those of `digests` that the store does not have.
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error>;

    /// Stores a chunk. The store computes the digest, so a caller cannot store a chunk under the wrong one.
    async fn put(&self, chunk: Bytes) -> Result<(), Error>;

    async fn get(&self, digest: Digest) -> Result<Bytes, Error>;

    async fn get_verified(&self, digest: Digest) -> Result<Bytes, Error> {
        verified(self.get(digest).await?, digest)
    }

    /// Receives progress updates for a transfer to or from this store.
    fn report(&self, _: Progress) {}
}

/// A progress update for a transfer, in bytes of file content. Chunks that the store already has count as
/// sent.
#[derive(Debug, Clone, Copy)]
pub enum Progress {
    Began { bytes: u64 },
    Advanced { bytes: u64 },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A temporary failure, which the caller may retry.
    #[error("the store cannot be reached: {0}")]
    Unavailable(String),
    /// The store answers, but is full or cannot write. It may have room later.
    #[error("{0}")]
    Refused(String),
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

/// Returns `chunk` if its hash is `wanted`, and [`Error::Damaged`] otherwise.
pub fn verified(chunk: Bytes, wanted: Digest) -> Result<Bytes, Error> {
    if digest(&chunk) == wanted { Ok(chunk) } else { Err(Error::Damaged(wanted)) }
}

/// Runs `work` on Tokio's blocking thread pool, so that the caller's thread can run other tasks.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic ends the process")
}

/// Runs `work` on the blocking thread pool if it `is_long`, and inline otherwise. Short work costs less than
/// switching threads.
async fn blocking_if<T: Send + 'static>(is_long: bool, work: impl FnOnce() -> T + Send + 'static) -> T {
    if is_long { blocking(work).await } else { work() }
}

#[cfg(test)]
mod tests;
