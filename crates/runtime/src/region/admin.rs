//! An operator's commands on a region's own machine: check, compact and restore the state database, and read
//! the archive. All but the last need the region to be stopped.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use sunward_domain::{FileSet, Job, RegionName, Timestamp};
use sunward_executor::PidLock;
use sunward_formats::document;
use sunward_protocol::agent::Address;
use sunward_protocol::api::{Backup, JobStatus};
use sunward_scheduler::region::{FirstStart, Stored};

use super::backup::{BackupService, BackupStore, Collection, file};
use super::earlier_self::CopySearch;
use super::snapshot::{self, Rebuilt, Snapshot};
use super::storage::journal::Journal;
use super::storage::lines::read_lines;
use super::storage::local::{LocalDatabase, Replacement};
use super::storage::reserve::Reserve;
use super::storage::shared_log;
use super::storage::store::RegionStore;
use crate::driver::Clock;
use crate::relay::Relay;
use crate::{AgentConfig, Error, bus, claim_folder};

/// How long a restore waits for NATS, through which it asks for the second copies.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Direct access to one region's state folder and store.
pub struct RegionAdmin {
    config: AgentConfig,
    region: RegionName,
    state: PathBuf,
    store: RegionStore,
    backups: BackupStore,
}

/// The result of [`RegionAdmin::check`].
#[derive(Serialize)]
pub struct Checked {
    pub jobs: usize,
    pub unfinished: usize,
    /// The number of distinct working directories and checkpoints whose contents were verified.
    pub file_sets: usize,
    pub backups: usize,
    /// One line for each damaged or missing item.
    pub faults: Vec<String>,
}

/// The backup from which to restore.
pub enum Source {
    /// The second copies in other regions, and the newest undamaged backup in the region's store.
    Newest,
    /// A local file, or else the backup of that name in the region's store.
    Named(PathBuf),
    /// No backup: the region starts with an empty database.
    Nothing,
}

/// The result of [`RegionAdmin::restore`].
#[derive(Serialize)]
pub struct Restored {
    /// The time up to which the restored database has every change, or `None` if it is empty.
    pub taken_at: Option<Timestamp>,
    /// The newest copy or backup that was used, as in "the second copy in oslo".
    pub origin: Option<String>,
    pub jobs: usize,
    /// The newer backups and the second copies that could not be used, each with its problem.
    pub skipped: Vec<String>,
    /// The folder to which the previous database was moved.
    pub set_aside: Option<PathBuf>,
}

impl RegionAdmin {
    /// Opens the region's store. It fails unless the state folder exists and belongs to the current user.
    pub fn open(config: &AgentConfig, state: &Path, is_emulated: bool) -> Result<Self, Error> {
        let config = config.as_run(is_emulated);
        let spec = config.region()?;
        let state = std::path::absolute(state).map_err(Error::at(state))?;
        let folder = state.metadata().map_err(|error| {
            let advice = "correct --dir, or make the folder and give it to the region's user";
            problem_with(state.display(), format!("{error}; {advice}"))
        })?;
        if folder.uid() != nix::unistd::geteuid().as_raw() {
            return Err(problem_with(
                state.display(),
                "it belongs to another user, who could not read what this command writes; run it as that user",
            ));
        }
        let store = RegionStore::open(spec, &state)?;
        let backups = BackupStore::new(&store);
        Ok(Self { region: spec.name.clone(), state, store, backups, config })
    }

