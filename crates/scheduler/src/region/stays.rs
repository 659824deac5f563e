//! How long jobs stay once they have arrived, which turns forecast arrivals into forecast load.

use serde::{Deserialize, Serialize};
use sunward_domain::Duration;
use sunward_domain::demand::{HORIZON, PastJob, Quantiles, shares_of_hours};

/// How far the errors of different hours' forecasts go together: a busy day is busy all day, but a large
/// job comes in one hour.
const CORRELATION: f32 = 0.25;

/// Jobs count as having done this many GPU-hours at their whole limit, so that a few trials teach nothing.
const BENEFIT_OF_DOUBT: f64 = 8.0;

/// A sum of many hours' arrivals. Its quantiles are not the sums of theirs.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    mean: f32,
    spreads: f32,
    squared_spreads: f32,
}

impl Load {
    pub fn quantiles(self) -> Quantiles {
        let spread = (CORRELATION * self.spreads.powi(2) + (1.0 - CORRELATION) * self.squared_spreads).sqrt();
        Quantiles { p10: (self.mean - spread).max(0.0), p50: self.mean, p90: self.mean + spread }
    }
}

/// How long finished jobs ran, weighted by their GPUs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DurationProfile {
    gpus: f64,
    /// GPU-hours spent in the first hour after starting, the second, and so on.
    gpu_hours_by_age: Vec<f64>,
    gpu_hours_used: f64,
    /// The same, each times the share of its limit that its job used.
    gpu_hours_by_share: f64,
}

impl DurationProfile {
    pub(super) fn add(&mut self, job: &PastJob, hour: Duration) {
        let (gpus, hours) = (job.gpus.as_f64(), job.ran.per(hour));
        self.gpu_hours_by_age.resize(HORIZON, 0.0);
        for (total, share) in self.gpu_hours_by_age.iter_mut().zip(shares_of_hours(hours as f32)) {
            *total += gpus * f64::from(share);
        }
        self.gpus += gpus;
        self.gpu_hours_used += gpus * hours;
        self.gpu_hours_by_share += gpus * hours * job.ran.per(job.limit).min(1.0);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.gpus == 0.0
    }

    /// The share of an hour's arrivals that is still running at each age. With nothing learned, one hour.
    fn survival(&self) -> Vec<f32> {
        if self.is_empty() {
            return vec![1.0];
        }
        self.gpu_hours_by_age.iter().map(|gpu_hours| (gpu_hours / self.gpus) as f32).collect()
    }

    /// Adds to each hour of `load` the GPUs that `arrivals` will hold then.
    pub(super) fn add_load(&self, arrivals: &[Quantiles], load: &mut [Load]) {
        let survival = self.survival();
        for (arrival_hour, gpus) in arrivals.iter().enumerate().take(load.len()) {
            let (mean, spread) = (gpus.expect(|gpus| gpus), (gpus.p90 - gpus.p10) / 2.0);
            for (load, share) in load[arrival_hour..].iter_mut().zip(&survival) {
                load.mean += mean * share;
                load.spreads += spread * share;
                load.squared_spreads += (spread * share).powi(2);
            }
        }
    }

    /// The share of their time limits that jobs have used, weighted by their work.
    pub(super) fn usual_share_of_limit(&self) -> f64 {
        (self.gpu_hours_by_share + BENEFIT_OF_DOUBT) / (self.gpu_hours_used + BENEFIT_OF_DOUBT)
    }
}
