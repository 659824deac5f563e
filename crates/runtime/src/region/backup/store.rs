//! The backups and archive files in a region's store, each named by its time.
//!
//! They are outside the prefix that garbage collection sweeps.

use std::io;
use std::sync::Arc;

use futures::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use sunward_domain::{Duration, RegionName, Timestamp};
use sunward_protocol::api::Backup;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

use super::file::{self, ReadError};
use crate::Error;
use crate::region::snapshot::Snapshot;
use crate::region::storage::shared_log;
use crate::region::storage::store::RegionStore;

/// The size of the parts of an upload, which is the least that S3 allows.
const PART_BYTES: usize = 5 << 20;
const EXTENSION: &str = ".jsonl.gz";

#[derive(Clone, Copy)]
pub(crate) enum Collection {
    Backups,
    Archive,
}

impl Collection {
    fn folder(self) -> &'static str {
        match self {
            Self::Backups => "backups/v1",
            Self::Archive => "archive/v1",
        }
    }
}

#[derive(Clone)]
pub(crate) struct BackupStore(Arc<dyn ObjectStore>);

impl BackupStore {
    pub fn new(store: &RegionStore) -> Self {
        Self(store.objects())
    }

    /// Lists a collection's files, oldest first.
    pub async fn list(&self, collection: Collection) -> io::Result<Vec<Backup>> {
        let objects: Vec<_> = self.0.list(Some(&collection.folder().into())).try_collect().await?;
        let describe = |object: ObjectMeta| {
            let taken_at =
                object.location.filename()?.strip_suffix(EXTENSION)?.replace('_', ":").parse().ok()?;
            Some(Backup { name: object.location.to_string(), taken_at, bytes: object.size })
        };
        let mut files: Vec<_> = objects.into_iter().filter_map(describe).collect();
        files.sort_by_key(|file| file.taken_at);
        Ok(files)
    }

    /// Uploads a local file atomically, under the name of `time`.
    /// If the clock has gone back, a later time is used, so that the upload is always the newest file.
    pub async fn put(
        &self,
        collection: Collection,
        time: Timestamp,
        from: &std::path::Path,
    ) -> io::Result<()> {
        let newest = self.list(collection).await?.pop();
        let time = newest.map_or(time, |newest| time.max(newest.taken_at + Duration::from_millis(1)));
        // Some file systems do not allow a colon in a name.
        let name = format!("{}/{}{EXTENSION}", collection.folder(), time.to_string().replace(':', "_"));
        let mut object =
            BufWriter::with_capacity(self.0.clone(), name.into(), PART_BYTES).with_max_concurrency(1);
        match tokio::io::copy(&mut File::open(from).await?, &mut object).await {
            Ok(_) => object.shutdown().await,
            Err(error) => {
                _ = object.abort().await;
                Err(error)
            }
        }
    }

    pub async fn get(&self, file: &Backup) -> io::Result<bytes::Bytes> {
        Ok(self.0.get(&file.name.as_str().into()).await?.bytes().await?)
    }

    /// Fetches the last of `backups` that is undamaged, and adds a line to `skipped` for each that is not.
    pub async fn newest_undamaged(
        &self,
        backups: &[Backup],
        region: &RegionName,
        skipped: &mut Vec<String>,
    ) -> Result<Option<Snapshot>, Error> {
        for backup in backups.iter().rev() {
            match file::verify(self.get(backup).await.map_err(Error::Store)?, region) {
                Ok(snapshot) => return Ok(Some(snapshot)),
                Err(ReadError::Incompatible(problem)) => {
                    return Err(Error::Config(format!("{}: {problem}", backup.name)));
                }
                Err(ReadError::Damaged(problem)) => skipped.push(format!("{}: {problem}", backup.name)),
            }
        }
        Ok(None)
    }

    /// Deletes the old entries of the shared log before `position`, which a backup now holds.
    pub async fn trim_log(&self, position: u64) -> io::Result<()> {
        Ok(shared_log::trim(&*self.0, position).await?)
    }

    pub async fn delete(&self, file: &Backup) -> io::Result<()> {
        Ok(self.0.delete(&file.name.as_str().into()).await?)
    }
}
