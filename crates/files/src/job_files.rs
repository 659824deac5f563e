//! One rank's folders on its node: restored before it starts, and stored while it runs and when it has ended.
//!
//! Of the working directory only the difference from the upload is stored.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use sunward_domain::FileSet;

use crate::ignore_rules::IgnoreRules;
use crate::layout::Layout;
use crate::manifest::{Entry, Folder, Manifest};
use crate::restore::Restore;
use crate::scan::{Kind, Listing, Stat, Unstored, scan};
use crate::snapshot::{Known, bytes_to_read, known_chunks, store_entries};
use crate::{CHECKPOINT, Error, Store, WORKDIR, blocking, names};

const SECOND: i64 = 1_000_000_000;
/// A write through a memory map changes a file's times only if the page was clean. So a file's metadata is
/// trusted only once it is older than the kernel keeps pages dirty.
const TRUSTED_AGE: i64 = 60 * SECOND;
const IGNORED_PATHS_NAMED: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Selection {
    /// The checkpoint folder, the output folder and the working directory.
    Everything,
    /// The output folder and the working directory.
    Results,
}

pub struct JobFiles {
    layout: Layout,
    inputs: Option<FileSet>,
    /// The entries of `inputs` under [`WORKDIR`], once they have been read.
    uploaded: RefCell<Option<Arc<Manifest>>>,
    known: RefCell<Arc<Known>>,
}

/// The job's files as they are listed, before any is read.
pub struct FileScan {
    listing: Arc<Listing>,
    /// The files that need not be read.
    known: Arc<Known>,
    /// Those among them whose metadata is trusted.
    trusted: Arc<Known>,
    listed_at: i64,
}

impl FileScan {
    /// Counts on the chunks of an `earlier` snapshot, if that spares reading at least half. Returns whether it does.
    pub fn build_on(&mut self, earlier: Snapshot) -> bool {
        let is_worthwhile = bytes_to_read(&self.listing, &earlier.known) <= self.new_bytes() / 2;
        if is_worthwhile {
            self.known = earlier.known.into();
        }
        is_worthwhile
    }

    /// The first few paths in the working directory that `.sunwardignore` leaves out.
    pub fn ignored_by_name(&self) -> Vec<String> {
        let paths = self.listing.ignored_by_name.iter().filter_map(|path| names::below(WORKDIR, path));
        paths.take(IGNORED_PATHS_NAMED).map(names::shown).collect()
    }

    /// The size of the files that have changed since they were last stored.
    pub fn new_bytes(&self) -> u64 {
        bytes_to_read(&self.listing, &self.known)
    }

    /// Whether there is nothing but the empty top folders, as there was at the start.
    pub fn is_empty(&self) -> bool {
        let is_top = |(path, stat): (&String, &Stat)| !path.contains('/') && stat.kind == Kind::Folder;
        self.listing.entries.iter().all(is_top) && self.listing.unstored.is_empty() && self.known.is_empty()
    }

    /// Whether some files will not be read, since the region's store had them.
    pub fn has_known_files(&self) -> bool {
        !self.known.is_empty()
    }
}

pub struct Snapshot {
    pub files: FileSet,
    /// It holds nothing but the empty top folders.
    pub is_empty: bool,
    pub unstored: Vec<Unstored>,
    /// Every file in it.
    known: Known,
    /// Those among them that changed too recently for their metadata to be trusted.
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

    /// Reads the list of the uploaded files, if that has not been done.
    pub async fn load_inputs(&self, store: &impl Store) -> Result<(), Error> {
        if self.uploaded.borrow().is_some() {
            return Ok(());
        }
        let mut entries = BTreeMap::from([(WORKDIR.to_owned(), Entry::Folder(Folder::default()))]);
        if let Some(files) = self.inputs {
            let uploaded = Manifest::load(store, files).await?.entries;
            entries.extend(uploaded.into_iter().map(|(path, entry)| (names::join(WORKDIR, &path), entry)));
        }
        self.uploaded.replace(Some(Manifest { entries, ..Manifest::default() }.into()));
        Ok(())
    }

