//! One rank's folders on its node, which are restored before the rank starts, and stored while it runs and
//! after it ends.
//!
//! For the working directory, only the differences from the upload are stored.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use sunward_domain::FileSet;

use crate::format::{load_manifest, save_manifest};
use crate::ignore_rules::IgnoreRules;
use crate::layout::Layout;
use crate::manifest::{Entry, Folder, Manifest};
use crate::restore::Restore;
use crate::scan::{Kind, Listing, Stat, Unstored, scan};
use crate::snapshot::{StoredFiles, bytes_to_read, known_chunks, store_entries};
use crate::{CHECKPOINT, Error, Store, WORKDIR, blocking, names};

const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// The age, in nanoseconds, after which unchanged metadata is taken to mean unchanged content. A write
/// through a memory map updates a file's times only if the page was clean, so this must exceed the time for
/// which the kernel keeps pages dirty.
const TRUSTED_AGE: i64 = 60 * NANOS_PER_SECOND;
/// The maximum number of ignored paths that are reported to the user.
const MAX_IGNORED_PATHS: usize = 10;

/// Which of a job's folders to scan.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Selection {
    /// The checkpoint folder, the output folder and the working directory.
    Everything,
    /// The output folder and the working directory.
    Results,
}

/// One rank's folders, with a cache of the files that the region's store already has.
pub struct JobFiles {
    layout: Layout,
    inputs: Option<FileSet>,
    /// The entries of `inputs`, placed under [`WORKDIR`]. `None` until they are loaded.
    uploaded: RefCell<Option<Arc<Manifest>>>,
    known: RefCell<Arc<StoredFiles>>,
}

/// A listing of the job's files, taken before any content is read.
pub struct FileScan {
    listing: Arc<Listing>,
    /// The files whose chunks are already stored, and which therefore need not be read.
    known: Arc<StoredFiles>,
    /// The subset of `known` whose metadata is trusted (see [`TRUSTED_AGE`]).
    trusted: Arc<StoredFiles>,
    /// When the scan began, in nanoseconds since 1970.
    listed_at: i64,
}

impl FileScan {
    /// Reuses the chunks of an `earlier` snapshot if that at least halves the bytes to read, and returns
    /// whether it did.
    pub fn build_on(&mut self, earlier: Snapshot) -> bool {
        let is_worthwhile = bytes_to_read(&self.listing, &earlier.known) <= self.new_bytes() / 2;
        if is_worthwhile {
            self.known = earlier.known.into();
        }
        is_worthwhile
    }

    /// The first few paths in the working directory that `.sunwardignore` excludes.
    pub fn ignored_by_name(&self) -> Vec<String> {
        let paths = self.listing.ignored_by_name.iter().filter_map(|path| names::below(WORKDIR, path));
        paths.take(MAX_IGNORED_PATHS).map(names::display).collect()
    }

    /// The size of the files that have changed since they were last stored.
    pub fn new_bytes(&self) -> u64 {
        bytes_to_read(&self.listing, &self.known)
    }

    /// Whether the job has only its empty top-level folders, and also had no files before.
    pub fn is_empty(&self) -> bool {
        let is_top = |(path, stat): (&String, &Stat)| !path.contains('/') && stat.kind == Kind::Folder;
        self.listing.entries.iter().all(is_top) && self.listing.unstored.is_empty() && self.known.is_empty()
    }

    /// Whether a snapshot may skip some files because a store is known to have their chunks.
    pub fn has_known_files(&self) -> bool {
        !self.known.is_empty()
    }
}

/// A stored copy of a job's files.
pub struct Snapshot {
    pub files: FileSet,
    /// Whether the snapshot contains only the empty top-level folders.
    pub is_empty: bool,
    pub unstored: Vec<Unstored>,
    /// The metadata and chunks of the files in the snapshot.
    known: StoredFiles,
    /// The paths in `known` that changed too recently for their metadata to be trusted.
    recent: Vec<String>,
}

impl Snapshot {
    /// The first file of the checkpoint folder that could not be stored.
    pub fn missing_from_checkpoint(&self) -> Option<&Unstored> {
        self.unstored.iter().find(|file| names::below(CHECKPOINT, &file.path).is_some())
    }
}

impl JobFiles {
    pub fn new(folder: &Path, inputs: Option<FileSet>) -> Self {
        Self {
            layout: Layout::of_job(folder),
            inputs,
            uploaded: RefCell::default(),
            known: RefCell::default(),
        }
    }

    /// Loads the manifest of the uploaded files, unless it is already loaded.
    pub async fn load_inputs(&self, store: &impl Store) -> Result<(), Error> {
        if self.uploaded.borrow().is_some() {
            return Ok(());
        }
        let mut entries = BTreeMap::from([(WORKDIR.to_owned(), Entry::Folder(Folder::default()))]);
        if let Some(files) = self.inputs {
            let uploaded = load_manifest(store, files).await?.entries;
            entries.extend(uploaded.into_iter().map(|(path, entry)| (names::join(WORKDIR, &path), entry)));
        }
        self.uploaded.replace(Some(Manifest { entries, ..Manifest::default() }.into()));
        Ok(())
    }

    async fn uploaded(&self, store: &impl Store) -> Result<Arc<Manifest>, Error> {
        self.load_inputs(store).await?;
        Ok(self.uploaded.borrow().clone().expect("just loaded"))
    }

