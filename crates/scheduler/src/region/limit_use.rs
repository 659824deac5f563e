//! The most of its time limit that a job is taken to need, when its deadline is planned for.
//!
//! People pad their limits. Where none of the last thousands of jobs came near the end of its limit,
//! the next is unlikely to. One that does ends that belief at once.

use sunward_domain::{Duration, Job};

use super::demand::run_time;

/// Of this many like jobs, a new one is the longest for its limit about one time in as many.
const ENOUGH_JOBS: u32 = 5000;

#[derive(Default)]
pub(super) struct LimitUse {
    /// The largest share in the batch of jobs being counted, and in the whole batch before.
    counting: f64,
    counted: u32,
    last_batch: Option<f64>,
}

impl LimitUse {
    /// Only a job that ran once says exactly how long its work took.
    pub fn learn(&mut self, job: &Job) {
        if job.progress.attempts_made() == 1
            && job.progress.ending.is_some()
            && let Some(ran) = run_time(job)
        {
            self.add(ran, job.terms.time);
        }
    }

    pub fn add(&mut self, ran: Duration, limit: Duration) {
        (self.counting, self.counted) = (self.counting.max(ran.per(limit)), self.counted + 1);
        if self.counted == ENOUGH_JOBS {
            *self = Self { last_batch: Some(self.counting), ..Self::default() };
        }
    }

    /// In whole thousandths, since each new value has every waiting job ranked again.
    pub fn most(&self) -> f64 {
        self.last_batch.map_or(1.0, |before| (before.max(self.counting).min(1.0) * 1e3).ceil() / 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_trusted_until_enough_jobs_fall_short_and_again_once_one_does_not() {
        let (mut seen, limit) = (LimitUse::default(), Duration::hours(4));
        (1..ENOUGH_JOBS).for_each(|_| seen.add(Duration::hours(2), limit));
        assert_eq!(seen.most(), 1.0);

        seen.add(Duration::hours(3), limit);
        assert_eq!(seen.most(), 0.75);

        seen.add(limit, limit);
        assert_eq!(seen.most(), 1.0);
    }
}
