//! The manifest, which lists every entry of a file set.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sunward_domain::Digest;

use crate::{CHUNK_BYTES, Error, names};

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Manifest {
    /// The entries by path. A folder sorts before its contents.
    pub entries: BTreeMap<String, Entry>,
    /// The entries that hold one rank's conflicting version of another entry, by the path where they are
    /// stored.
    pub rank_copies: BTreeMap<String, RankCopy>,
    /// The first few paths that the ignore rules excluded, which `sunward fetch` reports.
    pub ignored: BTreeSet<String>,
}

/// One file, folder or link in a manifest.
///
/// Times are in nanoseconds since 1970. An upload has no times, so that the same content always gives the
/// same file set.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Entry {
    Folder(Folder),
    File(File),
    /// A symbolic link. It is stored and restored as text, and never followed.
    Link {
        target: String,
        modified: Option<i64>,
    },
    /// An uploaded file or folder that the job has removed from its working directory.
    Deleted,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Folder {
    pub mode: u32,
    #[serde(rename = "modified_ns")]
    pub modified: Option<i64>,
}

impl Default for Folder {
    fn default() -> Self {
        Self { mode: 0o755, modified: None }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct File {
    pub content: Content,
    pub modified: Option<i64>,
    /// Whether the file has holes. If so, its runs of zeros are restored as holes.
    pub is_sparse: bool,
    /// An id shared by hard links. Files with the same id and the same content are restored as links to one
    /// inode.
    pub link_group: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Content {
    pub mode: u32,
    pub bytes: u64,
    pub chunks: Vec<Digest>,
}

/// Marks an entry as `rank`'s version of the path `of`, to which an earlier rank wrote something different.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankCopy {
    pub of: String,
    pub rank: u16,
}

impl Entry {
    pub fn content(&self) -> Option<&Content> {
        if let Self::File(file) = self { Some(&file.content) } else { None }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder(_))
    }

    pub fn modified(&self) -> Option<i64> {
        match self {
            Self::Folder(Folder { modified, .. })
            | Self::File(File { modified, .. })
            | Self::Link { modified, .. } => *modified,
            Self::Deleted => None,
        }
    }

    /// Whether two entries are equal, ignoring modification times, holes and hard links.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Folder(own), Self::Folder(other)) => own.mode == other.mode,
            (Self::File(own), Self::File(other)) => own.content == other.content,
            (Self::Link { target: own, .. }, Self::Link { target: other, .. }) => own == other,
            _ => self == other,
        }
    }
}

impl Manifest {
    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.entries.values().filter_map(Entry::content)
    }

    pub fn bytes(&self) -> u64 {
        self.contents().map(|content| content.bytes).fold(0, u64::saturating_add)
    }

    /// Whether the manifest is so large that processing it should be moved to a blocking thread.
    pub fn is_large(&self) -> bool {
        self.entries.len() > 10_000
    }

    /// The entries inside the folder at `path`, at any depth.
    pub fn inside(&self, path: &str) -> impl Iterator<Item = (&String, &Entry)> + use<'_> {
        // '0' is the character after '/'.
        self.entries.range(format!("{path}/")..format!("{path}0"))
    }

    /// Removes the entry at `path` and everything inside it, and returns them with paths relative to `path`.
    pub fn take(&mut self, path: &str) -> Vec<(String, Entry)> {
        let paths: Vec<_> = self.inside(path).map(|(inner, _)| inner.clone()).collect();
        let mut take =
            |inner: &str| Some((names::below(path, inner)?.to_owned(), self.entries.remove(inner)?));
        [path].into_iter().chain(paths.iter().map(String::as_str)).filter_map(&mut take).collect()
    }

    /// Whether the manifest has anything besides empty top-level folders.
    pub fn has_files(&self) -> bool {
        self.entries.iter().any(|(path, entry)| path.contains('/') || !entry.is_folder())
    }

    /// Removes the entries whose parent folder is not in the manifest.
    pub fn drop_orphans(&mut self) {
        let orphans: Vec<_> =
            self.entries.keys().filter(|path| !self.is_in_a_folder(path)).cloned().collect();
        orphans.iter().for_each(|path| drop(self.take(path)));
        self.rank_copies.retain(|path, _| self.entries.contains_key(path));
    }

    /// The manifest as `rank` should see it. The rank's own copies replace the originals, and other ranks'
    /// copies are dropped.
    pub fn for_rank(mut self, rank: u16) -> Self {
        let mut own = Vec::new();
        for (path, copy) in std::mem::take(&mut self.rank_copies) {
            let entries = self.take(&path);
            if copy.rank == rank {
                own.push((copy.of, entries));
            }
        }
        for (path, entries) in own {
            self.take(&path);
            self.entries
                .extend(entries.into_iter().map(|(inner, entry)| (names::join(&path, &inner), entry)));
        }
        self.drop_orphans();
        self
    }

    fn is_in_a_folder(&self, path: &str) -> bool {
        path.rsplit_once('/').is_none_or(|(folder, _)| self.entries.get(folder).is_some_and(Entry::is_folder))
    }

    /// Validates the manifest. Every entry must be inside a folder of the same manifest, so that no path can
    /// escape through a link or `..`, and every file's size must match its number of chunks.
    pub fn check(&self) -> Result<(), Error> {
        let is_valid = |path: &str| {
            let (_, name) = names::split(path);
            self.is_in_a_folder(path) && !["", ".", ".."].contains(&name) && names::is_canonical(name)
        };
        let originals = self.rank_copies.values().map(|copy| &copy.of);
        if let Some(path) = self.entries.keys().chain(originals).find(|path| !is_valid(path)) {
            return Err(Error::BadManifest(format!("{path:?} is not inside one of its folders")));
        }
        let is_miscounted =
            |content: &Content| content.bytes.div_ceil(CHUNK_BYTES as u64) != content.chunks.len() as u64;
        match self.entries.iter().find(|(_, entry)| entry.content().is_some_and(is_miscounted)) {
            Some((path, _)) => {
                Err(Error::BadManifest(format!("the size of {path:?} does not match its chunks")))
            }
            None => Ok(()),
        }
    }
}
