//! Opens folders below a root, one name at a time.
//!
//! No link is followed, since a job may replace a folder with one while an agent that is root reads it. Paths
//! may also be longer than the kernel takes in one call.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use crate::names;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub(crate) struct Cursor {
    root: OwnedFd,
    /// The folder that was opened last. Paths come in order, so the next is mostly in it or below it.
    current: Option<(String, OwnedFd)>,
}

impl Cursor {
    pub fn at(root: &Path) -> io::Result<Self> {
        Ok(Self { root: rustix::fs::open(root, FOLDER, Mode::empty())?, current: None })
    }

    pub fn folder(&mut self, path: &str) -> io::Result<BorrowedFd<'_>> {
        let (mut open, rest) = match self.current.take() {
            Some((known, open)) if names::below(&known, path).is_some() => (open, &path[known.len()..]),
            _ => (self.root.try_clone()?, path),
        };
        for name in rest.split('/').filter(|name| !name.is_empty()) {
            open = rustix::fs::openat(&open, names::on_disk(name), FOLDER | OFlags::NOFOLLOW, Mode::empty())?;
        }
        Ok(self.current.insert((path.to_owned(), open)).1.as_fd())
    }

    /// The folder that holds `path`, and its name there.
    pub fn parent(&mut self, path: &str) -> io::Result<(BorrowedFd<'_>, OsString)> {
        let (folder, name) = names::split(path);
        Ok((self.folder(folder)?, names::on_disk(name)))
    }

    /// Opens a regular file to read. Anything else counts as not found, since to open a pipe would block.
    pub fn file(&mut self, path: &str) -> io::Result<File> {
        let (folder, name) = self.parent(path)?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let entry = File::from(rustix::fs::openat(folder, name, flags, Mode::empty())?);
        if !entry.metadata()?.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        File::open(format!("/proc/self/fd/{}", entry.as_raw_fd()))
    }
}

/// Whether the entry has been removed or replaced since it was listed.
pub(crate) fn has_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_or_a_file_that_has_become_a_link_leads_nowhere() {
        let (job, agent) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::fs::write(agent.path().join("login"), "secret").unwrap();
        std::os::unix::fs::symlink(agent.path(), job.path().join("was-a-folder")).unwrap();
        std::os::unix::fs::symlink(agent.path().join("login"), job.path().join("was-a-file")).unwrap();
        let mut cursor = Cursor::at(job.path()).unwrap();

        for path in ["was-a-folder/login", "was-a-file"] {
            assert!(has_gone(&cursor.file(path).unwrap_err()), "{path}");
        }
    }
}
