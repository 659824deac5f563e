//! Reads a folder that someone with fewer rights may be changing meanwhile.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open, openat, readlinkat};
use nix::sys::stat::Mode;

/// One entry, held by a handle, so that it stays the same one whatever becomes of its path.
pub(crate) struct Held(File);

impl Held {
    /// A step at a time, since a folder on the way may have become a link after it was listed.
    pub fn beneath(root: &Path, relative: &Path) -> io::Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
        let step = |folder, name| openat(&folder, name, flags | OFlag::O_NOFOLLOW, Mode::empty());
        match relative.iter().try_fold(open(root, flags, Mode::empty())?, step) {
            Err(nix::Error::ENOTDIR) => Err(io::ErrorKind::NotFound.into()),
            entry => Ok(Self(entry?.into())),
        }
    }

    fn handle(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub fn metadata(&self) -> io::Result<fs::Metadata> {
        self.0.metadata()
    }

    pub fn target(&self) -> io::Result<PathBuf> {
        Ok(readlinkat(&self.0, "")?.into())
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(self.handle())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_has_become_a_link_leads_nowhere() {
        let (job, agent) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(agent.path().join("login"), "secret").unwrap();
        std::os::unix::fs::symlink(agent.path(), job.path().join("was-a-folder")).unwrap();
        let hold = |path| Held::beneath(job.path(), Path::new(path));

        assert!(hold("was-a-folder/login").is_err());
        assert_eq!(hold("was-a-folder").unwrap().target().unwrap(), agent.path());
    }
}
