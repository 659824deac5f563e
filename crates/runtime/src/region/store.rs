//! The region's store of chunks and log pages, kept apart per team.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use sunward_domain::{Digest, TeamName};
use sunward_files::{Error, Store};

use crate::relay::LogId;

const LOOKUPS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub(super) struct RegionStore(Arc<dyn ObjectStore>);

impl RegionStore {
    pub fn open(folder: &std::path::Path) -> Result<Self, crate::Error> {
        std::fs::create_dir_all(folder).map_err(crate::Error::at(folder))?;
        let local = LocalFileSystem::new_with_prefix(folder).map_err(crate::Error::at(folder))?;
        Ok(Self(Arc::new(local.with_fsync(true))))
    }

    pub fn of(&self, team: &TeamName) -> TeamStore {
        TeamStore { objects: self.clone(), team: team.clone() }
    }

    /// A page only ever grows, so a shorter one is a late copy.
    pub async fn put_log_page(&self, log: &LogId, rank: u16, page: u64, text: Bytes) -> Result<(), Error> {
        let path = log_path(log, rank, page);
        if self.size(&path).await? < Some(text.len() as u64) { self.write(&path, text).await } else { Ok(()) }
    }

    pub async fn log_page(&self, log: &LogId, rank: u16, page: u64) -> Result<Bytes, Error> {
        Ok(self.read(&log_path(log, rank, page)).await?.unwrap_or_default())
    }

    async fn size(&self, path: &Path) -> Result<Option<u64>, Error> {
        if_found(self.0.head(path).await.map(|object| object.size))
    }

    async fn read(&self, path: &Path) -> Result<Option<Bytes>, Error> {
        if_found(async { self.0.get(path).await?.bytes().await }.await)
    }

    async fn write(&self, path: &Path, content: Bytes) -> Result<(), Error> {
        metrics::counter!("sunward_store_bytes_written_total").increment(content.len() as u64);
        self.0.put(path, content.into()).await.map(drop).map_err(unavailable)
    }
}

fn log_path(LogId { team, attempt }: &LogId, rank: u16, page: u64) -> Path {
    format!("v1/{team}/logs/{}/{}/{rank}-{page}", attempt.job, attempt.number).into()
}

fn if_found<T>(result: object_store::Result<T>) -> Result<Option<T>, Error> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some).map_err(unavailable),
    }
}

fn unavailable(error: object_store::Error) -> Error {
    tracing::warn!("the store failed: {error}");
    Error::Unavailable(error.to_string())
}

pub(super) struct TeamStore {
    objects: RegionStore,
    team: TeamName,
}

impl TeamStore {
    fn path(&self, digest: Digest) -> Path {
        format!("v1/{}/chunks/{:02x}/{digest}", self.team, digest.0[0]).into()
    }
}

impl Store for TeamStore {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error> {
        let look_up = async |digest: &Digest| {
            Ok(self.objects.size(&self.path(*digest)).await?.is_none().then_some(*digest))
        };
        let found: Vec<_> =
            stream::iter(digests).map(look_up).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        self.objects.write(&self.path(sunward_files::digest(&chunk)), chunk).await
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, Error> {
        self.objects.read(&self.path(digest)).await?.ok_or(Error::Missing(digest))
    }
}
