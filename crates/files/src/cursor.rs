//! Opens files and folders below a root, one path component at a time.
//!
//! Symbolic links are never followed, because a job could replace a folder with a link while a node agent
//! that runs as root is reading it. Opening by component also handles paths that are longer than the kernel
//! accepts in one call.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use crate::names;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// An open root folder, and the folder below it that was opened last.
pub(crate) struct Cursor {
    root: OwnedFd,
    /// The path and descriptor of the folder that was opened last. Callers go through paths in order, so the
    /// next path is usually in this folder or below it.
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

    /// Opens the folder that contains `path`, and returns it with the last component of `path`.
    pub fn parent(&mut self, path: &str) -> io::Result<(BorrowedFd<'_>, OsString)> {
        let (folder, name) = names::split(path);
        Ok((self.folder(folder)?, names::on_disk(name)))
    }

    /// Opens a regular file for reading. Any other kind of entry gives `NotFound`, because opening a pipe
    /// would block.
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

/// Whether `error` means that the entry was removed or replaced after it was listed.
pub(crate) fn has_disappeared(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_or_file_that_became_a_link_is_not_followed() {
        let job = tempfile::tempdir().unwrap();
        let agent = tempfile::tempdir().unwrap();
        std::fs::write(agent.path().join("login"), "secret").unwrap();
        std::os::unix::fs::symlink(agent.path(), job.path().join("was-a-folder")).unwrap();
        std::os::unix::fs::symlink(agent.path().join("login"), job.path().join("was-a-file")).unwrap();
        let mut cursor = Cursor::at(job.path()).unwrap();

        for path in ["was-a-folder/login", "was-a-file"] {
            assert!(has_disappeared(&cursor.file(path).unwrap_err()), "{path}");
        }
    }
}
