//! An attempt's folder on a node, through which the node agent and the supervisor communicate.
//!
//! The job owns the subfolders that [`JobPaths`] lists, and can change nothing else. The agent may be root,
//! so it never follows a symbolic link inside those subfolders.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use sunward_domain::validation::Version;
use sunward_protocol::agent::Exit;

use crate::folders::{can_anyone_reach, remove_if_shallow};
use crate::{JobPaths, PidLock, User, remove_folder};

/// Where an attempt's folder is created if the job's user cannot traverse the node's state folder.
const REACHABLE: &str = "/var/tmp";
/// The environment variable that identifies one rank's processes among all those on the machine.
pub(crate) const MARK: &str = "SUNWARD_RANK_ID";
/// The signal that makes a supervisor look for a request file in its folder.
pub(crate) const WAKE: Signal = Signal::SIGUSR1;

/// The content of `exit.json`. It has a version because an agent may be one release newer than the
/// supervisor.
#[derive(Serialize, Deserialize)]
struct ExitFile {
    version: Version,
    exit: Exit,
}

/// The time since boot, which is the clock for permits.
///
/// The agent and the supervisor read the same value, nobody can set it, and it advances while the machine is
/// suspended.
fn uptime() -> std::time::Duration {
    let text = fs::read_to_string("/proc/uptime").unwrap_or_default();
    let seconds = text.split(' ').next().and_then(|seconds| seconds.parse().ok());
    std::time::Duration::from_secs_f64(seconds.expect("/proc is there"))
}

fn unique_name() -> String {
    format!("sunward-{}", uuid::Uuid::new_v4().simple())
}

#[derive(Debug, Clone)]
pub struct AttemptFolder(PathBuf);

