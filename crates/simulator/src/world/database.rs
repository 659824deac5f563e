//! A region's state database.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::Excluded;
use std::rc::Rc;

use sunward_domain::{Job, JobId, RegionName, Timestamp};
use sunward_scheduler::region::{FinishedJobs, FirstStart, JobRange, JobRecord, Order, Record, Stored};

#[derive(Default)]
pub(super) struct Database {
    pub stored: Stored,
    /// The running region reads these too.
    finished: Rc<RefCell<Finished>>,
    /// The second copy of an earlier region, which this one would get if it asked for it.
    earlier: Option<Box<Backup>>,
}

#[derive(Clone, Default)]
struct Finished {
    jobs: BTreeMap<JobId, Box<JobRecord>>,
    keys: BTreeSet<(u64, u64)>,
}

impl Clone for Database {
    fn clone(&self) -> Self {
        let finished = Rc::new(RefCell::clone(&self.finished));
        Self { stored: self.stored.clone(), finished, earlier: self.earlier.clone() }
    }
}

/// A copy of a region's state database.
#[derive(Clone)]
pub struct Backup {
    pub(super) region: RegionName,
    pub(super) database: Database,
    /// The time of the backup, by the region's clock.
    pub(super) taken_at: Timestamp,
}

impl Database {
    pub fn in_place_of(earlier: Backup) -> Self {
        Self { earlier: Some(earlier.into()), ..Self::default() }
    }

    /// # Panics
    /// If the region believes that there was an earlier one, and there was none.
    pub fn restore_if_mistaken(&mut self, region: &RegionName, now: Timestamp) {
        if self.stored.counters.first_start == FirstStart::Mistaken {
            let Backup { database, taken_at, .. } =
                *self.earlier.take().expect("there was an earlier region");
            let mistaken = std::mem::replace(self, database).stored;
            self.stored.bump_incarnation(region, taken_at, now);
            self.stored.add_jobs_of(region, mistaken, now);
        }
    }

    pub fn apply(&mut self, record: Record) {
        let finished = &mut *self.finished.borrow_mut();
        match record {
            Record::Finished(record) => _ = finished.jobs.insert(record.job.id.clone(), record),
            Record::ForgetFinished(id) => _ = finished.jobs.remove(&id),
            Record::JobKey(hash, serial) => _ = finished.keys.insert((hash, serial)),
            Record::ForgetJobKey(hash, serial) => _ = finished.keys.remove(&(hash, serial)),
            other => self.stored.apply(other),
        }
    }

    pub fn job(&self, id: &JobId) -> Option<Job> {
        let finished = self.finished.borrow();
        self.stored.jobs.get(id).or(finished.jobs.get(id)).map(|record| record.job.clone())
    }

    /// What is stored, with the finished jobs among the others.
    pub fn with_finished_jobs(&self) -> Stored {
        let mut all = self.stored.clone();
        all.jobs.extend(self.finished.borrow().jobs.clone());
        all
    }

    pub fn reader(&self, most_in_memory: usize) -> Box<dyn FinishedJobs> {
        Box::new(Reader { finished: self.finished.clone(), most_in_memory })
    }
}

struct Reader {
    finished: Rc<RefCell<Finished>>,
    most_in_memory: usize,
}

impl FinishedJobs for Reader {
    fn jobs(&self, mut ids: JobRange, order: Order) -> Box<dyn Iterator<Item = Box<JobRecord>> + '_> {
        Box::new(std::iter::from_fn(move || {
            let next = order.of(self.finished.borrow().jobs.range(ids.clone())).next()?.1.clone();
            *if order == Order::Ascending { &mut ids.0 } else { &mut ids.1 } = Excluded(next.job.id.clone());
            Some(next)
        }))
    }

    fn serials_with_key(&self, hash: u64) -> Vec<u64> {
        self.finished.borrow().keys.range((hash, 0)..=(hash, u64::MAX)).map(|(_, serial)| *serial).collect()
    }

    fn most_in_memory(&self) -> usize {
        self.most_in_memory
    }
}
