//! The state database on this machine, in sled. No other module knows about sled or its files.
//!
//! A commit is appended to a [redo log](redo). When the redo log is full, all of its commits are flushed to
//! sled as one [batch], apart from the records that belong in the [history].
//!
//! Both sled and the redo log treat corruption as a torn write, and silently open without whatever follows
//! it. Two checks detect such a loss: sled holds the sum of all records' checksums, and a separate file holds
//! the number of commits.

mod batch;
mod format;
mod history;
mod redo;
mod replacement;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::panic::{self, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, mpsc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sunward_domain::RegionName;
use sunward_files::make_private_folder;
use sunward_scheduler::region::{Order, Record, Stored};

use self::batch::{Batch, BatchFile};
use self::history::History;
use self::redo::RedoLog;
pub(crate) use self::replacement::Replacement;
use super::commit::{self, Change, Changes, changes_of};
use crate::Error;

/// The database's folder, within the region's state folder.
const FOLDER: &str = "records";
const COMMITS_FILE: &str = "commits";
const BATCH_FILE: &str = "batch";
const REDO_FILE: &str = "redo";
/// The key of the [`Totals`] in sled.
const TOTALS_KEY: &str = "tally";
/// The size of sled's cache, which in practice uses several times this much memory.
/// It is small because the region keeps the records that it often needs in memory.
const CACHE_BYTES: u64 = 2 << 20;
const RECORDS_PER_BATCH: usize = 1000;
const RECORDS_PER_PAGE: usize = 256;

pub(crate) struct SledJournal {
    db: sled::Db,
    history: History,
    /// The changes that are not in sled yet. They have their own lock, so that a read does not wait for a sync.
    unflushed: Mutex<Changes>,
    writer: Mutex<Writer>,
}

/// A range of keys. Its start must not lie after its end.
pub(crate) type Keys = (Bound<String>, Bound<String>);

/// The keys that begin with `prefix`.
pub(crate) fn keys_under(prefix: &str) -> Keys {
    (Bound::Included(prefix.into()), Bound::Excluded(format!("{prefix}{}", char::MAX)))
}

struct Writer {
    /// The number of commits, including those that are only in the redo log.
    commits: u64,
    /// The wrapping sum of the checksums of the records that are in sled.
    checksum_sum: u64,
    history_commit: u64,
    redo: RedoLog,
    batch_file: BatchFile,
    commits_file: File,
    sled_files: SledFiles,
    /// The records, as JSON, that have been committed since the running export began.
    export_backlog: Option<Vec<Bytes>>,
}

/// The integrity data that is stored with each flush.
#[derive(Default, Serialize, Deserialize)]
struct Totals {
    commits: u64,
    /// The wrapping sum of every record's checksum.
    #[serde(rename = "sum")]
    checksum_sum: u64,
    /// The last commit that added to the history.
    #[serde(default)]
    history_commit: u64,
}

fn checksum(value: &[u8]) -> u64 {
    crc32fast::hash(value).into()
}

impl SledJournal {
    /// The database's folder, which only the region's user can read.
    pub fn folder(state: &Path) -> PathBuf {
        state.join(FOLDER)
    }

    /// A new folder for a database that is being replaced, and must not be deleted.
    pub fn set_aside_folder(state: &Path) -> PathBuf {
        state.join(format!("{FOLDER}.before-{}", crate::wall_clock().millis()))
    }

