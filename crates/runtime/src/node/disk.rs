//! Measures the disk that jobs write to, and each rank's use of it, for the node machine.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::statvfs::statvfs;
use sunward_domain::Bytes;
use sunward_executor::disk_use;
use sunward_scheduler::node::{DiskLevel, DiskResource, DiskUsage, Event, Space};
use tokio::sync::Mutex;

use super::{NodeFolder, Ranks};
use crate::driver::Mailbox;

const RESOURCES: [DiskResource; 2] = [DiskResource::Blocks, DiskResource::Inodes];
/// How often the free space is read, which is cheap. Measuring the ranks is slow, and is done less often.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The pause between measurements while the disk is full.
const PAUSE_WHILE_FULL: Duration = Duration::from_secs(1);
/// The pause between measurements while the free space stays about the same.
const PAUSE_WHILE_STEADY: Duration = Duration::from_secs(300);
/// The minimum ratio of a pause to the duration of the measurement before it, while the disk is not full.
/// Large folders thus cost at most 5% of a core.
const PAUSE_TO_MEASUREMENT_RATIO: u32 = 20;

pub(super) struct DiskMonitor {
    folder: NodeFolder,
    ranks: Ranks,
    node: Mailbox<Event>,
    /// A folder on the disk. It follows the ranks' folders, and stays where it is while there are none.
    watched: RefCell<PathBuf>,
    /// The last measurement of each of [`RESOURCES`]. The lock is held during a measurement.
    last: Mutex<[Option<Measurement>; 2]>,
}

#[derive(Clone, Copy)]
struct Measurement {
    space: Space,
    began_at: Instant,
    took: Duration,
}

impl Measurement {
    /// Whether another measurement is due, now that the disk has `space`.
    fn is_outdated(self, space: Space) -> bool {
        let pause = if space.level() != self.space.level() {
            Duration::ZERO
        } else if space.level() == DiskLevel::Full {
            PAUSE_WHILE_FULL
        } else if space.free.0.abs_diff(self.space.free.0) > space.reserve().0 / 2 {
            self.took * PAUSE_TO_MEASUREMENT_RATIO
        } else {
            PAUSE_WHILE_STEADY.max(self.took * PAUSE_TO_MEASUREMENT_RATIO)
        };
        self.began_at.elapsed() >= self.took + pause
    }
}

impl DiskMonitor {
    /// `jobs` is the folder in which the ranks' folders are expected.
    pub fn new(folder: NodeFolder, jobs: PathBuf, ranks: Ranks, node: Mailbox<Event>) -> Self {
        Self { folder, ranks, node, watched: jobs.into(), last: Mutex::default() }
    }

    pub async fn run(self: Rc<Self>) {
        loop {
            self.follow_ranks();
            self.measure_if(|last, space| last.is_outdated(space)).await;
            if !self.is_full() {
                self.folder.restore_ballast();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// If the disk is full, returns once the node machine has been sent a measurement that began after this
    /// call. Ranks that fail together share one measurement.
    pub async fn report_if_full(&self) {
        let asked_at = Instant::now();
        if self.is_full() {
            self.measure_if(|last, space| space.level() == DiskLevel::Full && last.began_at < asked_at).await;
        }
    }

    fn is_full(&self) -> bool {
        let spaces = RESOURCES.map(|resource| space(&self.watched.borrow(), resource));
        spaces.into_iter().flatten().any(|space| space.level() == DiskLevel::Full)
    }

    fn follow_ranks(&self) {
        let path = self.ranks.borrow().values().map(|rank| rank.folder.path()).find(|path| path.exists());
        if let Some(parent) = path.as_deref().and_then(Path::parent) {
            self.watched.replace(parent.to_owned());
        }
    }

    /// Measures and reports each resource that has never been measured, or for which `is_due` holds.
    async fn measure_if(&self, is_due: impl Fn(Measurement, Space) -> bool) {
        let mut last = self.last.lock().await;
        for (resource, last) in RESOURCES.into_iter().zip(last.iter_mut()) {
            let Some(space) = space(&self.watched.borrow(), resource) else { continue };
            if last.is_none_or(|last| is_due(last, space)) {
                let began_at = Instant::now();
                let usage = self.measure(resource, space).await;
                *last = Some(Measurement { space: usage.space, began_at, took: began_at.elapsed() });
                self.node.tell(Event::Disk(resource, usage));
            }
        }
    }

    async fn measure(&self, resource: DiskResource, before: Space) -> DiskUsage {
        let disk = self.watched.borrow().clone();
        let folders: Vec<_> = self
            .ranks
            .borrow()
            .iter()
            .map(|(attempt, rank)| (attempt.clone(), rank.folder.clone()))
            .collect();
        let in_inodes = resource == DiskResource::Inodes;
        let unit = if in_inodes { DiskResource::BYTES_PER_INODE } else { 1 };
        let measure = move || {
            let ranks = folders
                .into_iter()
                .map(|(attempt, folder)| (attempt, Bytes(disk_use(&folder, &disk, in_inodes) * unit)))
                .collect();
            // The fuller of the two readings is reported, so that what was written or deleted during the scan
            // is charged to no rank.
            let space = space(&disk, resource).filter(|after| after.free < before.free).unwrap_or(before);
            DiskUsage { space, ranks }
        };
        tokio::task::spawn_blocking(measure).await.expect("a panic ends the process")
    }
}

fn space(folder: &Path, resource: DiskResource) -> Option<Space> {
    let disk = statvfs(folder).ok()?;
    let (total, free, unit) = match resource {
        DiskResource::Blocks => (disk.blocks(), disk.blocks_available(), disk.fragment_size()),
        DiskResource::Inodes => (disk.files(), disk.files_available(), DiskResource::BYTES_PER_INODE),
    };
    Some(Space { total: Bytes(total.saturating_mul(unit)), free: Bytes(free.saturating_mul(unit)) })
}
