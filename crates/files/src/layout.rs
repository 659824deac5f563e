//! Where the top folders of a file set lie on a disk.

use std::io;
use std::path::{Path, PathBuf};

use sunward_domain::folders;

use crate::cursor::Cursor;
use crate::{CHECKPOINT, Error, OUTPUT, WORKDIR, names};

/// Each top folder of a job's files, with its place in the job's own folder.
pub(crate) const JOB_FOLDERS: [(&str, &str); 3] =
    [(OUTPUT, folders::OUTPUT), (CHECKPOINT, folders::CHECKPOINT), (WORKDIR, folders::WORK)];

#[derive(Clone)]
pub(crate) struct Layout {
    pub root: PathBuf,
    /// Each top folder with its path below `root`. An empty name is the whole set, and an empty path the root.
    pub tops: Vec<(&'static str, String)>,
}

impl Layout {
    /// A file set that is one folder, as an upload is.
    pub fn whole(root: &Path) -> Self {
        Self { root: root.into(), tops: vec![("", String::new())] }
    }

    pub fn of_job(root: &Path) -> Self {
        Self { root: root.into(), tops: JOB_FOLDERS.map(|(top, place)| (top, place.to_owned())).into() }
    }

    /// The path below the root of an entry of the file set, if it has a place here.
    pub fn place(&self, path: &str) -> Option<String> {
        self.tops.iter().find_map(|(top, place)| Some(names::join(place, names::below(top, path)?)))
    }

    pub fn cursor(&self) -> Result<Cursor, Error> {
        Cursor::at(&self.root).map_err(Error::at(&self.root))
    }

    /// Names the file at `place` in an error.
    pub fn failure(&self, place: &str) -> impl FnOnce(io::Error) -> Error {
        move |error| Error::Local { path: self.root.join(names::shown(place)), error }
    }
}