    /// Writes the uploaded files to disk, overlaid with `rank`'s view of `checkpoint`. `owner` is the uid and
    /// gid to give them.
    pub async fn restore(
        &self,
        store: &impl Store,
        checkpoint: Option<FileSet>,
        rank: u16,
        owner: Option<(u32, u32)>,
    ) -> Result<(), Error> {
        let mut tree = Manifest::clone(&*self.uploaded(store).await?);
        if let Some(files) = checkpoint {
            tree.entries.extend(load_manifest(store, files).await?.for_rank(rank).entries);
            tree.drop_orphans();
        }
        // Programs often take the newest file to be their latest save, so uploaded files must get an earlier
        // time than anything that the job wrote.
        let oldest = tree.entries.values().filter_map(Entry::modified).fold(now(), i64::min);
        let mut restore = Restore::new(self.layout.clone(), tree.entries);
        restore.owner = owner;
        restore.default_time = Some(oldest.saturating_sub(NANOS_PER_SECOND));
        self.known.replace(restore.run(store).await?.into());
        Ok(())
    }

    /// Whether `error` is about a missing or damaged chunk of the uploaded files.
    pub fn is_about_inputs(&self, error: &Error) -> bool {
        let (Error::Missing(digest) | Error::Damaged(digest)) = error else { return false };
        let uploaded = self.uploaded.borrow();
        uploaded
            .iter()
            .flat_map(|uploaded| uploaded.contents())
            .any(|content| content.chunks.contains(digest))
    }

    pub async fn scan(&self, selection: Selection) -> Result<FileScan, Error> {
        let mut layout = self.layout.clone();
        let listed_at = now();
        layout.tops.retain(|(top, _)| selection == Selection::Everything || *top != CHECKPOINT);
        let listing = blocking(move || scan(&layout, &mut IgnoreRules::for_results(&layout.root))).await?;
        let known = self.known.borrow().clone();
        Ok(FileScan { listing: listing.into(), trusted: known.clone(), known, listed_at })
    }

    /// Reads the scanned files, and writes to `target` whatever the `region`'s store is not known to have.
    /// The upload's manifest is loaded from `region`.
    pub async fn snapshot(
        &self,
        FileScan { listing, known, trusted, listed_at }: FileScan,
        region: &impl Store,
        target: &impl Store,
    ) -> Result<Snapshot, Error> {
        let uploaded = self.uploaded(region).await?;
        let (entries, unstored) = store_entries(&self.layout, listing.clone(), known, target).await?;
        let unread = unstored.clone();
        let (manifest, known, recent) = blocking(move || {
            let known = files_among(&entries, &listing);
            let is_recent = |path: &str, stat: &Stat| {
                stat.changed >= listed_at - TRUSTED_AGE && known_chunks(&trusted, path, stat).is_none()
            };
            let recent = known
                .iter()
                .filter(|(path, (stat, _))| is_recent(path, stat))
                .map(|(path, _)| path.clone())
                .collect();
            let mut manifest = difference(entries, &uploaded, &listing, &unread);
            manifest.ignored = listing.ignored.iter().take(MAX_IGNORED_PATHS).cloned().collect();
            (manifest, known, recent)
        })
        .await;
        let is_empty = !manifest.has_files();
        Ok(Snapshot { files: save_manifest(manifest, target).await?, is_empty, unstored, known, recent })
    }

    /// Records that the region's store has the whole snapshot, so that later snapshots can skip its unchanged
    /// files.
    pub fn remember(&self, Snapshot { mut known, recent, .. }: Snapshot) {
        recent.iter().for_each(|path| _ = known.remove(path));
        self.known.replace(known.into());
    }

    /// Clears the cache of stored files, so that the next snapshot reads every file. Call this when the
    /// region's store has lost a chunk.
    pub fn forget(&self) {
        self.known.take();
    }
}

/// The wall-clock time, in nanoseconds since 1970.
pub(crate) fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_nanos() as i64)
}

/// The metadata and chunks of each file in `entries` whose size when read matched its size in `listing`.
fn files_among(entries: &BTreeMap<String, Entry>, listing: &Listing) -> StoredFiles {
    listing
        .entries
        .iter()
        .filter_map(|(path, stat)| {
            let content = entries.get(path)?.content().filter(|content| content.bytes == stat.bytes)?;
            Some((path.clone(), (*stat, content.chunks.clone())))
        })
        .collect()
}

/// Builds a manifest of the differences from the upload. It drops the entries that are unchanged, and marks
/// uploaded paths that no longer exist as deleted.
fn difference(
    mut entries: BTreeMap<String, Entry>,
    uploaded: &Manifest,
    listing: &Listing,
    unread: &[Unstored],
) -> Manifest {
    let unseen: BTreeSet<_> = listing.ignored.iter().chain(unread.iter().map(|file| &file.path)).collect();
    let is_deleted = |path: &&String| {
        let is_in_a_folder = entries.get(names::split(path).0).is_some_and(Entry::is_folder);
        is_in_a_folder && !entries.contains_key(*path) && !unseen.contains(path)
    };
    let deleted: Vec<_> = uploaded.entries.keys().filter(is_deleted).cloned().collect();
    entries.extend(deleted.into_iter().map(|path| (path, Entry::Deleted)));

    let is_changed =
        |path: &str, entry: &Entry| uploaded.entries.get(path).is_none_or(|old| !old.is_like(entry));
    // An uploaded folder is kept if something inside it has changed.
    let mut kept_folders = BTreeSet::from([WORKDIR.to_owned()]);
    for (path, _) in entries.iter().filter(|(path, entry)| is_changed(path, entry)) {
        for folder in names::ancestors(path).take_while(|folder| uploaded.entries.contains_key(*folder)) {
            if !kept_folders.insert(folder.to_owned()) {
                break;
            }
        }
    }
    entries.retain(|path, entry| is_changed(path, entry) || kept_folders.contains(path));
    Manifest { entries, ..Manifest::default() }
}
