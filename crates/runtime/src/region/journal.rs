//! The region's records in sled. Nothing else in Sunward knows that it is sled.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sunward_domain::RegionName;
use sunward_domain::document::{self, Version};
use sunward_executor::write_atomically;
use sunward_scheduler::region::{Record, Stored};

use crate::Error;
use crate::driver::Disk;

const CACHE_BYTES: u64 = 16 << 20;

/// Kept outside sled, so that a store from a newer build is refused before anything touches it.
#[derive(Serialize, Deserialize)]
struct Format {
    version: Version,
    region: RegionName,
}

pub(super) struct Journal {
    db: sled::Db,
    main_file: File,
    blobs: PathBuf,
    synced_blobs: BTreeSet<OsString>,
}

impl Journal {
    pub fn open(state: &Path, region: &RegionName) -> Result<(Self, Stored), Error> {
        check_format(&state.join("format.json"), region)?;
        let folder = state.join("records");
        let config = sled::Config::new().path(&folder).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        let db = config.open().map_err(Error::at(&folder))?;
        let mut stored = Stored::default();
        for value in db.iter().values() {
            stored.apply(
                serde_json::from_slice(&value.map_err(Error::at(&folder))?).map_err(Error::at(&folder))?,
            );
        }
        for made in [&folder.join("conf"), &folder, state] {
            File::open(made).and_then(|made| made.sync_all()).map_err(Error::at(made))?;
        }
        let main_file = File::open(folder.join("db")).map_err(Error::at(&folder))?;
        Ok((Self { db, main_file, blobs: folder.join("blobs"), synced_blobs: BTreeSet::new() }, stored))
    }

    /// sled moves a large page to a file of its own, and never syncs that.
    fn sync_new_blobs(&mut self) -> io::Result<()> {
        let blobs: BTreeSet<_> =
            fs::read_dir(&self.blobs)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
        let fresh: Vec<_> = blobs.difference(&self.synced_blobs).map(|name| self.blobs.join(name)).collect();
        for path in fresh.iter().chain(fresh.first().map(|_| &self.blobs)) {
            match File::open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => file?.sync_all()?,
            }
        }
        self.synced_blobs = blobs;
        Ok(())
    }
}

fn check_format(path: &Path, region: &RegionName) -> Result<(), Error> {
    if !path.exists() {
        let format = serde_json::to_vec(&Format { version: Version, region: region.clone() })
            .map_err(Error::at(path))?;
        return write_atomically(path, &format).map_err(Error::at(path));
    }
    let format: Format = document::load(path, |text| document::from_json(text.as_bytes()))?;
    match format.region == *region {
        true => Ok(()),
        false => Err(Error::Config(format!(
            "{} belongs to region {}, not {region}",
            path.display(),
            format.region
        ))),
    }
}

impl Disk<Record> for Journal {
    fn write(&mut self, records: Vec<Record>) -> io::Result<()> {
        let latest: BTreeMap<_, _> = records.into_iter().map(|record| (record.key(), record)).collect();
        let mut batch = sled::Batch::default();
        for (key, record) in latest {
            match record.is_removal() {
                true => batch.remove(key.as_str()),
                false => batch.insert(key.as_str(), serde_json::to_vec(&record)?),
            }
        }
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        self.sync_new_blobs()?;
        // sled's flush only starts the write-back; it does not survive a power cut.
        self.main_file.sync_data()
    }
}

#[cfg(test)]
mod tests {
    use sunward_scheduler::region::Counters;

    use super::*;

    fn tokyo() -> RegionName {
        "tokyo".parse().unwrap()
    }

    #[test]
    fn the_last_record_of_each_thing_is_what_a_restart_finds() {
        let state = tempfile::tempdir().unwrap();
        let counters = |last_job| Record::Counters(Counters { last_job, ..Counters::default() });
        let (mut journal, _) = Journal::open(state.path(), &tokyo()).unwrap();
        journal.write(vec![counters(1), Record::Arrivals(5, Default::default()), counters(2)]).unwrap();
        journal.write(vec![Record::Arrivals(6, Default::default()), Record::ForgetArrivals(5)]).unwrap();
        drop(journal);

        let (_, stored) = Journal::open(state.path(), &tokyo()).unwrap();

        assert_eq!(stored.counters.last_job, 2);
        assert_eq!(stored.arrivals.into_keys().collect::<Vec<_>>(), [6]);
    }

    #[test]
    fn a_store_from_a_newer_build_or_another_region_is_refused_untouched() {
        let state = tempfile::tempdir().unwrap();
        for (format, complaint) in
            [(r#"{"version":2,"region":"tokyo"}"#, "not 2"), (r#"{"version":1,"region":"oslo"}"#, "oslo")]
        {
            fs::write(state.path().join("format.json"), format).unwrap();

            let error = Journal::open(state.path(), &tokyo()).err().unwrap().to_string();

            assert!(error.contains(complaint), "{error}");
            assert!(!state.path().join("records").exists());
        }
    }
}
