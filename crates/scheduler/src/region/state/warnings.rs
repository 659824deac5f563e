//! The deadlines about which a team has been warned. They are in memory only, so a restart repeats a warning.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{JobId, Timestamp};

/// The deadlines that were warned about, for each job. The tasks of an array share the array's entry.
#[derive(Default)]
pub struct DeadlineWarnings(BTreeMap<JobId, BTreeSet<Timestamp>>);

impl DeadlineWarnings {
    pub fn contains(&self, id: &JobId, deadline: Timestamp) -> bool {
        self.0.get(&id.with_task(None)).is_some_and(|deadlines| deadlines.contains(&deadline))
    }

    pub fn insert(&mut self, id: &JobId, deadline: Timestamp) {
        self.0.entry(id.with_task(None)).or_default().insert(deadline);
    }

    pub fn forget(&mut self, id: &JobId) {
        self.0.remove(id);
    }
}
