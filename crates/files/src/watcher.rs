//! Polls a running job's folders, and passes the changes to the [`SaveDetector`].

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
use crate::settling::{Change, ChangeKind, SaveDetector};
use crate::{Error, job_files, names};

/// The number of bytes at the end of a file that are examined, to distinguish an append from a rewrite, and
/// text from binary content.
const TAIL_BYTES: u64 = 64;

/// Watches one rank's folders for finished saves. Its methods do blocking I/O.
pub struct Watcher {
    layout: Layout,
    rules: IgnoreRules,
    listing: BTreeMap<String, Stat>,
    /// The last bytes of each file that has changed.
    tails: HashMap<String, Vec<u8>>,
    detector: SaveDetector,
    /// When the attempt started. All other times are measured from this instant.
    origin: Instant,
    /// When the last poll began, or `None` if the folders have never been listed.
    polled_at: Option<Duration>,
}

impl Watcher {
    /// Creates a watcher for a job that is about to start. The files already in `folder` do not count as
    /// changes.
    pub fn before_start(folder: &Path, settle: Duration, is_gang: bool) -> Result<Self, Error> {
        let mut watcher = Self::new(folder, SaveDetector::new(settle, is_gang, 0));
        watcher.listing = scan(&watcher.layout, &mut watcher.rules)?.entries;
        watcher.polled_at = Some(Duration::ZERO);
        Ok(watcher)
    }

    /// Creates a watcher for a job that an earlier node agent started. Every existing file counts as changed,
    /// and version numbers start from the wall-clock time so that they cannot repeat the earlier agent's.
    pub fn for_running_job(folder: &Path, settle: Duration, is_gang: bool) -> Self {
        Self::new(folder, SaveDetector::new(settle, is_gang, (job_files::now() / 1000).unsigned_abs()))
    }

    fn new(folder: &Path, detector: SaveDetector) -> Self {
        Self {
            layout: Layout::of_job(folder),
            rules: IgnoreRules::for_results(folder),
            listing: BTreeMap::new(),
            tails: HashMap::new(),
            detector,
            origin: Instant::now(),
            polled_at: None,
        }
    }

    pub fn set_start(&mut self, start: Instant) {
        self.origin = start;
    }

    /// Scans the folders once, and returns whether the files have settled.
    ///
    /// `open_files` returns the device and inode of each file that the job has open for writing. If it
    /// returns `None`, every file counts as open.
    pub fn poll(&mut self, open_files: impl FnOnce() -> Option<HashSet<(u64, u64)>>) -> Result<Saves, Error> {
        let (now, changes) = self.changes()?;
        let open_files = LazyCell::new(open_files);
        let listing = &self.listing;
        self.detector.observe(now, &changes, |path| {
            let file = listing.get(path).filter(|stat| stat.kind == Kind::File);
            file.is_some_and(|stat| {
                open_files.as_ref().is_none_or(|open| open.contains(&(stat.device, stat.inode)))
            })
        });
        Ok(self.detector.saves())
    }

    /// Scans the folders of a job that has ended, and returns the state in which it left its files.
    /// `has_exited` is false if a signal killed the job.
    pub fn final_poll(&mut self, has_exited: bool) -> Result<Saves, Error> {
        // The job ended before the first poll, so nothing is known about its saves.
        if self.polled_at.is_none() {
            return Ok(Saves::Changing);
        }
        let (now, changes) = self.changes()?;
        Ok(self.detector.finish(now, &changes, has_exited))
    }

    /// Starts a new version if only logs have changed and they are due for a commit. Do not call this during
    /// a snapshot.
    pub fn count_logs(&mut self) {
        self.detector.count_logs();
    }

    /// Whether a file other than a log has changed recently, in which case the caller should poll often.
    pub fn is_busy(&self) -> bool {
        self.detector.is_busy()
    }

    /// The path of a file that has kept the job's files from settling for a long time. It is returned once
    /// for each such period.
    pub fn stalled_by(&mut self) -> Option<String> {
        self.detector.stalled_by()
    }

    /// Records that the job is being signalled. Call this directly after a poll.
    pub fn note_signal(&mut self) {
        self.detector.note_signal();
    }

    pub fn has_saved_on_signal(&self) -> bool {
        self.detector.has_saved_on_signal()
    }

    fn elapsed(&self) -> Duration {
        Duration::from_millis(self.origin.elapsed().as_millis() as i64)
    }

    /// Scans the folders. Returns the time at which the scan began, and the changes since the previous scan,
    /// oldest first.
    fn changes(&mut self) -> Result<(Duration, Vec<Change>), Error> {
        let now = self.elapsed();
        let wall_clock = job_files::now();
        let before = std::mem::replace(&mut self.listing, scan(&self.layout, &mut self.rules)?.entries);
        // Each file's ctime orders the changes between two polls. It is clamped to that interval, in case the
        // wall clock was adjusted.
        let earliest = self.polled_at.replace(now).unwrap_or_default();
        let latest = self.elapsed();
        let time_of = |stat: &Stat| {
            (now - Duration::from_millis((wall_clock - stat.changed) / 1_000_000)).clamp(earliest, latest)
        };
        let mut cursor = self.layout.cursor()?;
        let mut changes = BTreeMap::new();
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

/// Whether the metadata shows a file's content to be unchanged. The ctime is ignored for a hard-linked file,
/// because adding or removing a link changes it.
fn has_same_content(old: &Stat, new: &Stat) -> bool {
    let is_relinked = old.has_hard_links || new.has_hard_links;
    (old.inode, old.bytes, old.modified) == (new.inode, new.bytes, new.modified)
        && (old.changed == new.changed || is_relinked)
}

/// Returns whether a changed file was appended to or rewritten, and whether it is text. Also updates the
/// file's `tail`.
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

/// Sorts changes by time, with a new folder before its contents. A folder's own ctime is that of its latest
/// entry, so the folder takes the time of its earliest.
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
