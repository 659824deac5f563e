//! Finds a job by the key that it was submitted with.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use sunward_domain::{JobId, Owner};

use super::{JobRecord, Region};

/// A hash of each key, with its job's serial. The key itself is in the job's record alone.
#[derive(Default)]
pub(super) struct Keys {
    serials: BTreeSet<(u64, u64)>,
    hasher: RandomState,
}

impl Keys {
    fn hash(&self, owner: &Owner, key: &str) -> u64 {
        self.hasher.hash_one((&owner.team, &owner.user, key))
    }

    fn row(&self, JobRecord { job, key, .. }: &JobRecord) -> Option<(u64, u64)> {
        Some((self.hash(&job.owner, key.as_ref()?), job.id.serial))
    }

    pub fn add(&mut self, record: &JobRecord) {
        self.serials.extend(self.row(record));
    }

    pub fn remove(&mut self, record: &JobRecord) {
        self.row(record).inspect(|row| _ = self.serials.remove(row));
    }
}

impl Region {
    pub(super) fn job_with_key(&self, owner: &Owner, key: &str) -> Option<JobId> {
        let hash = self.keys.hash(owner, key);
        let alike = self.keys.serials.range((hash, 0)..=(hash, u64::MAX));
        alike.map(|(_, serial)| JobId { home: self.name.clone(), serial: *serial, task: None }).find(|id| {
            self.jobs
                .get(id)
                .is_some_and(|record| record.job.owner == *owner && record.key.as_deref() == Some(key))
        })
    }
}
