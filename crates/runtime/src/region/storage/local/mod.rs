//! The state database on this machine.
//!
//! A commit is appended to a [redo log](redo). When the redo log is full, all of its commits are flushed: the
//! records that the region starts with to the [working set](working_set), and the others to the [history].
//!
//! The redo log treats corruption as a torn write, and silently opens without whatever follows it. A separate file
//! holds the number of commits, to detect such a loss.

mod batch;
mod format;
mod history;
mod redo;
mod replacement;
mod working_set;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::panic::{self, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;
use sunward_domain::RegionName;
use sunward_files::make_private_folder;
use sunward_scheduler::region::{Order, Record, Stored};

use self::history::History;
use self::redo::RedoLog;
pub(crate) use self::replacement::Replacement;
use self::working_set::{WorkingSet, WorkingSetWriter};
use super::commit::{self, Changes, changes_of};
use crate::Error;

/// The database's folder, within the region's state folder.
const FOLDER: &str = "records";
const COMMITS_FILE: &str = "commits";
const REDO_FILE: &str = "redo";
const RECORDS_PER_PAGE: usize = 256;

pub(crate) struct LocalDatabase {
    working_set: WorkingSet,
    history: History,
    /// The changes that are only in the redo log. They have their own lock, so that a read does not wait for a sync.
    unflushed: Mutex<Changes>,
    writer: Mutex<Writer>,
}

/// Some records in order, each as its key and its JSON.
type Page = Vec<(String, Bytes)>;

/// A range of keys. Its start must not lie after its end.
pub(crate) type Keys = (Bound<String>, Bound<String>);

/// The keys that begin with `prefix`.
pub(crate) fn keys_under(prefix: &str) -> Keys {
    (Bound::Included(prefix.into()), Bound::Excluded(format!("{prefix}{}", char::MAX)))
}

struct Writer {
    /// The number of commits, including those that are only in the redo log.
    commits: u64,
    commits_file: File,
    redo: RedoLog,
    working_set: WorkingSetWriter,
    /// The records, as JSON, that have been committed since the running export began.
    export_backlog: Option<Vec<Bytes>>,
}

impl LocalDatabase {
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
        let (working_set, working_set_writer, mut stored) = WorkingSet::open(folder)?;
        let totals = working_set_writer.totals();
        let (redo, redo_commits) = RedoLog::open(&folder.join(REDO_FILE), totals.commits)?;
        let mut unflushed = Changes::new();
        for line in redo_commits.iter().flat_map(|commit| commit.lines()) {
            let record: Record = serde_json::from_str(line)?;
            unflushed.extend(changes_of(std::slice::from_ref(&record))?);
            stored.apply(record);
        }
        let commits = totals.commits + redo_commits.len() as u64;

        let (commits_file, expected_commits) = open_commits_file(&folder.join(COMMITS_FILE))?;
        if commits < expected_commits {
            let problem = format!("it has {commits} of the {expected_commits} changes that were stored");
            return Err(io::Error::new(ErrorKind::InvalidData, problem));
        }
        let history = History::open(folder, totals.history_commit)?;
        // Any of the files, and the folder itself, may just have been created.
        [folder, &folder.join("..")].iter().try_for_each(|folder| File::open(folder)?.sync_all())?;
        let writer =
            Writer { commits, commits_file, redo, working_set: working_set_writer, export_backlog: None };
        Ok((Self { working_set, history, unflushed: unflushed.into(), writer: writer.into() }, stored))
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
        let result =
            self.pages((Bound::Unbounded, Bound::Unbounded), Order::Ascending).try_for_each(|page| {
                let backlog = self.writer().export_backlog.replace(Vec::new()).unwrap_or_default();
                page?.iter().map(|(_, json)| json).chain(&backlog).try_for_each(|json| emit(json))
            });
        self.writer().export_backlog = None;
        result
    }

    /// Reads the records within `keys`, a page at a time. A commit may fall between two pages.
    pub fn records(&self, keys: Keys, order: Order) -> impl Iterator<Item = io::Result<Record>> {
        self.pages(keys, order).flat_map(|page| {
            let (page, error) = page.map_or_else(|error| (Vec::new(), Some(error)), |page| (page, None));
            page.into_iter().map(|(_, json)| Ok(serde_json::from_slice(&json)?)).chain(error.map(Err))
        })
    }

    /// Reads and counts the finished jobs that are not part of [`Stored`].
    pub fn count_finished_jobs(&self) -> io::Result<usize> {
        self.pages(keys_under(Record::FINISHED), Order::Ascending).map(|page| Ok(page?.len())).sum()
    }

    /// The pages of the records within `keys`. The last one is short, and may be empty.
    fn pages(&self, keys: Keys, order: Order) -> impl Iterator<Item = io::Result<Page>> {
        let mut remaining = Some(keys);
        // Pages start small, because most readers want only the first record or two.
        let mut most = 1;
        std::iter::from_fn(move || {
            let mut keys = remaining.take()?;
            most = (most * 4).min(RECORDS_PER_PAGE);
            let page = self.page(&keys, order, most);
            if let Some((last, _)) = page.as_ref().ok().and_then(|page| page.get(most - 1)) {
                *if order == Order::Ascending { &mut keys.0 } else { &mut keys.1 } =
                    Bound::Excluded(last.clone());
                remaining = Some(keys);
            }
            Some(page)
        })
    }

    /// The first `most` records within `keys`.
    fn page(&self, keys: &Keys, order: Order, most: usize) -> io::Result<Page> {
        let unflushed = self.unflushed();
        let needed = most + unflushed.range(keys.clone()).filter(|(_, change)| change.is_removal).count();
        let mut found = BTreeMap::from_iter(self.history.page(keys, order, needed)?);
        found.extend(self.working_set.page(keys, order, needed)?);
        for (key, change) in order.of(unflushed.range(keys.clone())).take(needed) {
            if change.is_removal {
                found.remove(key);
            } else {
                found.insert(key.clone(), change.json.clone());
            }
        }
        Ok(order.of(found.into_iter()).take(most).collect())
    }

    /// Writes the unflushed changes durably, and empties the redo log.
    /// After a failure the changes remain unflushed, and the redo log stays closed until a flush succeeds.
    fn flush(&self, writer: &mut Writer) -> io::Result<()> {
        writer.redo.close();
        let unflushed = self.unflushed().clone();
        let (for_history, for_working_set): (Changes, Changes) =
            unflushed.into_iter().partition(|(key, _)| Record::is_history(key));
        // The history gains records before the working set changes, and loses them afterwards. A crash in between
        // then leaves a job in two places, never in none.
        let (removals, additions): (Vec<_>, Vec<_>) =
            for_history.iter().partition(|(_, change)| change.is_removal);
        self.history.write(writer.commits, &additions)?;
        let history_commit =
            if additions.is_empty() { writer.working_set.totals().history_commit } else { writer.commits };
        writer.working_set.write(for_working_set, writer.commits, history_commit)?;
        self.history.write(writer.commits, &removals)?;
        self.unflushed().clear();
        writer.redo.reset();
        Ok(())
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

/// Opens the file that counts the commits, and returns the count, which is a lower bound.
/// The file is written after a commit is durable and is never synced, so a power cut can only leave it behind.
fn open_commits_file(path: &Path) -> io::Result<(File, u64)> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let commits = io::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    Ok((file, commits))
}

#[cfg(test)]
mod tests;
