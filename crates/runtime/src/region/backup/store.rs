//! Whole files in a region's store, named by their time. They lie where no sweep looks.

use std::io;
use std::sync::Arc;

use futures::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use sunward_domain::{Duration, Timestamp};
use sunward_protocol::api::Backup;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

const ENDING: &str = ".jsonl.gz";

#[derive(Clone, Copy)]
pub(crate) enum Shelf {
    Backups,
    Archive,
}

impl Shelf {
    fn folder(self) -> &'static str {
        match self {
            Self::Backups => "backups/v1",
            Self::Archive => "archive/v1",
        }
    }
}

pub(crate) struct Shelves(pub Arc<dyn ObjectStore>);

impl Shelves {
    /// Oldest first.
    pub async fn list(&self, shelf: Shelf) -> io::Result<Vec<Backup>> {
        let objects: Vec<_> = self.0.list(Some(&shelf.folder().into())).try_collect().await?;
        let read = |object: ObjectMeta| {
            let taken_at =
                object.location.filename()?.strip_suffix(ENDING)?.replace('_', ":").parse().ok()?;
            Some(Backup { name: object.location.to_string(), taken_at, bytes: object.size })
        };
        let mut files: Vec<_> = objects.into_iter().filter_map(read).collect();
        files.sort_by_key(|file| file.taken_at);
        Ok(files)
    }

    /// It appears whole or not at all, and as the newest even if the clock has gone back.
    pub async fn put(&self, shelf: Shelf, time: Timestamp, from: &std::path::Path) -> io::Result<()> {
        let newest = self.list(shelf).await?.pop();
        let time = newest.map_or(time, |newest| time.max(newest.taken_at + Duration::from_millis(1)));
        // Not every file system takes a colon.
        let name = format!("{}/{}{ENDING}", shelf.folder(), time.to_string().replace(':', "_"));
        let mut object = BufWriter::new(self.0.clone(), name.into()).with_max_concurrency(2);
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

    pub async fn delete(&self, file: &Backup) -> io::Result<()> {
        Ok(self.0.delete(&file.name.as_str().into()).await?)
    }
}
