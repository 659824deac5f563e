//! Joins the parts of a gang into one file set.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::FileSet;

use crate::manifest::{Entry, Manifest, RankCopy};
use crate::{CHECKPOINT, Error, Store, blocking_if, names, verify};

/// What becomes of a path in the checkpoint folder that two ranks have changed in different ways.
/// Elsewhere both versions are always kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Conflicts {
    Refuse,
    /// The later rank's is kept as `NAME.rank-N`, and that rank finds it as `NAME` when it resumes.
    KeepBoth,
}

/// Applies each rank's changes and deletions to `base`, from which all of them started, and checks that the
/// store has all of the result.
pub async fn merge(
    store: &impl Store,
    base: Option<FileSet>,
    parts: &[(u16, FileSet)],
    conflicts: Conflicts,
) -> Result<FileSet, Error> {
    let merged = match (base, parts) {
        (None, [(_, only)]) => *only,
        _ => {
            let base = if let Some(files) = base {
                Manifest::load(store, files).await?
            } else {
                Manifest::default()
            };
            let mut merge = Merge { merged: base.clone(), base, changed_by: BTreeMap::new(), conflicts };
            for (rank, files) in parts {
                let (rank, part) = (*rank, Manifest::load(store, *files).await?);
                let is_large = part.is_large() || merge.base.is_large();
                merge = blocking_if(is_large, move || merge.add(rank, &part).map(|()| merge)).await?;
            }
            merge.merged.drop_orphans();
            merge.merged.save(store).await?
        }
    };
    verify(store, merged).await.map(|()| merged)
}

/// What a user fetches of a job's last files.
#[derive(Default)]
pub struct Results {
    /// `None` if there is nothing.
    pub files: Option<FileSet>,
    /// The checkpoint folder holds something.
    pub has_checkpoint: bool,
}

/// The outputs and the working directory's changes among `files`, and the checkpoint folder if it `stays`.
pub async fn results_of(store: &impl Store, files: FileSet, stays: bool) -> Result<Results, Error> {
    let mut manifest = Manifest::load(store, files).await?;
    let has_checkpoint = manifest.inside(CHECKPOINT).next().is_some();
    let is_trimmed = has_checkpoint && !stays;
    if is_trimmed {
        manifest.take(CHECKPOINT);
        manifest.drop_orphans();
    }
    let files = match (manifest.has_files(), is_trimmed) {
        (false, _) => None,
        (true, false) => Some(files),
        (true, true) => Some(manifest.save(store).await?),
    };
    Ok(Results { files, has_checkpoint })
}

struct Merge {
    base: Manifest,
    merged: Manifest,
    /// For each path of `merged` that has changed, the first rank to write or delete it.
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
        // The folders of a change count as written, so that one which another rank deleted comes back.
        let mut written = BTreeSet::new();
        for (path, _) in part.entries.iter().filter(|(path, entry)| before.entries.get(*path) != Some(entry))
        {
            written.insert(path.as_str());
            names::ancestors(path).all(|folder| written.insert(folder));
        }
        for path in written {
            let (target, entry) = (copies.stored_as(path), &part.entries[path]);
            if !self.write(rank, &target, entry)? {
                copies.0.insert(path.to_owned(), self.keep_beside(rank, part, path));
            }
        }
        self.merged.ignored.extend(part.ignored.iter().cloned());
        Ok(())
    }

    /// The other rank that has changed `path`, if any.
    fn rival(&self, rank: u16, path: &str) -> Option<u16> {
        self.changed_by.get(path).copied().filter(|first| *first != rank)
    }

    fn allow_conflict(&self, ranks: (u16, u16), path: &str) -> Result<(), Error> {
        if self.conflicts == Conflicts::Refuse && names::below(CHECKPOINT, path).is_some() {
            return Err(Error::Conflict { path: names::shown(path), ranks });
        }
        Ok(())
    }

    /// What another rank has written stays.
    fn delete(&mut self, rank: u16, path: String) -> Result<(), Error> {
        match (self.rival(rank, &path), self.merged.entries.get(&path)) {
            (Some(_), None | Some(Entry::Folder(_))) => Ok(()),
            (Some(first), Some(_)) => self.allow_conflict((first, rank), &path),
            (None, _) => {
                self.merged.entries.remove(&path);
                self.changed_by.insert(path, rank);
                Ok(())
            }
        }
    }

    /// Returns false if another rank has put something else there, which stays.
    fn write(&mut self, rank: u16, path: &str, entry: &Entry) -> Result<bool, Error> {
        if let Some(first) = self.rival(rank, path) {
            match self.merged.entries.get(path) {
                Some(theirs) if theirs.is_like(entry) || (theirs.is_folder() && entry.is_folder()) => {
                    if theirs.modified() >= entry.modified() {
                        return Ok(true);
                    }
                }
                None | Some(Entry::Deleted) if entry.is_folder() => {}
                None | Some(Entry::Deleted) => self.allow_conflict((first, rank), path)?,
                Some(_) if *entry == Entry::Deleted => return Ok(true),
                Some(_) => return self.allow_conflict((first, rank), path).map(|()| false),
            }
        }
        self.merged.entries.insert(path.to_owned(), entry.clone());
        self.changed_by.entry(path.to_owned()).or_insert(rank);
        Ok(true)
    }

    /// Stores the rank's entry at `path`, with all that it holds, under a name of its own. Returns that path.
    fn keep_beside(&mut self, rank: u16, part: &Manifest, path: &str) -> String {
        let (folder, name) = names::split(path);
        let suffixes =
            [format!(".rank-{rank}")].into_iter().chain((2..).map(|count| format!(".rank-{rank}-{count}")));
        let mut candidates = suffixes.map(|suffix| names::join(folder, &names::fitted(name, &suffix)));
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

/// One rank's own copies: for each path that it sees, the path under which that is stored.
struct OwnCopies(BTreeMap<String, String>);

impl OwnCopies {
    fn stored_as(&self, path: &str) -> String {
        let copy =
            [path].into_iter().chain(names::ancestors(path)).find_map(|seen| self.0.get_key_value(seen));
        copy.map_or_else(|| path.to_owned(), |(seen, stored)| format!("{stored}{}", &path[seen.len()..]))
    }
}
