//! Copies the region's record to its store while it serves, and moves forgotten jobs to the archive there.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sunward_domain::{Duration, Policy, RegionName, Timestamp, policy};
use sunward_protocol::api::{ApiError, Backups};
use sunward_scheduler::region::Record;
use tokio::sync::{Notify, watch};

use super::file::{self, LineWriter};
use super::store::{Shelf, Shelves};
use crate::driver::Clock;
use crate::region::storage::journal::{self, Journal};

const PAUSE_AFTER_FAILURE: Duration = Duration::minutes(1);
/// How soon a new policy is noticed.
const LOOK_EVERY: Duration = Duration::seconds(5);
const JOBS_PER_ARCHIVE_FILE: usize = 100_000;

pub(crate) struct Keeper {
    region: RegionName,
    journal: Journal,
    shelves: Shelves,
    scratch: PathBuf,
    clock: Clock,
    wanted: Notify,
    failure: RefCell<Option<String>>,
}

pub(crate) fn scratch_file(state: &Path) -> PathBuf {
    state.join(journal::FOLDER).join("scratch.gz")
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

impl Keeper {
    pub fn new(region: RegionName, journal: Journal, shelves: Shelves, state: &Path, clock: Clock) -> Self {
        Self {
            region,
            journal,
            shelves,
            scratch: scratch_file(state),
            clock,
            wanted: Notify::new(),
            failure: None.into(),
        }
    }

    pub async fn keep_backing_up(&self, policies: watch::Receiver<Arc<Policy>>) {
        let newest = self.shelves.list(Shelf::Backups).await.ok().and_then(|mut backups| backups.pop());
        let mut tried_at =
            newest.map_or(Timestamp::default(), |backup| backup.taken_at.min(self.clock.now()));
        loop {
            let rules = policies.borrow().backups.clone();
            let pause = if self.failure.borrow().is_some() {
                rules.every.min(PAUSE_AFTER_FAILURE)
            } else {
                rules.every
            };
            let wait = (tried_at + pause - self.clock.now()).min(LOOK_EVERY).to_std();
            if tokio::time::timeout(wait, self.wanted.notified()).await.is_err()
                && self.clock.now() < tried_at + pause
            {
                continue;
            }
            let done =
                async { self.back_up().await.and(self.archive().await).and(self.prune(&rules).await) }.await;
            if let Err(error) = &done {
                metrics::counter!("sunward_backup_failures_total").increment(1);
                tracing::error!("the backup failed: {error}");
            }
            *self.failure.borrow_mut() = done.err().map(|error| format!("{:.400}", error.to_string()));
            tried_at = self.clock.now();
        }
    }

    pub async fn back_up(&self) -> io::Result<()> {
        let (journal, region, path, now) =
            (self.journal.clone(), self.region.clone(), self.scratch.clone(), self.clock.now());
        off_thread(move || file::write(&journal, region, now, &path)).await?;
        self.shelves.put(Shelf::Backups, now, &self.scratch).await?;
        metrics::gauge!("sunward_backup_timestamp_seconds").set(now.millis() as f64 / 1000.0);
        Ok(())
    }

    /// A crash in the middle leaves a job in the archive twice, never not at all.
    async fn archive(&self) -> io::Result<()> {
        loop {
            let (journal, path) = (self.journal.clone(), self.scratch.clone());
            let keys = off_thread(move || write_archive(&journal, &path)).await?;
            if keys.is_empty() {
                return tokio::fs::remove_file(&self.scratch).await;
            }
            self.shelves.put(Shelf::Archive, self.clock.now(), &self.scratch).await?;
            let journal = self.journal.clone();
            off_thread(move || journal.remove(keys)).await?;
        }
    }

    async fn prune(&self, rules: &policy::Backups) -> io::Result<()> {
        let backups = self.shelves.list(Shelf::Backups).await?.into_iter().rev().skip(rules.keep.into());
        let archives = self.shelves.list(Shelf::Archive).await?.into_iter();
        for file in
            backups.chain(archives.filter(|file| file.taken_at + rules.keep_archive < self.clock.now()))
        {
            self.shelves.delete(&file).await?;
        }
        Ok(())
    }

    pub async fn status(&self, begins_one: bool) -> Result<Backups, ApiError> {
        let as_of = self.clock.now();
        if begins_one {
            self.failure.take();
            self.wanted.notify_one();
        }
        let backups = self.shelves.list(Shelf::Backups).await;
        let backups = backups.map_err(|error| {
            crate::region::storage::store_failure(crate::region::storage::store::unavailable(error))
        })?;
        Ok(Backups { region: self.region.clone(), as_of, backups, failure: self.failure.borrow().clone() })
    }
}

/// Returns the keys of what it has written.
fn write_archive(journal: &Journal, path: &Path) -> io::Result<Vec<String>> {
    let (mut file, mut keys) = (LineWriter::create(path)?, Vec::new());
    for record in journal.archived()?.take(JOBS_PER_ARCHIVE_FILE) {
        let record = record?;
        if let Record::Archived(job) = &record {
            file.line(&serde_json::to_vec(job)?)?;
        }
        keys.push(record.key());
    }
    file.finish().map(|()| keys)
}
