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
    /// Each other top folder that held anything, with the name that it was given.
    pub beside: Vec<(&'static str, String)>,
    /// Some of the paths in the working directory that the ignore rules left out.
    pub ignored: Vec<String>,
}

/// Writes what the top folder `top` holds into `folder`. Each top folder of `beside` goes into a folder there, under
/// the name that it is given with, or that name and a number if it is taken.
pub async fn download(
    store: &impl Store,
    files: FileSet,
    top: &'static str,
    beside: &[(&'static str, &str)],
    folder: &Path,
) -> Result<Downloaded, Error> {
    let mut manifest = Manifest::load(store, files).await?;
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
        manifest.ignored.iter().filter_map(|path| names::below(WORKDIR, path)).map(names::shown).collect();
    let restore = Restore::new(layout, manifest.entries);
    let entries = restore.len();
    restore.run(store).await.map(|_| Downloaded { entries, beside, ignored })
}

/// For a link to one of the job's own folders by its absolute path: the way to the same file in the download.
fn relative_target(layout: &Layout, link: &str, target: &str) -> Option<String> {
    let (_job, in_job) = names::below(folders::ROOT, target)?.split_once('/')?;
    let in_set =
        JOB_FOLDERS.iter().find_map(|(top, place)| Some(names::join(top, names::below(place, in_job)?)))?;
    let way = "../".repeat(layout.place(link)?.matches('/').count()) + &layout.place(&in_set)?;
    Some(if way.is_empty() { ".".into() } else { way })
}
