//! The index from a submit's idempotency key to its job.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use sunward_domain::Owner;

use crate::region::interface::JobRecord;

/// Pairs of a key's hash and the number in its job's id. Only the job's record has the key itself, to save
/// memory.
#[derive(Default)]
pub struct KeyIndex {
    entries: BTreeSet<(u64, u64)>,
    hasher: RandomState,
}

impl KeyIndex {
    fn hash(&self, owner: &Owner, key: &str) -> u64 {
        self.hasher.hash_one((&owner.team, &owner.user, key))
    }

    fn entry(&self, JobRecord { job, key, .. }: &JobRecord) -> Option<(u64, u64)> {
        Some((self.hash(&job.owner, key.as_ref()?), job.id.serial))
    }

    pub fn add(&mut self, record: &JobRecord) {
        self.entries.extend(self.entry(record));
    }

    pub fn remove(&mut self, record: &JobRecord) {
        if let Some(entry) = self.entry(record) {
            self.entries.remove(&entry);
        }
    }

    /// The numbers in the ids of the jobs whose owner and key have the same hash as these.
    pub fn serials(&self, owner: &Owner, key: &str) -> impl Iterator<Item = u64> {
        let hash = self.hash(owner, key);
        self.entries.range((hash, 0)..=(hash, u64::MAX)).map(|(_, serial)| *serial)
    }
}
