//! Transfers one rank's files between its folder and the region's store.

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

/// The file in a snapshot's folder that names the snapshot's root chunk.
const SNAPSHOT_ROOT: &str = "root.json";
/// The serial number of the draft's folder. No real snapshot has this number.
const DRAFT: u32 = 0;

pub(super) struct RankFiles {
    folder: AttemptFolder,
    files: JobFiles,
    store: RemoteStore,
    /// Local snapshots that are not uploaded yet, by serial.
    not_uploaded: RefCell<HashMap<u32, Snapshot>>,
    /// The last snapshot, if it was invalid because the job changed a file while it was being taken.
    draft: RefCell<Option<Snapshot>>,
}

/// Why a rank's files could not be restored.
pub(super) struct RestoreError {
    pub error: Error,
    pub is_checkpoint_damaged: bool,
}

impl RankFiles {
    pub fn new(folder: AttemptFolder, run: &RunOrder, store: RemoteStore) -> Self {
        Self {
            files: JobFiles::new(folder.name(), run.spec.inputs()),
            folder,
            store: store.within(run.spec.residency.clone()),
            not_uploaded: RefCell::default(),
            draft: RefCell::default(),
        }
    }

    pub fn store(&self) -> &RemoteStore {
        &self.store
    }

    pub async fn restore(&self, run: &RunOrder, rank: u16, user: Option<&User>) -> Result<(), RestoreError> {
        let failure = |error, is_checkpoint_damaged| RestoreError { error, is_checkpoint_damaged };
        self.files.load_inputs(&self.store).await.map_err(|error| failure(error, false))?;
        let restored =
            self.files.restore(&self.store, run.resume, rank, user.map(|user| (user.uid, user.gid))).await;
        restored.map_err(|error| {
            let is_of_the_checkpoint = run.resume.is_some() && !self.files.is_about_inputs(&error);
            let is_damaged = is_of_the_checkpoint && !matches!(error, Error::Local { .. });
            failure(error, is_damaged)
        })
    }

    /// Takes a snapshot, and returns the files outside the checkpoint folder that could not be stored.
    ///
    /// The snapshot is written to the node's disk, which is fast and works without the region. If it would
    /// fill over half of the free space, and the `job_keeps_running` during it, it is written straight to the
    /// region's store.
    pub async fn snapshot(&self, serial: u32, job_keeps_running: bool) -> Result<Vec<Unstored>, Error> {
        let folder = self.folder.snapshot(serial);
        let draft_folder = self.folder.snapshot(DRAFT);
        let mut scan = self.files.scan(Selection::Everything).await?;
        let has_draft = self.draft.take().is_some_and(|draft| job_keeps_running && scan.build_on(draft));
        if has_draft {
            fs::rename(&draft_folder, &folder).map_err(|error| Error::Local { path: draft_folder, error })?;
        } else {
            _ = tokio::fs::remove_dir_all(draft_folder).await;
        }
        let local = FolderStore::open(folder.clone())?;
        let snapshot = if job_keeps_running && !has_draft && scan.new_bytes() > free_bytes(&folder) / 2 {
            self.files.snapshot(scan, &self.store, &self.store).await?
        } else {
            self.files.snapshot(scan, &self.store, &local).await?
        };
        if let Some(file) = snapshot.missing_from_checkpoint() {
            return Err(Error::Unstored(file.clone()));
        }
        let path = folder.join(SNAPSHOT_ROOT);
        let unstored = snapshot.unstored.clone();
        fs::write(&path, crate::relay::to_json(&snapshot.files))
            .map_err(|error| Error::Local { path, error })?;
        self.not_uploaded.borrow_mut().insert(serial, snapshot);
        Ok(unstored)
    }

    /// Keeps an invalid snapshot as the draft, which the next snapshot builds on.
    ///
    /// The next one then reads only the files that changed. Otherwise a small file that the job rewrites
    /// constantly could prevent a large save from ever being captured.
    pub fn keep_as_draft(&self, serial: u32) {
        let mut draft = self.not_uploaded.borrow_mut().remove(&serial);
        if draft.is_some() && fs::rename(self.folder.snapshot(serial), self.folder.snapshot(DRAFT)).is_err() {
            draft = None;
        }
        self.draft.replace(draft);
    }

    /// Uploads a snapshot to the region's store. It may be one that was taken before the agent restarted.
    pub async fn upload(&self, serial: u32) -> Result<FileSet, Error> {
        let folder = self.folder.snapshot(serial);
        let snapshot = self.not_uploaded.borrow_mut().remove(&serial);
        let path = folder.join(SNAPSHOT_ROOT);
        let files = fs::read(&path).and_then(|json| Ok(serde_json::from_slice::<FileSet>(&json)?));
        let files = files.map_err(|error| Error::Local { path, error })?;
        let uploaded = match sunward_files::copy(&FolderStore::open(folder)?, &self.store, files).await {
            // A snapshot without a local root chunk was written straight to the region's store.
            Err(Error::Missing(digest)) if digest == files.root => {
                sunward_files::verify(&self.store, files).await
            }
            copied => copied,
        };
        match (&uploaded, snapshot) {
            (Ok(()), Some(snapshot)) => self.files.remember(snapshot),
            _ => self.files.forget(),
        }
        self.store.take_sent();
        uploaded.map(|()| files)
    }

    pub fn drop_snapshot(&self, serial: u32) {
        self.not_uploaded.borrow_mut().remove(&serial);
        tokio::spawn(tokio::fs::remove_dir_all(self.folder.snapshot(serial)));
    }

    /// Stores the final files of a job that has ended. Returns `None` if there are none, unless `keeps_empty`
    /// is set.
    ///
    /// `report_ignored` receives the paths that `.sunwardignore` excludes, if there are any.
    pub async fn collect(
        &self,
        selection: Selection,
        keeps_empty: bool,
        report_ignored: impl Fn(&[String]),
    ) -> Result<Option<Snapshot>, Error> {
        let take = async || {
            let scan = self.files.scan(selection).await?;
            let ignored = scan.ignored_by_name();
            if !ignored.is_empty() {
                report_ignored(&ignored);
            }
            if scan.is_empty() && !keeps_empty {
                return Ok(None);
            }
            let relies_on_the_store = scan.has_known_files();
            let snapshot = self.files.snapshot(scan, &self.store, &self.store).await?;
            // The store may since have deleted a chunk that it had when the upload passed over it.
            if self.store.bytes_sent() < snapshot.files.bytes || relies_on_the_store {
                sunward_files::verify(&self.store, snapshot.files).await?;
            }
            let is_worth_keeping = keeps_empty || !snapshot.is_empty || !snapshot.unstored.is_empty();
            Ok(is_worth_keeping.then_some(snapshot))
        };
        match take().await {
            // The store no longer has a chunk that was uploaded earlier. The file is still here, so it is
            // sent again.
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
