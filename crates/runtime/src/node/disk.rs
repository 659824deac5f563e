//! Monitors the disk that jobs write to. When it is nearly full, reports each attempt's usage to the node
//! machine.

use std::time::Duration;

use nix::sys::statvfs::statvfs;
use sunward_domain::Bytes;
use sunward_scheduler::node::Event;

use super::{NodeFolder, Ranks};
use crate::driver::Mailbox;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The extra pause after measuring the attempts' folders, which is slow.
const PAUSE_AFTER_MEASURING: Duration = Duration::from_secs(1);
/// The cap, in bytes, on the reserve. The reserve is the free space to keep, and is otherwise 5% of the disk.
const MAX_RESERVE: u64 = 1 << 30;
/// The number of bytes that one inode counts as, so that a shortage of inodes can be reported in bytes.
const BYTES_PER_INODE: u64 = 4096;

/// Returns the reserve if the free space is below it. `total` and `left` are in units of `unit` bytes.
fn shortage(total: u64, left: u64, unit: u64) -> Option<Bytes> {
    let reserve = (total / 20).saturating_mul(unit).min(MAX_RESERVE);
    (left.saturating_mul(unit) < reserve).then_some(Bytes(reserve))
}

pub(super) async fn monitor(folder: NodeFolder, ranks: Ranks, node: Mailbox<Event>) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let Some(disk) = ranks.borrow().values().find_map(|rank| statvfs(&rank.folder.path()).ok()) else {
            continue;
        };
        let inode_shortage = shortage(disk.files(), disk.files_available(), BYTES_PER_INODE);
        let Some(reserve) =
            inode_shortage.or(shortage(disk.blocks(), disk.blocks_available(), disk.fragment_size()))
        else {
            folder.restore_ballast();
            continue;
        };
        let folders: Vec<_> =
            ranks.borrow().iter().map(|(attempt, rank)| (attempt.clone(), rank.folder.clone())).collect();
        let unit = if inode_shortage.is_some() { BYTES_PER_INODE } else { 1 };
        let measure = move || {
            folders
                .into_iter()
                .map(|(attempt, folder)| (attempt, Bytes(folder.usage(inode_shortage.is_some()) * unit)))
                .collect()
        };
        if let Ok(taken) = tokio::task::spawn_blocking(measure).await {
            node.tell(Event::DiskLow { reserve, taken });
        }
        tokio::time::sleep(PAUSE_AFTER_MEASURING).await;
    }
}
