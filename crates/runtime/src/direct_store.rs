//! Direct access to a region's store, for a node or a peer region that the topology allows it.
//!
//! Direct access is only an optimisation. An operation that fails here is repeated through the relay.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::TryStreamExt;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use object_store::{ObjectStore, ObjectStoreExt};
use sunward_domain::{Digest, TeamName};
use tokio::runtime::{self, Runtime};

use crate::objects::{StoreLocation, chunk_path};

const OPERATION_TIMEOUT: Duration = Duration::from_secs(20);
/// How long direct access stays off after a failure.
const SUSPENSION: Duration = Duration::from_secs(60);

pub(crate) struct DirectStore {
    location: StoreLocation,
    opened: RefCell<Option<Rc<OpenStore>>>,
    failed_at: Cell<Option<Instant>>,
}

impl DirectStore {
    pub fn to(location: StoreLocation) -> Self {
        Self { location, opened: RefCell::default(), failed_at: Cell::default() }
    }

    /// Reads and verifies a chunk. A damaged chunk gives `None`, so that the region reads it next and
    /// quarantines it.
    pub async fn get(&self, team: &TeamName, digest: Digest) -> Option<Bytes> {
        let read =
            async |objects: &dyn ObjectStore| objects.get(&chunk_path(team, digest)).await?.bytes().await;
        sunward_files::verified(self.try_to(read).await?, digest).ok()
    }

    /// Writes a chunk. Returns its digest, or `None` if the write failed.
    pub async fn put(&self, team: &TeamName, chunk: &Bytes) -> Option<Digest> {
        self.try_to(async |objects| {
            let digest = sunward_files::digest(chunk);
            objects.put(&chunk_path(team, digest), chunk.clone().into()).await.map(|_| digest)
        })
        .await
    }

    pub async fn probe(&self) -> io::Result<()> {
        self.run(async |objects| objects.list(Some(&"v1".into())).try_next().await.map(drop)).await
    }

    /// Turns direct access off for [`SUSPENSION`], and logs why.
    pub fn suspend(&self, why: impl std::fmt::Display) {
        if !self.is_suspended() {
            tracing::warn!(
                "relaying files for a minute, as {} cannot be used directly: {why}",
                self.location
            );
            self.failed_at.set(Some(Instant::now()));
            self.opened.take();
        }
    }

    fn is_suspended(&self) -> bool {
        self.failed_at.get().is_some_and(|time| time.elapsed() < SUSPENSION)
    }

    async fn try_to<T>(
        &self,
        work: impl AsyncFnOnce(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> Option<T> {
        if self.is_suspended() {
            return None;
        }
        self.run(work).await.inspect_err(|error| self.suspend(error)).ok()
    }

    async fn run<T>(
        &self,
        work: impl AsyncFnOnce(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> io::Result<T> {
        let operation = async {
            let cached = self.opened.borrow().clone();
            let opened = match cached {
                Some(opened) => opened,
                None => {
                    // Opening runs on another thread, because any access to a dead mount blocks.
                    let location = self.location.clone();
                    let opened = tokio::task::spawn_blocking(move || OpenStore::at(&location)).await??;
                    self.opened.borrow_mut().get_or_insert(opened.into()).clone()
                }
            };
            Ok(opened.as_owner(work(&*opened.objects)).await?)
        };
        tokio::time::timeout(OPERATION_TIMEOUT, operation).await?
    }
}

struct OpenStore {
    objects: Arc<dyn ObjectStore>,
    /// For a folder, a runtime whose threads access files as the folder's owner. The region could not delete
    /// files that a node had written as root.
    owner: Option<Runtime>,
}

impl OpenStore {
    fn at(location: &StoreLocation) -> io::Result<Self> {
        let objects = location.open()?;
        let StoreLocation::Folder(folder) = location else { return Ok(Self { objects, owner: None }) };
        let folder = folder.metadata()?;
        let become_owner = move || {
            setfsgid(Gid::from_raw(folder.gid()));
            setfsuid(Uid::from_raw(folder.uid()));
        };
        Ok(Self {
            objects,
            owner: Some(runtime::Builder::new_current_thread().on_thread_start(become_owner).build()?),
        })
    }

    /// Polls `work` inside the owner's runtime, so that its blocking file operations run on that runtime's
    /// threads.
    async fn as_owner<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        std::future::poll_fn(|context| {
            let _runtime_guard = self.owner.as_ref().map(Runtime::enter);
            work.as_mut().poll(context)
        })
        .await
    }
}

impl Drop for OpenStore {
    fn drop(&mut self) {
        if let Some(runtime) = self.owner.take() {
            runtime.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn chunks_belong_to_the_folders_owner_and_damaged_ones_are_not_returned() {
        let folder = tempfile::tempdir().unwrap();
        let team = "t".parse().unwrap();
        if Uid::effective().is_root() {
            std::os::unix::fs::chown(folder.path(), Some(12345), Some(12345)).unwrap();
        }
        let store = DirectStore::to(StoreLocation::Folder(folder.path().into()));

        let digest = store.put(&team, &"weights".into()).await.unwrap();

        let file = folder.path().join(chunk_path(&team, digest).as_ref());
        let owners: Vec<_> = file.ancestors().take(6).map(|path| path.metadata().unwrap().uid()).collect();
        assert_eq!(owners, [folder.path().metadata().unwrap().uid(); 6]);
        assert_eq!(store.get(&team, digest).await.unwrap(), "weights");
        std::fs::write(file, "weighs").unwrap();
        assert_eq!(store.get(&team, digest).await, None);
    }
}
