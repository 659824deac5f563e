//! Looks at a running job's folders again and again, and tells [`Settling`] what has changed.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use sunward_domain::Duration;
use sunward_protocol::agent::Saves;

use crate::cursor::Cursor;
use crate::ignore_rules::IgnoreRules;
use crate::layout::Layout;
use crate::scan::{Kind, Stat, scan};
use crate::settling::{Change, ChangeKind, Settling};
use crate::{Error, job_files, names};

/// How much of a file's end is compared, to tell an append from a rewrite, and text from other content.
const TAIL_BYTES: u64 = 64;

/// Its methods block.
pub struct Watcher {
    layout: Layout,
    rules: IgnoreRules,
    listing: BTreeMap<String, Stat>,
    /// The last bytes of each file that has changed.
    tails: HashMap<String, Vec<u8>>,
    settling: Settling,
    /// When the attempt started.
    origin: Instant,
    /// When the last look began, since then.
    looked_at: Option<Duration>,
}

impl Watcher {
    /// For a job that is about to start. What is in `folder` now is no change.
    pub fn before_start(folder: &Path, settle: Duration, is_gang: bool) -> Result<Self, Error> {
        let mut watcher = Self::new(folder, Settling::new(settle, is_gang, 0));
        watcher.listing = scan(&watcher.layout, &mut watcher.rules)?.entries;
        watcher.looked_at = Some(Duration::ZERO);
        Ok(watcher)
    }

    /// For a job that an earlier agent started. Everything counts as changed, under versions that are new.
    pub fn for_running_job(folder: &Path, settle: Duration, is_gang: bool) -> Self {
        Self::new(folder, Settling::new(settle, is_gang, (job_files::now() / 1000).unsigned_abs()))
    }

    fn new(folder: &Path, settling: Settling) -> Self {
        Self {
            layout: Layout::of_job(folder),
            rules: IgnoreRules::for_results(folder),
            listing: BTreeMap::new(),
            tails: HashMap::new(),
            settling,
            origin: Instant::now(),
            looked_at: None,
        }
    }

    pub fn set_start(&mut self, start: Instant) {
        self.origin = start;
    }

    /// `open_files` gives the device and inode of each file that the job has open for writing. If it cannot tell,
    /// every file counts as open.
    pub fn poll(&mut self, open_files: impl FnOnce() -> Option<HashSet<(u64, u64)>>) -> Result<Saves, Error> {
        let (now, changes) = self.changes()?;
        let (open_files, listing) = (LazyCell::new(open_files), &self.listing);
        self.settling.observe(now, &changes, |path| {
            let file = listing.get(path).filter(|stat| stat.kind == Kind::File);
            file.is_some_and(|stat| {
                open_files.as_ref().is_none_or(|open| open.contains(&(stat.device, stat.inode)))
            })
        });
        Ok(self.settling.saves())
    }

    /// How a job that has ended has left its files. `has_exited` is false if a signal killed it.
    pub fn final_poll(&mut self, has_exited: bool) -> Result<Saves, Error> {
        // It ended before it was ever looked at.
        if self.looked_at.is_none() {
            return Ok(Saves::Changing);
        }
        let (now, changes) = self.changes()?;
        Ok(self.settling.finish(now, &changes, has_exited))
    }

    /// Counts what the logs have gained as a change, if it is time. Call it when no snapshot is under way.
    pub fn count_logs(&mut self) {
        self.settling.count_logs();
    }

    pub fn is_busy(&self) -> bool {
        self.settling.is_busy()
    }

    /// A file that keeps the job from settling, each time that that has gone on for long.
    pub fn stalled_by(&mut self) -> Option<String> {
        self.settling.stalled_by()
    }

    pub fn note_signal(&mut self) {
        self.settling.note_signal();
    }

    pub fn has_saved_on_signal(&self) -> bool {
        self.settling.has_saved_on_signal()
    }

