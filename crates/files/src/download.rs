//! Downloads a job's files into a local folder, for `sunward fetch`.

use std::path::Path;

use sunward_domain::{FileSet, folders};

use crate::format::load_manifest;
use crate::layout::{JOB_FOLDERS, Layout};
use crate::manifest::Entry;
use crate::restore::Restore;
use crate::{Error, Store, WORKDIR, names};

/// A summary of a finished download.
pub struct Downloaded {
    /// The number of files, links and folders that were written.
    pub entries: usize,
    /// Each extra top-level folder that had content, with the name of the subfolder that it was written to.
    pub beside: Vec<(&'static str, String)>,
    /// The first few paths in the job's working directory that the ignore rules excluded.
    pub ignored: Vec<String>,
}

/// Writes the contents of the top-level folder `top` into `folder`.
///
/// `beside` lists extra top-level folders, each with the name of the subfolder of `folder` to write it to. A
/// number is appended to that name if it is already taken.
pub async fn download(
    store: &impl Store,
    files: FileSet,
    top: &'static str,
    beside: &[(&'static str, &str)],
    folder: &Path,
) -> Result<Downloaded, Error> {
    let mut manifest = load_manifest(store, files).await?;
    let free_name = |wanted: &str| {
        let mut candidates =
            [wanted.to_owned()].into_iter().chain((2..).map(|count| format!("{wanted}-{count}")));
        candidates
            .find(|name| !manifest.entries.contains_key(&names::join(top, name)))
            .expect("names never run out")
    };
    let has_files = |other: &str| manifest.inside(other).any(|(_, entry)| *entry != Entry::Deleted);
    let beside: Vec<_> = beside
        .iter()
        .filter(|(other, _)| has_files(other))
        .map(|(other, name)| (*other, free_name(name)))
        .collect();
    let layout = Layout { root: folder.into(), tops: [vec![(top, String::new())], beside.clone()].concat() };
    for (path, entry) in &mut manifest.entries {
        if let Entry::Link { target, .. } = entry
            && let Some(relative) = relative_target(&layout, path, target)
        {
            *target = relative;
        }
    }
    std::fs::create_dir_all(folder).map_err(Error::at(folder))?;
    let ignored =
        manifest.ignored.iter().filter_map(|path| names::below(WORKDIR, path)).map(names::display).collect();
    let restore = Restore::new(layout, manifest.entries);
    let entries = restore.len();
    restore.run(store).await.map(|_| Downloaded { entries, beside, ignored })
}

/// Converts a link's absolute `target` inside the job's folders to a relative path to the same file in the
/// download. Returns `None` if the target is not part of the download.
fn relative_target(layout: &Layout, link: &str, target: &str) -> Option<String> {
    let (_job, in_job) = names::below(folders::ROOT, target)?.split_once('/')?;
    let in_set =
        JOB_FOLDERS.iter().find_map(|(top, place)| Some(names::join(top, names::below(place, in_job)?)))?;
    let relative = "../".repeat(layout.place(link)?.matches('/').count()) + &layout.place(&in_set)?;
    Some(if relative.is_empty() { ".".into() } else { relative })
}
