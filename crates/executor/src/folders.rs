//! Files and folders, written and removed with care.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::Uid;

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

pub fn make_private_folder(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Makes `folder` one that jobs can pass through on the way to their own. What is new is closed to all else.
pub fn let_pass(folder: &Path) -> io::Result<()> {
    if !folder.exists() {
        folder
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty() && !parent.exists())
            .map(let_pass)
            .transpose()?;
        make_private_folder(folder)?;
    }
    let mode = fs::metadata(folder)?.permissions().mode();
    // Only root runs jobs as others.
    if Uid::effective().is_root() {
        fs::set_permissions(folder, fs::Permissions::from_mode(mode | 0o011))
    } else {
        Ok(())
    }
}

pub(crate) fn can_anyone_reach(folder: &Path) -> bool {
    let is_open =
        |folder: &Path| fs::metadata(folder).is_ok_and(|found| found.permissions().mode() & 0o001 != 0);
    folder.ancestors().all(is_open) && folder.canonicalize().is_ok_and(|real| real.ancestors().all(is_open))
}

/// Calls `visit` on everything in `folder`. No link is followed.
pub(crate) fn walk(folder: &Path, mut visit: impl FnMut(&fs::DirEntry) -> io::Result<()>) -> io::Result<()> {
    let mut unread = vec![folder.to_owned()];
    while let Some(folder) = unread.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            visit(&entry)?;
            unread.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
        }
    }
    Ok(())
}

/// Also looks in /usr/sbin, which is not on an ordinary user's path.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/local/sbin".into(), "/usr/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}
