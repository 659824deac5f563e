//! An attempt's folder on a node, and what the agent does through it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::kill;
use serde::{Deserialize, Serialize};
use sunward_domain::document::Version;
use sunward_domain::wire::Exit;
use sunward_domain::{Duration, Signal};

use crate::supervisor::WAKE;
use crate::{PidLock, tree};

/// What the supervisor is to run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub version: Version,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub signal: Signal,
    pub grace: Duration,
    pub log_limit: u64,
}

/// A supervisor may have been started by the release before the agent that reads this.
#[derive(Serialize, Deserialize)]
struct ExitFile {
    version: Version,
    exit: Exit,
}

#[derive(Debug, Clone)]
pub struct AttemptFolder(PathBuf);

impl AttemptFolder {
    /// `path` must be absolute, since the job runs elsewhere and is told of it.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    /// Holds the checkpoint and output folders.
    pub fn files(&self) -> PathBuf {
        self.0.join("files")
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub fn ready(&self) -> PathBuf {
        self.0.join("checkpoint-ready")
    }

    pub fn wanted(&self) -> PathBuf {
        self.0.join("checkpoint-wanted")
    }

    pub fn snapshot(&self, serial: u32) -> PathBuf {
        self.0.join(format!("snapshot-{serial}"))
    }

    pub(crate) fn launch_file(&self) -> PathBuf {
        self.0.join("launch.json")
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.0.join("supervisor.lock")
    }

    pub(crate) fn stop_request(&self) -> PathBuf {
        self.0.join("stop")
    }

    pub(crate) fn kill_request(&self) -> PathBuf {
        self.0.join("kill")
    }

    fn exit_file(&self) -> PathBuf {
        self.0.join("exit.json")
    }

    /// The command that starts the supervisor. It inherits the lock as its standard input, so there is no
    /// moment at which it runs and looks dead. Drop the command once it is spawned.
    pub fn supervisor(&self, sunward: &Path, launch: &Launch) -> io::Result<Command> {
        fs::write(self.launch_file(), serde_json::to_vec(launch)?)?;
        let lock =
            PidLock::acquire_blank(&self.lock())?.ok_or_else(|| io::Error::other("it is already running"))?;
        let mut command = Command::new(sunward);
        command.arg("supervise").arg(&self.0).env_clear();
        command.stdin(lock.into_file()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(command)
    }

    /// Has the job signalled once, however often this is called, and killed when its grace ends.
    pub fn request_stop(&self) {
        self.request(&self.stop_request());
    }

    pub fn request_kill(&self) {
        self.request(&self.kill_request());
    }

    /// A supervisor that has not written its pid yet looks for requests once it has.
    fn request(&self, file: &Path) {
        let is_written = File::create(file).is_ok();
        if let Some(supervisor) = PidLock::holder(&self.lock()) {
            // On a full disk, the signal alone still asks for a stop.
            _ = kill(supervisor, if is_written { WAKE } else { nix::sys::signal::SIGTERM });
        }
    }

    /// How the attempt ended, or `None` while it runs. When this returns an exit, no process of it is left.
    pub fn exit(&self) -> Option<Exit> {
        if PidLock::is_held(&self.lock()) {
            return None;
        }
        let written = fs::read(self.exit_file()).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Some(written.map_or_else(
            || {
                self.kill_strays();
                Exit::Vanished
            },
            |ExitFile { exit, .. }| exit,
        ))
    }

    pub(crate) fn write_exit(&self, exit: Exit) -> io::Result<()> {
        // If the job has filled the disk, this makes room for its result.
        _ = fs::remove_file(self.launch_file());
        write_atomically(&self.exit_file(), &serde_json::to_vec(&ExitFile { version: Version, exit })?)
    }

    /// Ends everything at once and leaves no result, as losing the machine would.
    pub fn abort(&self) {
        if let Some(supervisor) = PidLock::holder(&self.lock()) {
            // Frozen, it cannot record its job's death as the job's own doing.
            _ = kill(supervisor, nix::sys::signal::SIGSTOP);
            tree::kill_all(|| tree::descendants(supervisor).iter().map(|process| process.pid).collect());
        }
        PidLock::kill_holder(&self.lock());
        self.kill_strays();
    }

    /// A killed supervisor's processes belong to init, but their environment still names this folder.
    fn kill_strays(&self) {
        let mut mark = OsStr::new("SUNWARD_CHECKPOINT_READY=").to_owned();
        mark.push(self.ready());
        tree::kill_all(|| tree::with_variable(&mark));
    }

    pub fn remove(&self) -> io::Result<()> {
        remove_folder(&self.0)
    }
}

/// Also removes folders that a job has made read-only. One that is not there is no error.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            make_writable(folder);
            fs::remove_dir_all(folder)
        }
        removed => removed,
    }
}

fn make_writable(folder: &Path) {
    _ = fs::set_permissions(folder, fs::Permissions::from_mode(0o700));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .for_each(|entry| make_writable(&entry.path()));
}

/// After a crash or a power cut, `path` has its old content or its new. Only its owner can read it.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(content)?;
    file.sync_data()?;
    fs::rename(&draft, path)?;
    File::open(path.with_file_name("."))?.sync_all()
}
