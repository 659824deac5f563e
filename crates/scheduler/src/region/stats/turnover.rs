//! How often attempts end by themselves and free GPUs. Where this is often, a stay-home job such as a
//! notebook waits rather than preempts.

use std::collections::VecDeque;

use sunward_domain::{Duration, Timestamp};

/// For each number of GPUs on one node, the latest times at which at least that many came free, newest first.
#[derive(Default)]
pub struct Turnover(Vec<VecDeque<Timestamp>>);

impl Turnover {
    /// The number of times that are kept for each number of GPUs.
    pub const SAMPLES: usize = 8;

    pub fn count(&mut self, now: Timestamp, gpus: usize) {
        self.0.resize_with(self.0.len().max(gpus + 1), VecDeque::new);
        for times in &mut self.0[..=gpus] {
            times.push_front(now);
            times.truncate(Self::SAMPLES);
        }
    }

    /// The time before `now` in which `gpus` GPUs came free [`Self::SAMPLES`] times. `None` if they have not
    /// yet.
    pub fn span(&self, now: Timestamp, gpus: usize) -> Option<Duration> {
        Some((now - *self.0.get(gpus)?.get(Self::SAMPLES - 1)?).at_least_zero())
    }
}