    fn elapsed(&self) -> Duration {
        Duration::from_millis(self.origin.elapsed().as_millis() as i64)
    }

    /// When this look began, and what has changed since the last, oldest first.
    fn changes(&mut self) -> Result<(Duration, Vec<Change>), Error> {
        let (now, wall_clock) = (self.elapsed(), job_files::now());
        let before = std::mem::replace(&mut self.listing, scan(&self.layout, &mut self.rules)?.entries);
        // A file's own time orders the changes between two looks. Bounding it keeps out a clock that was set.
        let (earliest, latest) = (self.looked_at.replace(now).unwrap_or_default(), self.elapsed());
        let time_of = |stat: &Stat| {
            (now - Duration::from_millis((wall_clock - stat.changed) / 1_000_000)).clamp(earliest, latest)
        };
        let (mut cursor, mut changes) = (self.layout.cursor()?, BTreeMap::new());
        for (path, stat) in &self.listing {
            let old = before.get(path).filter(|old| old.kind == stat.kind);
            let (kind, is_text) = match stat.kind {
                Kind::Folder if old.is_none() && path.contains('/') => (ChangeKind::NewFolder, false),
                Kind::Folder => continue,
                _ if old.is_some_and(|old| has_same_content(old, stat)) => continue,
                Kind::Link => (ChangeKind::Written, false),
                Kind::File => {
                    let place = self.layout.place(path).expect("it was listed");
                    classify(&mut cursor, &place, old, stat, self.tails.entry(path.clone()).or_default())
                }
            };
            changes.insert(
                path,
                Change { path: path.clone(), at: time_of(stat), kind, bytes: stat.bytes, is_text },
            );
        }
        let mut changes = in_order(changes);
        for path in before.into_keys().filter(|path| !self.listing.contains_key(path)) {
            self.tails.remove(&path);
            changes.push(Change { path, at: now, kind: ChangeKind::Removed, bytes: 0, is_text: false });
        }
        Ok((now, changes))
    }
}

/// A new or a removed hard link changes a file's other metadata.
fn has_same_content(old: &Stat, new: &Stat) -> bool {
    let is_relinked = old.has_hard_links || new.has_hard_links;
    (old.inode, old.bytes, old.modified) == (new.inode, new.bytes, new.modified)
        && (old.changed == new.changed || is_relinked)
}

/// Whether a file that has changed was added to or written anew, and whether it is text. Updates its `tail`.
fn classify(
    cursor: &mut Cursor,
    place: &str,
    old: Option<&Stat>,
    new: &Stat,
    tail: &mut Vec<u8>,
) -> (ChangeKind, bool) {
    let file = cursor.file(place);
    let tail_at = |end: u64| {
        let mut bytes = vec![0; end.min(TAIL_BYTES) as usize];
        file.as_ref().ok()?.read_exact_at(&mut bytes, end.saturating_sub(TAIL_BYTES)).ok().map(|()| bytes)
    };
    let has_grown = old.is_some_and(|old| {
        old.inode == new.inode && old.bytes < new.bytes && tail_at(old.bytes).as_ref() == Some(tail)
    });
    *tail = tail_at(new.bytes).unwrap_or_default();
    let is_text = tail.iter().all(|byte| !byte.is_ascii_control() || b"\n\r\t\x1b\x08".contains(byte));
    (if has_grown { ChangeKind::Grown } else { ChangeKind::Written }, is_text)
}

/// By time, with a new folder before what is in it. Its own time is that of its latest entry.
fn in_order(mut changes: BTreeMap<&String, Change>) -> Vec<Change> {
    let mut ordered: Vec<Change> = Vec::new();
    while let Some((path, change)) = changes.pop_last() {
        if let Some(folder) = changes.get_mut(&names::split(path).0.to_owned()) {
            folder.at = folder.at.min(change.at);
        }
        ordered.push(change);
    }
    ordered.reverse();
    ordered.sort_by_key(|change| change.at);
    ordered
}
