//! What an operator does to a region's record on its own machine: check, compact and restore it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use sunward_domain::{JobId, RegionName, Timestamp};
use sunward_executor::{PidLock, remove_folder};
use sunward_formats::document;
use sunward_protocol::api::{Backup, JobStatus};
use sunward_scheduler::region::{Record, Stored};

use super::backup::file::{self, Unread};
use super::backup::service::Keeper;
use super::backup::store::{Shelf, Shelves};
use super::storage::journal::{self, Journal};
use super::storage::store::RegionStore;
use crate::driver::Clock;
use crate::{AgentConfig, Error, claim_folder, wall_clock};

/// No record is older, so ids counted from here are new whatever was lost.
const FIRST_RELEASE: &str = "2026-12-01T00:00:00Z";

/// A region's folder, and its store.
pub struct Premises {
    region: RegionName,
    state: PathBuf,
    store: RegionStore,
}

#[derive(Serialize)]
pub struct Checked {
    pub jobs: usize,
    pub unfinished: usize,
    /// Working directories, checkpoints and outputs that were read through.
    pub file_sets: usize,
    pub backups: usize,
    pub faults: Vec<String>,
}

pub enum Source {
    /// The newest in the store that is whole.
    Newest,
    /// A file here, or one of the store's by its name.
    Named(PathBuf),
    Nothing,
}

#[derive(Serialize)]
pub struct Restored {
    pub taken_at: Option<Timestamp>,
    pub jobs: usize,
    /// Newer backups that could not be read.
    pub skipped: Vec<String>,
    /// Where the record that was there before now is.
    pub set_aside: Option<PathBuf>,
}

impl Premises {
    pub fn of(site: &AgentConfig, state: &Path, is_emulated: bool) -> Result<Self, Error> {
        let site = site.as_run(is_emulated);
        let (spec, state) = (site.region()?, std::path::absolute(state).map_err(Error::at(state))?);
        let unusable = |advice: &str| Err(Error::Config(format!("{}: {advice}", state.display())));
        match state.metadata() {
            Err(error) => {
                return unusable(&format!(
                    "{error}; correct --dir, or make the folder and give it to the region's user"
                ));
            }
            Ok(folder) if folder.uid() != nix::unistd::geteuid().as_raw() => {
                return unusable(
                    "it is another user's, who could not read what this writes; run this as that user",
                );
            }
            Ok(_) => {}
        }
        let store = RegionStore::open(spec, &state)?;
        Ok(Self { region: spec.name.clone(), state, store })
    }

    fn lock(&self) -> Result<PidLock, Error> {
        claim_folder(&self.state, &self.state.join(super::LOCK))
    }

    fn records(&self) -> PathBuf {
        self.state.join(journal::FOLDER)
    }

