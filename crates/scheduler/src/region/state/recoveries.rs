//! The jobs whose checkpoints are being copied here from another region's store, so that they can resume.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::JobId;

#[derive(Default)]
pub struct CheckpointCopies {
    under_way: BTreeSet<JobId>,
    /// Why the copy of each job's newest checkpoint failed, while an older one is tried.
    failures: BTreeMap<JobId, String>,
}

impl CheckpointCopies {
    pub fn is_under_way(&self, id: &JobId) -> bool {
        self.under_way.contains(id)
    }

    pub fn begin(&mut self, id: &JobId) {
        self.under_way.insert(id.clone());
    }

    /// Records that the job's copy has ended. Returns false if no copy was under way.
    pub fn end(&mut self, id: &JobId) -> bool {
        self.under_way.remove(id)
    }

    /// Records why a copy failed. The first failure is kept, since it was of the newest checkpoint.
    pub fn add_failure(&mut self, id: &JobId, message: String) {
        self.failures.entry(id.clone()).or_insert(message);
    }

    pub fn take_failure(&mut self, id: &JobId) -> Option<String> {
        self.failures.remove(id)
    }
}
