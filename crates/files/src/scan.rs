//! Lists a folder tree with each entry's metadata, without reading the files' content.

use std::collections::BTreeMap;
use std::fmt;
use std::io;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

use crate::cursor::{Cursor, has_disappeared};
use crate::format::{MAX_MANIFEST_BYTES, size_bound};
use crate::ignore_rules::{IgnoreRules, Patterns, is_environment_or_cache};
use crate::layout::Layout;
use crate::{CHECKPOINT, Error, OUTPUT, names};

/// The length of the longest path that is stored. Each entry repeats its whole path, so a manifest grows
/// quadratically with folder depth.
const MAX_PATH_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Folder,
    File,
    Link,
}

/// An entry's metadata. A file whose metadata is unchanged is assumed to have unchanged content.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Stat {
    pub kind: Kind,
    pub device: u64,
    pub inode: u64,
    pub mode: u32,
    pub bytes: u64,
    /// The mtime, in nanoseconds since 1970. A program can set it to any value.
    pub modified: i64,
    /// The ctime, in nanoseconds since 1970. A program cannot set it.
    pub changed: i64,
    pub has_hard_links: bool,
    pub is_sparse: bool,
}

impl Stat {
    /// Converts the result of `stat`. Returns `None` for sockets, pipes and devices, which would be
    /// meaningless on another machine.
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between architectures")]
    pub fn of(stat: &rustix::fs::Stat) -> Option<Self> {
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Kind::Folder,
            FileType::RegularFile => Kind::File,
            FileType::Symlink => Kind::Link,
            _ => return None,
        };
        let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        let bytes = if kind == Kind::File { stat.st_size as u64 } else { 0 };
        Some(Self {
            kind,
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
            // A file's set-uid and set-gid bits are dropped, because it may be restored for another user.
            mode: stat.st_mode & if kind == Kind::Folder { 0o3777 } else { 0o777 },
            bytes,
            modified: nanos(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            changed: nanos(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            has_hard_links: kind == Kind::File && stat.st_nlink > 1,
            is_sparse: (stat.st_blocks as u64 + 8) * 512 <= bytes,
        })
    }
}

/// A file or folder that could not be stored.
#[derive(Debug, Clone, PartialEq)]
pub struct Unstored {
    pub path: String,
    pub why: String,
}

impl fmt::Display for Unstored {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cut = if self.path.chars().count() > 100 { "…" } else { "" };
        write!(f, "{:.100}{cut}: {}", names::display(&self.path), self.why)
    }
}

/// The result of a scan. Its paths are paths in the file set, not on disk.
#[derive(Default)]
pub(crate) struct Listing {
    pub entries: BTreeMap<String, Stat>,
    /// The paths that the ignore rules excluded. An excluded folder's contents are not listed.
    pub ignored: Vec<String>,
    /// The subset of `ignored` that only a line in an ignore file excludes, and no built-in rule for
    /// environments and caches.
    pub ignored_by_name: Vec<String>,
    pub unstored: Vec<Unstored>,
}

/// Lists every top-level folder of `layout`. The ignore `rules` apply to the working directory, but not to
/// the checkpoint and output folders.
pub(crate) fn scan(layout: &Layout, rules: &mut IgnoreRules) -> Result<Listing, Error> {
    let mut scan = Scan {
        layout,
        cursor: layout.cursor()?,
        listing: Listing::default(),
        bytes_left: MAX_MANIFEST_BYTES,
    };
    for (top, _) in &layout.tops {
        let has_rules = ![CHECKPOINT, OUTPUT].contains(top);
        scan.walk(top, has_rules.then_some(&mut *rules));
    }
    Ok(scan.listing)
}

struct Scan<'a> {
    layout: &'a Layout,
    cursor: Cursor,
    listing: Listing,
    /// The bytes that remain of [`MAX_MANIFEST_BYTES`].
    bytes_left: usize,
}

impl Scan<'_> {
    /// Lists the tree under `top`. It uses an explicit stack, because a job can nest folders deeply enough to
    /// overflow the thread's stack.
    fn walk(&mut self, top: &str, mut rules: Option<&mut IgnoreRules>) {
        let mut unvisited =
            vec![(top.to_owned(), rules.as_ref().map(|rules| rules.outer.clone()).unwrap_or_default())];
        while let Some((path, patterns)) = unvisited.pop() {
            match self.visit(&path, path == top, patterns, rules.as_deref_mut()) {
                Ok(inner) => unvisited.extend(inner),
                Err(error) if has_disappeared(&error) => {}
                Err(error) => self.listing.unstored.push(Unstored { path, why: error.to_string() }),
            }
        }
    }

    /// Lists one entry, and returns its children's paths, each with the ignore patterns that apply to it.
    fn visit(
        &mut self,
        path: &str,
        is_top: bool,
        mut patterns: Patterns,
        rules: Option<&mut IgnoreRules>,
    ) -> io::Result<Vec<(String, Patterns)>> {
        let place = self.layout.place(path).expect("it lies in a top folder");
        let (folder, name) = self.cursor.parent(&place)?;
        let stat = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)?;
        let Some(stat) = Stat::of(&stat) else { return Ok(Vec::new()) };
        let is_folder = stat.kind == Kind::Folder;
        if !is_top && rules.as_ref().is_some_and(|rules| rules.ignores(&patterns, &place, is_folder)) {
            self.listing.ignored.push(path.into());
            if !is_environment_or_cache(names::split(path).1) {
                self.listing.ignored_by_name.push(path.into());
            }
            return Ok(Vec::new());
        }
        let names = if is_folder { self.names_in(&place)? } else { Vec::new() };
        if let Some(rules) = rules {
            if !is_top && rules.ignores_for_content(&patterns, &place, &names) {
                self.listing.ignored.push(path.into());
                return Ok(Vec::new());
            }
            patterns = rules.enter(&mut self.cursor, &place, &names, patterns);
        }
        self.add(path, stat)?;
        Ok(names.iter().map(|name| (names::join(path, name), patterns.clone())).collect())
    }

    fn names_in(&mut self, place: &str) -> io::Result<Vec<String>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = Dir::new(rustix::fs::openat(self.cursor.folder(place)?, ".", flags, Mode::empty())?)?;
        let mut names = Vec::new();
        for entry in entries {
            names.push(names::encode(entry?.file_name().to_bytes()));
        }
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    /// Adds an entry to the listing. A folder whose path is too long is skipped without an error, because
    /// nothing is lost unless it contains a file.
    fn add(&mut self, path: &str, stat: Stat) -> io::Result<()> {
        if path.len() > MAX_PATH_BYTES && stat.kind != Kind::Folder {
            return Err(io::Error::other("its path is longer than 16 KiB"));
        }
        if (1..=MAX_PATH_BYTES).contains(&path.len()) {
            let too_many =
                || io::Error::other("the job has too many files to list; pack small files into an archive");
            self.bytes_left =
                self.bytes_left.checked_sub(size_bound(path, stat.bytes)).ok_or_else(too_many)?;
            self.listing.entries.insert(path.into(), stat);
        }
        Ok(())
    }
}
