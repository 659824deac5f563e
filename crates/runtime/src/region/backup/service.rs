//! Backs up the state database while the region serves, and moves expired jobs from it to the archive.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use sunward_domain::{Duration, Policy, RegionName, Timestamp, policy};
use sunward_protocol::api::{ApiError, Backups};
use sunward_scheduler::region::{Order, Record};
use tokio::sync::{Notify, watch};

use super::file;
use super::store::{BackupStore, Collection};
use crate::driver::Clock;
use crate::region::storage::journal::Journal;
use crate::region::storage::lines::LineWriter;
use crate::region::storage::local::keys_under;
use crate::region::storage::store::unavailable;
use crate::region::storage::store_failure;

/// The time between a failed backup and the next try, unless the policy's interval is shorter.
const INTERVAL_AFTER_FAILURE: Duration = Duration::minutes(1);
/// How often the service checks the policy for a new backup interval.
const POLICY_CHECK_INTERVAL: Duration = Duration::seconds(5);
const JOBS_PER_ARCHIVE_FILE: usize = 100_000;

pub(crate) struct BackupService {
    region: RegionName,
    journal: Arc<Journal>,
    store: BackupStore,
    /// The local file to which a backup or an archive file is written before its upload.
    scratch: PathBuf,
    clock: Clock,
    /// Signals that an operator has asked for an immediate backup.
    requested: Notify,
    /// The error of the last round, if that round failed.
    failure: RefCell<Option<String>>,
}

impl BackupService {
    /// Creates the service. `private_folder` holds its scratch file, which contains every job.
    pub fn new(
        region: RegionName,
        journal: Arc<Journal>,
        store: BackupStore,
        private_folder: &Path,
        clock: Clock,
    ) -> Self {
        let scratch = private_folder.join("scratch.gz");
        Self { region, journal, store, scratch, clock, requested: Notify::new(), failure: None.into() }
    }

    /// Runs a round at the policy's interval and on request, until the process ends.
    pub async fn run(self: Rc<Self>, policies: watch::Receiver<Arc<Policy>>) {
        let newest = self.store.list(Collection::Backups).await.ok().and_then(|mut backups| backups.pop());
        let mut last_round =
            newest.map_or(Timestamp::default(), |backup| backup.taken_at.min(self.clock.now()));
        loop {
            let settings = policies.borrow().backups.clone();
            let due = last_round + self.interval(&settings);
            let wait = (due - self.clock.now()).min(POLICY_CHECK_INTERVAL).to_std();
            let is_requested = tokio::time::timeout(wait, self.requested.notified()).await.is_ok();
            if is_requested || self.clock.now() >= due {
                self.run_round(&settings).await;
                last_round = self.clock.now();
            }
        }
    }

    fn interval(&self, settings: &policy::Backups) -> Duration {
        if self.failure.borrow().is_some() {
            settings.every.min(INTERVAL_AFTER_FAILURE)
        } else {
            settings.every
        }
    }

    /// Backs up, archives and prunes. Each step runs even if an earlier one fails; the first error is kept.
    async fn run_round(&self, settings: &policy::Backups) {
        let backed_up = self.back_up().await;
        let archived = self.archive().await;
        let pruned = self.prune(settings).await;
        let error = backed_up.and(archived).and(pruned).err();
        if let Some(error) = &error {
            metrics::counter!("sunward_backup_failures_total").increment(1);
            tracing::error!("the backup failed: {error}");
        }
        self.failure.replace(error.map(|error| format!("{:.400}", error.to_string())));
    }

    pub async fn back_up(&self) -> io::Result<()> {
        let now = self.clock.now();
        let region = self.region.clone();
        let scratch = self.scratch.clone();
        let position = self.with_journal(log_position).await?;
        self.with_journal(move |journal| file::write(journal.local(), region, now, &scratch)).await?;
        self.journal.leadership().held().await;
        self.store.put(Collection::Backups, now, &self.scratch).await?;
        if let Some(position) = position {
            self.store.trim_log(position).await?;
        }
        metrics::gauge!("sunward_backup_timestamp_seconds").set(now.millis() as f64 / 1000.0);
        Ok(())
    }

    /// Moves expired jobs from the journal to the archive.
    /// A job is deleted only after its upload, so a crash may archive a job twice but cannot lose it.
    async fn archive(&self) -> io::Result<()> {
        loop {
            let scratch = self.scratch.clone();
            let removals = self.with_journal(move |journal| write_archive_file(journal, &scratch)).await?;
            if removals.is_empty() {
                return tokio::fs::remove_file(&self.scratch).await;
            }
            self.store.put(Collection::Archive, self.clock.now(), &self.scratch).await?;
            let journal = self.journal.clone();
            tokio::task::spawn_blocking(move || journal.commit(removals)).await?;
        }
    }

    /// Deletes all but the newest `keep` backups, and the archive files that are older than `keep_archive`.
    async fn prune(&self, settings: &policy::Backups) -> io::Result<()> {
        let backups = self.store.list(Collection::Backups).await?;
        let archive = self.store.list(Collection::Archive).await?;
        let surplus = backups.iter().rev().skip(settings.keep.into());
        let expired = archive.iter().filter(|file| file.taken_at + settings.keep_archive < self.clock.now());
        for file in surplus.chain(expired) {
            self.journal.leadership().held().await;
            self.store.delete(file).await?;
        }
        Ok(())
    }

    /// Starts a round soon, whatever the schedule.
    pub fn request(&self) {
        self.failure.take();
        self.requested.notify_one();
    }

    /// Lists the backups. With `start_backup`, it also starts a new round, but does not wait for it.
    pub async fn status(&self, start_backup: bool) -> Result<Backups, ApiError> {
        let as_of = self.clock.now();
        if start_backup {
            self.request();
        }
        let backups =
            self.store.list(Collection::Backups).await.map_err(|error| store_failure(unavailable(error)))?;
        Ok(Backups { region: self.region.clone(), as_of, backups, failure: self.failure.borrow().clone() })
    }

    /// Runs `work` on a thread that may block.
    async fn with_journal<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Journal) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let journal = self.journal.clone();
        tokio::task::spawn_blocking(move || work(&journal)).await?
    }
}

/// The journal's position in the shared log, if the region has a standby.
fn log_position(journal: &Journal) -> io::Result<Option<u64>> {
    let mut found = journal.local().records(keys_under(&Record::ForgetLogPosition.key()), Order::Ascending);
    Ok(if let Some(Record::LogPosition(position)) = found.next().transpose()? {
        Some(position)
    } else {
        None
    })
}

/// Writes the next batch of expired jobs to a file, and returns the records that remove them from the journal.
fn write_archive_file(journal: &Journal, path: &Path) -> io::Result<Vec<Record>> {
    let mut file = LineWriter::new(File::create(path)?);
    let mut removals = Vec::new();
    let expired = journal.local().records(keys_under(Record::ARCHIVED), Order::Ascending);
    for record in expired.take(JOBS_PER_ARCHIVE_FILE) {
        if let Record::Archived(job) = record? {
            file.line(&serde_json::to_vec(&job)?)?;
            removals.push(Record::ForgetArchived(job.summary.id));
        }
    }
    file.finish()?;
    Ok(removals)
}
