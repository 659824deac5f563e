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

pub(super) async fn keep_watch(folder: NodeFolder, ranks: Ranks, node: Mailbox<Event>) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let Some(work) = ranks.borrow().values().next().map(|rank| rank.folder.work()) else { continue };
        let Ok(disk) = statvfs(&work) else { continue };
        let reserve = (disk.blocks() * disk.fragment_size() / 20).min(LARGEST_RESERVE);
        if disk.blocks_available() * disk.fragment_size() >= reserve {
            folder.restore_ballast();
            continue;
        }
        let folders: Vec<_> =
            ranks.borrow().iter().map(|(attempt, rank)| (attempt.clone(), rank.folder.clone())).collect();
        let measure = move || folders.into_iter().map(|(attempt, folder)| (attempt, folder.size())).collect();
        if let Ok(taken) = tokio::task::spawn_blocking(measure).await {
            node.tell(Event::DiskLow { reserve: Bytes(reserve), taken });
        }
        tokio::time::sleep(PAUSE_AFTER_MEASURING).await;
    }
}
