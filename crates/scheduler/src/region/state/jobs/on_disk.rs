//! The finished jobs that have been moved to disk, and the accounting that decides when more follow.
//!
//! An array moves together with its tasks. A job that is needed again is *loaded*: it is back in memory until
//! the end of the input, or until a change to it has been stored.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;
use std::ops::Bound::Included;

use sunward_domain::{Job, JobId};

use super::keys;
use crate::region::interface::{FinishedJobs, JobRange, JobRecord, Order, Record};

/// The most jobs that are moved at once, unless one array has more.
const JOBS_PER_MOVE: usize = 250;

/// All that can change in a finished job. Whole records cannot be compared, because JSON rounds their prices.
type Version = (u64, bool, bool);

fn version(JobRecord { job: Job { progress, .. }, .. }: &JobRecord) -> Version {
    (progress.revision, progress.is_purged, progress.are_results_home)
}

pub struct OnDisk {
    reader: Box<dyn FinishedJobs>,
    /// The finished jobs that are only in memory, each with the number of its records.
    movable: BTreeMap<JobId, usize>,
    movable_records: usize,
    /// The jobs in memory that belong on disk, whether they have been read back or are on their way there.
    loaded: BTreeSet<JobId>,
    /// The last job that was written or deleted, with its new version, until the reader has that change.
    awaited: Option<(JobId, Option<Version>)>,
}

impl OnDisk {
    pub fn new(reader: Box<dyn FinishedJobs>) -> Self {
        Self { reader, movable: BTreeMap::new(), movable_records: 0, loaded: BTreeSet::new(), awaited: None }
    }

    pub fn read(&self, ids: JobRange, order: Order) -> impl Iterator<Item = Box<JobRecord>> {
        self.reader.jobs(ids, order)
    }

    pub fn get(&self, id: &JobId) -> Option<Box<JobRecord>> {
        self.read((Included(id.clone()), Included(id.clone())), Order::Ascending).next()
    }

    pub fn serials_with_key(&self, hash: u64) -> Vec<u64> {
        self.reader.serials_with_key(hash)
    }

    pub fn is_loaded(&self, id: &JobId) -> bool {
        self.loaded.contains(id)
    }

    pub fn mark_loaded(&mut self, id: JobId) {
        self.loaded.insert(id);
    }

    pub fn is_movable(&self, id: &JobId) -> bool {
        self.movable.contains_key(id)
    }

    pub fn add_movable(&mut self, id: JobId, records: usize) {
        self.remove_movable(&id);
        self.movable.insert(id, records);
        self.movable_records += records;
    }

    pub fn remove_movable(&mut self, id: &JobId) {
        self.movable_records -= self.movable.remove(id).unwrap_or(0);
    }

    /// Takes the oldest jobs, if memory holds too many and the last move is complete.
    pub fn take_due(&mut self) -> Vec<JobId> {
        let (mut due, before) = (Vec::new(), self.movable_records);
        let most = self.reader.most_in_memory();
        if self.awaited.is_none() && before > most {
            while before - self.movable_records < JOBS_PER_MOVE
                && self.movable_records > most / 2
                && let Some((id, records)) = self.movable.pop_first()
            {
                self.movable_records -= records;
                due.push(id);
            }
        }
        due
    }

    /// The records that store a loaded job.
    pub fn write(&mut self, record: &JobRecord) -> impl Iterator<Item = Record> + use<> {
        let key = keys::entry(record).map(|(hash, serial)| Record::JobKey(hash, serial));
        self.awaited = Some((record.job.id.clone(), Some(version(record))));
        [Record::Finished(record.clone().into())].into_iter().chain(key)
    }

    /// The records that delete a loaded job.
    pub fn delete(&mut self, record: &JobRecord) -> impl Iterator<Item = Record> + use<> {
        let key = keys::entry(record).map(|(hash, serial)| Record::ForgetJobKey(hash, serial));
        self.loaded.remove(&record.job.id);
        self.awaited = Some((record.job.id.clone(), None));
        [Record::ForgetFinished(record.job.id.clone())].into_iter().chain(key)
    }

    /// Whether a change has yet to reach the disk. Records are stored in order, so the last one stands for all.
    pub fn is_writing(&self) -> bool {
        self.awaited.is_some()
    }

    /// Takes the loaded jobs, once the disk has every change to them.
    pub fn take_unneeded(&mut self) -> BTreeSet<JobId> {
        if self.awaited.as_ref().is_some_and(|(id, awaited)| self.get(id).as_deref().map(version) != *awaited)
        {
            return BTreeSet::new();
        }
        self.awaited = None;
        std::mem::take(&mut self.loaded)
    }
}

/// Merges the jobs in memory with those on disk, which are both in `order`. Memory has the newer copy of a job.
pub fn merge<'a>(
    mut in_memory: Peekable<impl Iterator<Item = &'a JobRecord>>,
    mut on_disk: Peekable<impl Iterator<Item = Box<JobRecord>>>,
    order: Order,
) -> impl Iterator<Item = Cow<'a, Job>> {
    std::iter::from_fn(move || {
        let next_id = in_memory.peek().map(|record| &record.job.id);
        on_disk.next_if(|record| Some(&record.job.id) == next_id);
        let comes_first = |id: &JobId| next_id.is_none_or(|next| (id < next) == (order == Order::Ascending));
        match on_disk.next_if(|record| comes_first(&record.job.id)) {
            Some(record) => Some(Cow::Owned(record.job)),
            None => in_memory.next().map(|record| Cow::Borrowed(&record.job)),
        }
    })
}
