//! Merges the files of a gang's ranks into one file set.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::FileSet;

use crate::format::{load_manifest, save_manifest};
use crate::manifest::{Entry, Manifest, RankCopy};
use crate::{CHECKPOINT, Error, Store, blocking_if, names, verify};

/// How to handle a path in the checkpoint folder that two ranks changed in different ways. In the other
/// folders, both versions are always kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Conflicts {
    /// Fail the merge with [`Error::Conflict`].
    Refuse,
    /// Store the later rank's version as `NAME.rank-N`. That rank gets it back as `NAME` when it resumes.
    KeepBoth,
}

/// Applies each rank's changes and deletions to `base`, the checkpoint that all ranks started from. Then
/// verifies that the store has every chunk of the result.
pub async fn merge(
    store: &impl Store,
    base: Option<FileSet>,
    parts: &[(u16, FileSet)],
    conflicts: Conflicts,
) -> Result<FileSet, Error> {
    let merged = match (base, parts) {
        (None, [(_, only)]) => *only,
        _ => {
            let base =
                if let Some(files) = base { load_manifest(store, files).await? } else { Manifest::default() };
            let mut merge = Merge { merged: base.clone(), base, changed_by: BTreeMap::new(), conflicts };
            for (rank, files) in parts {
                let rank = *rank;
                let part = load_manifest(store, *files).await?;
                let is_large = part.is_large() || merge.base.is_large();
                merge = blocking_if(is_large, move || merge.add(rank, &part).map(|()| merge)).await?;
            }
            merge.merged.drop_orphans();
            save_manifest(merge.merged, store).await?
        }
    };
    verify(store, merged).await.map(|()| merged)
}

/// The part of a job's final files that its owner can fetch.
#[derive(Default)]
pub struct Results {
    /// The results, or `None` if the job left no files.
    pub files: Option<FileSet>,
    /// Whether the job's checkpoint folder had any content.
    pub has_checkpoint: bool,
}

/// Extracts a job's results from its final `files`: the outputs, the changes to the working directory and, if
/// `keeps_checkpoint` is set, the checkpoint folder.
pub async fn results_of(
    store: &impl Store,
    files: FileSet,
    keeps_checkpoint: bool,
) -> Result<Results, Error> {
    let mut manifest = load_manifest(store, files).await?;
    let has_checkpoint = manifest.inside(CHECKPOINT).next().is_some();
    let is_trimmed = has_checkpoint && !keeps_checkpoint;
    if is_trimmed {
        manifest.take(CHECKPOINT);
        manifest.drop_orphans();
    }
    let files = if !manifest.has_files() {
        None
    } else if is_trimmed {
        Some(save_manifest(manifest, store).await?)
    } else {
        Some(files)
    };
    Ok(Results { files, has_checkpoint })
}

/// A merge in progress, to which ranks are added one at a time.
struct Merge {
    base: Manifest,
    merged: Manifest,
    /// The first rank that wrote or deleted each changed path of `merged`.
    changed_by: BTreeMap<String, u16>,
    conflicts: Conflicts,
}

impl Merge {
    fn add(&mut self, rank: u16, part: &Manifest) -> Result<(), Error> {
        let before = self.base.clone().for_rank(rank);
        let own = self.base.rank_copies.iter().filter(|(_, copy)| copy.rank == rank);
        let mut copies = OwnCopies(own.map(|(path, copy)| (copy.of.clone(), path.clone())).collect());
        for path in before.entries.keys().filter(|path| !part.entries.contains_key(*path)) {
            self.delete(rank, copies.stored_as(path))?;
        }
        // The ancestors of a changed entry count as written too. This restores a folder that another rank
        // deleted.
        let mut written = BTreeSet::new();
        for (path, _) in part.entries.iter().filter(|(path, entry)| before.entries.get(*path) != Some(entry))
        {
            written.insert(path.as_str());
            names::ancestors(path).all(|folder| written.insert(folder));
        }
        for path in written {
            let target = copies.stored_as(path);
            let entry = &part.entries[path];
            if !self.write(rank, &target, entry)? {
                copies.0.insert(path.to_owned(), self.keep_beside(rank, part, path));
            }
        }
        self.merged.ignored.extend(part.ignored.iter().cloned());
        Ok(())
    }

