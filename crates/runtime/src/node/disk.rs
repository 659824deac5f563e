//! Tells the node machine when the disk that its jobs write to is nearly full, and who has how much of it.

use std::time::Duration;

use nix::sys::statvfs::statvfs;
use sunward_domain::Bytes;
use sunward_scheduler::node::Event;

use super::{NodeFolder, Ranks};
use crate::driver::Mailbox;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Measuring folders is slow.
const PAUSE_AFTER_MEASURING: Duration = Duration::from_secs(1);
/// The reserve is a twentieth of the disk, up to this.
const LARGEST_RESERVE: u64 = 1 << 30;
/// Inodes can run out too. Each then counts as this much.
const BYTES_PER_INODE: u64 = 4096;

/// The reserve, if less than that is left.
fn shortage(total: u64, left: u64, unit: u64) -> Option<Bytes> {
    let reserve = (total / 20).saturating_mul(unit).min(LARGEST_RESERVE);
    (left.saturating_mul(unit) < reserve).then_some(Bytes(reserve))
}

pub(super) async fn keep_watch(folder: NodeFolder, ranks: Ranks, node: Mailbox<Event>) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let Some(disk) = ranks.borrow().values().find_map(|rank| statvfs(&rank.folder.path()).ok()) else {
            continue;
        };
        let of_inodes = shortage(disk.files(), disk.files_available(), BYTES_PER_INODE);
        let Some(reserve) =
            of_inodes.or(shortage(disk.blocks(), disk.blocks_available(), disk.fragment_size()))
        else {
            folder.restore_ballast();
            continue;
        };
        let folders: Vec<_> =
            ranks.borrow().iter().map(|(attempt, rank)| (attempt.clone(), rank.folder.clone())).collect();
        let unit = if of_inodes.is_some() { BYTES_PER_INODE } else { 1 };
        let measure = move || {
            folders
                .into_iter()
                .map(|(attempt, folder)| (attempt, Bytes(folder.usage(of_inodes.is_some()) * unit)))
                .collect()
        };
        if let Ok(taken) = tokio::task::spawn_blocking(measure).await {
            node.tell(Event::DiskLow { reserve, taken });
        }
        tokio::time::sleep(PAUSE_AFTER_MEASURING).await;
    }
}
