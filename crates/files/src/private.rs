//! Files and folders that only their owner may read, such as an agent's state.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::process::geteuid;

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
pub fn make_traversable_folder(folder: &Path) -> io::Result<()> {
    if !folder.exists() {
        folder
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty() && !parent.exists())
            .map(make_traversable_folder)
            .transpose()?;
        make_private_folder(folder)?;
    }
    let mode = fs::metadata(folder)?.permissions().mode();
    // A pod's volume comes writable by all. A folder such as /tmp is meant to be.
    let mode = if mode & 0o1000 == 0 { mode & !0o022 } else { mode };
    // Only root runs jobs as others.
    if geteuid().is_root() {
        fs::set_permissions(folder, fs::Permissions::from_mode(mode | 0o011))
    } else {
        Ok(())
    }
}
