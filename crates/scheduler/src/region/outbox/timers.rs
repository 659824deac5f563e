//! One timer for each job that must be reconciled again at a known time.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{JobId, Timestamp};

#[derive(Default)]
pub struct Timers {
    by_job: BTreeMap<JobId, Timestamp>,
    by_time: BTreeSet<(Timestamp, JobId)>,
}

impl Timers {
    /// Sets the job's timer, unless it is already set for an earlier time.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn a_job_keeps_its_earliest_timer_and_fires_once() {
        let mut timers = Timers::default();
        for time in ["2h", "1h", "3h"] {
            timers.set(&job_id(1), at(time));
        }

        assert_eq!(timers.take_due(at("59m")), []);
        assert_eq!(timers.take_due(at("1h")), [job_id(1)]);
        assert_eq!(timers.next(), None);
    }
}
