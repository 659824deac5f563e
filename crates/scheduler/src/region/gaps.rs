//! How often jobs end and leave room, which says whether an urgent job had better wait than preempt.

use std::collections::VecDeque;

use sunward_domain::{Duration, Job, Needs, Timestamp};

use super::Region;
use super::bids::WAIT_MARGIN;

const GAPS_KEPT: usize = 8;
/// The most of its `max_wait` that a job spends on this.
const PATIENCE: f64 = 0.5;
/// It is not worth it where the gaps come this many times further apart than the job could wait.
const TOO_RARE: f64 = 4.0;

/// For each number of a node's devices, when at least as many last came free. Newest first.
#[derive(Default)]
pub(super) struct Gaps(Vec<VecDeque<Timestamp>>);

impl Gaps {
    pub fn count(&mut self, now: Timestamp, devices: usize) {
        self.0.resize_with(self.0.len().max(devices + 1), VecDeque::new);
        for times in &mut self.0[..=devices] {
            times.push_front(now);
            times.truncate(GAPS_KEPT);
        }
    }

    /// How long the last ones took to come, as of `now`.
    fn span(&self, now: Timestamp, devices: usize) -> Option<Duration> {
        Some((now - *self.0.get(devices)?.get(GAPS_KEPT - 1)?).at_least_zero())
    }
}

impl Region {
    /// Until then the job is first in line and preempts nothing. It keeps time enough to preempt or rent.
    pub(super) fn waits_for_a_gap_until(&self, job: &Job, needs: &Needs) -> Option<Timestamp> {
        let may_wait = needs.stays_home && needs.shape.nodes == 1 && job.terms.deadline.is_none();
        let max_wait = self
            .policy
            .class(job.spec.class)
            .max_wait
            .filter(|_| may_wait && self.policy.queue.gaps_first)?;
        let to_make_room = self.policy.jobs.save.max(self.longest_boot(needs));
        let most = (max_wait * PATIENCE).min(max_wait * (1.0 - WAIT_MARGIN) - to_make_room);
        let since = job.progress.waiting_since();
        let span = self.gaps.span(since, needs.shape.gpus.devices())?;
        (span < most * TOO_RARE * GAPS_KEPT as f64).then(|| since + most.min(span))
    }
}
