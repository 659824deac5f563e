//! Lists and deletes the objects of a region's store, for the garbage collector.

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use sunward_domain::TeamName;
use sunward_files::Error;
use sunward_scheduler::gc::{Condemned, Marks, Object, Released, StoreSpace};

use super::store::{RegionStore, if_found, unavailable};
use crate::leadership::Leadership;
use crate::objects::chunk_path;

/// The number of objects that are examined, and at most deleted, while the lock is held.
const BATCH: usize = 250;
const CONCURRENT_LOOKUPS: usize = 32;

pub(crate) struct Sweeper {
    pub store: RegionStore,
    pub leadership: Leadership,
}

/// What the object at `path` is. This reverses the paths of chunks and of log pages.
fn object_at(path: &Path) -> Object<'_> {
    match path.as_ref().split('/').collect::<Vec<_>>()[..] {
        [_, team, "chunks", _, digest] => Object::Chunk { team, digest },
        [_, _, "logs", job, _, _] => Object::LogPage { job },
        _ => Object::Unknown,
    }
}

fn team_of(path: &Path) -> Option<TeamName> {
    path.as_ref().split('/').nth(1)?.parse().ok()
}

fn chunk_paths(Released { team, chunks, .. }: &Released) -> impl Iterator<Item = Path> {
    chunks.iter().map(|digest| chunk_path(team, *digest))
}

impl Sweeper {
    /// Counts each team's bytes afresh.
    pub async fn count(&self) -> Result<(), Error> {
        let mut space = StoreSpace::default();
        let mut listing = self.store.objects.list(Some(&"v1".into()));
        while let Some(object) = listing.try_next().await.map_err(unavailable)? {
            team_of(&object.location).inspect(|team| space.add(team, object.size));
        }
        self.store.meter().set_counts(space);
        Ok(())
    }

    /// Deletes the objects that both this sweep and the previous one find unused, and returns their size in
    /// bytes.
    pub async fn sweep(&self, marks: &Marks) -> Result<u64, Error> {
        let listing = self.store.objects.list(Some(&"v1".into()));
        let bytes = self
            .delete(listing, |condemned, path| condemned.should_delete(path, object_at(path), marks))
            .await?;
        self.count().await.map(|()| bytes)
    }

    pub async fn condemn(&self, released: &[Released]) {
        let mut condemned = self.store.condemned.lock().await;
        released.iter().flat_map(chunk_paths).for_each(|path| condemned.release(path));
    }

    /// Deletes what has been released and is still unused, and returns its size in bytes.
    pub async fn delete_released(&self, released: &[Released], marks: &Marks) -> Result<u64, Error> {
        let look_up = async |path: Path| match self.store.objects.head(&path).await {
            // A missing chunk must still leave the condemned set.
            Err(object_store::Error::NotFound { .. }) => {
                self.store.condemned.lock().await.spare(path);
                Ok(None)
            }
            found => found.map(Some),
        };
        let chunks =
            stream::iter(released.iter().flat_map(chunk_paths)).map(look_up).buffered(CONCURRENT_LOOKUPS);
        let chunks: Vec<_> = chunks.try_collect().await.map_err(unavailable)?;
        let chunks = stream::iter(chunks.into_iter().flatten().map(Ok));
        let mut bytes = self
            .delete(chunks, |condemned, path| condemned.should_delete_released(path, object_at(path), marks))
            .await?;
        for Released { team, logs, .. } in released {
            for job in logs {
                let pages = self.store.objects.list(Some(&format!("v1/{team}/logs/{job}").into()));
                bytes += self.delete(pages, |_, path| !marks.keeps(object_at(path))).await?;
            }
        }
        Ok(bytes)
    }

    async fn delete(
        &self,
        objects: impl futures::Stream<Item = object_store::Result<ObjectMeta>>,
        should_delete: impl Fn(&mut Condemned, &Path) -> bool,
    ) -> Result<u64, Error> {
        let mut batches = std::pin::pin!(objects.try_chunks(BATCH));
        let mut bytes = 0;
        while let Some(mut batch) = batches.try_next().await.map_err(|error| unavailable(error.1))? {
            self.leadership.held().await;
            // The lock is held during the deletions, so that no lookup reports a chunk that is about to
            // disappear.
            let mut condemned = self.store.condemned.lock().await;
            batch.retain(|object| should_delete(&mut condemned, &object.location));
            let paths: Vec<_> = batch.iter().map(|object| Ok(object.location.clone())).collect();
            let mut deletions = self.store.objects.delete_stream(stream::iter(paths).boxed());
            while let Some(deleted) = deletions.next().await {
                if_found(deleted)?;
            }
            for object in batch {
                bytes += object.size;
                team_of(&object.location).inspect(|team| self.store.meter().on_deleted(team, object.size));
            }
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use sunward_files::Store;

    use super::*;
    use crate::objects::StoreLocation;

    #[tokio::test]
    async fn a_chunk_goes_only_if_two_sweeps_find_no_use_for_it_and_nobody_asks_between_them() {
        let folder = tempfile::tempdir().unwrap();
        let store = RegionStore::at(&StoreLocation::Folder(folder.path().into())).unwrap();
        let team = "t".parse().unwrap();
        let chunks = ["kept", "asked about", "unused", "new"].map(Bytes::from);
        let digests = chunks.clone().map(|chunk| sunward_files::digest(&chunk));
        let own = store.of(&team);
        let sweeper = Sweeper { store: store.clone(), leadership: Leadership::default() };
        let mut marks = Marks::default();
        for chunk in &chunks[..3] {
            own.put(chunk.clone()).await.unwrap();
        }
        marks.keep_chunk(&team, digests[0]);

        assert_eq!(sweeper.sweep(&marks).await.unwrap(), 0);
        own.missing(&digests[1..2]).await.unwrap();
        own.put(chunks[3].clone()).await.unwrap();
        sweeper.sweep(&marks).await.unwrap();

        assert_eq!(own.missing(&digests).await.unwrap(), [digests[2]]);
    }
}