    /// Opens or creates the database in a state folder, verifies it, and returns all that it holds.
    pub fn open(state: &Path, region: &RegionName) -> Result<(Self, Stored), Error> {
        format::check_or_create(state, region)?;
        let folder = Self::folder(state);
        let damaged = |problem: String| Error::Damaged { path: folder.clone(), problem };
        let opened = catch_panic(|| Self::open_folder(&folder))
            .ok_or_else(|| damaged("its database cannot be read".into()))?;
        opened.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied
            | ErrorKind::StorageFull
            | ErrorKind::QuotaExceeded
            | ErrorKind::ReadOnlyFilesystem
            | ErrorKind::OutOfMemory => Error::at(&folder)(error),
            _ => damaged(error.to_string()),
        })
    }

    fn open_folder(folder: &Path) -> io::Result<(Self, Stored)> {
        make_private_folder(folder)?;
        let db = open_sled(folder)?;
        let (batch_file, unfinished) = BatchFile::open(&folder.join(BATCH_FILE))?;
        unfinished.iter().try_for_each(|batch| batch.apply_to(&db))?;
        let Loaded { mut stored, totals, checksum_sum } = load(&db)?;
        let (redo, redo_commits) = RedoLog::open(&folder.join(REDO_FILE), totals.commits)?;
        let mut unflushed = Changes::new();
        for line in redo_commits.iter().flat_map(|commit| commit.lines()) {
            let record: Record = serde_json::from_str(line)?;
            unflushed.extend(changes_of(std::slice::from_ref(&record))?);
            stored.apply(record);
        }
        let commits = totals.commits + redo_commits.len() as u64;

        let (commits_file, expected_commits) = open_commits_file(&folder.join(COMMITS_FILE))?;
        let damaged = |problem: String| Err(io::Error::new(ErrorKind::InvalidData, problem));
        if commits < expected_commits {
            return damaged(format!("it has {commits} of the {expected_commits} changes that were stored"));
        }
        if checksum_sum != totals.checksum_sum {
            return damaged("some records are missing or changed".into());
        }
        let history_commit = totals.history_commit;
        let history = History::open(folder, history_commit)?;
        let mut sled_files = SledFiles::open(folder)?;
        if unfinished.is_some() {
            sled_files.sync()?;
            batch_file.clear()?;
        }
        let writer = Writer {
            commits,
            checksum_sum,
            history_commit,
            redo,
            batch_file,
            commits_file,
            sled_files,
            export_backlog: None,
        };
        Ok((Self { db, history, unflushed: Mutex::new(unflushed), writer: Mutex::new(writer) }, stored))
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().expect("a panic ends the process")
    }

    fn unflushed(&self) -> MutexGuard<'_, Changes> {
        self.unflushed.lock().expect("a panic ends the process")
    }

    /// Applies the records in order and atomically, and returns once they are durable.
    pub fn commit(&self, records: Vec<Record>) -> io::Result<()> {
        self.apply(&changes_of(&records)?)
    }

    /// Applies the changes atomically, and returns once they are durable.
    pub fn apply(&self, changes: &Changes) -> io::Result<()> {
        let writer = &mut *self.writer();
        if let Some(backlog) = &mut writer.export_backlog {
            backlog.extend(changes.values().map(|change| change.json.clone()));
        }
        writer.commits += 1;
        let is_durable = writer.redo.append(writer.commits, commit::lines(changes))?;
        self.unflushed().extend(changes.iter().map(|(key, change)| (key.clone(), change.clone())));
        if !is_durable {
            self.flush(writer)?;
        }
        writer.commits_file.write_all_at(format!("{:20}\n", writer.commits).as_bytes(), 0)
    }

    /// Passes a consistent snapshot to `emit`, as one JSON record at a time. Only one export may run at a time.
    ///
    /// The records that are committed during the scan are emitted too. So a key may appear more than once, and
    /// its last record counts.
    pub fn export(&self, emit: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        self.writer().export_backlog = Some(Vec::new());
        let mut keys = (Bound::Unbounded, Bound::Unbounded);
        let mut scan = || {
            loop {
                let page = self.page(&keys, Order::Ascending, RECORDS_PER_BATCH)?;
                let backlog = self.writer().export_backlog.replace(Vec::new()).unwrap_or_default();
                page.iter().map(|(_, json)| json).chain(&backlog).try_for_each(|json| emit(json))?;
                let Some((last, _)) = page.last() else { return Ok(()) };
                keys.0 = Bound::Excluded(last.clone());
            }
        };
        let result = scan();
        self.writer().export_backlog = None;
        result
    }

    /// Reads the records within `keys`, a page at a time. A commit may fall between two pages.
    pub fn records(&self, keys: Keys, order: Order) -> impl Iterator<Item = io::Result<Record>> {
        self.lines(keys, order).map(|json| Ok(serde_json::from_slice(&json?)?))
    }

    fn lines(&self, mut keys: Keys, order: Order) -> impl Iterator<Item = io::Result<Bytes>> {
        // Pages start small, because most readers want only the first record or two.
        let mut most = 1;
        let mut has_ended = false;
        let pages = std::iter::from_fn(move || {
            if has_ended {
                return None;
            }
            most = (most * 4).min(RECORDS_PER_PAGE);
            let page = self.page(&keys, order, most);
            has_ended = !page.as_ref().is_ok_and(|page| page.len() == most);
            if let Some((last, _)) = page.as_ref().ok().and_then(|page| page.last()) {
                let passed = if order == Order::Ascending { &mut keys.0 } else { &mut keys.1 };
                *passed = Bound::Excluded(last.clone());
            }
            Some(page.map_or_else(|error| vec![Err(error)], |page| page.into_iter().map(Ok).collect()))
        });
        pages.flatten().map(|entry| Ok(entry?.1))
    }

    /// Reads and counts the finished jobs that are not part of [`Stored`].
    pub fn count_finished_jobs(&self) -> io::Result<usize> {
        self.lines(keys_under(Record::FINISHED), Order::Ascending)
            .try_fold(0, |count, json| json.map(|_| count + 1))
    }

    /// The keys and the JSON of the first `most` records within `keys`.
    fn page(&self, keys: &Keys, order: Order, most: usize) -> io::Result<Vec<(String, Bytes)>> {
        let unflushed = self.unflushed();
        let removals = unflushed.range(keys.clone()).filter(|(_, change)| change.is_removal).count();
        let in_sled = order.of(self.db.range(keys.clone()));
        let mut found: BTreeMap<_, _> =
            self.history.page(keys, order, most + removals)?.into_iter().collect();
        for entry in
            in_sled.filter(|entry| !matches!(entry, Ok((key, _)) if *key == TOTALS_KEY)).take(most + removals)
        {
            let (key, json) = entry?;
            found.insert(String::from_utf8(key.to_vec()).map_err(io::Error::other)?, Bytes::from_owner(json));
        }
        for (key, change) in order.of(unflushed.range(keys.clone())).take(most + removals) {
            if change.is_removal {
                found.remove(key);
            } else {
                found.insert(key.clone(), change.json.clone());
            }
        }
        Ok(order.of(found.into_iter()).take(most).collect())
    }

    /// Writes the unflushed changes to sled durably, and empties the redo log.
    /// After a failure the changes remain unflushed, and the redo log stays closed until a flush succeeds.
    fn flush(&self, writer: &mut Writer) -> io::Result<()> {
        writer.redo.close();
        let mut checksum_sum = writer.checksum_sum;
        let unflushed = self.unflushed().clone();
        let (for_sled, for_history): (Changes, Changes) =
            unflushed.into_iter().partition(|(key, _)| !Record::is_history(key));
        // The history gains records before sled changes, and loses them afterwards. A crash in between then
        // leaves a job in two places, never in none.
        let (removals, additions): (Vec<_>, Vec<_>) =
            for_history.iter().partition(|(_, change)| change.is_removal);
        self.history.write(writer.commits, &additions)?;
        if !additions.is_empty() {
            writer.history_commit = writer.commits;
        }
        for (key, Change { json, is_removal, .. }) in &for_sled {
            if let Some(old) = self.db.get(key)? {
                checksum_sum = checksum_sum.wrapping_sub(checksum(&old));
            }
            if !is_removal {
                checksum_sum = checksum_sum.wrapping_add(checksum(json));
            }
        }
        let totals = Totals { commits: writer.commits, checksum_sum, history_commit: writer.history_commit };
        let batch = Batch { totals: serde_json::to_vec(&totals)?, changes: for_sled };
        writer.batch_file.save(&batch)?;
        batch.apply_to(&self.db)?;
        writer.checksum_sum = checksum_sum;
        writer.sled_files.sync()?;
        writer.batch_file.clear()?;
        self.history.write(writer.commits, &removals)?;
        self.unflushed().clear();
        writer.redo.reset();
        Ok(())
    }
}

