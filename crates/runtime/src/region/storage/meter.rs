//! Measures the room in a region's store, for the scheduler's [`StoreSpace`] to decide on.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use nix::sys::statvfs::statvfs;
use sunward_domain::{Policy, TeamName};
use sunward_files::Error;
use sunward_protocol::api::StoreStatus;
use sunward_scheduler::gc::{DiskSpace, Purpose, StoreSpace};
use tokio::sync::Notify;

/// What users are told of a failure. Its details name the bucket and the login, which they must not see.
const FAILING: &str = "the store is failing; an operator can find the cause in the region's log";

pub(crate) struct Meter {
    /// The store's folder, or `None` for a bucket.
    folder: Option<PathBuf>,
    readings: Mutex<Readings>,
    refused: Notify,
}

#[derive(Default)]
struct Readings {
    policy: Arc<Policy>,
    space: StoreSpace,
    disk: Option<DiskSpace>,
    has_last_write_failed: bool,
}

/// The size and the free space of the disk that holds `path`.
pub(crate) fn disk_of(path: &Path) -> Option<DiskSpace> {
    let disk = statvfs(path).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    Some(DiskSpace { size: bytes(disk.blocks()), free: bytes(disk.blocks_available()) })
        .filter(|disk| disk.size > 0)
}

impl Meter {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, readings: Mutex::default(), refused: Notify::new() }
    }

    fn readings(&self) -> MutexGuard<'_, Readings> {
        self.readings.lock().expect("a panic ends the process")
    }

    /// Measures the disk again. That happens on another thread, because any access to a dead mount blocks.
    pub async fn refresh(&self, policy: Arc<Policy>) {
        self.readings().policy = policy;
        if let Some(folder) = self.folder.clone() {
            let disk = tokio::task::spawn_blocking(move || disk_of(&folder)).await.ok().flatten();
            self.readings().disk = disk;
        }
    }

    /// Counts a write that is about to happen, unless there is no room for it.
    pub fn admit(&self, team: &TeamName, purpose: Purpose, bytes: u64) -> Result<(), Error> {
        let Readings { policy, space, disk, .. } = &mut *self.readings();
        space
            .admit(policy, *disk, team, purpose)
            .inspect_err(|_| self.refused.notify_one())
            .map_err(Error::Refused)?;
        space.add(team, bytes);
        disk.iter_mut().for_each(|disk| disk.free = disk.free.saturating_sub(bytes));
        Ok(())
    }

    pub fn on_deleted(&self, team: &TeamName, bytes: u64) {
        self.readings().space.remove(team, bytes);
    }

    /// Replaces the counts with those of a listing. They then include what nodes have written directly.
    pub fn set_counts(&self, space: StoreSpace) {
        self.readings().space = space;
    }

    pub fn set_failing(&self, is_failing: bool) {
        self.readings().has_last_write_failed = is_failing;
    }

    pub fn is_failing(&self) -> bool {
        self.readings().has_last_write_failed
    }

    /// Waits until a write has been refused for want of room.
    pub async fn refused(&self) {
        self.refused.notified().await;
    }

    pub fn status(&self) -> StoreStatus {
        let Readings { policy, space, disk, has_last_write_failed } = &*self.readings();
        let status = space.status(policy, *disk);
        StoreStatus { problem: status.problem.or(has_last_write_failed.then(|| FAILING.into())), ..status }
    }
}
