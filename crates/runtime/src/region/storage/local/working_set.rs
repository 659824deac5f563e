//! The records that a region starts with, in sled. No other module knows about sled or its files.
//!
//! sled treats corruption as a torn write, and silently opens without whatever follows it. The sum of all records'
//! checksums is stored with each batch, to detect such a loss.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sunward_scheduler::region::{Order, Stored};

use super::batch::{Batch, BatchFile};
use super::{Keys, Page};
use crate::region::storage::commit::{Change, Changes};

const BATCH_FILE: &str = "batch";
/// The key of the [`Totals`].
const TOTALS_KEY: &str = "tally";
/// The size of sled's cache, which in practice uses several times this much memory.
/// It is small because the region keeps the records that it often needs in memory.
const CACHE_BYTES: u64 = 2 << 20;
const RECORDS_PER_READ: usize = 1000;

/// The handle for reading.
pub(super) struct WorkingSet(sled::Db);

pub(super) struct WorkingSetWriter {
    db: sled::Db,
    batch_file: BatchFile,
    files: SledFiles,
    totals: Totals,
}

/// The integrity data that is stored with each batch.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    /// The number of commits that sled has.
    pub commits: u64,
    /// The wrapping sum of every record's checksum.
    #[serde(rename = "sum")]
    checksum_sum: u64,
    /// The last commit that added to the history.
    #[serde(default)]
    pub history_commit: u64,
}

fn checksum(value: &[u8]) -> u64 {
    crc32fast::hash(value).into()
}

impl WorkingSet {
    /// Opens or creates the files, verifies them, and returns all that they hold.
    pub fn open(folder: &Path) -> io::Result<(Self, WorkingSetWriter, Stored)> {
        let db = open_sled(folder)?;
        let (batch_file, unfinished) = BatchFile::open(&folder.join(BATCH_FILE))?;
        unfinished.iter().try_for_each(|batch| apply(&db, batch))?;
        let (stored, totals) = load(&db)?;
        let mut files = SledFiles::open(folder)?;
        if unfinished.is_some() {
            files.sync()?;
            batch_file.clear()?;
        }
        Ok((Self(db.clone()), WorkingSetWriter { db, batch_file, files, totals }, stored))
    }

    /// The first `most` records within `keys`.
    pub fn page(&self, keys: &Keys, order: Order, most: usize) -> io::Result<Page> {
        let is_totals = |entry: &sled::Result<_>| matches!(entry, Ok((key, _)) if *key == TOTALS_KEY);
        let read = |entry: sled::Result<(sled::IVec, sled::IVec)>| {
            let (key, json) = entry?;
            Ok((String::from_utf8(key.to_vec()).map_err(io::Error::other)?, Bytes::from_owner(json)))
        };
        order.of(self.0.range(keys.clone())).filter(|entry| !is_totals(entry)).take(most).map(read).collect()
    }
}

impl WorkingSetWriter {
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Applies the changes of the commits up to number `commits`, atomically and durably.
    pub fn write(&mut self, changes: Changes, commits: u64, history_commit: u64) -> io::Result<()> {
        let totals = Totals { commits, history_commit, checksum_sum: self.checksum_sum_after(&changes)? };
        let batch = Batch { totals: serde_json::to_vec(&totals)?, changes };
        self.batch_file.save(&batch)?;
        apply(&self.db, &batch)?;
        self.totals = totals;
        self.files.sync()?;
        self.batch_file.clear()
    }

    fn checksum_sum_after(&self, changes: &Changes) -> io::Result<u64> {
        changes.iter().try_fold(self.totals.checksum_sum, |sum, (key, Change { json, is_removal, .. })| {
            let old = self.db.get(key)?.map_or(0, |old| checksum(&old));
            Ok(sum.wrapping_sub(old).wrapping_add(if *is_removal { 0 } else { checksum(json) }))
        })
    }
}

fn apply(db: &sled::Db, Batch { totals, changes }: &Batch) -> io::Result<()> {
    let mut batch = sled::Batch::default();
    for (key, change) in changes {
        if change.is_removal {
            batch.remove(key.as_str());
        } else {
            batch.insert(key.as_str(), &change.json[..]);
        }
    }
    batch.insert(TOTALS_KEY, &totals[..]);
    db.apply_batch(batch)?;
    db.flush()?;
    Ok(())
}

