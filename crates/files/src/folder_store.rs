//! A scratch store in a local folder, which holds a snapshot until it has been uploaded to the region.

use std::io::ErrorKind;
use std::path::PathBuf;

use bytes::Bytes;
use sunward_domain::Digest;

use crate::{Error, Store, digest};

/// A store that keeps each chunk in a file named after its digest.
pub struct FolderStore(PathBuf);

impl FolderStore {
    pub fn open(folder: PathBuf) -> Result<Self, Error> {
        std::fs::create_dir_all(&folder).map_err(Error::at(&folder))?;
        Ok(Self(folder))
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.0.join(digest.to_string())
    }
}

impl Store for FolderStore {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error> {
        Ok(digests.iter().copied().filter(|digest| !self.path(*digest).exists()).collect())
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        let path = self.path(digest(&chunk));
        tokio::fs::write(&path, chunk).await.map_err(Error::at(&path))
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, Error> {
        let path = self.path(digest);
        match tokio::fs::read(&path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::Missing(digest)),
            read => read.map(Bytes::from).map_err(Error::at(&path)),
        }
    }
}
