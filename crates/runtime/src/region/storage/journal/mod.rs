//! The region's records in sled. Nothing else in Sunward knows that it is sled.
//!
//! A commit goes to the redo file, and when that is full, all that it holds goes to sled at once.
//!
//! Both take damage for a torn write, and open without what came after. So sled also holds a tally of all
//! records, and a file beside the database counts the commits.

mod redo;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde::{Deserialize, Serialize};
use sunward_domain::RegionName;
use sunward_domain::validation::Version;
use sunward_executor::remove_folder;
use sunward_files::{make_private_folder, write_atomically};
use sunward_formats::document;
use sunward_scheduler::region::{Record, Stored};

use self::redo::Redo;
use crate::Error;
use crate::driver::Disk;

pub(crate) const FOLDER: &str = "records";
/// The region has every record in memory itself. sled takes several times what it is told.
const CACHE_BYTES: u64 = 2 << 20;
const TALLY: &str = "tally";
const COMMITS_FILE: &str = "commits";
const REDO_FILE: &str = "redo";
const RECORDS_PER_BATCH: usize = 1000;

/// Kept outside sled, so that a store from a newer build is refused before anything touches it.
#[derive(Serialize, Deserialize)]
struct Format {
    version: Version,
    region: RegionName,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Tally {
    commits: u64,
    /// Of every record's checksum.
    sum: u64,
}

fn checksum(value: &[u8]) -> u64 {
    crc32fast::hash(value).into()
}

/// Clones share one database.
#[derive(Clone)]
pub(crate) struct Journal {
    db: sled::Db,
    writer: Arc<Mutex<Writer>>,
}

/// The last that was written for each key.
type Changes = BTreeMap<String, Change>;

struct Change {
    json: Vec<u8>,
    is_removal: bool,
}

impl Change {
    fn of(record: &Record) -> io::Result<(String, Self)> {
        Ok((record.key(), Self { json: serde_json::to_vec(record)?, is_removal: record.is_removal() }))
    }
}

struct Writer {
    /// Its commits include those in the redo file, and its sum does not.
    tally: Tally,
    redo: Redo,
    /// What is not in sled yet.
    recent: Changes,
    main_file: File,
    commits_file: File,
    blobs: PathBuf,
    synced_blobs: BTreeSet<OsString>,
    /// What has been written since an export began.
    tap: Option<Vec<Vec<u8>>>,
}

impl Journal {
    pub fn open(state: &Path, region: &RegionName) -> Result<(Self, Stored), Error> {
        check_format(state, region)?;
        let folder = state.join(FOLDER);
        let damaged = |problem: String| Error::Damaged { path: folder.clone(), problem };
        // Some damage makes sled panic, and an agent's own hook would end the process without a word of advice.
        let hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(|panic| tracing::debug!("{panic}")));
        let opened = std::panic::catch_unwind(|| Self::open_folder(&folder));
        std::panic::set_hook(hook);
        opened.map_err(|_| damaged("its database cannot be read".into()))?.map_err(|error| {
            match error.kind() {
                ErrorKind::PermissionDenied
                | ErrorKind::StorageFull
                | ErrorKind::QuotaExceeded
                | ErrorKind::ReadOnlyFilesystem
                | ErrorKind::OutOfMemory => Error::at(&folder)(error),
                _ => damaged(error.to_string()),
            }
        })
    }

