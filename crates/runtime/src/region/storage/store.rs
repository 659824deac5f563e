//! The region's store of chunks and log pages, kept apart per team.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use sunward_domain::{Digest, FileSet, JobId, TeamName, topology};
use sunward_files::{Error, Store};
use tokio::sync::Mutex;

use crate::objects::{StoreLocation, chunk_path};
use crate::relay::LogId;

const LOOKUPS_AT_ONCE: usize = 32;
const DELETIONS_AT_ONCE: usize = 250;

#[derive(Clone)]
pub(crate) struct RegionStore {
    objects: Arc<dyn ObjectStore>,
    /// What the last sweep found no use for, and nobody has asked about since. The next one deletes it.
    /// Whoever else writes to the store asks here afterwards. A restart merely spares everything once more.
    condemned: Arc<Mutex<HashSet<u64>>>,
}

/// Eight bytes stand for each thing, as there may be millions.
fn fingerprint(thing: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    thing.hash(&mut hasher);
    hasher.finish()
}

/// What a sweep must leave.
#[derive(Default)]
pub(crate) struct Marks(HashSet<u64>);

impl Marks {
    pub fn is_new(&mut self, team: &TeamName, files: FileSet) -> bool {
        self.0.insert(fingerprint((team, files.root, files.bytes)))
    }

    pub fn keep_chunk(&mut self, team: &TeamName, digest: Digest) {
        self.0.insert(fingerprint(chunk_path(team, digest)));
    }

    pub fn keep_team(&mut self, team: &TeamName) {
        self.0.insert(fingerprint(("team", team.as_str())));
    }

    pub fn keep_logs(&mut self, job: &JobId) {
        self.0.insert(fingerprint(("logs", job.to_string().as_str())));
    }

    /// Also what is not of a kind that we write.
    fn keeps(&self, path: &Path) -> bool {
        match path.as_ref().split('/').collect::<Vec<_>>()[..] {
            [_, team, "chunks", _, _] => {
                self.0.contains(&fingerprint(path)) || self.0.contains(&fingerprint(("team", team)))
            }
            [_, _, "logs", job, _, _] => self.0.contains(&fingerprint(("logs", job))),
            _ => true,
        }
    }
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
        Ok(Self { objects, condemned: Arc::default() })
    }

    /// The underlying object store, for files outside the prefix that garbage collection sweeps.
    pub(crate) fn objects(&self) -> Arc<dyn ObjectStore> {
        self.objects.clone()
    }

    /// Does once all that the region will do, where no sweep looks.
    pub async fn probe(&self) -> object_store::Result<()> {
        let path = Path::from(format!("probe/{}", uuid::Uuid::new_v4()));
        self.objects.put(&path, "probe".into()).await?;
        self.objects.get(&path).await?.bytes().await?;
        self.objects.list(Some(&"probe".into())).try_next().await?;
        self.objects.delete(&path).await
    }

    /// Deletes what this sweep and the one before both find unused, and returns how many bytes that was.
    pub(crate) async fn sweep(&self, marks: &Marks) -> Result<u64, Error> {
        let (mut listing, mut bytes) =
            (self.objects.list(Some(&"v1".into())).try_chunks(DELETIONS_AT_ONCE), 0);
        while let Some(objects) = listing.try_next().await.map_err(|error| unavailable(error.1))? {
            // Held while deleting, so that nobody is told that a chunk is there just before it goes.
            let mut condemned = self.condemned.lock().await;
            let is_due = |object: &ObjectMeta| {
                let (key, is_unused) = (fingerprint(&object.location), !marks.keeps(&object.location));
                let was_condemned = condemned.remove(&key);
                condemned.extend((is_unused && !was_condemned).then_some(key));
                is_unused && was_condemned
            };
            let due: Vec<_> = objects.into_iter().filter(is_due).collect();
            bytes += due.iter().map(|object| object.size).sum::<u64>();
            let mut deletions =
                self.objects.delete_stream(stream::iter(due).map(|object| Ok(object.location)).boxed());
            while let Some(deleted) = deletions.next().await {
                if_found(deleted)?;
            }
        }
        Ok(bytes)
    }

    async fn spare(&self, path: &Path) {
        self.condemned.lock().await.remove(&fingerprint(path));
    }

    pub(crate) fn of(&self, team: &TeamName) -> TeamStore {
        TeamStore { objects: self.clone(), team: team.clone() }
    }

    /// A page only ever grows, so a shorter one is a late copy.
    pub(crate) async fn put_log_page(&self, page: LogPageId<'_>, content: Bytes) -> Result<(), Error> {
        let path = page.path();
        if self.size(&path).await? < Some(content.len() as u64) {
            self.write(&path, content).await
        } else {
            Ok(())
        }
    }

    pub(crate) async fn log_page(&self, page: LogPageId<'_>) -> Result<Bytes, Error> {
        Ok(self.read(&page.path()).await?.unwrap_or_default())
    }

    pub(crate) async fn has_log_page(&self, page: LogPageId<'_>) -> Result<bool, Error> {
        Ok(self.size(&page.path()).await?.is_some())
    }

    async fn size(&self, path: &Path) -> Result<Option<u64>, Error> {
        self.spare(path).await;
        if_found(self.objects.head(path).await.map(|object| object.size))
    }

    async fn read(&self, path: &Path) -> Result<Option<Bytes>, Error> {
        self.spare(path).await;
        if_found(async { self.objects.get(path).await?.bytes().await }.await)
    }

    async fn write(&self, path: &Path, content: Bytes) -> Result<(), Error> {
        metrics::counter!("sunward_store_bytes_written_total").increment(content.len() as u64);
        self.spare(path).await;
        self.objects.put(path, content.into()).await.map(drop).map_err(unavailable)
    }
}