/// Reads and verifies every record. A second thread iterates over sled while this thread parses the JSON.
fn load(db: &sled::Db) -> io::Result<(Stored, Totals)> {
    let (sender, batches) = mpsc::sync_channel(16);
    std::thread::scope(|scope| {
        let reader = scope.spawn(move || {
            let mut entries = db.iter().peekable();
            let mut totals = Totals::default();
            let mut checksum_sum = 0_u64;
            while entries.peek().is_some() {
                let mut values = Vec::new();
                for entry in entries.by_ref().take(RECORDS_PER_READ) {
                    let (key, value) = entry?;
                    if key == TOTALS_KEY {
                        totals = serde_json::from_slice(&value)?;
                    } else {
                        checksum_sum = checksum_sum.wrapping_add(checksum(&value));
                        values.push(value);
                    }
                }
                sender.send(values).map_err(io::Error::other)?;
            }
            if checksum_sum != totals.checksum_sum {
                return Err(io::Error::new(ErrorKind::InvalidData, "some records are missing or changed"));
            }
            Ok(totals)
        });
        let mut stored = Stored::default();
        for value in batches.into_iter().flatten() {
            stored.apply(serde_json::from_str(str::from_utf8(&value).map_err(io::Error::other)?)?);
        }
        Ok((stored, reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
    })
}

fn open_sled(folder: &Path) -> io::Result<sled::Db> {
    // sled's threads keep this file locked for a moment after a database is closed, and sled fails to open
    // a locked database. Taking the lock here waits for them.
    if let Ok(main_file) = File::open(folder.join("db")) {
        main_file.lock()?;
    }
    remove_unfinished_snapshots(folder)?;
    Ok(sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?)
}

/// Deletes the snapshots that sled began and did not finish, as after a kill or on a full disk.
/// sled would take such a snapshot for its newest, fail to read it, and not try the complete one before it.
fn remove_unfinished_snapshots(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// sled's own files, which have to be synced here.
/// sled's `flush` only starts the write-back, which does not survive a power cut.
struct SledFiles {
    main_file: File,
    /// The folder in which sled gives each large page a file of its own.
    blob_folder: PathBuf,
    synced_blobs: BTreeSet<OsString>,
}

impl SledFiles {
    /// Also syncs sled's configuration, which it may just have created.
    fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder.join("conf"))?.sync_all()?;
        let main_file = File::open(folder.join("db"))?;
        Ok(Self { main_file, blob_folder: folder.join("blobs"), synced_blobs: BTreeSet::new() })
    }

    fn sync(&mut self) -> io::Result<()> {
        let blobs: BTreeSet<_> = fs::read_dir(&self.blob_folder)?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<_>>()?;
        let mut unsynced: Vec<_> =
            blobs.difference(&self.synced_blobs).map(|name| self.blob_folder.join(name)).collect();
        if !unsynced.is_empty() {
            unsynced.push(self.blob_folder.clone());
        }
        for path in unsynced {
            match File::open(path) {
                // sled has deleted the blob since it was listed.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => file?.sync_all()?,
            }
        }
        self.synced_blobs = blobs;
        self.main_file.sync_data()
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{copy_of, fetched};
    use super::*;
    use crate::region::storage::commit::changes_of;

    #[test]
    fn a_batch_of_which_sled_kept_only_a_part_is_completed_and_a_torn_one_is_ignored() {
        let folder = tempfile::tempdir().unwrap();
        let (_, mut writer, _) = WorkingSet::open(folder.path()).unwrap();
        writer.write(changes_of(&[fetched(0)]).unwrap(), 1, 0).unwrap();
        let mut changes = changes_of(&[fetched(1), fetched(2)]).unwrap();
        // This build would write the line otherwise, as it may a number or another release's record.
        changes.values_mut().for_each(|change| change.json = [b" ", &change.json[..]].concat().into());
        let totals = Totals {
            commits: 2,
            checksum_sum: writer.checksum_sum_after(&changes).unwrap(),
            history_commit: 0,
        };
        writer
            .batch_file
            .save(&Batch { totals: serde_json::to_vec(&totals).unwrap(), changes: changes.clone() })
            .unwrap();
        let torn = copy_of(folder.path());
        File::options().write(true).open(torn.path().join(BATCH_FILE)).unwrap().set_len(700).unwrap();
        let (key, change) = changes.first_key_value().unwrap();
        writer.db.insert(key, &change.json[..]).and_then(|_| writer.db.flush()).unwrap();
        drop(writer);

        let found =
            [&folder, &folder, &torn].map(|folder| WorkingSet::open(folder.path()).unwrap().2.fetched.len());

        assert_eq!(found, [3, 3, 1]);
    }
}
