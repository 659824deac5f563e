//! The index from a submit's idempotency key to its job.

use std::collections::BTreeSet;

use sunward_domain::Owner;

use crate::region::interface::JobRecord;

/// Pairs of a key's hash and the number in its job's id. Only the job's record has the key itself, to save
/// memory.
#[derive(Default)]
pub struct KeyIndex(BTreeSet<(u64, u64)>);

/// The FNV-1a hash of an owner's key. It is stored, so it must never change.
pub fn hash(Owner { team, user }: &Owner, key: &str) -> u64 {
    let bytes = [team.as_str(), " ", user.as_str(), " ", key].into_iter().flat_map(str::bytes);
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The job's pair, if it was submitted with a key.
pub fn entry(JobRecord { job, key, .. }: &JobRecord) -> Option<(u64, u64)> {
    Some((hash(&job.owner, key.as_ref()?), job.id.serial))
}

impl KeyIndex {
    pub fn add(&mut self, record: &JobRecord) {
        self.0.extend(entry(record));
    }

    pub fn remove(&mut self, record: &JobRecord) {
        if let Some(entry) = entry(record) {
            self.0.remove(&entry);
        }
    }

    pub fn serials(&self, hash: u64) -> impl Iterator<Item = u64> {
        self.0.range((hash, 0)..=(hash, u64::MAX)).map(|(_, serial)| *serial)
    }
}
