//! The interface to a region's open state database.

use std::io;
use std::sync::Arc;

use sunward_scheduler::region::Record;

use crate::driver::Disk;

/// A durable map from each record's key to the latest record with that key.
///
/// The driver commits to the journal while backups and the archiver use it from other threads.
/// Every method may block on the disk.
pub(crate) trait Journal: Send + Sync {
    /// Applies the records in order and atomically, and returns once they are durable.
    fn commit(&self, records: Vec<Record>) -> io::Result<()>;

    /// Passes a consistent snapshot to `emit`, as one JSON record at a time.
    ///
    /// Commits continue during the export, so a key may appear more than once, and its last record counts.
    /// Only one export may run at a time, and not at the same time as [`Self::remove`].
    fn export(&self, emit: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()>;

    /// Returns the records of finished jobs that wait to be moved to the archive.
    fn jobs_to_archive(&self) -> io::Result<Box<dyn Iterator<Item = io::Result<Record>>>>;

    /// Durably deletes the records with these keys. The archiver calls it once the jobs are in the archive.
    fn remove(&self, keys: Vec<String>) -> io::Result<()>;
}

impl Disk<Record> for Arc<dyn Journal> {
    fn write(&mut self, records: Vec<Record>) -> io::Result<()> {
        self.commit(records)
    }
}