/// sled's own files, which the journal has to sync itself.
/// sled's `flush` only starts the write-back, which does not survive a power cut.
struct SledFiles {
    main_file: File,
    /// The folder in which sled gives each large page a file of its own.
    blob_folder: PathBuf,
    synced_blobs: BTreeSet<OsString>,
}

impl SledFiles {
    /// Also syncs what sled may just have created: its configuration, and the folders' entries.
    fn open(folder: &Path) -> io::Result<Self> {
        for path in [&folder.join("conf"), folder, &folder.join("..")] {
            File::open(path)?.sync_all()?;
        }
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

/// Runs `open` with the process's panic hook replaced, and returns `None` if it panics.
/// Some corruption makes sled panic, and an agent's hook would end the process with no advice on how to recover.
fn catch_panic<T>(open: impl FnOnce() -> T + UnwindSafe) -> Option<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|panic| tracing::debug!("{panic}")));
    let result = panic::catch_unwind(open);
    panic::set_hook(hook);
    result.ok()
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

/// Opens the file that counts the commits, and returns the count, which is a lower bound.
/// The file is written after a commit is durable and is never synced, so a power cut can only leave it behind.
fn open_commits_file(path: &Path) -> io::Result<(File, u64)> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let commits = io::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    Ok((file, commits))
}

/// The contents of sled.
struct Loaded {
    stored: Stored,
    totals: Totals,
    /// The sum of the checksums of the records that were found, to compare with `totals`.
    checksum_sum: u64,
}

/// Reads every record. A second thread iterates over sled while this thread parses the JSON.
fn load(db: &sled::Db) -> io::Result<Loaded> {
    let (sender, batches) = mpsc::sync_channel(16);
    std::thread::scope(|scope| {
        let reader = scope.spawn(move || {
            let mut entries = db.iter().peekable();
            let mut totals = Totals::default();
            let mut checksum_sum = 0_u64;
            while entries.peek().is_some() {
                let mut values = Vec::new();
                for entry in entries.by_ref().take(RECORDS_PER_BATCH) {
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
            io::Result::Ok((totals, checksum_sum))
        });
        let mut stored = Stored::default();
        for value in batches.into_iter().flatten() {
            stored.apply(serde_json::from_str(str::from_utf8(&value).map_err(io::Error::other)?)?);
        }
        let (totals, checksum_sum) = reader.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?;
        Ok(Loaded { stored, totals, checksum_sum })
    })
}

#[cfg(test)]
mod tests;