    /// The rank other than `rank` that has already changed `path`, if any.
    fn other_writer(&self, rank: u16, path: &str) -> Option<u16> {
        self.changed_by.get(path).copied().filter(|first| *first != rank)
    }

    /// Returns an error if a conflict at `path` must fail the merge.
    fn check_conflict(&self, ranks: (u16, u16), path: &str) -> Result<(), Error> {
        if self.conflicts == Conflicts::Refuse && names::below(CHECKPOINT, path).is_some() {
            return Err(Error::Conflict { path: names::display(path), ranks });
        }
        Ok(())
    }

    /// Applies `rank`'s deletion of `path`. An entry that another rank has written there is kept.
    fn delete(&mut self, rank: u16, path: String) -> Result<(), Error> {
        match (self.other_writer(rank, &path), self.merged.entries.get(&path)) {
            (Some(_), None | Some(Entry::Folder(_))) => Ok(()),
            (Some(first), Some(_)) => self.check_conflict((first, rank), &path),
            (None, _) => {
                self.merged.entries.remove(&path);
                self.changed_by.insert(path, rank);
                Ok(())
            }
        }
    }

    /// Applies `rank`'s write of `entry`. Returns false, and keeps the existing entry, if another rank has
    /// written something different to `path`.
    fn write(&mut self, rank: u16, path: &str, entry: &Entry) -> Result<bool, Error> {
        if let Some(first) = self.other_writer(rank, path) {
            match self.merged.entries.get(path) {
                Some(theirs) if theirs.is_like(entry) || (theirs.is_folder() && entry.is_folder()) => {
                    if theirs.modified() >= entry.modified() {
                        return Ok(true);
                    }
                }
                None | Some(Entry::Deleted) if entry.is_folder() => {}
                None | Some(Entry::Deleted) => self.check_conflict((first, rank), path)?,
                Some(_) if *entry == Entry::Deleted => return Ok(true),
                Some(_) => return self.check_conflict((first, rank), path).map(|()| false),
            }
        }
        self.merged.entries.insert(path.to_owned(), entry.clone());
        self.changed_by.entry(path.to_owned()).or_insert(rank);
        Ok(true)
    }

    /// Stores `rank`'s entry at `path`, with everything inside it, under an unused `.rank-N` name. Returns
    /// the new path.
    fn keep_beside(&mut self, rank: u16, part: &Manifest, path: &str) -> String {
        let (folder, name) = names::split(path);
        let suffixes =
            [format!(".rank-{rank}")].into_iter().chain((2..).map(|count| format!(".rank-{rank}-{count}")));
        let mut candidates = suffixes.map(|suffix| names::join(folder, &names::shortened(name, &suffix)));
        let copy = candidates
            .find(|copy| !self.merged.entries.contains_key(copy) && !part.entries.contains_key(copy))
            .expect("names never run out");
        for (inner, entry) in part.entries.get_key_value(path).into_iter().chain(part.inside(path)) {
            let target = format!("{copy}{}", &inner[path.len()..]);
            self.changed_by.insert(target.clone(), rank);
            self.merged.entries.insert(target, entry.clone());
        }
        self.merged.rank_copies.insert(copy.clone(), RankCopy { of: path.to_owned(), rank });
        copy
    }
}

/// One rank's conflicting copies, as a map from the path that the rank sees to the path where the copy is
/// stored.
struct OwnCopies(BTreeMap<String, String>);

impl OwnCopies {
    fn stored_as(&self, path: &str) -> String {
        let copy =
            [path].into_iter().chain(names::ancestors(path)).find_map(|seen| self.0.get_key_value(seen));
        copy.map_or_else(|| path.to_owned(), |(seen, stored)| format!("{stored}{}", &path[seen.len()..]))
    }
}
