//! Writes files that only their owner can read, and skips those that have not changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Serialize;
use sunward_files::write_atomically;

/// The files to write, keyed by their path within the fleet's folder. They are collected first, so
/// that an error leaves the folder unchanged.
#[derive(Default)]
pub(super) struct Files(BTreeMap<PathBuf, String>);

impl Files {
    pub fn add(&mut self, path: PathBuf, text: impl Into<String>) {
        self.0.insert(path, text.into());
    }

    pub fn add_json(&mut self, path: PathBuf, value: &impl Serialize) {
        self.add(path, pretty(value));
    }

    pub fn paths(&self) -> BTreeSet<PathBuf> {
        self.0.keys().cloned().collect()
    }

    /// Writes the files that differ from those on disk, and deletes the `earlier` files that are no
    /// longer wanted. Returns the paths that it wrote.
    pub fn write(self, root: &Path, earlier: &BTreeSet<PathBuf>) -> anyhow::Result<Vec<PathBuf>> {
        for stale in earlier.iter().filter(|path| !self.0.contains_key(*path)) {
            _ = fs::remove_file(root.join(stale));
            stale
                .ancestors()
                .skip(1)
                .take_while(|folder| fs::remove_dir(root.join(folder)).is_ok())
                .for_each(drop);
        }
        let differing = self
            .0
            .into_iter()
            .filter(|(path, text)| fs::read(root.join(path)).ok().is_none_or(|old| old != text.as_bytes()));
        let write = |(path, text): (PathBuf, String)| {
            write_text(&root.join(&path), &text)?;
            if text.starts_with("#!") {
                fs::set_permissions(root.join(&path), fs::Permissions::from_mode(0o700))?;
            }
            Ok(path)
        };
        differing.map(write).collect()
    }
}

fn pretty(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("it is plain data") + "\n"
}

pub fn make_private_folder(folder: &Path) -> anyhow::Result<()> {
    sunward_files::make_private_folder(folder).with_context(|| format!("cannot make {}", folder.display()))
}

/// Writes a file atomically, readable only by its owner.
pub fn write_text(path: &Path, text: &str) -> anyhow::Result<()> {
    path.parent().map(make_private_folder).transpose()?;
    write_atomically(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    write_text(path, &pretty(value))
}
