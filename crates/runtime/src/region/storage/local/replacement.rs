//! A new database, which is built beside the current one and then atomically takes its place.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use sunward_domain::RegionName;
use sunward_executor::remove_folder;
use sunward_files::make_private_folder;
use sunward_scheduler::region::Record;

use super::{LocalDatabase, format};
use crate::Error;

/// The folder in which the new database is built, within the region's state folder.
const FOLDER: &str = "records.new";
const RECORDS_PER_BATCH: usize = 1000;

pub(crate) struct Replacement {
    state: PathBuf,
    database: LocalDatabase,
    batch: Vec<Record>,
}

impl Replacement {
    pub fn begin(state: &Path, region: &RegionName) -> Result<Self, Error> {
        format::check_or_create(state, region)?;
        let folder = state.join(FOLDER);
        let opened = remove_folder(&folder).and_then(|()| LocalDatabase::open_folder(&folder));
        let (database, _) = opened.map_err(Error::at(&folder))?;
        Ok(Self { state: state.into(), database, batch: Vec::new() })
    }

    pub fn add(&mut self, record: Record) -> io::Result<()> {
        self.batch.push(record);
        if self.batch.len() == RECORDS_PER_BATCH {
            self.database.commit(std::mem::take(&mut self.batch))?;
        }
        Ok(())
    }

    /// Swaps the databases, of which the current one must be closed. It is moved to `set_aside`, or else deleted.
    pub fn finish(self, set_aside: Option<&Path>) -> Result<(), Error> {
        let Self { state, database, batch } = self;
        let (built, current) = (state.join(FOLDER), LocalDatabase::folder(&state));
        let swap = || {
            database.commit(batch)?;
            drop(database);
            make_private_folder(&current)?;
            renameat2(AT_FDCWD, &built, AT_FDCWD, &current, RenameFlags::RENAME_EXCHANGE)?;
            File::open(&state)?.sync_all()?;
            set_aside.map_or_else(|| remove_folder(&built), |place| std::fs::rename(&built, place))
        };
        swap().map_err(Error::at(&built))
    }
}
