//! The mount namespace of a job without a container. It gives the job the same paths on every node, and
//! private temporary folders.
//!
//! An agent that is not root gets the right to mount from a user namespace, in which it keeps its own uid.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::fcntl::OFlag;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Gid, Uid, chdir, pivot_root};
use serde::{Deserialize, Serialize};
use sunward_domain::folders;

use crate::folders::output_of;
use crate::{AttemptFolder, COMMAND, JobPaths};

const SHARED_MEMORY: &str = "/dev/shm";
/// The folder of nscd's socket. It is hidden from jobs, because nscd would answer from the machine's
/// /etc/passwd.
const NAME_CACHE: &str = "/var/run/nscd";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Namespace {
    /// The attempt's folder on the node.
    folder: PathBuf,
    /// The path at which the job sees that folder.
    path: PathBuf,
    /// Paths inside the machine's temporary folders that must stay visible to the job.
    shown: Vec<PathBuf>,
}

impl Namespace {
    /// Describes a namespace in which `folder` appears at `paths`. `needed` lists paths on the node that the
    /// job must still be able to reach.
    pub fn new(folder: &AttemptFolder, paths: &JobPaths, needed: impl Iterator<Item = PathBuf>) -> Self {
        let shown = needed.filter(|path| is_hidden(path) && path.exists()).collect();
        Self { folder: folder.path(), path: paths.root().into(), shown }
    }

    /// Tests whether this agent can create a namespace, by trying it on a `scratch` folder.
    ///
    /// The test fails in most containers, and for users who are not allowed to create a user namespace.
    pub fn probe(sunward: &Path, scratch: &AttemptFolder) -> io::Result<()> {
        scratch.create()?;
        scratch.hand_over(None)?;
        let entered = output_of(Command::new(sunward).args([COMMAND, "probe"]).arg(scratch.path()));
        scratch.remove().and(entered.map(drop))
    }

    /// The part of [`Self::probe`] that runs in a child process.
    pub(crate) fn run_probe(folder: &Path) -> io::Result<()> {
        Self { folder: folder.into(), path: Path::new(folders::ROOT).join("probe"), shown: Vec::new() }
            .enter()
    }

    /// Creates the namespace and moves this process into it. The process must have only one thread.
    pub(crate) fn enter(&self) -> io::Result<()> {
        unshare_mounts()?;
        if fs::create_dir_all(folders::ROOT).is_err() {
            rebuild_root(&JobPaths(self.folder.clone()).tmp())?;
        }
        // The sources are opened first, because the mounts below may hide their paths.
        let folder = Source::open(&self.folder)?;
        let shown: Vec<_> = self.shown.iter().map(|path| Source::open(path)).collect::<io::Result<_>>()?;
        mount_tmpfs(Path::new(folders::ROOT), "mode=755")?;
        folder.bind_at(&self.path)?;
        let own = JobPaths(self.path.clone());
        for (source, target) in own.temporary_folders().into_iter().chain(own.account_files()) {
            if source.exists() && target.exists() {
                bind(&source, target)?;
            }
        }
        for (target, options) in [(SHARED_MEMORY, "mode=1777"), (NAME_CACHE, "mode=755")] {
            if Path::new(target).is_dir() {
                mount_tmpfs(Path::new(target), options)?;
            }
        }
        shown.iter().zip(&self.shown).try_for_each(|(source, path)| source.bind_at(path))?;
        fs::write(own.program_pid(), std::process::id().to_string())
    }

    /// Moves this process into the running job's namespace. The process must have only one thread.
    pub(crate) fn join(&self) -> io::Result<()> {
        let pid = fs::read_to_string(JobPaths(self.folder.clone()).program_pid())?;
        let mounts = File::open(format!("/proc/{pid}/ns/mnt"))?;
        if !Uid::effective().is_root() {
            setns(File::open(format!("/proc/{pid}/ns/user"))?, CloneFlags::CLONE_NEWUSER)?;
        }
        Ok(setns(mounts, CloneFlags::CLONE_NEWNS)?)
    }
}

/// Whether `path` lies in one of the machine's temporary folders, which a job in a namespace does not see.
pub(crate) fn is_hidden(path: &Path) -> bool {
    ["/tmp", "/var/tmp", SHARED_MEMORY].iter().any(|folder| path.starts_with(folder))
}

fn unshare_mounts() -> io::Result<()> {
    let (uid, gid) = (Uid::effective(), Gid::effective());
    if uid.is_root() {
        unshare(CloneFlags::CLONE_NEWNS)?;
    } else {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    }
    // Later mounts on the host, such as an automounter's, reach the job. The job's mounts do not reach the
    // host.
    set_propagation(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_SLAVE)
}

/// Pivots to a new root, assembled on `staging`, that has the host's top-level entries and a folder for jobs.
///
/// An agent that cannot write to `/` needs this in order to create that folder.
fn rebuild_root(staging: &Path) -> io::Result<()> {
    mount_tmpfs(staging, "mode=755")?;
    set_propagation(staging, MsFlags::MS_UNBINDABLE)?;
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        let copy = staging.join(entry.file_name());
        match fs::read_link(entry.path()) {
            Ok(target) => symlink(target, copy)?,
            Err(_) => Source::open(&entry.path())?.bind_at(&copy)?,
        }
    }
    fs::create_dir(staging.join(folders::ROOT.trim_start_matches('/')))?;
    chdir(staging)?;
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    Ok(chdir("/")?)
}

/// An open handle to a file or folder, which can still be bind-mounted after another mount hides its path.
struct Source(File);

impl Source {
    fn open(path: &Path) -> io::Result<Self> {
        File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(path).map(Self)
    }

    fn bind_at(&self, target: &Path) -> io::Result<()> {
        if self.0.metadata()?.is_dir() {
            fs::create_dir_all(target)?;
        } else if !target.exists() {
            target.parent().map(fs::create_dir_all).transpose()?;
            File::create(target)?;
        }
        bind(Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())), target)
    }
}

fn bind(source: &Path, target: &Path) -> io::Result<()> {
    Ok(mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)?)
}

fn mount_tmpfs(target: &Path, options: &str) -> io::Result<()> {
    Ok(mount(Some("tmpfs"), target, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(options))?)
}

fn set_propagation(target: &Path, flags: MsFlags) -> io::Result<()> {
    Ok(mount(None::<&str>, target, None::<&str>, flags, None::<&str>)?)
}
