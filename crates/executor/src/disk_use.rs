//! Measures how much of a disk one rank uses.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};

use crate::attempt::MARK;
use crate::user::as_user;
use crate::{AttemptFolder, Launch, PidLock, folders, tree};

/// The unit of `stx_blocks`.
const BYTES_PER_BLOCK: u64 = 512;

/// What a rank uses of the disk that holds `disk`, in bytes or in inodes.
///
/// That is its folder, the deleted files that its processes hold open, and the files outside its folder that
/// they hold open for writing. An open file that is older than the folder does not count, because something
/// else has put it there.
pub fn disk_use(folder: &AttemptFolder, disk: &Path, in_inodes: bool) -> u64 {
    let (Some(disk), Some(root)) = (status(disk), status(&folder.path())) else { return 0 };
    let is_on_disk =
        |file: &Statx| (file.stx_dev_major, file.stx_dev_minor) == (disk.stx_dev_major, disk.stx_dev_minor);
    let is_older =
        |file: &Statx| created_at(file).zip(created_at(&root)).is_some_and(|(file, root)| file < root);
    let open: BTreeMap<_, _> = open_files_outside(folder)
        .iter()
        .filter(|file| is_on_disk(file) && !is_older(file))
        .map(|file| (file.stx_ino, if in_inodes { 1 } else { file.stx_blocks * BYTES_PER_BLOCK }))
        .collect();
    let inside = if is_on_disk(&root) { folders::usage(&folder.path(), in_inodes) } else { 0 };
    inside + open.values().sum::<u64>()
}

/// The status of a file as the kernel has it cached, so that a file server that is down cannot block the call.
fn status(path: &Path) -> Option<Statx> {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS | StatxFlags::BTIME).ok()
}

/// When a file was created, or `None` if its file system does not record that.
fn created_at(file: &Statx) -> Option<(i64, u32)> {
    (file.stx_mask & StatxFlags::BTIME.bits() != 0).then_some((file.stx_btime.tv_sec, file.stx_btime.tv_nsec))
}

/// The files that a scan of the rank's folder misses: those that the rank's processes hold open, and that are
/// either deleted, or elsewhere and open for writing. A file appears once for each of its descriptors.
fn open_files_outside(folder: &AttemptFolder) -> Vec<Statx> {
    let Ok(launch) = Launch::read(folder) else { return Vec::new() };
    let own = paths_of_folder(folder, &launch);
    let is_outside =
        |link: &PathBuf| fs::read_link(link).is_ok_and(|path| !own.iter().any(|own| path.starts_with(own)));
    let supervisor = PidLock::holder(&folder.lock());
    as_user(launch.confinement.user.as_ref(), || {
        let pids: Vec<Pid> = if launch.container.is_some() {
            // A container's processes are children of the engine, so they are found by their environment.
            tree::with_variable(format!("{MARK}={}", folder.mark()).as_ref())
        } else {
            supervisor.into_iter().flat_map(tree::descendants).map(|process| process.pid).collect()
        };
        let open_with = |access| pids.iter().flat_map(move |pid| tree::descriptors(*pid, access));
        let deleted = open_with(tree::OPEN_TO_READ | tree::OPEN_TO_WRITE)
            .filter_map(|link| status(&link))
            .filter(|file| file.stx_nlink == 0);
        let written = open_with(tree::OPEN_TO_WRITE).filter(is_outside).filter_map(|link| status(&link));
        deleted.chain(written).collect()
    })
}

/// The paths under which the rank's processes see parts of its folder.
fn paths_of_folder(folder: &AttemptFolder, launch: &Launch) -> Vec<PathBuf> {
    let has_own_mounts = launch.container.is_some() || launch.confinement.namespace.is_some();
    let temporary = folder.paths().temporary_folders().map(|(_, target)| target.to_owned());
    let roots = [folder.path().canonicalize().ok(), launch.program.folder.parent().map(Path::to_owned)];
    roots.into_iter().flatten().chain(temporary.into_iter().filter(|_| has_own_mounts)).collect()
}
