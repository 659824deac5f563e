//! Maps the top-level folders of a file set to folders on disk.
//!
//! In this crate a *path* is a name within a file set, and a *place* is the matching path on disk, relative
//! to the layout's root.

use std::io;
use std::path::{Path, PathBuf};

use sunward_domain::folders;

use crate::cursor::Cursor;
use crate::{CHECKPOINT, Error, OUTPUT, WORKDIR, names};

/// Each top-level folder of a job's file set, with its location in the job's folder on the node.
pub(crate) const JOB_FOLDERS: [(&str, &str); 3] =
    [(OUTPUT, folders::OUTPUT), (CHECKPOINT, folders::CHECKPOINT), (WORKDIR, folders::WORK)];

#[derive(Clone)]
pub(crate) struct Layout {
    pub root: PathBuf,
    /// Each top-level folder, with its location below `root`. An empty folder name means the whole file set,
    /// and an empty location means `root` itself.
    pub tops: Vec<(&'static str, String)>,
}

impl Layout {
    /// The layout that puts the whole file set directly in `root`, as for an upload.
    pub fn whole(root: &Path) -> Self {
        Self { root: root.into(), tops: vec![("", String::new())] }
    }

    pub fn of_job(root: &Path) -> Self {
        Self { root: root.into(), tops: JOB_FOLDERS.map(|(top, place)| (top, place.to_owned())).into() }
    }

    /// The location below the root of the file set's entry `path`, or `None` if the layout does not include
    /// it.
    pub fn place(&self, path: &str) -> Option<String> {
        self.tops.iter().find_map(|(top, place)| Some(names::join(place, names::below(top, path)?)))
    }

    pub fn cursor(&self) -> Result<Cursor, Error> {
        Cursor::at(&self.root).map_err(Error::at(&self.root))
    }

    /// Returns a function that adds the full path of `place` to an I/O error.
    pub fn failure(&self, place: &str) -> impl FnOnce(io::Error) -> Error {
        move |error| Error::Local { path: self.root.join(names::display(place)), error }
    }
}
