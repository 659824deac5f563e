//! The distribution of jobs' run times, which turns a forecast of arrivals into a forecast of load.

use serde::{Deserialize, Serialize};
use sunward_domain::Duration;
use sunward_domain::demand::{HORIZON, PastJob, Quantiles, shares_of_hours};

use super::hourly::HourlyLoad;

/// The assumed correlation between the forecast errors of different hours. A busy day is busy in every hour,
/// but a large job arrives in only one.
const CORRELATION: f32 = 0.25;
/// The weight, in GPU-hours, of the prior that jobs use their whole time limit. It keeps a few short trial
/// jobs from changing the estimate much.
const PRIOR_GPU_HOURS: f64 = 8.0;

/// The GPUs that will be in use in one hour, as a sum over the hours in which their jobs arrive. The
/// quantiles of a sum are not the sums of the quantiles, so it keeps the mean and the spreads apart.
#[derive(Clone, Copy, Default)]
pub struct Load {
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
    /// The GPU-hours that jobs spent in their first hour, their second hour, and so on.
    gpu_hours_by_age: Vec<f64>,
    gpu_hours_used: f64,
    /// The sum over jobs of GPU-hours × the fraction of its time limit that the job used.
    gpu_hours_by_share: f64,
    /// `gpu_hours_by_age` as it would be if each job had waited until its last start, with ages counted from its
    /// submission.
    #[serde(default)]
    latest_gpu_hours_by_age: Vec<f64>,
    /// The GPUs of the jobs that are counted in `latest_gpu_hours_by_age`.
    #[serde(default)]
    latest_gpus: f64,
}

impl DurationProfile {
    /// Counts a job that could have waited for `slack`, or with `None` for ever.
    pub(crate) fn add(&mut self, job: &PastJob, slack: Option<Duration>, hour: Duration) {
        let gpus = job.gpus.as_f64();
        let hours = job.ran.per(hour);
        self.gpu_hours_by_age.resize(HORIZON, 0.0);
        for (total, share) in self.gpu_hours_by_age.iter_mut().zip(shares_of_hours(hours as f32)) {
            *total += gpus * f64::from(share);
        }
        let mut latest = HourlyLoad::default();
        latest.add(gpus, slack.map_or(f64::INFINITY, |slack| slack.per(hour)), hours);
        self.latest_gpu_hours_by_age.resize(HORIZON, 0.0);
        self.latest_gpu_hours_by_age.iter_mut().zip(latest.hours()).for_each(|(total, gpus)| *total += gpus);
        self.latest_gpus += gpus;
        self.gpus += gpus;
        self.gpu_hours_used += gpus * hours;
        self.gpu_hours_by_share += gpus * hours * job.ran.per(job.limit).min(1.0);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.gpus == 0.0
    }

    /// The fraction of an hour's arrivals that still runs at each age in hours. With no data, jobs run for an
    /// hour.
    fn survival(&self) -> Vec<f32> {
        if self.is_empty() {
            return vec![1.0];
        }
        self.gpu_hours_by_age.iter().map(|gpu_hours| (gpu_hours / self.gpus) as f32).collect()
    }

    /// The GPUs in use in each hour, if `arrivals` GPUs arrive evenly during each hour and start at once.
    pub(crate) fn earliest_load(&self, arrivals: &[f32]) -> Vec<f32> {
        convolve(arrivals, &self.survival())
    }

    /// Like [`Self::earliest_load`], if each job waits until its last start. With no data, no job can wait.
    pub(crate) fn latest_load(&self, arrivals: &[f32]) -> Vec<f32> {
        if self.latest_gpus == 0.0 {
            return self.earliest_load(arrivals);
        }
        let by_age =
            self.latest_gpu_hours_by_age.iter().map(|gpu_hours| (gpu_hours / self.latest_gpus) as f32);
        convolve(arrivals, &by_age.collect::<Vec<_>>())
    }

    /// Adds to each hour of `load` the GPUs that `arrivals` will hold then.
    pub(crate) fn add_load(&self, arrivals: &[Quantiles], load: &mut [Load]) {
        let survival = self.survival();
        for (arrival_hour, gpus) in arrivals.iter().enumerate().take(load.len()) {
            let mean = gpus.expect(|gpus| gpus);
            let spread = (gpus.p90 - gpus.p10) / 2.0;
            for (load, share) in load[arrival_hour..].iter_mut().zip(&survival) {
                load.mean += mean * share;
                load.spreads += spread * share;
                load.squared_spreads += (spread * share).powi(2);
            }
        }
    }

    /// The mean fraction of its time limit that a job uses, weighted by GPU-hours.
    pub(crate) fn usual_share_of_limit(&self) -> f64 {
        (self.gpu_hours_by_share + PRIOR_GPU_HOURS) / (self.gpu_hours_used + PRIOR_GPU_HOURS)
    }
}

/// The load in each hour of the horizon, if the fraction `by_age[n]` of each hour's arrivals runs `n` hours
/// later. Jobs arrive half way through their hour on average, so half of each share falls in the next hour.
fn convolve(arrivals: &[f32], by_age: &[f32]) -> Vec<f32> {
    let mut load = vec![0.0; HORIZON];
    for (hour, gpus) in arrivals.iter().enumerate().take(HORIZON) {
        for from in [hour, hour + 1] {
            load[from..].iter_mut().zip(by_age).for_each(|(load, share)| *load += 0.5 * gpus * share);
        }
    }
    load
}
