//! Carries one rank's files between its folder and the region's store.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::path::Path;

use nix::sys::statvfs::statvfs;
use sunward_domain::FileSet;
use sunward_executor::{AttemptFolder, User};
use sunward_files::{Error, FolderStore, JobFiles, Selection, Snapshot, Unstored};
use sunward_protocol::agent::RunOrder;

use crate::remote_store::RemoteStore;

/// In a snapshot's folder, beside its chunks.
const SNAPSHOT_ROOT: &str = "root.json";
/// The serial under which a draft's folder waits. No snapshot has it.
const DRAFT: u32 = 0;

pub(super) struct RankFiles {
    folder: AttemptFolder,
    files: JobFiles,
    store: RemoteStore,
    /// Local snapshots that are not uploaded yet, by serial.
    unsent: RefCell<HashMap<u32, Snapshot>>,
    /// The last snapshot, if the job changed a file during it.
    draft: RefCell<Option<Snapshot>>,
}

/// Why a rank's files could not be restored.
pub(super) struct Unrestored {
    pub error: Error,
    pub is_checkpoint_damaged: bool,
}

impl RankFiles {
    pub fn new(folder: AttemptFolder, run: &RunOrder, store: RemoteStore) -> Self {
        Self {
            files: JobFiles::new(folder.name(), run.spec.inputs()),
            folder,
            store,
            unsent: RefCell::default(),
            draft: RefCell::default(),
        }
    }

    pub async fn restore(&self, run: &RunOrder, rank: u16, user: Option<&User>) -> Result<(), Unrestored> {
        let failure = |error, is_checkpoint_damaged| Unrestored { error, is_checkpoint_damaged };
        self.files.load_inputs(&self.store).await.map_err(|error| failure(error, false))?;
        let restored =
            self.files.restore(&self.store, run.resume, rank, user.map(|user| (user.uid, user.gid))).await;
        restored.map_err(|error| {
            let is_of_the_checkpoint = run.resume.is_some() && !self.files.is_about_inputs(&error);
            let is_damaged = is_of_the_checkpoint && !matches!(error, Error::Local { .. });
            failure(error, is_damaged)
        })
    }

    /// Takes a snapshot, and returns what it lacks outside the checkpoint folder.
    ///
    /// It goes to the node's disk, which is quick and needs no region. If that would take over half of the room
    /// left and the job `is_running_on`, it goes straight to the region's store.
    pub async fn snapshot(&self, serial: u32, is_running_on: bool) -> Result<Vec<Unstored>, Error> {
        let (folder, draft_folder) = (self.folder.snapshot(serial), self.folder.snapshot(DRAFT));
        let mut survey = self.files.scan(Selection::Everything).await?;
        let has_draft = self.draft.take().is_some_and(|draft| is_running_on && survey.build_on(draft));
        if has_draft {
            fs::rename(&draft_folder, &folder).map_err(|error| Error::Local { path: draft_folder, error })?;
        } else {
            _ = tokio::fs::remove_dir_all(draft_folder).await;
        }
        let local = FolderStore::open(folder.clone())?;
        let snapshot = if is_running_on && !has_draft && survey.new_bytes() > free_bytes(&folder) / 2 {
            self.files.snapshot(survey, &self.store, &self.store).await?
        } else {
            self.files.snapshot(survey, &self.store, &local).await?
        };
        if let Some(file) = snapshot.missing_from_checkpoint() {
            return Err(Error::Unstored(file.clone()));
        }
        let (path, unstored) = (folder.join(SNAPSHOT_ROOT), snapshot.unstored.clone());
        fs::write(&path, crate::relay::to_json(&snapshot.files))
            .map_err(|error| Error::Local { path, error })?;
        self.unsent.borrow_mut().insert(serial, snapshot);
        Ok(unstored)
    }

    /// Keeps a spoilt snapshot for the next to build on. That one then reads only what has changed, so a small file
    /// that the job rewrites all the time cannot keep a large save from ever being taken.
    pub fn keep_as_draft(&self, serial: u32) {
        let is_set_aside = || fs::rename(self.folder.snapshot(serial), self.folder.snapshot(DRAFT)).is_ok();
        self.draft.replace(self.unsent.borrow_mut().remove(&serial).filter(|_| is_set_aside()));
    }

    /// The snapshot may be one that an earlier agent took.
    pub async fn upload(&self, serial: u32) -> Result<FileSet, Error> {
        let (folder, snapshot) = (self.folder.snapshot(serial), self.unsent.borrow_mut().remove(&serial));
        let path = folder.join(SNAPSHOT_ROOT);
        let files = fs::read(&path).and_then(|json| Ok(serde_json::from_slice::<FileSet>(&json)?));
        let files = files.map_err(|error| Error::Local { path, error })?;
        let uploaded = match sunward_files::copy(&FolderStore::open(folder)?, &self.store, files).await {
            // It went straight to the region's store.
            Err(Error::Missing(digest)) if digest == files.root => {
                sunward_files::verify(&self.store, files).await
            }
            copied => copied,
        };
        match (&uploaded, snapshot) {
            (Ok(()), Some(snapshot)) => self.files.remember(snapshot),
            _ => self.files.forget(),
        }
        uploaded.map(|()| files)
    }

    pub fn drop_snapshot(&self, serial: u32) {
        self.unsent.borrow_mut().remove(&serial);
        tokio::spawn(tokio::fs::remove_dir_all(self.folder.snapshot(serial)));
    }

    /// Stores what a job that has ended has left. With `keeps_empty`, a set of no files is stored too.
    /// `say_ignored` is given the paths that `.sunwardignore` leaves out, if any.
    pub async fn collect(
        &self,
        selection: Selection,
        keeps_empty: bool,
        say_ignored: impl Fn(&[String]),
    ) -> Result<Option<Snapshot>, Error> {
        let take = async || {
            let survey = self.files.scan(selection).await?;
            let ignored = survey.ignored_by_name();
            if !ignored.is_empty() {
                say_ignored(&ignored);
            }
            if survey.is_empty() && !keeps_empty {
                return Ok(None);
            }
            let relies_on_the_store = survey.has_known_files();
            let snapshot = self.files.snapshot(survey, &self.store, &self.store).await?;
            if relies_on_the_store {
                sunward_files::verify(&self.store, snapshot.files).await?;
            }
            Ok(Some(snapshot)
                .filter(|snapshot| keeps_empty || !snapshot.is_empty || !snapshot.unstored.is_empty()))
        };
        match take().await {
            // The store has dropped a chunk that it had, and the file is still here.
            Err(Error::Missing(_)) => {
                self.files.forget();
                take().await
            }
            taken => taken,
        }
    }
}

fn free_bytes(folder: &Path) -> u64 {
    statvfs(folder).map_or(0, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()))
}
