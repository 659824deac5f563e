//! What the ranks of each live attempt have reported. It is in memory only, since the nodes repeat it after a
//! restart.

mod gang;
mod live;
mod rounds;

use std::collections::BTreeMap;

use sunward_domain::JobId;

pub use self::gang::save_on_trial;
pub use self::live::LiveAttempt;

#[derive(Default)]
pub struct Attempts(BTreeMap<JobId, LiveAttempt>);

impl Attempts {
    pub fn get_mut(&mut self, id: &JobId) -> Option<&mut LiveAttempt> {
        self.0.get_mut(id)
    }

    pub fn get(&self, id: &JobId) -> Option<&LiveAttempt> {
        self.0.get(id)
    }

    /// The entry of a job that has a live attempt. A new one is empty.
    pub fn entry(&mut self, id: &JobId) -> &mut LiveAttempt {
        self.0.entry(id.clone()).or_default()
    }

    pub fn take(&mut self, id: &JobId) -> LiveAttempt {
        self.0.remove(id).unwrap_or_default()
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = &JobId> {
        self.0.keys()
    }
}
