//! A job's files, on their way to its user.

use std::path::Path;

use sunward_domain::{FileSet, folders};

use crate::layout::{JOB_FOLDERS, Layout};
use crate::manifest::{Entry, Manifest};
use crate::restore::Restore;
use crate::{Error, Store, WORKDIR, names};

pub struct Downloaded {
    /// How many files, links and folders were written.
    pub entries: usize,
    /// The name of the folder that has the working directory's changes, if there are any.
    pub workdir: Option<String>,
    /// Some of the paths in the working directory that the ignore rules left out.
    pub ignored: Vec<String>,
}

/// Writes what the top folder `top` holds into `folder`, and the working directory's changes into `workdir` there.
pub async fn download(
    store: &impl Store,
    files: FileSet,
    top: &'static str,
    folder: &Path,
) -> Result<Downloaded, Error> {
    let mut manifest = Manifest::load(store, files).await?;
    let mut layout = Layout { root: folder.into(), tops: vec![(top, String::new())] };
    let mut workdir = None;
    if manifest.inside(WORKDIR).any(|(_, entry)| *entry != Entry::Deleted) {
        let mut candidates =
            [WORKDIR.to_owned()].into_iter().chain((2..).map(|count| format!("{WORKDIR}-{count}")));
        workdir = candidates.find(|name| !manifest.entries.contains_key(&names::join(top, name)));
        layout.tops.extend(workdir.clone().map(|name| (WORKDIR, name)));
    }
    for (path, entry) in &mut manifest.entries {
        if let Entry::Link { target, .. } = entry
            && let Some(relative) = relative_target(&layout, path, target)
        {
            *target = relative;
        }
    }
    std::fs::create_dir_all(folder).map_err(Error::at(folder))?;
    let ignored =
        manifest.ignored.iter().filter_map(|path| names::below(WORKDIR, path)).map(names::shown).collect();
    let restore = Restore::new(layout, manifest.entries);
    let entries = restore.len();
    restore.run(store).await.map(|_| Downloaded { entries, workdir, ignored })
}

/// For a link to one of the job's own folders by its absolute path: the way to the same file in the download.
fn relative_target(layout: &Layout, link: &str, target: &str) -> Option<String> {
    let (_job, in_job) = names::below(folders::ROOT, target)?.split_once('/')?;
    let in_set =
        JOB_FOLDERS.iter().find_map(|(top, place)| Some(names::join(top, names::below(place, in_job)?)))?;
    let way = "../".repeat(layout.place(link)?.matches('/').count()) + &layout.place(&in_set)?;
    Some(if way.is_empty() { ".".into() } else { way })
}
