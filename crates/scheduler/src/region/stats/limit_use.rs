//! An upper bound on the fraction of its time limit that a job needs, used in planning for deadlines.
//!
//! People pad their limits. If none of the last few thousand jobs came near its limit, the next is unlikely
//! to. One job that does come near raises the bound immediately.

use sunward_domain::Duration;

/// The number of jobs in a batch. The bound covers the last full batch and the current one.
const BATCH_SIZE: u32 = 5000;
/// The number of jobs from which the bound is used. A new job exceeds the maximum of N similar jobs with a
/// probability of about 1/N.
const MIN_JOBS: u32 = 2000;

#[derive(Default)]
pub struct LimitUse {
    /// The largest fraction in the current batch.
    current_max: f64,
    current_count: u32,
    /// The largest fraction in the last complete batch.
    previous_max: Option<f64>,
}

impl LimitUse {
    pub fn add(&mut self, ran: Duration, limit: Duration) {
        self.current_max = self.current_max.max(ran.per(limit));
        self.current_count += 1;
        if self.current_count == BATCH_SIZE {
            *self = Self { previous_max: Some(self.current_max), ..Self::default() };
        }
    }

    /// The bound, from 0 to 1. It is rounded up to a thousandth, since each new value reorders the waiting
    /// jobs.
    pub fn bound(&self) -> f64 {
        if self.previous_max.is_none() && self.current_count < MIN_JOBS {
            return 1.0;
        }
        (self.previous_max.unwrap_or(0.0).max(self.current_max).min(1.0) * 1e3).ceil() / 1e3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_trusted_until_enough_jobs_fall_short_and_again_once_one_does_not() {
        let mut seen = LimitUse::default();
        let limit = Duration::hours(4);
        (1..MIN_JOBS).for_each(|_| seen.add(Duration::hours(2), limit));
        assert_eq!(seen.bound(), 1.0);

        seen.add(Duration::hours(3), limit);
        assert_eq!(seen.bound(), 0.75);

        seen.add(limit, limit);
        assert_eq!(seen.bound(), 1.0);
    }
}
