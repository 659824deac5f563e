//! The region's object store of chunks and log pages. Each team's objects are under a prefix of their own.

use std::collections::HashMap;
use std::sync::{Arc, MutexGuard};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use sunward_domain::{Digest, TeamName, Timestamp, topology};
use sunward_files::{Error, Store};
use sunward_scheduler::gc::{Condemned, Purpose};
use tokio::sync::Mutex;

use super::meter::Meter;
use crate::objects::{StoreLocation, chunk_path};
use crate::relay::LogId;
use crate::wall_clock;

const CONCURRENT_LOOKUPS: usize = 32;
const CREATED_AT: &str = "created";

#[derive(Clone)]
pub(crate) struct RegionStore {
    pub(super) objects: Arc<dyn ObjectStore>,
    /// The objects that the next sweep may delete. Every access spares its object. A node that writes to the
    /// store directly looks its chunks up here afterwards, which spares them too.
    pub(super) condemned: Arc<Mutex<Condemned>>,
    meter: Arc<Meter>,
    /// The log pages that are held in memory, because they have grown since they were written.
    held: Arc<std::sync::Mutex<HashMap<Path, Bytes>>>,
    is_bucket: bool,
}

impl RegionStore {
    pub fn open(region: &topology::Region, state: &std::path::Path) -> Result<Self, crate::Error> {
        let store = region.store.as_ref();
        Self::at(&store.map_or_else(
            || StoreLocation::Folder(state.join("store")),
            |store| StoreLocation::of(&region.name, store),
        ))
    }

    pub(crate) fn at(place: &StoreLocation) -> Result<Self, crate::Error> {
        if let StoreLocation::Folder(folder) = place {
            sunward_files::make_private_folder(folder).map_err(crate::Error::at(folder))?;
        }
        let objects =
            place.open().map_err(|error| crate::Error::Config(format!("the store {place}: {error}")))?;
        let folder = if let StoreLocation::Folder(folder) = place { Some(folder.clone()) } else { None };
        let is_bucket = folder.is_none();
        Ok(Self {
            objects,
            condemned: Arc::default(),
            meter: Meter::new(folder).into(),
            held: Arc::default(),
            is_bucket,
        })
    }

    pub(super) fn is_bucket(&self) -> bool {
        self.is_bucket
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.meter
    }

    /// The underlying object store, for files outside the prefix that garbage collection sweeps.
    pub(crate) fn objects(&self) -> Arc<dyn ObjectStore> {
        self.objects.clone()
    }

    /// Checks that the store allows a write, a read, a listing and a deletion. The test object is outside the
    /// prefix that garbage collection sweeps.
    pub async fn probe(&self) -> object_store::Result<()> {
        let path = Path::from(format!("probe/{}", uuid::Uuid::new_v4()));
        self.objects.put(&path, "probe".into()).await?;
        self.objects.get(&path).await?.bytes().await?;
        self.objects.list(Some(&"probe".into())).try_next().await?;
        self.objects.delete(&path).await
    }

    /// Notes that the store may lack anything from before now. It is for a region that finds no backup there.
    pub(crate) async fn note_creation(&self) -> Result<(), crate::Error> {
        let noted = self.objects.put(&CREATED_AT.into(), wall_clock().to_string().into()).await;
        noted.map(drop).map_err(|error| crate::Error::Store(error.into()))
    }

    /// The time that [`Self::note_creation`] has noted, if any.
    pub(super) async fn created_at(&self) -> Result<Option<Timestamp>, Error> {
        let text = self.read(&CREATED_AT.into()).await?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&text).parse().ok())
    }

    async fn spare(&self, path: &Path) {
        self.condemned.lock().await.spare(path);
    }

    pub(crate) fn of(&self, team: &TeamName) -> TeamStore {
        TeamStore { store: self.clone(), team: team.clone(), purpose: Purpose::File }
    }

    /// Writes a log page, unless the stored page is at least as long. A page only grows, so a shorter one is
    /// a delayed upload. Returns whether the page is new to the store.
    pub(crate) async fn put_log_page(&self, page: LogPageId<'_>, content: Bytes) -> Result<bool, Error> {
        let path = page.path();
        let stored = self.size(&path).await?;
        if stored < Some(content.len() as u64) {
            self.write(&page.log.team, Purpose::Log, &path, content, stored.unwrap_or(0)).await?;
        }
        Ok(stored.is_none())
    }

    fn held(&self) -> MutexGuard<'_, HashMap<Path, Bytes>> {
        self.held.lock().expect("a panic aborts")
    }

    /// Serves a log page from memory, unless a longer one is held. Returns whether none was held.
    pub(super) fn hold_log_page(&self, page: LogPageId<'_>, content: Bytes) -> bool {
        let mut held = self.held();
        let old = held.remove(&page.path());
        let is_new = old.is_none();
        held.insert(page.path(), old.filter(|old| old.len() > content.len()).unwrap_or(content));
        is_new
    }

    pub(super) fn held_log_page(&self, page: LogPageId<'_>) -> Option<Bytes> {
        self.held().get(&page.path()).cloned()
    }

    pub(super) fn drop_held_log_page(&self, page: LogPageId<'_>) {
        self.held().remove(&page.path());
    }

    /// Writes a log page if it is held, and stops holding it unless it has grown meanwhile.
    pub(super) async fn write_held_log_page(&self, page: LogPageId<'_>) -> Result<(), Error> {
        let Some(content) = self.held_log_page(page) else { return Ok(()) };
        self.put_log_page(page, content.clone()).await?;
        if self.held_log_page(page) == Some(content) {
            self.drop_held_log_page(page);
        }
        Ok(())
    }

    pub(crate) async fn log_page(&self, page: LogPageId<'_>) -> Result<Bytes, Error> {
        match self.held_log_page(page) {
            Some(held) => Ok(held),
            None => Ok(self.read(&page.path()).await?.unwrap_or_default()),
        }
    }

    pub(crate) async fn has_log_page(&self, page: LogPageId<'_>) -> Result<bool, Error> {
        Ok(self.held_log_page(page).is_some() || self.size(&page.path()).await?.is_some())
    }

    async fn size(&self, path: &Path) -> Result<Option<u64>, Error> {
        self.spare(path).await;
        if_found(self.objects.head(path).await.map(|object| object.size))
    }

    async fn read(&self, path: &Path) -> Result<Option<Bytes>, Error> {
        self.spare(path).await;
        if_found(async { self.objects.get(path).await?.bytes().await }.await)
    }

    /// Writes an object that replaces one of `old_bytes`, if there is room for it.
    async fn write(
        &self,
        team: &TeamName,
        purpose: Purpose,
        path: &Path,
        content: Bytes,
        old_bytes: u64,
    ) -> Result<(), Error> {
        let added = content.len() as u64 - old_bytes;
        self.meter.admit(team, purpose, added)?;
        metrics::counter!("sunward_store_bytes_written_total").increment(content.len() as u64);
        self.spare(path).await;
        let written = self.objects.put(path, content.into()).await;
        self.meter.set_failing(written.is_err());
        written.map(drop).inspect_err(|_| self.meter.on_deleted(team, added)).map_err(unavailable)
    }
}