    fn open_folder(folder: &Path) -> io::Result<(Self, Stored)> {
        make_private_folder(folder)?;
        // sled's threads hold the lock for a moment after a database is closed, and sled does not wait for it.
        File::open(folder.join("db")).iter().try_for_each(File::lock)?;
        remove_unfinished_snapshots(folder)?;
        let db = sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
        let (mut stored, mut tally, sum) = load(&db)?;
        let (redo, redone) = Redo::open(&folder.join(REDO_FILE), tally.commits)?;
        let mut recent = Changes::new();
        for line in redone.iter().flat_map(|commit| commit.lines()) {
            let record = serde_json::from_str(line)?;
            recent.extend([Change::of(&record)?]);
            stored.apply(record);
        }
        tally.commits += redone.len() as u64;
        let commits_file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(folder.join(COMMITS_FILE))?;
        // It is written after each sync and never synced itself, so a power cut leaves it behind, not ahead.
        let commits =
            io::read_to_string(&commits_file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
        let damaged = |problem: String| Err(io::Error::new(ErrorKind::InvalidData, problem));
        if tally.commits < commits {
            return damaged(format!("it has {} of the {commits} changes that were stored", tally.commits));
        }
        if tally.sum != sum {
            return damaged("some records are missing or changed".into());
        }
        for made in [&folder.join("conf"), folder, &folder.join("..")] {
            File::open(made)?.sync_all()?;
        }
        let (main_file, blobs) = (File::open(folder.join("db"))?, folder.join("blobs"));
        let writer = Writer {
            tally,
            redo,
            recent,
            main_file,
            commits_file,
            blobs,
            synced_blobs: BTreeSet::new(),
            tap: None,
        };
        Ok((Self { db, writer: Arc::new(writer.into()) }, stored))
    }

    /// Puts a database of these records in the place of the region's, in one step, and that one at `old`.
    pub fn replace(
        state: &Path,
        region: &RegionName,
        records: impl Iterator<Item = Record>,
        old: &Path,
    ) -> Result<(), Error> {
        check_format(state, region)?;
        let (folder, mut records) = (state.join(FOLDER), records.peekable());
        let mut build = || {
            remove_folder(old)?;
            let (mut journal, _) = Self::open_folder(old)?;
            while records.peek().is_some() {
                journal.write(records.by_ref().take(RECORDS_PER_BATCH).collect())?;
            }
            drop(journal);
            make_private_folder(&folder)?;
            renameat2(AT_FDCWD, old, AT_FDCWD, &folder, RenameFlags::RENAME_EXCHANGE)?;
            File::open(state)?.sync_all()
        };
        build().map_err(Error::at(old))
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().expect("a panic ends the process")
    }

    /// Gives records, as JSON, that add up to the whole as it stood at one moment. Commits go on meanwhile:
    /// what they change is given again at the end.
    pub fn export(&self, mut emit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        self.settled()?.tap = Some(Vec::new());
        let scanned = self.db.iter().try_for_each(|entry| {
            let (key, value) = entry?;
            if key == TALLY { Ok(()) } else { emit(&value) }
        });
        let tapped = self.writer().tap.take().unwrap_or_default();
        scanned.and_then(|()| tapped.iter().try_for_each(|value| emit(value)))
    }

    /// Finished jobs that are yet to be moved to the archive.
    pub fn archived(&self) -> io::Result<impl Iterator<Item = io::Result<Record>> + use<>> {
        drop(self.settled()?);
        Ok(self.db.scan_prefix(Record::ARCHIVED).values().map(|value| Ok(serde_json::from_slice(&value?)?)))
    }

    pub fn remove(&self, keys: Vec<String>) -> io::Result<()> {
        let mut writer = self.writer();
        writer
            .recent
            .extend(keys.into_iter().map(|key| (key, Change { json: Vec::new(), is_removal: true })));
        self.settle(&mut writer)
    }

    /// The writer, at a moment when sled has everything.
    fn settled(&self) -> io::Result<MutexGuard<'_, Writer>> {
        let mut writer = self.writer();
        if !writer.recent.is_empty() {
            self.settle(&mut writer)?;
        }
        Ok(writer)
    }

    /// If it fails, what is recent stays so, and the redo file takes no more until it has succeeded.
    fn settle(&self, writer: &mut Writer) -> io::Result<()> {
        writer.redo.close();
        let (mut batch, mut tally) = (sled::Batch::default(), writer.tally);
        for (key, Change { json, is_removal }) in &writer.recent {
            tally.sum = tally.sum.wrapping_sub(self.db.get(key)?.map_or(0, |old| checksum(&old)));
            if *is_removal {
                batch.remove(key.as_str());
            } else {
                tally.sum = tally.sum.wrapping_add(checksum(json));
                batch.insert(key.as_str(), &json[..]);
            }
        }
        batch.insert(TALLY, serde_json::to_vec(&tally)?);
        self.db.apply_batch(batch)?;
        writer.tally = tally;
        self.db.flush()?;
        writer.sync_new_blobs()?;
        // sled's flush only starts the write-back; it does not survive a power cut.
        writer.main_file.sync_data()?;
        writer.recent.clear();
        writer.redo.empty();
        Ok(())
    }
}