    /// Verifies every record, every backup, and every chunk that an unfinished job needs from this region.
    pub async fn check(&self) -> Result<Checked, Error> {
        let _lock = self.lock()?;
        let (journal, stored) = self.open_journal()?;
        let damaged = |error: std::io::Error| Error::Damaged {
            path: self.database_folder(),
            problem: error.to_string(),
        };
        let finished_jobs = journal.count_finished_jobs().map_err(damaged)?;
        let backups = self.list(Collection::Backups).await?;
        let mut faults = Vec::new();
        for backup in &backups {
            if let Err(error) = file::verify(self.download(backup).await?, &self.region) {
                faults.push(format!("{}: {error}", backup.name));
            }
        }
        let jobs = stored.jobs.values().map(|record| &record.job);
        let unfinished: Vec<_> = jobs.filter(|job| job.progress.ending.is_none()).collect();
        // Each file set is verified once, because an array's tasks share their working directory.
        let mut results = BTreeMap::new();
        for job in &unfinished {
            let team = &job.owner.team;
            for (what, files) in files_needed_in(&self.region, job) {
                let result = match results.entry((team, files.root)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(sunward_files::verify_contents(&self.store.of(team), files).await)
                    }
                };
                if let Err(error) = result {
                    faults.push(format!("the {what} of {}: {error}", job.id));
                }
            }
        }
        Ok(Checked {
            jobs: stored.jobs.len() + finished_jobs,
            unfinished: unfinished.len(),
            file_sets: results.len(),
            backups: backups.len(),
            faults,
        })
    }

    /// Rewrites the database to free the space of deleted records. Returns its size in bytes before and after.
    pub fn compact(&self) -> Result<[u64; 2], Error> {
        let _lock = self.lock()?;
        let database = self.database_folder();
        let bytes_before = size_on_disk(&database);
        let (journal, _) = self.open_journal()?;
        let mut replacement = Replacement::begin(&self.state, &self.region)?;
        journal
            .export(&mut |json| replacement.add(serde_json::from_slice(json)?))
            .map_err(Error::at(&database))?;
        drop(journal);
        replacement.finish(None)?;
        Ok([bytes_before, size_on_disk(&database)])
    }

    /// Replaces the database with a backup. An undamaged database is replaced only with `force`.
    pub async fn restore(&self, source: Source, force: bool) -> Result<Restored, Error> {
        let _lock = self.lock()?;
        if self.config.agent.is_standby {
            let advice = "a standby copies its database from the region's first machine; restore there, or empty --dir";
            return Err(problem_with(self.config.folder.display(), advice));
        }
        if !force
            && self.config.region()?.standby.is_some()
            && shared_log::exists(&*self.store.objects()).await
        {
            let advice = "the shared log has every change, and a restore would delete it; move this folder aside and start the region, which then follows the log, or give --force";
            return Err(problem_with(self.database_folder().display(), advice));
        }
        let stored = self.open_journal().ok().map(|(_, stored)| stored);
        let mistaken = stored.filter(|stored| stored.counters.first_start == FirstStart::Mistaken);
        let has_database = self.prepare_to_replace(force || mistaken.is_some())?;
        let set_aside = has_database.then(|| LocalDatabase::set_aside_folder(&self.state));
        let mut skipped = Vec::new();
        let snapshots = match source {
            // The store's backups are of the mistaken region too.
            Source::Newest if mistaken.is_some() => {
                self.second_copies(mistaken.as_ref(), &mut skipped).await?
            }
            source => self.fetch(source, &mut skipped).await?,
        };
        let Rebuilt { jobs, source } =
            snapshot::restore(&self.state, &self.region, snapshots, mistaken, set_aside.as_deref())?;
        // A standby would otherwise continue the history that the restore has left.
        shared_log::delete(&*self.store.objects()).await.map_err(|error| Error::Store(error.into()))?;
        if self.list(Collection::Backups).await?.is_empty() {
            self.store.note_creation().await?;
        }
        self.back_up_restored().await?;
        let (origin, taken_at) = source.unzip();
        Ok(Restored { taken_at, origin, jobs, skipped, set_aside })
    }

    /// Passes each archived job to `take` once, oldest first. The region may be running.
    pub async fn archive(&self, mut take: impl FnMut(JobStatus)) -> Result<(), Error> {
        let mut seen = BTreeSet::new();
        for archive_file in self.list(Collection::Archive).await? {
            let gzipped = self.download(&archive_file).await?;
            let path = Path::new(&archive_file.name);
            for line in read_lines(&gzipped[..]) {
                let job: JobStatus = document::from_json(&line.map_err(Error::at(path))?)
                    .map_err(|problem| problem.in_file(path))?;
                if seen.insert(job.summary.id.clone()) {
                    take(job);
                }
            }
        }
        Ok(())
    }

    /// Checks that a restore may replace the database, and returns whether there is one to set aside.
    fn prepare_to_replace(&self, force: bool) -> Result<bool, Error> {
        let database = self.database_folder();
        if !database.exists() {
            return Ok(false);
        }
        match self.open_journal() {
            // No region has ever run from this database.
            Ok((_, stored)) if stored.counters.session == 0 => Ok(false),
            Ok(_) if force => Ok(true),
            Ok(_) => Err(Error::Config(format!(
                "{} has an undamaged state database, and a restore would lose every change since the backup; give --force to restore anyway",
                self.state.display()
            ))),
            Err(Error::Damaged { path, .. }) => {
                // A damaged `format.json` is deleted, so that the restore writes a new one.
                if path != database {
                    fs::remove_file(&path).map_err(Error::at(&path))?;
                }
                Ok(true)
            }
            Err(error) => Err(error),
        }
    }

    /// Fetches what `source` selects, and adds to `skipped` what could not be used.
    async fn fetch(&self, source: Source, skipped: &mut Vec<String>) -> Result<Vec<Snapshot>, Error> {
        let (mut snapshots, backups) = match source {
            Source::Nothing => return Ok(Vec::new()),
            Source::Named(path) if path.exists() => {
                let backup = file::verify(fs::read(&path).map_err(Error::at(&path))?.into(), &self.region);
                return Ok(vec![backup.map_err(|error| problem_with(path.display(), error))?]);
            }
            Source::Named(name) => {
                let mut backups = self.list(Collection::Backups).await?;
                backups.retain(|backup| Path::new(&backup.name).ends_with(&name));
                if backups.is_empty() {
                    let problem = "it is neither a file here nor a backup in the region's store";
                    return Err(problem_with(name.display(), problem));
                }
                (Vec::new(), backups)
            }
            Source::Newest => {
                (self.second_copies(None, skipped).await?, self.list(Collection::Backups).await?)
            }
        };
        snapshots.extend(self.backups.newest_undamaged(&backups, &self.region, skipped).await?);
        if snapshots.is_empty() {
            return Err(Error::Config(
                skipped.iter().map(|line| format!("{line}\n")).collect::<String>()
                    + "the region's store has no backup to restore; name a copy with --from, or give --empty to start from what is still running",
            ));
        }
        Ok(snapshots)
    }

    async fn second_copies(
        &self,
        mistaken: Option<&Stored>,
        skipped: &mut Vec<String>,
    ) -> Result<Vec<Snapshot>, Error> {
        let address = Address::Region(self.region.clone());
        let relay = Relay::new(bus::connect(&self.config.agent, &address).await?, address);
        let mut search = CopySearch::new(&self.config, mistaken)?;
        if tokio::time::timeout(CONNECT_TIMEOUT, bus::connected(&relay.nats)).await.is_ok() {
            search.ask(&relay).await;
        }
        skipped.extend(search.unreadable.iter().map(Error::to_string));
        let silent = search.silent_keepers(&self.config)?.into_iter();
        skipped
            .extend(silent.map(|keeper| format!("the second copy in {keeper}: that region does not answer")));
        Ok(search.found)
    }

    /// Backs up the restored database, so that the newest backup is always of the newest incarnation.
    async fn back_up_restored(&self) -> Result<(), Error> {
        let (journal, _) = self.open_journal()?;
        let service = BackupService::new(
            self.region.clone(),
            Arc::new(Journal::new(
                journal,
                Reserve::open(&self.state).map_err(Error::at(&self.state))?,
                None,
                Vec::new(),
            )),
            self.backups.clone(),
            &self.database_folder(),
            Clock::start(),
        );
        service.back_up().await.map_err(|error| {
            Error::Config(format!("the state database is restored, but a new backup of it failed: {error}"))
        })
    }

    /// Takes the lock that a running region holds.
    fn lock(&self) -> Result<PidLock, Error> {
        claim_folder(&self.state, &self.state.join(super::LOCK))
    }

    fn database_folder(&self) -> PathBuf {
        LocalDatabase::folder(&self.state)
    }

    /// Opens the database, but does not create one.
    fn open_journal(&self) -> Result<(LocalDatabase, Stored), Error> {
        if !self.database_folder().exists() {
            let state = self.state.display();
            return Err(Error::Config(format!(
                "{state} has no state database; give --dir the region's own folder"
            )));
        }
        LocalDatabase::open(&self.state, &self.region)
    }

    async fn list(&self, collection: Collection) -> Result<Vec<Backup>, Error> {
        self.backups.list(collection).await.map_err(Error::Store)
    }

    async fn download(&self, file: &Backup) -> Result<bytes::Bytes, Error> {
        self.backups.get(file).await.map_err(Error::Store)
    }
}

/// Returns the file sets that an unfinished job expects in the store of `region`, each with a description.
fn files_needed_in(region: &RegionName, job: &Job) -> Vec<(&'static str, FileSet)> {
    let progress = &job.progress;
    let is_holder = progress.holder == *region;
    let mut sets = Vec::new();
    if is_holder || job.id.home == *region {
        sets.extend(job.spec.inputs().map(|files| ("working directory", files)));
    }
    if is_holder {
        sets.extend(progress.checkpoint.map(|checkpoint| ("checkpoint", checkpoint.files)));
        if let Some(previous) = &progress.previous_checkpoint
            && progress.previous_in.is_none()
        {
            sets.push(("checkpoint before the last", previous.files));
        }
    }
    sets
}

fn problem_with(subject: impl Display, problem: impl Display) -> Error {
    Error::Config(format!("{subject}: {problem}"))
}

/// The total size in bytes of a file, or of all the files under a folder.
fn size_on_disk(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size_on_disk(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}
