//! The mount namespace of a job without a container. It gives the job the same paths on every node, private
//! temporary folders, its mounts, and only its own GPUs.
//!
//! An agent that is not root gets the right to mount from a user namespace, in which it keeps its own uid.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Gid, Uid, chdir, pivot_root};
use serde::{Deserialize, Serialize};
use sunward_domain::folders;

use crate::folders::output_of;
use crate::mounts::{self, Handle, Listing, bind, change_mount, mount_tmpfs};
use crate::user::as_user;
use crate::{AttemptFolder, COMMAND, GpuGrant, JobPaths, User, Volume};

/// The folder in which a mount is by default.
const USUAL_MOUNTS: &str = "/mnt";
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
    #[serde(default)]
    volumes: Vec<Volume>,
    /// The device files of the only GPUs that the job may open, or `None` if it may open all.
    #[serde(default)]
    cards: Option<Vec<PathBuf>>,
}

impl Namespace {
    /// Describes a namespace in which `folder` appears at `paths`. `needed` lists paths on the node that the
    /// job must still be able to reach.
    pub fn new(
        (folder, paths): (&AttemptFolder, &JobPaths),
        needed: impl Iterator<Item = PathBuf>,
        volumes: Vec<Volume>,
        gpus: &GpuGrant,
    ) -> Self {
        let shown = needed.filter(|path| is_hidden(path) && path.exists()).collect();
        Self { folder: folder.path(), path: paths.root().into(), shown, volumes, cards: cards_to_show(gpus) }
    }

    pub(crate) fn hides_other_gpus(&self) -> bool {
        self.cards.is_some()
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
        let path = Path::new(folders::ROOT).join("probe");
        Self { folder: folder.into(), path, shown: Vec::new(), volumes: Vec::new(), cards: None }.enter(None)
    }

    /// Creates the namespace of a job that will run as `user`, and moves this process into it. The process must
    /// have only one thread.
    pub(crate) fn enter(&self, user: Option<&User>) -> io::Result<()> {
        unshare_mounts()?;
        let needs_entry_in =
            |folder: &str| self.volumes.iter().any(|volume| is_new_in(folder, &volume.target));
        if fs::create_dir_all(folders::ROOT).is_err() || needs_entry_in("/") {
            rebuild_root(&JobPaths(self.folder.clone()).tmp())?;
        }
        // The sources are opened first, because the mounts below may hide their paths.
        let folder = Handle::open(&self.folder)?;
        let shown: Vec<_> = self.shown.iter().map(|path| Handle::open(path)).collect::<io::Result<_>>()?;
        let sources =
            self.volumes.iter().map(|volume| Handle::open(&volume.source).map_err(at(&volume.source)));
        let sources: Vec<_> = sources.collect::<io::Result<_>>()?;
        self.cards.as_deref().map(hide_other_gpus).transpose()?;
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
        let mut pid_file = File::create(own.program_pid())?;
        mount_volumes(&self.volumes, &sources, user)?;
        pid_file.write_all(std::process::id().to_string().as_bytes())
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

pub(crate) fn unshare_mounts() -> io::Result<()> {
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
    change_mount(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_SLAVE)
}

/// The device files to which a job with these `gpus` is restricted, or `None` if it cannot be. A job that runs as
/// its agent could reach the others through the agent's /proc.
pub(crate) fn cards_to_show(gpus: &GpuGrant) -> Option<Vec<PathBuf>> {
    gpus.card_files.clone().filter(|_| Uid::effective().is_root())
}

/// Replaces /dev with a copy that has no GPUs but `cards`. That is how a container without a device cgroup gets its
/// GPUs, so CUDA and NVML expect it.
pub(crate) fn hide_other_gpus(cards: &[PathBuf]) -> io::Result<()> {
    let devices = Path::new("/dev");
    let is_card = |name: &OsStr| {
        name.to_str().and_then(|name| name.strip_prefix("nvidia")?.parse::<u32>().ok()).is_some()
    };
    let listing = Listing::read(devices, |name| !is_card(name) || cards.contains(&devices.join(name)))?;
    mounts::mount_tmpfs_for_devices(devices)?;
    listing.write(devices)
}

/// Whether creating `path` would add an entry to `folder`.
fn is_new_in(folder: &str, path: &Path) -> bool {
    let is_there = |path: &&Path| path.symlink_metadata().is_ok();
    !is_there(&path) && path.ancestors().find(is_there) == Some(Path::new(folder))
}

/// Mounts each volume from its open source.
///
/// The job's owner chooses the targets, and may control what is in the sources. Root therefore creates a target only
/// in a private copy of `/` or of `/mnt`, and looks up no path once the first volume is in place.
fn mount_volumes(volumes: &[Volume], sources: &[Handle], user: Option<&User>) -> io::Result<()> {
    if volumes.is_empty() {
        return Ok(());
    }
    user.map(User::assume_groups).transpose()?;
    let has_own_mnt = volumes.iter().any(|volume| is_new_in(USUAL_MOUNTS, &volume.target));
    if has_own_mnt {
        let listing = as_user(user, || Listing::read(Path::new(USUAL_MOUNTS), |_| true))?;
        mount_tmpfs(Path::new(USUAL_MOUNTS), "mode=755")?;
        listing.write(Path::new(USUAL_MOUNTS))?;
    }
    let is_private = |target| is_new_in("/", target) || (has_own_mnt && is_new_in(USUAL_MOUNTS, target));
    let creators: Vec<_> =
        volumes.iter().map(|volume| user.filter(|_| !is_private(&volume.target))).collect();
    let mut bindings = Vec::new();
    for (index, ((volume, source), creator)) in volumes.iter().zip(sources).zip(creators).enumerate() {
        // A bind mount can be made read-only only through its path, so that is done where no job can interfere.
        let staged = Path::new(folders::ROOT).join(format!(".mount-{index}"));
        source.bind_at(&staged)?;
        if !volume.is_writable {
            mounts::make_read_only(&staged)?;
        }
        let target = as_user(creator, || source.create_mount_point(&volume.target))
            .and_then(|()| as_user(user, || Handle::open(&volume.target)));
        let with_mend =
            |error| io::Error::other(format!("{error}; choose a path directly under / or {USUAL_MOUNTS}"));
        bindings.push((Handle::open(&staged)?, target.map_err(at(&volume.target)).map_err(with_mend)?));
    }
    chdir(mounts::DESCRIPTORS)?;
    bindings.iter().try_for_each(|(source, target)| bind(&source.name(), &target.name()))
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}

/// Pivots to a new root, assembled on `staging`, that has the host's top-level entries and a folder for jobs.
/// Entries can be added to it without changing the host, and by an agent that cannot write to `/`.
fn rebuild_root(staging: &Path) -> io::Result<()> {
    mount_tmpfs(staging, "mode=755")?;
    change_mount(staging, MsFlags::MS_UNBINDABLE)?;
    Listing::read(Path::new("/"), |_| true)?.write(staging)?;
    fs::create_dir_all(staging.join(folders::ROOT.trim_start_matches('/')))?;
    chdir(staging)?;
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    Ok(chdir("/")?)
}
