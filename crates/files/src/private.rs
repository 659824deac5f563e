//! Files and folders that only their owner may read, such as an agent's state.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::process::geteuid;

/// Replaces the file at `path`, so that after a crash or power cut it has either its old or its new content.
/// Only the file's owner can read it.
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

/// Creates `folder` if necessary, and lets jobs traverse it to reach their own folders. Other users cannot
/// list or write to a newly created folder.
pub fn make_traversable_folder(folder: &Path) -> io::Result<()> {
    if !folder.exists() {
        if let Some(parent) = folder.parent()
            && !parent.as_os_str().is_empty()
            && !parent.exists()
        {
            make_traversable_folder(parent)?;
        }
        make_private_folder(folder)?;
    }
    let mode = fs::metadata(folder)?.permissions().mode();
    // A Kubernetes volume starts out world-writable, so remove group and other write access. A sticky folder
    // such as /tmp is meant to be shared, and keeps it.
    let mode = if mode & 0o1000 == 0 { mode & !0o022 } else { mode };
    // Only a node agent that runs as root starts jobs as other users.
    if geteuid().is_root() {
        fs::set_permissions(folder, fs::Permissions::from_mode(mode | 0o011))
    } else {
        Ok(())
    }
}