/// One page of one rank's log, or the times of that page.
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

fn if_found<T>(result: object_store::Result<T>) -> Result<Option<T>, Error> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some).map_err(unavailable),
    }
}

/// The details name the bucket and the login, and are not for users.
pub(crate) fn unavailable(error: impl std::fmt::Display) -> Error {
    tracing::warn!("the store failed: {error}");
    Error::Unavailable("an operator finds why in the region's log".into())
}

pub(crate) struct TeamStore {
    objects: RegionStore,
    team: TeamName,
}

impl Store for TeamStore {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Error> {
        let look_up = async |digest: &Digest| {
            Ok(self.objects.size(&chunk_path(&self.team, *digest)).await?.is_none().then_some(*digest))
        };
        let found: Vec<_> =
            stream::iter(digests).map(look_up).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn put(&self, chunk: Bytes) -> Result<(), Error> {
        self.objects.write(&chunk_path(&self.team, sunward_files::digest(&chunk)), chunk).await
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, Error> {
        let path = chunk_path(&self.team, digest);
        let chunk = self.objects.read(&path).await?.ok_or(Error::Missing(digest))?;
        // Its reader will refuse it. Left there, it would pass for a part of every later checkpoint with that content.
        if sunward_files::digest(&chunk) != digest {
            tracing::error!("{path} is damaged, and is moved to damaged/");
            _ = if_found(
                self.objects.objects.rename(&path, &format!("damaged/{}/{digest}", self.team).into()).await,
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
        let (team, digest) = ("t".parse().unwrap(), sunward_files::digest(b"weights"));
        let store = RegionStore::at(&StoreLocation::Folder(folder.path().into())).unwrap().of(&team);
        store.put("weights".into()).await.unwrap();
        std::fs::write(folder.path().join(chunk_path(&team, digest).as_ref()), "weighs").unwrap();

        store.get(digest).await.unwrap();

        assert_eq!(store.missing(&[digest]).await.unwrap(), [digest]);
    }

    #[tokio::test]
    async fn a_chunk_goes_only_if_two_sweeps_find_no_use_for_it_and_nobody_asks_between_them() {
        let folder = tempfile::tempdir().unwrap();
        let (store, team) =
            (RegionStore::at(&StoreLocation::Folder(folder.path().into())).unwrap(), "t".parse().unwrap());
        let chunks = ["kept", "asked about", "unused", "new"].map(Bytes::from);
        let digests = chunks.clone().map(|chunk| sunward_files::digest(&chunk));
        let (own, mut marks) = (store.of(&team), Marks::default());
        for chunk in &chunks[..3] {
            own.put(chunk.clone()).await.unwrap();
        }
        marks.keep_chunk(&team, digests[0]);

        assert_eq!(store.sweep(&marks).await.unwrap(), 0);
        own.missing(&digests[1..2]).await.unwrap();
        own.put(chunks[3].clone()).await.unwrap();
        store.sweep(&marks).await.unwrap();

        assert_eq!(own.missing(&digests).await.unwrap(), [digests[2]]);
    }
}
