//! A file whose lock says that a process is alive, and whose text says which. A pid alone may have
//! been given to another process since it was written.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const POLL: Duration = Duration::from_millis(10);
/// Long enough for a predecessor that was just killed to be gone.
const POLLS: usize = 200;

/// Held until dropped.
pub struct PidLock(File);

impl PidLock {
    /// Locks `path` for this process. `None` if another process has it.
    pub fn acquire(path: &Path) -> io::Result<Option<Self>> {
        let Some(mut lock) = Self::acquire_blank(path)? else { return Ok(None) };
        lock.0.write_all(std::process::id().to_string().as_bytes())?;
        Ok(Some(lock))
    }

    /// Locks `path` for a child that will inherit the lock and write its own pid.
    pub(crate) fn acquire_blank(path: &Path) -> io::Result<Option<Self>> {
        let file =
            File::options().create(true).truncate(false).write(true).read(true).mode(0o600).open(path)?;
        for _ in 0..POLLS {
            match file.try_lock() {
                Ok(()) => return file.set_len(0).map(|()| Some(Self(file))),
                Err(TryLockError::WouldBlock) => std::thread::sleep(POLL),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(None)
    }

    pub(crate) fn into_file(self) -> File {
        self.0
    }

    pub fn is_held(path: &Path) -> bool {
        File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn holder(path: &Path) -> Option<Pid> {
        let pid = std::fs::read_to_string(path).ok()?.parse().ok().filter(|pid| *pid > 0)?;
        Self::is_held(path).then(|| Pid::from_raw(pid))
    }

    /// Kills the holder, if any, and waits for it to be gone.
    pub fn kill_holder(path: &Path) {
        for _ in (0..POLLS).take_while(|_| Self::is_held(path)) {
            if let Some(pid) = Self::holder(path) {
                _ = kill(pid, Signal::SIGKILL);
            }
            std::thread::sleep(POLL);
        }
    }
}
