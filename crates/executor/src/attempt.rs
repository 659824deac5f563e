//! An attempt's folder on a node, and what the agent does through it.
//!
//! The job owns the folders of [`JobPaths`] inside it, and can change nothing else. The agent may be root, so it
//! never follows a link in those.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use sunward_domain::validation::Version;
use sunward_protocol::agent::Exit;

use crate::folders::{can_anyone_reach, remove_if_bare, usage};
use crate::{JobPaths, PidLock, User, remove_folder};

/// For attempts whose user could not get to the node's own folder.
const REACHABLE: &str = "/var/tmp";
/// The variable that tells one rank's processes from every other's on the machine.
pub(crate) const MARK: &str = "SUNWARD_RANK_ID";
/// The signal that makes a supervisor look for a request file in its folder.
pub(crate) const WAKE: Signal = Signal::SIGUSR1;

/// A supervisor may have been started by the release before the agent that reads this.
#[derive(Serialize, Deserialize)]
struct ExitFile {
    version: Version,
    exit: Exit,
}

/// The same for the agent and the supervisor. Nobody can set it, and it runs on while the machine sleeps.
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
    /// `path` must be absolute, since the job runs elsewhere and is told of it.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn create(&self) -> io::Result<()> {
        fs::DirBuilder::new().mode(0o700).create(self.path())?;
        fs::create_dir(self.paths().files())
    }

    /// Makes it at the job's own `paths`, with a link in its place. It is for a node that cannot mount it there,
    /// and fails while another attempt of the job has them.
    pub fn create_at(&self, paths: &JobPaths) -> io::Result<()> {
        fs::create_dir_all(sunward_domain::folders::ROOT)?;
        fs::DirBuilder::new().mode(0o700).create(paths.root())?;
        symlink(paths.root(), &self.0)?;
        fs::create_dir(paths.files())
    }

    /// If another user could not get to it, it is made elsewhere, with a link in its place.
    pub fn create_within_reach(&self) -> io::Result<()> {
        if Uid::effective().is_root() && !self.0.parent().is_some_and(can_anyone_reach) {
            symlink(Path::new(REACHABLE).join(unique_name()), &self.0)?;
        }
        self.create()
    }

    /// Gives up the job's own paths, if it has them, for the job's next attempt.
    pub fn vacate(&self) -> io::Result<()> {
        let Some(path) =
            fs::read_link(&self.0).ok().filter(|path| path.starts_with(sunward_domain::folders::ROOT))
        else {
            return Ok(());
        };
        // The link goes first, so that after a crash it cannot lead to that attempt's folder.
        let (aside, draft) = (path.with_file_name(unique_name()), self.0.with_added_extension("draft"));
        symlink(&aside, &draft)?;
        fs::rename(draft, &self.0)?;
        fs::rename(path, aside)
    }

    /// Its path in the node's folder, which may be a link.
    pub fn name(&self) -> &Path {
        &self.0
    }

    pub fn path(&self) -> PathBuf {
        fs::read_link(&self.0).unwrap_or_else(|_| self.0.clone())
    }

    /// The job's folders, as the agent reaches them.
    pub fn paths(&self) -> JobPaths {
        JobPaths(self.path())
    }

    /// A word that no other attempt's folder on this machine has.
    pub fn mark(&self) -> String {
        blake3::hash(self.0.as_os_str().as_encoded_bytes()).to_hex()[..32].to_owned()
    }

    pub fn log(&self) -> PathBuf {
        self.path().join("log")
    }

    /// Has a [`crate::TimeMark`] for each second in which the log grew.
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

    /// Shared by the commands of `sunward exec`.
    pub(crate) fn visitors(&self) -> PathBuf {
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

    /// Written from inside a container.
    pub(crate) fn inner_exit(&self) -> PathBuf {
        self.path().join("inner-exit.json")
    }

    fn exit_file(&self) -> PathBuf {
        self.path().join("exit.json")
    }

    /// Makes the folders that the job owns, gives them to `user`, and lets in this attempt's processes alone.
    /// What was restored into them is the user's already.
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
        chown(self.path(), None, Some(user.gate))?;
        fs::set_permissions(self.path(), fs::Permissions::from_mode(0o710))
    }

    /// Returns the lock, for the supervisor to be given.
    pub(crate) fn acquire_lock(&self) -> io::Result<File> {
        let lock = PidLock::acquire_blank(&self.lock())?;
        Ok(lock.ok_or_else(|| io::Error::other("it is already running"))?.into_file())
    }

    /// Lets an exclusive job run for this long from now. If it cannot be written, the permit before it holds.
    pub fn permit(&self, time: std::time::Duration) {
        let draft = self.permit_file().with_extension("draft");
        _ = fs::write(&draft, (uptime() + time).as_millis().to_string())
            .and_then(|()| fs::rename(draft, self.permit_file()));
    }

    pub(crate) fn permit_left(&self) -> std::time::Duration {
        let until = fs::read_to_string(self.permit_file()).ok().and_then(|millis| millis.parse().ok());
        std::time::Duration::from_millis(until.unwrap_or(0)).saturating_sub(uptime())
    }

    pub fn want_checkpoint(&self) {
        _ = File::create_new(self.paths().wanted());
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
            _ = kill(supervisor, if is_written { WAKE } else { Signal::SIGTERM });
        }
    }

    pub fn has_asked_for_checkpoint(&self) -> bool {
        fs::symlink_metadata(self.paths().ready()).is_ok_and(|found| !found.is_dir())
    }

    pub fn is_running(&self) -> bool {
        PidLock::is_held(&self.lock())
            || File::open(self.visitors()).is_ok_and(|file| file.try_lock().is_err())
    }

    /// How an attempt that is not running ended. It blocks until no process of it is left.
    pub(crate) fn read_exit(&self) -> Option<Exit> {
        let ExitFile { exit, .. } = serde_json::from_slice(&fs::read(self.exit_file()).ok()?).ok()?;
        Some(exit)
    }

    /// It is not synced, as the job's own files are not. After a power cut, an attempt without it runs again.
    pub(crate) fn write_exit(&self, exit: Exit) -> io::Result<()> {
        // If the job has filled the disk, this makes room for its result.
        _ = fs::remove_file(self.launch_file());
        fs::write(self.exit_file(), serde_json::to_vec(&ExitFile { version: Version, exit })?)
    }

    /// Bytes of its disk, or with `in_entries` inodes.
    pub fn usage(&self, in_entries: bool) -> u64 {
        usage(&self.path(), in_entries)
    }

    /// Deletes what the job wrote, and keeps its log.
    pub fn discard(&self) -> io::Result<()> {
        let temporary = self.paths().temporary_folders().map(|(folder, _)| folder);
        self.paths().own_folders().iter().chain(&temporary).try_for_each(|folder| remove_folder(folder))
    }

    pub fn remove(&self) -> io::Result<()> {
        _ = self.vacate();
        let path = self.path();
        remove_if_bare(&path).or_else(|_| remove_folder(&path)).map(|()| _ = fs::remove_file(&self.0))
    }
}
