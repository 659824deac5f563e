//! The registry through which clients find a running `up`. Each `up` adds a link to its fleet's
//! folder under the user's state folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use sunward_executor::PidLock;

use super::LOCK;
use crate::init;

pub fn home() -> anyhow::Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.context("there is no home folder; set HOME")?.join("sunward"))
}

/// A fleet's link in the registry. Dropping it removes the link.
pub(super) struct Entry(PathBuf);

impl Drop for Entry {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

pub(super) fn register(fleet: &Path) -> anyhow::Result<Entry> {
    let folder = home()?.join("running");
    init::make_private_folder(&folder)?;
    links(&folder)
        .filter(|link| !PidLock::is_held(&link.join(LOCK)))
        .for_each(|stale| _ = fs::remove_file(stale));
    let link = folder.join(uuid::Uuid::new_v4().to_string());
    std::os::unix::fs::symlink(fleet, &link).with_context(|| format!("cannot make {}", link.display()))?;
    Ok(Entry(link))
}

/// Returns the folder of the most recently started `up` that is still running.
pub fn running_fleet() -> Option<PathBuf> {
    let running = links(&home().ok()?.join("running")).filter(|link| PidLock::is_held(&link.join(LOCK)));
    fs::read_link(running.max_by_key(|link| link.symlink_metadata().and_then(|link| link.modified()).ok())?)
        .ok()
}

fn links(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