    async fn uploaded(&self, store: &impl Store) -> Result<Arc<Manifest>, Error> {
        self.load_inputs(store).await?;
        Ok(self.uploaded.borrow().clone().expect("just loaded"))
    }

    /// Writes the upload, and over it `rank`'s part of `checkpoint`. `owner` is a uid and a gid.
    pub async fn restore(
        &self,
        store: &impl Store,
        checkpoint: Option<FileSet>,
        rank: u16,
        owner: Option<(u32, u32)>,
    ) -> Result<(), Error> {
        let mut tree = Manifest::clone(&*self.uploaded(store).await?);
        if let Some(files) = checkpoint {
            tree.entries.extend(Manifest::load(store, files).await?.for_rank(rank).entries);
            tree.drop_orphans();
        }
        // Programs take the newest file for their latest save, so the upload must be older than all that they wrote.
        let oldest = tree.entries.values().filter_map(Entry::modified).fold(now(), i64::min);
        let mut restore = Restore::new(self.layout.clone(), tree.entries);
        (restore.owner, restore.default_time) = (owner, Some(oldest.saturating_sub(SECOND)));
        self.known.replace(restore.run(store).await?.into());
        Ok(())
    }

    /// Whether `error` names a chunk of the upload.
    pub fn is_about_inputs(&self, error: &Error) -> bool {
        let (Error::Missing(digest) | Error::Damaged(digest)) = error else { return false };
        let uploaded = self.uploaded.borrow();
        uploaded
            .iter()
            .flat_map(|uploaded| uploaded.contents())
            .any(|content| content.chunks.contains(digest))
    }

    pub async fn scan(&self, selection: Selection) -> Result<FileScan, Error> {
        let (mut layout, listed_at) = (self.layout.clone(), now());
        layout.tops.retain(|(top, _)| selection == Selection::Everything || *top != CHECKPOINT);
        let listing = blocking(move || scan(&layout, &mut IgnoreRules::for_results(&layout.root))).await?;
        let known = self.known.borrow().clone();
        Ok(FileScan { listing: listing.into(), trusted: known.clone(), known, listed_at })
    }

    /// Stores into `target` what the `region`'s store is not known to have. The upload's list is read from there.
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
            manifest.ignored = listing.ignored.iter().take(IGNORED_PATHS_NAMED).cloned().collect();
            (manifest, known, recent)
        })
        .await;
        let is_empty = !manifest.has_files();
        Ok(Snapshot { files: manifest.save(target).await?, is_empty, unstored, known, recent })
    }

    /// Notes that the region's store has all of a snapshot, so that its files need not be read again.
    pub fn remember(&self, Snapshot { mut known, recent, .. }: Snapshot) {
        recent.iter().for_each(|path| _ = known.remove(path));
        self.known.replace(known.into());
    }

    /// Has the next snapshot read every file, for when the region's store lacks one that it had.
    pub fn forget(&self) {
        self.known.take();
    }
}

pub(crate) fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |age| age.as_nanos() as i64)
}

/// The files that were read to the size that they were listed with.
fn files_among(entries: &BTreeMap<String, Entry>, listing: &Listing) -> Known {
    listing
        .entries
        .iter()
        .filter_map(|(path, stat)| {
            let content = entries.get(path)?.content().filter(|content| content.bytes == stat.bytes)?;
            Some((path.clone(), (*stat, content.chunks.clone())))
        })
        .collect()
}

/// Leaves out of `entries` what is still as it was uploaded, and marks the uploaded paths that are gone.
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
    // An uploaded folder stays if something in it has changed.
    let mut holders = BTreeSet::from([WORKDIR.to_owned()]);
    for (path, _) in entries.iter().filter(|(path, entry)| is_changed(path, entry)) {
        for folder in names::ancestors(path).take_while(|folder| uploaded.entries.contains_key(*folder)) {
            if !holders.insert(folder.to_owned()) {
                break;
            }
        }
    }
    entries.retain(|path, entry| is_changed(path, entry) || holders.contains(path));
    Manifest { entries, ..Manifest::default() }
}
