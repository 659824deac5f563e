//! Uploads a user's working directory for a job.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use sunward_domain::FileSet;

use crate::format::save_manifest;
use crate::ignore_rules::{IgnoreRules, NEVER_UPLOADED};
use crate::layout::Layout;
use crate::manifest::{Entry, Folder, Manifest};
use crate::scan::scan;
use crate::snapshot::store_entries;
use crate::{Error, Store, blocking, names};

/// The maximum number of symbolic links to follow in one path, as on Linux.
const MAX_LINKS: usize = 40;

/// A summary of a finished upload.
pub struct Upload {
    pub files: FileSet,
    /// The paths that the ignore rules excluded.
    pub ignored: Vec<String>,
    /// The path and target of each symbolic link that does not resolve inside the upload.
    pub dangling: Vec<(String, String)>,
}

/// Stores the contents of `folder`, except what the ignore rules exclude. Modification times are omitted, so
/// that the same content always gives the same file set.
pub async fn upload(folder: &Path, store: &impl Store) -> Result<Upload, Error> {
    let layout = Layout::whole(&folder.canonicalize().map_err(Error::at(folder))?);
    let own = layout.clone();
    let listing = Arc::new(blocking(move || scan(&own, &mut IgnoreRules::for_upload(&own.root))).await?);
    let mut unstored = listing.unstored.clone();
    let mut entries = BTreeMap::new();
    if unstored.is_empty() {
        (entries, unstored) = store_entries(&layout, listing.clone(), Arc::default(), store).await?;
    }
    if let Some(first) = unstored.into_iter().next() {
        return Err(layout.failure(&first.path)(std::io::Error::other(first.why)));
    }
    for entry in entries.values_mut() {
        match entry {
            Entry::Folder(folder) => *folder = Folder::default(),
            Entry::File(file) => file.modified = None,
            Entry::Link { modified, .. } => *modified = None,
            Entry::Deleted => {}
        }
    }
    let dangling = entries.iter().filter_map(|(path, entry)| match entry {
        Entry::Link { target, .. } if !resolves(&entries, path) => {
            Some((names::display(path), names::display(target)))
        }
        _ => None,
    });
    let dangling = dangling.collect();
    let by_rule = listing.ignored.iter().filter(|path| !NEVER_UPLOADED.contains(&names::split(path).1));
    let mut ignored: Vec<_> = by_rule.map(|path| names::display(path)).collect();
    ignored.sort();
    Ok(Upload {
        files: save_manifest(Manifest { entries, ..Manifest::default() }, store).await?,
        ignored,
        dangling,
    })
}

/// Whether `path` resolves to one of `entries`, following only links that stay inside the upload.
fn resolves(entries: &BTreeMap<String, Entry>, path: &str) -> bool {
    let mut at = String::new();
    let mut ahead: Vec<_> = path.rsplit('/').collect();
    let mut links = 0;
    while let Some(name) = ahead.pop() {
        let next = names::join(&at, name);
        match (name, entries.get(&next)) {
            ("" | ".", _) => {}
            ("..", _) if !at.is_empty() => at.truncate(names::split(&at).0.len()),
            (_, Some(Entry::Link { target, .. })) if !target.starts_with('/') && links < MAX_LINKS => {
                links += 1;
                ahead.extend(target.rsplit('/'));
            }
            (_, Some(Entry::Folder(_) | Entry::File(_))) => at = next,
            _ => return false,
        }
    }
    true
}
