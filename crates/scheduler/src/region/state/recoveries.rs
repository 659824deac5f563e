//! The jobs whose checkpoints are being copied here from another region's store, so that they can resume.

use std::collections::BTreeSet;

use sunward_domain::JobId;

#[derive(Default)]
pub struct CheckpointCopies {
    under_way: BTreeSet<JobId>,
}

impl CheckpointCopies {
    pub fn is_under_way(&self, id: &JobId) -> bool {
        self.under_way.contains(id)
    }

    pub fn begin(&mut self, id: &JobId) {
        self.under_way.insert(id.clone());
    }

    /// Returns false if no copy was under way.
    pub fn end(&mut self, id: &JobId) -> bool {
        self.under_way.remove(id)
    }
}
