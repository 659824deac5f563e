//! The folders that a job owns, below one root.

use std::path::{Path, PathBuf};

use sunward_domain::{JobId, folders};

/// The paths of a job's folders. The agent uses the attempt's folder as the root, and the job usually sees
/// the same folders under `/sunward/JOB`.
#[derive(Debug, Clone, PartialEq)]
pub struct JobPaths(pub(crate) PathBuf);

impl JobPaths {
    /// The paths that `job` has on every node.
    pub fn of(job: &JobId) -> Self {
        Self(Path::new(folders::ROOT).join(job.to_string()))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn work(&self) -> PathBuf {
        self.0.join(folders::WORK)
    }

    pub(crate) fn checkpoint(&self) -> PathBuf {
        self.0.join(folders::CHECKPOINT)
    }

    pub(crate) fn output(&self) -> PathBuf {
        self.0.join(folders::OUTPUT)
    }

    /// The parent of the checkpoint and output folders.
    pub(crate) fn files(&self) -> PathBuf {
        self.0.join("files")
    }

    pub fn home(&self) -> PathBuf {
        self.0.join(folders::HOME)
    }

    pub(crate) fn control(&self) -> PathBuf {
        self.0.join("control")
    }

    /// The file that the job creates to ask for a checkpoint.
    pub fn ready(&self) -> PathBuf {
        self.control().join("checkpoint-ready")
    }

    /// The file that the agent creates to ask the job to save.
    pub fn wanted(&self) -> PathBuf {
        self.control().join("checkpoint-wanted")
    }

    /// The file that holds the job's command, if that command is a script with a `#!` line.
    pub(crate) fn script(&self) -> PathBuf {
        self.control().join("script")
    }

    pub(crate) fn tmp(&self) -> PathBuf {
        self.0.join("tmp")
    }

    pub(crate) fn own_folders(&self) -> [PathBuf; 4] {
        [self.work(), self.files(), self.home(), self.control()]
    }

    /// The job's private temporary folders, each with the path at which it is mounted.
    pub(crate) fn temporary_folders(&self) -> [(PathBuf, &'static Path); 2] {
        [(self.tmp(), Path::new("/tmp")), (self.0.join("var-tmp"), Path::new("/var/tmp"))]
    }

    /// The job's private passwd and group files, each with the path at which it is mounted.
    pub(crate) fn account_files(&self) -> [(PathBuf, &'static Path); 2] {
        [(self.0.join("passwd"), Path::new("/etc/passwd")), (self.0.join("group"), Path::new("/etc/group"))]
    }

    /// The file that holds the pid of a process in the job's mount namespace.
    pub(crate) fn program_pid(&self) -> PathBuf {
        self.0.join("program.pid")
    }
}
