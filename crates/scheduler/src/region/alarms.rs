//! When each job must be looked at again, though nothing is heard of it.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{JobId, Timestamp};

#[derive(Default)]
pub(super) struct Alarms {
    by_job: BTreeMap<JobId, Timestamp>,
    by_time: BTreeSet<(Timestamp, JobId)>,
}

impl Alarms {
    /// A job has one alarm: the earliest asked for since it was last cleared.
    pub fn set(&mut self, job: &JobId, time: Timestamp) {
        if self.by_job.get(job).is_none_or(|earlier| time < *earlier) {
            self.clear(job);
            self.by_job.insert(job.clone(), time);
            self.by_time.insert((time, job.clone()));
        }
    }

    pub fn clear(&mut self, job: &JobId) {
        if let Some((job, time)) = self.by_job.remove_entry(job) {
            self.by_time.remove(&(time, job));
        }
    }

    pub fn next(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub fn take_due(&mut self, now: Timestamp) -> Vec<JobId> {
        let due: Vec<_> =
            self.by_time.iter().take_while(|(time, _)| *time <= now).map(|(_, job)| job.clone()).collect();
        due.iter().for_each(|job| self.clear(job));
        due
    }
}
