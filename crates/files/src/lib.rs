//! Folders as content-addressed chunks. Working directories, checkpoints and outputs all travel this way.
//!
//! A file is cut into chunks, each named by its hash. A manifest lists the files and is itself stored
//! as chunks, under one root chunk. Every chunk is checked against its name when read, so a file set
//! arrives whole or not at all, and only chunks that a store lacks are ever sent.

mod confined;
mod folder;
mod manifest;
mod merge;
mod restore;
mod snapshot;
mod transfer;

use std::path::{Path, PathBuf};

use bytes::Bytes;
use sunward_domain::Digest;

pub use folder::FolderStore;
pub use merge::merge;
pub use restore::restore;
pub use snapshot::{Selection, snapshot};
pub use transfer::{chunks_of, copy, read_through, verify};

/// Fits a NATS message, so that any chunk can be relayed.
pub const CHUNK_BYTES: usize = 512 << 10;
/// The most digests that one call of [`Store::missing`] is given.
pub const DIGESTS_PER_QUERY: usize = 1024;
/// Chunks in flight at once. It bounds memory, and the share of a link that a transfer takes.
const WINDOW: usize = 8;

/// The two folders of a checkpoint. A job's final files have the second alone.
pub const CHECKPOINT: &str = "checkpoint";
pub const OUTPUT: &str = "output";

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

    /// Hears how far a [`snapshot`] into it, or a [`restore`] from it, has come.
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

#[cfg(test)]
mod tests;