/// The name of one page of a rank's log, or of the timestamps for that page.
#[derive(Clone, Copy)]
pub(crate) struct LogPageId<'a> {
    log: &'a LogId,
    rank: u16,
    page: u64,
    suffix: &'static str,
}

impl<'a> LogPageId<'a> {
    pub fn text(log: &'a LogId, rank: u16, page: u64) -> Self {
        Self { log, rank, page, suffix: "" }
    }

    pub fn times(log: &'a LogId, rank: u16, page: u64) -> Self {
        Self { log, rank, page, suffix: ".times" }
    }

    fn path(self) -> Path {
        let Self { log: LogId { team, attempt }, rank, page, suffix } = self;
        let (job, number, placed_at) = (&attempt.job, attempt.number, attempt.placed_at.millis());
        format!("v1/{team}/logs/{job}/{number}-{placed_at}/{rank}-{page}{suffix}").into()
    }
}

pub(super) fn if_found<T>(result: object_store::Result<T>) -> Result<Option<T>, Error> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some).map_err(unavailable),
    }
}

/// Logs a failure of the object store, and returns an error without the details. The details name the bucket
/// and the login, which users must not see.
pub(crate) fn unavailable(error: impl std::fmt::Display) -> Error {
    tracing::warn!("the store failed: {error}");
    Error::Unavailable("an operator can find the cause in the region's log".into())
}

/// One team's chunks in the region's store.
pub(crate) struct TeamStore {
    store: RegionStore,
    team: TeamName,
    purpose: Purpose,
}

impl TeamStore {
    /// The same store for a commit, which only lists files that are already stored, and so is never refused.
    pub fn for_commit(self) -> Self {
        Self { purpose: Purpose::Commit, ..self }
    }
}

impl Store for TeamStore {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error> {
        let look_up = async |digest: &Digest| {
            Ok(self.store.size(&chunk_path(&self.team, *digest)).await?.is_none().then_some(*digest))
        };
        let found: Vec<_> =
            stream::iter(digests).map(look_up).buffered(CONCURRENT_LOOKUPS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        let path = chunk_path(&self.team, sunward_files::digest(&chunk));
        self.store.write(&self.team, self.purpose, &path, chunk, 0).await
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, Error> {
        let path = chunk_path(&self.team, digest);
        let chunk = self.store.read(&path).await?.ok_or(Error::Missing(digest))?;
        // The reader verifies the chunk and refuses a damaged one. It is moved aside, because otherwise every
        // later checkpoint with the same content would skip the upload and refer to it.
        if sunward_files::digest(&chunk) != digest {
            tracing::error!("{path} is damaged, and is moved to damaged/");
            _ = if_found(
                self.store.objects.rename(&path, &format!("damaged/{}/{digest}", self.team).into()).await,
            );
        }
        Ok(chunk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_damaged_chunk_is_asked_for_again_once_it_has_been_read() {
        let folder = tempfile::tempdir().unwrap();
        let team = "t".parse().unwrap();
        let digest = sunward_files::digest(b"weights");
        let store = RegionStore::at(&StoreLocation::Folder(folder.path().into())).unwrap().of(&team);
        store.put("weights".into()).await.unwrap();
        std::fs::write(folder.path().join(chunk_path(&team, digest).as_ref()), "weighs").unwrap();

        store.get(digest).await.unwrap();

        assert_eq!(store.missing(&[digest]).await.unwrap(), [digest]);
    }
}