impl AttemptFolder {
    /// `path` must be absolute, because it is passed to processes that have another working directory.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn create(&self) -> io::Result<()> {
        fs::DirBuilder::new().mode(0o700).create(self.path())?;
        fs::create_dir(self.paths().files())
    }

    /// Creates the folder at the job's own `paths`, and a symbolic link to it in the node's state folder.
    ///
    /// A node that cannot mount uses this to give the job its usual paths. It fails while another attempt of
    /// the job occupies them.
    pub fn create_at(&self, paths: &JobPaths) -> io::Result<()> {
        fs::create_dir_all(sunward_domain::folders::ROOT)?;
        fs::DirBuilder::new().mode(0o700).create(paths.root())?;
        symlink(paths.root(), &self.0)?;
        fs::create_dir(paths.files())
    }

    /// Creates the folder where the job's user can reach it: in the node's state folder, or else under
    /// [`REACHABLE`] with a symbolic link to it.
    pub fn create_within_reach(&self) -> io::Result<()> {
        if Uid::effective().is_root() && !self.0.parent().is_some_and(can_anyone_reach) {
            symlink(Path::new(REACHABLE).join(unique_name()), &self.0)?;
        }
        self.create()
    }

    /// Moves the folder away from the job's own paths, if it is there, so that the job's next attempt can use
    /// them.
    pub fn vacate(&self) -> io::Result<()> {
        let Ok(path) = fs::read_link(&self.0) else { return Ok(()) };
        if !path.starts_with(sunward_domain::folders::ROOT) {
            return Ok(());
        }
        // The link is changed first, so that after a crash it cannot point to the next attempt's folder.
        let aside = path.with_file_name(unique_name());
        let draft = self.0.with_added_extension("draft");
        symlink(&aside, &draft)?;
        fs::rename(draft, &self.0)?;
        fs::rename(path, aside)
    }

    /// The folder's path in the node's state folder, which may be a symbolic link.
    pub fn name(&self) -> &Path {
        &self.0
    }

    /// The folder's real path.
    pub fn path(&self) -> PathBuf {
        fs::read_link(&self.0).unwrap_or_else(|_| self.0.clone())
    }

    /// The job's folders, at the paths by which the agent reaches them.
    pub fn paths(&self) -> JobPaths {
        JobPaths(self.path())
    }

    /// An id that is unique to this attempt's folder on this machine: a hash of its path.
    pub fn mark(&self) -> String {
        blake3::hash(self.0.as_os_str().as_encoded_bytes()).to_hex()[..32].to_owned()
    }

    pub fn log(&self) -> PathBuf {
        self.path().join("log")
    }

    /// The file that holds a [`crate::TimeMark`] for each second in which the log grew.
    pub fn log_times(&self) -> PathBuf {
        self.path().join("log-times")
    }

    pub fn snapshot(&self, serial: u32) -> PathBuf {
        self.path().join(format!("snapshot-{serial}"))
    }

    pub(crate) fn launch_file(&self) -> PathBuf {
        self.path().join("launch.json")
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.path().join("supervisor.lock")
    }

    /// The file on which each exec session holds a shared lock.
    pub(crate) fn exec_lock(&self) -> PathBuf {
        self.path().join("visitors.lock")
    }

    pub(crate) fn stop_request(&self) -> PathBuf {
        self.path().join("stop")
    }

    pub(crate) fn kill_request(&self) -> PathBuf {
        self.path().join("kill")
    }

    fn permit_file(&self) -> PathBuf {
        self.path().join("permit")
    }

    /// The file in which the supervisor inside a container writes the job's exit.
    pub(crate) fn inner_exit(&self) -> PathBuf {
        self.path().join("inner-exit.json")
    }

    fn exit_file(&self) -> PathBuf {
        self.path().join("exit.json")
    }

    /// Creates the job's folders, makes `user` their owner, and restricts the attempt's folder to its own
    /// processes.
    ///
    /// Files that were restored into these folders already belong to the user.
    pub fn hand_over(&self, user: Option<&User>) -> io::Result<()> {
        let paths = self.paths();
        let private = paths.own_folders().map(|folder| (folder, 0o700));
        let temporary = paths.temporary_folders().map(|(folder, _)| (folder, 0o1777));
        let saved = [paths.checkpoint(), paths.output()].map(|folder| (folder, 0o755));
        for (folder, mode) in private.into_iter().chain(temporary).chain(saved) {
            if fs::symlink_metadata(&folder).is_err() {
                fs::create_dir(&folder)?;
                fs::set_permissions(&folder, fs::Permissions::from_mode(mode))?;
            }
            lchown(&folder, user.map(|user| user.uid), user.map(|user| user.gid))?;
        }
        let Some(user) = user else { return Ok(()) };
        chown(self.path(), None, Some(user.access_group))?;
        fs::set_permissions(self.path(), fs::Permissions::from_mode(0o710))
    }

    /// Takes the supervisor's lock, so that it can be passed to the supervisor.
    pub(crate) fn acquire_lock(&self) -> io::Result<File> {
        let lock = PidLock::acquire_blank(&self.lock())?;
        Ok(lock.ok_or_else(|| io::Error::other("the attempt is already running"))?.into_file())
    }

    /// Allows an exclusive job to run for `time` from now. If the write fails, the previous permit stays in
    /// force.
    pub fn permit(&self, time: std::time::Duration) {
        let draft = self.permit_file().with_extension("draft");
        _ = fs::write(&draft, (uptime() + time).as_millis().to_string())
            .and_then(|()| fs::rename(draft, self.permit_file()));
    }

    /// The time until the permit expires, or zero if there is no permit.
    pub(crate) fn permit_left(&self) -> std::time::Duration {
        let until = fs::read_to_string(self.permit_file()).ok().and_then(|millis| millis.parse().ok());
        std::time::Duration::from_millis(until.unwrap_or(0)).saturating_sub(uptime())
    }

    /// Asks the job for a checkpoint, by creating the file `SUNWARD_CHECKPOINT_WANTED`.
    pub fn want_checkpoint(&self) {
        _ = File::create_new(self.paths().wanted());
    }

    /// Asks the supervisor to signal the job, and to kill it when the grace period ends. Repeated calls send
    /// no further signal.
    pub fn request_stop(&self) {
        self.request(&self.stop_request());
    }

    pub fn request_kill(&self) {
        self.request(&self.kill_request());
    }

    /// Creates a request file and wakes the supervisor. A supervisor that has not yet written its pid gets no
    /// signal, but checks for requests after writing it.
    fn request(&self, file: &Path) {
        let is_written = File::create(file).is_ok();
        if let Some(supervisor) = PidLock::holder(&self.lock()) {
            // If the disk is too full for the file, SIGTERM requests a stop instead.
            _ = kill(supervisor, if is_written { WAKE } else { Signal::SIGTERM });
        }
    }

    pub fn has_asked_for_checkpoint(&self) -> bool {
        fs::symlink_metadata(self.paths().ready()).is_ok_and(|found| !found.is_dir())
    }

    /// Whether the supervisor or any exec session is still alive.
    pub fn is_running(&self) -> bool {
        PidLock::is_held(&self.lock())
            || File::open(self.exec_lock()).is_ok_and(|file| file.try_lock().is_err())
    }

    /// The result that the supervisor wrote, if any.
    pub(crate) fn read_exit(&self) -> Option<Exit> {
        let ExitFile { exit, .. } = serde_json::from_slice(&fs::read(self.exit_file()).ok()?).ok()?;
        Some(exit)
    }

    /// Records how the attempt ended.
    ///
    /// The file is not synced, because the job's own files are not either. If a power cut loses it, the job
    /// runs again.
    pub(crate) fn write_exit(&self, exit: Exit) -> io::Result<()> {
        // Deleting the launch file frees space for the result, in case the job has filled the disk.
        _ = fs::remove_file(self.launch_file());
        fs::write(self.exit_file(), serde_json::to_vec(&ExitFile { version: Version, exit })?)
    }

    /// Deletes the files that the job wrote, but keeps its log.
    pub fn discard(&self) -> io::Result<()> {
        let temporary = self.paths().temporary_folders().map(|(folder, _)| folder);
        self.paths().own_folders().iter().chain(&temporary).try_for_each(|folder| remove_folder(folder))
    }

    pub fn remove(&self) -> io::Result<()> {
        _ = self.vacate();
        let path = self.path();
        remove_if_shallow(&path).or_else(|_| remove_folder(&path)).map(|()| _ = fs::remove_file(&self.0))
    }
}
