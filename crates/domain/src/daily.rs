//! Values that follow the hour of the day, such as prices and carbon intensity.

use serde::{Deserialize, Serialize};

use crate::demand::shares_of_hours;

/// A value that repeats every 24 hours. Index 0 of `ByHour` is the current hour.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Daily {
    Flat(f64),
    ByHour(Box<[f64; 24]>),
}

impl Daily {
    pub fn from_fn(f: impl FnMut(usize) -> f64) -> Self {
        let hours: [f64; 24] = std::array::from_fn(f);
        if hours.iter().all(|value| *value == hours[0]) {
            Self::Flat(hours[0])
        } else {
            Self::ByHour(hours.into())
        }
    }

    pub fn now(&self) -> f64 {
        self.mean(0, 1.0)
    }

    pub fn highest(&self) -> f64 {
        match self {
            Self::Flat(value) => *value,
            Self::ByHour(values) => values.iter().copied().fold(0.0, f64::max),
        }
    }

    /// The mean over a period of `hours` that begins `from` hours ahead. The length is clamped to between 1
    /// and 24 hours.
    pub fn mean(&self, from: usize, hours: f64) -> f64 {
        let (values, hours) = match self {
            Self::Flat(value) => return *value,
            Self::ByHour(values) => (values, hours.clamp(1.0, 24.0)),
        };
        let parts = shares_of_hours(hours as f32)
            .zip(from..)
            .map(|(share, hour)| f64::from(share) * values[hour % 24]);
        parts.sum::<f64>() / hours
    }
}
