//! Finds the files that a job's processes have open for writing.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Pid, Uid};

use crate::user::as_user;
use crate::{AttemptFolder, Launch, PidLock, User, tree};

pub struct Writers {
    folder: AttemptFolder,
    user: Option<User>,
    is_in_a_container: bool,
}

impl Writers {
    pub fn of(folder: &AttemptFolder) -> io::Result<Self> {
        let launch = Launch::read(folder)?;
        Ok(Self {
            folder: folder.clone(),
            user: launch.confinement.user,
            is_in_a_container: launch.container.is_some(),
        })
    }

    /// The device and inode of each file in the job's own folders that is open for writing.
    ///
    /// Returns `None` if the job has no living process. A file that was closed because its writer died must
    /// not be mistaken for a finished one.
    pub fn open_files(&self) -> Option<HashSet<(u64, u64)>> {
        let pids = self.processes();
        // Files elsewhere are skipped before `stat`, which would block on a file server that is down.
        let is_own = |path: &str| ["/work/", "/files/"].iter().any(|folder| path.contains(folder));
        // A dying process loses its descriptors before it leaves the tree.
        let is_alive =
            |pid: &Pid| fs::read_dir(format!("/proc/{pid}/fd")).is_ok_and(|mut all| all.next().is_some());
        as_user(self.user.as_ref(), || {
            let descriptors = pids.iter().flat_map(|pid| tree::descriptors(*pid, tree::OPEN_TO_WRITE));
            let open = descriptors
                .filter(|link| fs::read_link(link).is_ok_and(|path| is_own(&path.to_string_lossy())))
                .filter_map(|link| fs::metadata(link).ok())
                .map(|file| (file.dev(), file.ino()))
                .collect();
            pids.iter().any(is_alive).then_some(open)
        })
    }

    /// The job's processes. A container's processes are children of the engine, so all of the user's
    /// processes are taken in their place.
    fn processes(&self) -> Vec<Pid> {
        if self.is_in_a_container {
            return tree::of_user(self.user.as_ref().map_or(Uid::effective().as_raw(), |user| user.uid));
        }
        let processes = PidLock::holder(&self.folder.lock()).map(tree::descendants);
        processes.into_iter().flatten().map(|process| process.pid).collect()
    }
}
