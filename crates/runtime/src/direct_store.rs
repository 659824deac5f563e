//! A region's store, opened by a node or a peer that the topology lets in. It only ever saves time: whatever
//! fails here is relayed instead.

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

const PATIENCE: Duration = Duration::from_secs(20);
const AVOID_FOR: Duration = Duration::from_secs(60);

pub(crate) struct DirectStore {
    place: StoreLocation,
    opened: RefCell<Option<Rc<Opened>>>,
    failed_at: Cell<Option<Instant>>,
}

impl DirectStore {
    pub fn to(place: StoreLocation) -> Self {
        Self { place, opened: RefCell::default(), failed_at: Cell::default() }
    }

    /// A damaged chunk is left for its region to find, which sets it aside.
    pub async fn get(&self, team: &TeamName, digest: Digest) -> Option<Bytes> {
        let read =
            async |objects: &dyn ObjectStore| objects.get(&chunk_path(team, digest)).await?.bytes().await;
        sunward_files::verified(self.try_to(read).await?, digest).ok()
    }

    /// Returns the chunk's name, if it was written.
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

    pub fn avoid(&self, why: impl std::fmt::Display) {
        if !self.is_avoided() {
            tracing::warn!("relaying files for a minute, as {} cannot be used directly: {why}", self.place);
            self.failed_at.set(Some(Instant::now()));
            self.opened.take();
        }
    }

    fn is_avoided(&self) -> bool {
        self.failed_at.get().is_some_and(|time| time.elapsed() < AVOID_FOR)
    }

    async fn try_to<T>(
        &self,
        work: impl AsyncFnOnce(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> Option<T> {
        if self.is_avoided() {
            return None;
        }
        self.run(work).await.inspect_err(|error| self.avoid(error)).ok()
    }

    async fn run<T>(
        &self,
        work: impl AsyncFnOnce(&dyn ObjectStore) -> object_store::Result<T>,
    ) -> io::Result<T> {
        let opening_and_working = async {
            let known = self.opened.borrow().clone();
            let opened = match known {
                Some(opened) => opened,
                None => {
                    // A mount that has gone away blocks whoever looks at it.
                    let place = self.place.clone();
                    let opened = tokio::task::spawn_blocking(move || Opened::at(&place)).await??;
                    self.opened.borrow_mut().get_or_insert(opened.into()).clone()
                }
            };
            Ok(opened.as_owner(work(&*opened.objects)).await?)
        };
        tokio::time::timeout(PATIENCE, opening_and_working).await?
    }
}

struct Opened {
    objects: Arc<dyn ObjectStore>,
    /// Its threads use files as the folder's owner. The region could not clear what root had written.
    owner: Option<Runtime>,
}

impl Opened {
    fn at(place: &StoreLocation) -> io::Result<Self> {
        let objects = place.open()?;
        let StoreLocation::Folder(folder) = place else { return Ok(Self { objects, owner: None }) };
        let folder = folder.metadata()?;
        let become_owner =
            move || _ = (setfsgid(Gid::from_raw(folder.gid())), setfsuid(Uid::from_raw(folder.uid())));
        Ok(Self {
            objects,
            owner: Some(runtime::Builder::new_current_thread().on_thread_start(become_owner).build()?),
        })
    }

    async fn as_owner<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        std::future::poll_fn(|context| {
            let _on_its_threads = self.owner.as_ref().map(Runtime::enter);
            work.as_mut().poll(context)
        })
        .await
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.owner.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_it_writes_is_the_folders_owners_and_what_is_damaged_it_does_not_give() {
        let (folder, team) = (tempfile::tempdir().unwrap(), "t".parse().unwrap());
        if Uid::effective().is_root() {
            std::os::unix::fs::chown(folder.path(), Some(12345), Some(12345)).unwrap();
        }
        let shortcut = DirectStore::to(StoreLocation::Folder(folder.path().into()));

        let digest = shortcut.put(&team, &"weights".into()).await.unwrap();

        let file = folder.path().join(chunk_path(&team, digest).as_ref());
        let owners: Vec<_> = file.ancestors().take(6).map(|path| path.metadata().unwrap().uid()).collect();
        assert_eq!(owners, [folder.path().metadata().unwrap().uid(); 6]);
        assert_eq!(shortcut.get(&team, digest).await.unwrap(), "weights");
        std::fs::write(file, "weighs").unwrap();
        assert_eq!(shortcut.get(&team, digest).await, None);
    }
}
