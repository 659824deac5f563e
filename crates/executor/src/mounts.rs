//! Bind mounts and tmpfs mounts, from which a job's mount namespace is assembled.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirEntry, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, SFlag, mknod};
use nix::sys::statvfs::{FsFlags, statvfs};

/// The folder in which each of this process's descriptors is a link to its file.
pub(crate) const DESCRIPTORS: &str = "/proc/self/fd";

/// An open handle to a file or folder, which can still be bind-mounted after another mount hides its path.
pub(crate) struct Handle(File);

impl Handle {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(path).map(Self)
    }

    /// The handle's name in [`DESCRIPTORS`].
    pub fn name(&self) -> PathBuf {
        self.0.as_raw_fd().to_string().into()
    }

    fn path(&self) -> PathBuf {
        Path::new(DESCRIPTORS).join(self.name())
    }

    /// Creates `target` as the same kind of file as this one, unless it exists.
    pub fn create_mount_point(&self, target: &Path) -> io::Result<()> {
        if self.0.metadata()?.is_dir() {
            fs::create_dir_all(target)?;
        } else if !target.exists() {
            target.parent().map(fs::create_dir_all).transpose()?;
            File::create_new(target)?;
        }
        Ok(())
    }

    pub fn bind_at(&self, target: &Path) -> io::Result<()> {
        self.create_mount_point(target)?;
        bind(&self.path(), target)
    }
}

/// The entries of a folder, from which it can be rebuilt on a tmpfs with some entries added or left out.
pub(crate) struct Listing(Vec<(OsString, Entry)>);

enum Entry {
    Link(PathBuf),
    Folder(Handle),
    Other(Handle),
}

impl Entry {
    /// Opens an entry. It does not ask for a folder's metadata, which another user's FUSE mount would refuse.
    fn read(entry: &DirEntry) -> io::Result<Self> {
        match entry.file_type()? {
            kind if kind.is_symlink() => fs::read_link(entry.path()).map(Self::Link),
            kind if kind.is_dir() => Handle::open(&entry.path()).map(Self::Folder),
            _ => Handle::open(&entry.path()).map(Self::Other),
        }
    }
}

impl Listing {
    /// Reads the entries whose names pass `is_kept`. One that cannot be opened, such as a stale NFS mount or a device
    /// that has just gone, is left out, since the job could not use it either.
    pub fn read(folder: &Path, is_kept: impl Fn(&OsStr) -> bool) -> io::Result<Self> {
        let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
        let kept = entries.iter().filter(|entry| is_kept(&entry.file_name()));
        Ok(Self(kept.filter_map(|entry| Some((entry.file_name(), Entry::read(entry).ok()?))).collect()))
    }

    /// Recreates the entries in `folder`. A device is copied if this process may do that, because /dev/ptmx does
    /// not work as a bind mount.
    pub fn write(self, folder: &Path) -> io::Result<()> {
        self.0.into_iter().try_for_each(|(name, entry)| {
            let copy = folder.join(name);
            match entry {
                Entry::Link(target) => symlink(target, copy),
                Entry::Folder(handle) => fs::create_dir(&copy).and_then(|()| bind(&handle.path(), &copy)),
                Entry::Other(handle) => {
                    copy_device(&handle.0.metadata()?, &copy).or_else(|_| handle.bind_at(&copy))
                }
            }
        })
    }
}

fn copy_device(device: &Metadata, copy: &Path) -> io::Result<()> {
    if !device.file_type().is_char_device() && !device.file_type().is_block_device() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    mknod(copy, SFlag::from_bits_truncate(device.mode()), Mode::empty(), device.rdev())?;
    chown(copy, Some(device.uid()), Some(device.gid()))?;
    fs::set_permissions(copy, device.permissions())
}

pub(crate) fn bind(source: &Path, target: &Path) -> io::Result<()> {
    Ok(mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)?)
}

/// Makes a bind mount read-only. Its other restrictions are repeated, since a remount would lift them.
pub(crate) fn make_read_only(target: &Path) -> io::Result<()> {
    let kept = statvfs(target)?.flags() & (FsFlags::ST_NOSUID | FsFlags::ST_NODEV | FsFlags::ST_NOEXEC);
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    change_mount(target, flags | MsFlags::from_bits_truncate(kept.bits()))
}

pub(crate) fn mount_tmpfs(target: &Path, options: &str) -> io::Result<()> {
    Ok(mount(Some("tmpfs"), target, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(options))?)
}

/// Mounts a tmpfs on which device files work.
pub(crate) fn mount_tmpfs_for_devices(target: &Path) -> io::Result<()> {
    Ok(mount(Some("tmpfs"), target, Some("tmpfs"), MsFlags::MS_NOSUID, Some("mode=755"))?)
}

pub(crate) fn change_mount(target: &Path, flags: MsFlags) -> io::Result<()> {
    Ok(mount(None::<&str>, target, None::<&str>, flags, None::<&str>)?)
}
