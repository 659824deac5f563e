//! A pid file with a lock. The lock shows that the process is alive, which the pid alone cannot, as pids are
//! reused.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How many times a lock is tried. The total, 2 s, is enough for a holder that was just killed to exit.
const MAX_POLLS: usize = 200;

/// An exclusive lock on a pid file, held until this value is dropped.
pub struct PidLock(File);

impl PidLock {
    /// Locks `path` and writes this process's pid in it. Returns `None` if another process holds the lock.
    pub fn acquire(path: &Path) -> io::Result<Option<Self>> {
        let Some(mut lock) = Self::acquire_blank(path)? else { return Ok(None) };
        lock.0.write_all(std::process::id().to_string().as_bytes())?;
        Ok(Some(lock))
    }

    /// Locks `path` for a child that will inherit the lock and write its own pid.
    pub(crate) fn acquire_blank(path: &Path) -> io::Result<Option<Self>> {
        let file =
            File::options().create(true).truncate(false).write(true).read(true).mode(0o600).open(path)?;
        for _ in 0..MAX_POLLS {
            match file.try_lock() {
                Ok(()) => return file.set_len(0).map(|()| Some(Self(file))),
                Err(TryLockError::WouldBlock) => std::thread::sleep(POLL_INTERVAL),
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
        for _ in 0..MAX_POLLS {
            if !Self::is_held(path) {
                return;
            }
            if let Some(pid) = Self::holder(path) {
                _ = kill(pid, Signal::SIGKILL);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