impl Writer {
    /// sled moves a large page to a file of its own, and never syncs that.
    fn sync_new_blobs(&mut self) -> io::Result<()> {
        let blobs: BTreeSet<_> =
            fs::read_dir(&self.blobs)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
        let fresh: Vec<_> = blobs.difference(&self.synced_blobs).map(|name| self.blobs.join(name)).collect();
        for path in fresh.iter().chain(fresh.first().map(|_| &self.blobs)) {
            match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => file?.sync_all()?,
            }
        }
        self.synced_blobs = blobs;
        Ok(())
    }
}

/// Deletes the snapshots that sled began and did not finish, as after a kill or on a full disk.
/// sled would take one for its newest, fail to read it, and not try the whole one before it.
fn remove_unfinished_snapshots(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Also returns the tally that was stored, and the sum that was found. One thread reads while this one parses.
fn load(db: &sled::Db) -> io::Result<(Stored, Tally, u64)> {
    let (sender, batches) = mpsc::sync_channel(16);
    std::thread::scope(|scope| {
        let reader = scope.spawn(move || {
            let (mut entries, mut tally, mut sum) = (db.iter().peekable(), Tally::default(), 0_u64);
            while entries.peek().is_some() {
                let mut values = Vec::new();
                for entry in entries.by_ref().take(RECORDS_PER_BATCH) {
                    match entry? {
                        (key, value) if key == TALLY => tally = serde_json::from_slice(&value)?,
                        (_, value) => {
                            sum = sum.wrapping_add(checksum(&value));
                            values.push(value);
                        }
                    }
                }
                sender.send(values).map_err(io::Error::other)?;
            }
            io::Result::Ok((tally, sum))
        });
        let mut stored = Stored::default();
        for value in batches.into_iter().flatten() {
            stored.apply(serde_json::from_str(str::from_utf8(&value).map_err(io::Error::other)?)?);
        }
        let (tally, sum) = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok((stored, tally, sum))
    })
}

fn check_format(state: &Path, region: &RegionName) -> Result<(), Error> {
    let path = &state.join("format.json");
    if !path.exists() {
        let format = serde_json::to_vec(&Format { version: Version, region: region.clone() })
            .map_err(Error::at(path))?;
        return write_atomically(path, &format).map_err(Error::at(path));
    }
    if let Err(error) =
        serde_json::from_slice::<serde::de::IgnoredAny>(&fs::read(path).map_err(Error::at(path))?)
    {
        return Err(Error::Damaged { path: path.clone(), problem: error.to_string() });
    }
    let format: Format = document::load(path, |text| document::from_json(text.as_bytes()))?;
    match format.region == *region {
        true => Ok(()),
        false => Err(Error::Config(format!(
            "{} belongs to region {}, not {region}",
            path.display(),
            format.region
        ))),
    }
}

impl Disk<Record> for Journal {
    fn write(&mut self, records: Vec<Record>) -> io::Result<()> {
        let latest: BTreeMap<_, _> = records.iter().map(|record| (record.key(), record)).collect();
        let changes: Changes = latest.into_values().map(Change::of).collect::<io::Result<_>>()?;
        let (writer, lines) = (&mut *self.writer(), || changes.values().map(|change| &change.json[..]));
        writer.tap.iter_mut().for_each(|tap| tap.extend(lines().map(Vec::from)));
        writer.tally.commits += 1;
        let is_durable = writer.redo.append(writer.tally.commits, lines())?;
        writer.recent.extend(changes);
        if !is_durable {
            self.settle(writer)?;
        }
        writer.commits_file.write_all_at(format!("{:20}\n", writer.tally.commits).as_bytes(), 0)
    }
}

#[cfg(test)]
mod tests;
