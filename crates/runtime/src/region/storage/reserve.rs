//! Disk space that is set aside for the state database, as a file that shrinks when the disk runs out.
//!
//! The store refuses files long before that. This is for whatever else fills the disk.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use nix::fcntl::posix_fallocate;
use sunward_domain::Bytes;
use sunward_scheduler::gc::DiskSpace;

use super::meter::disk_of;

const FILE: &str = "reserve";
/// The bounds of the reserve, which is otherwise a twentieth of the disk.
const LIMITS: [u64; 2] = [8 << 20, 256 << 20];
/// The free space that a commit needs: this, and several times its own size, which sled writes more than once.
const HEADROOM: u64 = 4 << 20;
const BYTES_PER_BYTE_COMMITTED: u64 = 4;

pub(crate) struct Reserve {
    state: PathBuf,
    bytes: u64,
}

impl Reserve {
    /// Also makes room to open the database. The file is only created with the first commit.
    pub fn open(state: &Path) -> io::Result<Self> {
        let mut reserve =
            Self { state: state.into(), bytes: state.join(FILE).metadata().map_or(0, |file| file.len()) };
        disk_of(state).map_or(Ok(()), |disk| reserve.release_for(disk, HEADROOM))?;
        Ok(reserve)
    }

    /// Frees enough of the reserve for a commit of this size, or takes the reserve back once there is room.
    pub fn make_room(&mut self, commit_bytes: u64) -> io::Result<()> {
        let Some(disk) = disk_of(&self.state) else { return Ok(()) };
        let needed = HEADROOM + commit_bytes * BYTES_PER_BYTE_COMMITTED;
        let whole = (disk.size / 20).clamp(LIMITS[0], LIMITS[1]);
        if self.bytes < whole && disk.free > needed + 2 * whole {
            // If the file system cannot set space aside, the region runs without a reserve.
            _ = posix_fallocate(self.file()?, 0, whole as i64);
            self.bytes = whole;
        }
        self.release_for(disk, needed)
    }

    fn release_for(&mut self, disk: DiskSpace, needed: u64) -> io::Result<()> {
        if disk.free < needed && self.bytes > 0 {
            self.bytes = self.bytes.saturating_sub(needed + HEADROOM / 4 - disk.free);
            self.file()?.set_len(self.bytes)?;
            let (folder, left) = (self.state.display(), Bytes(self.bytes).rounded());
            tracing::error!(
                "the disk of {folder} is full; the state database has {left} of its reserve left"
            );
        }
        Ok(())
    }

    fn file(&self) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).open(self.state.join(FILE))
    }
}
