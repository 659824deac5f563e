//! What the network is told about one hour that it must forecast.

use chrono::{Datelike, Timelike};
use sunward_domain::Duration;
use sunward_domain::demand::{ForecastRequest, HORIZON};

const LEVELS: usize = 4;
pub(crate) const FEATURES: usize = 24 + 7 + LEVELS;

/// A history divided by its mean, so that one network suits regions of any size.
pub(crate) struct Series {
    pub values: Vec<f32>,
    pub scale: f32,
    /// `sums[i]` is the sum of the first `i` values.
    sums: Vec<f32>,
    /// Local hour and weekday of each value, and of the hours to forecast.
    calendar: Vec<(usize, usize)>,
}

impl Series {
    /// `None` if nothing has ever arrived.
    pub fn new(history: &[f32], request: &ForecastRequest) -> Option<Self> {
        let scale = Some(history.iter().sum::<f32>() / history.len() as f32).filter(|mean| *mean > 0.0)?;
        let values: Vec<_> = history.iter().map(|gpus| gpus / scale).collect();
        let running_sums = values.iter().scan(0.0, |sum, value| {
            *sum += value;
            Some(*sum)
        });
        let calendar = (-(history.len() as i64)..HORIZON as i64).map(|hour| {
            let local = (request.begins_at + Duration::hours(hour)).utc().with_timezone(&request.timezone);
            (local.hour() as usize, local.weekday().num_days_from_monday() as usize)
        });
        Some(Self {
            sums: [0.0].into_iter().chain(running_sums).collect(),
            values,
            scale,
            calendar: calendar.collect(),
        })
    }

    /// The features of hour `origin + ahead`, from values before `origin` alone.
    pub fn features(&self, origin: usize, ahead: usize) -> [f32; FEATURES] {
        let mut features = [0.0; FEATURES];
        let (hour, weekday) = self.calendar[origin + ahead];
        features[hour] = 1.0;
        features[24 + weekday] = 1.0;
        let nearness = (-(ahead as f32) / 4.0).exp();
        let levels = [
            self.mean_before(origin, 3) * nearness,
            nearness,
            self.mean_before(origin, 24),
            self.mean_before(origin, 168),
        ];
        // A burst can be a hundred times the mean, and must not swamp the rest.
        features[FEATURES - LEVELS..].copy_from_slice(&levels.map(f32::ln_1p));
        features
    }

    fn mean_before(&self, origin: usize, hours: usize) -> f32 {
        let from = origin.saturating_sub(hours);
        (self.sums[origin] - self.sums[from]).max(0.0) / (origin - from).max(1) as f32
    }
}
