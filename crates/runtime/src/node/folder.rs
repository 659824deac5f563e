//! A node's state folder. It holds one durable record for each attempt, and the attempts' own folders.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sunward_domain::AttemptId;
use sunward_domain::validation::Version;
use sunward_executor::{AttemptFolder, PidLock, abort_attempt, remove_folder};
use sunward_files::{make_private_folder, make_traversable_folder, write_atomically};
use sunward_formats::document;
use sunward_scheduler::node::{Record, Stored, StoredRun};

use crate::Error;
use crate::driver::Disk;

/// The number of ballast files. These reserve disk space, and are deleted one by one so that records can
/// still be written when a job fills the disk.
const BALLAST_FILES: usize = 16;
const BALLAST_BYTES: usize = 32 << 10;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: Version,
    content: T,
}

#[derive(Clone)]
pub struct NodeFolder(PathBuf);

impl NodeFolder {
    /// `path` must be absolute.
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// The pid of the agent, if one is running here.
    pub fn agent(&self) -> Option<i32> {
        PidLock::holder(&self.lock()).map(Into::into)
    }

    /// Kills the agent and every job, as if the machine had lost power.
    pub fn power_off(&self) {
        PidLock::kill_holder(&self.lock());
        entries(&self.attempts()).for_each(|path| abort_attempt(&AttemptFolder::at(path)));
    }

    /// Deletes the state folder, including the attempts' folders that it only links to.
    pub(crate) fn remove(&self) -> io::Result<()> {
        entries(&self.attempts()).try_for_each(|path| AttemptFolder::at(path).remove())?;
        remove_folder(&self.0)
    }

    pub(super) fn settings(&self) -> PathBuf {
        self.0.join("settings.json")
    }

    /// The file that records which GPU is in each slot.
    pub(super) fn slots(&self) -> PathBuf {
        self.0.join("gpus.json")
    }

    /// The folder that has one file for each quarantined GPU.
    pub(super) fn quarantine(&self) -> PathBuf {
        self.0.join("quarantine")
    }

    pub(super) fn is_idle(&self) -> bool {
        entries(&self.attempts()).next().is_none()
    }

    fn ballast(&self) -> impl Iterator<Item = PathBuf> {
        (0..BALLAST_FILES).map(|number| self.0.join(format!("ballast/{number}")))
    }

    /// Recreates the ballast files that were deleted.
    pub(super) fn restore_ballast(&self) {
        for file in self.ballast().take_while(|file| !file.exists()) {
            _ = make_private_folder(&self.0.join("ballast"))
                .and_then(|()| fs::write(file, [1; BALLAST_BYTES]));
        }
    }

    /// Deletes one ballast file, and returns whether there was one.
    fn drop_ballast(&self) -> bool {
        self.ballast().any(|file| fs::remove_file(file).is_ok())
    }

    /// Writes a record, and deletes ballast as needed if the disk is full.
    fn write_record(&self, path: &Path, content: impl Serialize) -> io::Result<()> {
        loop {
            match write(path, &content) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull && self.drop_ballast() => {}
                written => return written,
            }
        }
    }

    pub(super) fn lock(&self) -> PathBuf {
        self.0.join("node.lock")
    }

    pub(super) fn attempt(&self, id: &AttemptId) -> AttemptFolder {
        AttemptFolder::at(self.attempts().join(id.to_string()))
    }

    /// A scratch attempt folder, for testing what the agent can do. [`Self::load`] removes one that is left
    /// over.
    pub(super) fn probe(&self) -> AttemptFolder {
        AttemptFolder::at(self.attempts().join("probe"))
    }

    pub(super) fn attempts(&self) -> PathBuf {
        self.0.join("attempts")
    }

    fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }

    fn run_file(&self, id: &AttemptId) -> PathBuf {
        self.runs().join(format!("{id}.json"))
    }

    fn session_file(&self) -> PathBuf {
        self.0.join("session.json")
    }

    /// Loads the stored records. Also kills and removes any attempt that a crash left without a record.
    pub(super) fn load(&self) -> Result<Stored, Error> {
        let made = make_private_folder(&self.runs());
        made.and_then(|()| make_traversable_folder(&self.attempts())).map_err(Error::at(&self.0))?;
        self.restore_ballast();
        let mut stored = Stored::default();
        if self.session_file().exists() {
            stored.session = read(&self.session_file())?;
        }
        for path in
            entries(&self.runs()).filter(|path| path.extension().is_some_and(|extension| extension == "json"))
        {
            stored.apply(Record::Run(read::<StoredRun>(&path)?.into()));
        }
        let recorded: Vec<_> = stored.runs.keys().map(|id| self.attempts().join(id.to_string())).collect();
        for stray in entries(&self.attempts()).filter(|path| !recorded.contains(path)).map(AttemptFolder::at)
        {
            abort_attempt(&stray);
            _ = stray
                .remove()
                .inspect_err(|error| tracing::warn!("cannot remove the folder of an old attempt: {error}"));
        }
        Ok(stored)
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    Ok(document::load(path, |text| document::from_json::<Versioned<T>>(text.as_bytes()))?.content)
}

pub(super) fn write(path: &Path, content: impl Serialize) -> io::Result<()> {
    write_atomically(path, &serde_json::to_vec(&Versioned { version: Version, content })?)
}

/// The records are independent of each other, so a crash between two writes is harmless.
impl Disk<Record> for NodeFolder {
    fn write(&mut self, records: Vec<Record>) -> io::Result<()> {
        records.into_iter().try_for_each(|record| match record {
            Record::Session(session) => self.write_record(&self.session_file(), session),
            Record::Run(run) => self.write_record(&self.run_file(&run.order.run.attempt), run),
            // A failure is harmless: after a restart the attempt is adopted, found to have no order, and
            // forgotten again.
            Record::Forget(id) => fs::remove_file(self.run_file(&id)).or(Ok(())),
        })
    }
}