    fn open(&self) -> Result<(Journal, Stored), Error> {
        match self.records().exists() {
            true => Journal::open(&self.state, &self.region),
            false => Err(Error::Config(format!(
                "{} has no record; give --dir the region's own folder",
                self.state.display()
            ))),
        }
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Backup>, Error> {
        self.shelves().list(shelf).await.map_err(store_failed)
    }

    fn shelves(&self) -> Shelves {
        Shelves(self.store.objects())
    }

    /// Reads every record, every backup, and every chunk that a job counts on finding here.
    pub async fn check(&self) -> Result<Checked, Error> {
        let (_lock, (_, stored), backups) = (self.lock()?, self.open()?, self.list(Shelf::Backups).await?);
        let (mut faults, mut file_sets) = (Vec::new(), 0);
        for backup in &backups {
            let gzipped = self.shelves().get(backup).await.map_err(store_failed)?;
            if let Err(Unread::Damaged(problem) | Unread::NotOurs(problem)) =
                file::read(&gzipped[..], &self.region, drop)
            {
                faults.push(format!("{}: {problem}", backup.name));
            }
        }
        let (jobs, mut verdicts) = (stored.jobs.values().map(|record| &record.job), BTreeMap::new());
        for job in jobs.clone().filter(|job| job.progress.ending.is_none()) {
            let inputs =
                job.spec.inputs().filter(|_| [&job.id.home, &job.progress.holder].contains(&&self.region));
            let held = |checkpoint: Option<sunward_domain::Checkpoint>| {
                Some(checkpoint?.files).filter(|_| job.progress.holder == self.region)
            };
            let sets = [
                ("working directory", inputs),
                ("checkpoint", held(job.progress.checkpoint)),
                (
                    "checkpoint before the last",
                    held(
                        job.progress
                            .previous_checkpoint
                            .as_deref()
                            .copied()
                            .filter(|_| job.progress.previous_in.is_none()),
                    ),
                ),
            ];
            for (what, files) in sets.into_iter().filter_map(|(what, files)| Some((what, files?))) {
                // An array's tasks share their inputs.
                let key = (job.owner.team.clone(), files.root);
                if !verdicts.contains_key(&key) {
                    file_sets += 1;
                    verdicts.insert(
                        key.clone(),
                        sunward_files::verify_contents(&self.store.of(&key.0), files).await.err(),
                    );
                }
                faults
                    .extend(verdicts[&key].iter().map(|error| format!("the {what} of {}: {error}", job.id)));
            }
        }
        let unfinished = jobs.filter(|job| job.progress.ending.is_none()).count();
        Ok(Checked { jobs: stored.jobs.len(), unfinished, file_sets, backups: backups.len(), faults })
    }

    /// Returns its size on disk before and after.
    pub fn compact(&self) -> Result<[u64; 2], Error> {
        let (_lock, before, (journal, stored)) = (self.lock()?, size_of(&self.records()), self.open()?);
        let archived: Vec<_> =
            journal.archived().and_then(Iterator::collect).map_err(Error::at(&self.records()))?;
        drop(journal);
        let old = self.state.join("records.compacting");
        Journal::replace(&self.state, &self.region, stored.into_records().chain(archived), &old)?;
        remove_folder(&old).map_err(Error::at(&old))?;
        Ok([before, size_of(&self.records())])
    }

    /// Without `force`, a record that is in good order is left alone.
    pub async fn restore(&self, source: Source, force: bool) -> Result<Restored, Error> {
        let _lock = self.lock()?;
        let has_record = match self.records().exists().then(|| self.open()).transpose() {
            Ok(None) => false,
            Ok(Some((_, stored))) if stored.counters.session == 0 => false,
            Ok(Some(_)) if !force => {
                let advice = "has a record in good order, and a backup would lose what has happened since; give --force to restore all the same";
                return Err(Error::Config(format!("{} {advice}", self.state.display())));
            }
            Err(Error::Damaged { path, .. }) if path != self.records() => {
                fs::remove_file(&path).map(|()| true).map_err(Error::at(&path))?
            }
            Ok(Some(_)) | Err(Error::Damaged { .. }) => true,
            Err(error) => return Err(error),
        };
        let mut skipped = Vec::new();
        let Contents { taken_at, mut stored, archived } = self.read(source, &mut skipped).await?;
        let (now, first_release) = (wall_clock(), FIRST_RELEASE.parse().expect("a valid time"));
        stored.bump_incarnation(&self.region, taken_at.unwrap_or(first_release), now);
        let (jobs, old) = (stored.jobs.len(), self.state.join(format!("records.before-{}", now.millis())));
        Journal::replace(
            &self.state,
            &self.region,
            stored.into_records().chain(archived.into_values()),
            &old,
        )?;
        if !has_record {
            remove_folder(&old).map_err(Error::at(&old))?;
        }
        // So that the newest backup is always of the newest incarnation.
        let keeper =
            Keeper::new(self.region.clone(), self.open()?.0, self.shelves(), &self.state, Clock::start());
        keeper.back_up().await.map_err(|error| {
            Error::Config(format!("the record is restored, but a new backup of it failed: {error}"))
        })?;
        Ok(Restored { taken_at, jobs, skipped, set_aside: has_record.then_some(old) })
    }

    async fn read(&self, source: Source, skipped: &mut Vec<String>) -> Result<Contents, Error> {
        let refuse =
            |name: &dyn std::fmt::Display, problem: &str| Error::Config(format!("{name}: {problem}"));
        let (wanted, mut backups) = match source {
            Source::Nothing => return Ok(Contents::default()),
            Source::Named(path) if path.exists() => {
                let gzipped = fs::File::open(&path).map_err(Error::at(&path))?;
                return Contents::read(gzipped, &self.region).map_err(
                    |(Unread::Damaged(problem) | Unread::NotOurs(problem))| refuse(&path.display(), &problem),
                );
            }
            Source::Named(name) => (Some(name), self.list(Shelf::Backups).await?),
            Source::Newest => (None, self.list(Shelf::Backups).await?),
        };
        backups.retain(|backup| wanted.as_ref().is_none_or(|name| Path::new(&backup.name).ends_with(name)));
        for backup in backups.iter().rev() {
            match Contents::read(&self.shelves().get(backup).await.map_err(store_failed)?[..], &self.region) {
                Ok(contents) => return Ok(contents),
                Err(Unread::NotOurs(problem)) => return Err(refuse(&backup.name, &problem)),
                Err(Unread::Damaged(problem)) => skipped.push(format!("{}: {problem}", backup.name)),
            }
        }
        Err(match wanted {
            Some(name) if skipped.is_empty() => {
                refuse(&name.display(), "it is neither a file here nor a backup in the region's store")
            }
            _ => Error::Config(
                skipped.iter().map(|line| format!("{line}\n")).collect::<String>()
                    + "the region's store has no backup to restore; name a copy with --from, or give --empty to start from what is still running",
            ),
        })
    }

    /// Gives each job of the archive once, oldest first. The region may be running.
    pub async fn archive(&self, mut take: impl FnMut(JobStatus)) -> Result<(), Error> {
        let mut seen = std::collections::BTreeSet::<JobId>::new();
        for file in self.list(Shelf::Archive).await? {
            let (gzipped, path) =
                (self.shelves().get(&file).await.map_err(store_failed)?, Path::new(&file.name));
            for line in file::read_lines(&gzipped[..]) {
                let job: JobStatus = document::from_json(&line.map_err(Error::at(path))?)
                    .map_err(|problem| problem.in_file(path))?;
                if seen.insert(job.summary.id.clone()) {
                    take(job);
                }
            }
        }
        Ok(())
    }
}

#[derive(Default)]
struct Contents {
    taken_at: Option<Timestamp>,
    stored: Stored,
    archived: BTreeMap<String, Record>,
}

impl Contents {
    fn read(gzipped: impl std::io::Read, region: &RegionName) -> Result<Self, Unread> {
        let mut contents = Self::default();
        let taken_at = file::read(gzipped, region, |record| match record {
            Record::Archived(_) => drop(contents.archived.insert(record.key(), record)),
            record => contents.stored.apply(record),
        })?;
        Ok(Self { taken_at: Some(taken_at), ..contents })
    }
}

pub(super) fn store_failed(error: std::io::Error) -> Error {
    Error::Config(format!("the region's store failed: {error}"))
}

fn size_of(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size_of(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}
