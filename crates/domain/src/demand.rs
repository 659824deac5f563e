//! The plain numbers that pass between a region and its forecaster.

pub use chrono_tz::Tz;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Class, Duration, Gpus, Timestamp};

/// How many hours ahead forecasts and plans reach.
pub const HORIZON: usize = 72;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quantiles {
    pub p10: f32,
    pub p50: f32,
    pub p90: f32,
}

impl Quantiles {
    pub fn certain(value: f32) -> Self {
        Self { p10: value, p50: value, p90: value }
    }

    /// The expected value of `f`, by Swanson's three-point rule.
    pub fn expect(self, f: impl Fn(f32) -> f32) -> f32 {
        0.3 * f(self.p10) + 0.4 * f(self.p50) + 0.3 * f(self.p90)
    }
}

/// Demand is forecast in two parts, because they keep different hours and stay for different times.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ByUrgency<T> {
    /// Classes that stay at home.
    pub urgent: T,
    pub flexible: T,
}

impl<T> ByUrgency<T> {
    pub fn part_mut(&mut self, is_urgent: bool) -> &mut T {
        if is_urgent { &mut self.urgent } else { &mut self.flexible }
    }

    pub fn map<U>(&self, mut f: impl FnMut(&T) -> U) -> ByUrgency<U> {
        ByUrgency { urgent: f(&self.urgent), flexible: f(&self.flexible) }
    }
}

/// Asks for `HORIZON` hours of arrivals, from the hour after the history ends.
#[derive(Debug, Clone, PartialEq)]
pub struct ForecastRequest {
    /// The number, on the region's `DemandClock`, of the first hour to forecast.
    pub hour: i64,
    /// The calendar time at which that hour begins.
    pub begins_at: Timestamp,
    pub timezone: Tz,
    /// GPUs asked for by the jobs that arrived in each whole hour so far, oldest first.
    pub history: ByUrgency<Vec<f32>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Forecast {
    pub hour: i64,
    pub arrivals: ByUrgency<Vec<Quantiles>>,
}

/// A job from before the region kept its own record.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PastJob {
    pub submitted_at: Timestamp,
    pub class: Class,
    pub gpus: Gpus,
    pub ran: Duration,
    pub limit: Duration,
}

/// Numbers the hours of demand. They are real hours unless a demonstration runs the day fast.
#[derive(Debug, Clone, Copy)]
pub struct DemandClock {
    pub hour: Duration,
}

impl DemandClock {
    pub fn hour_at(self, time: Timestamp) -> i64 {
        time.millis().div_euclid(self.hour.millis())
    }

    pub fn start_of(self, hour: i64) -> Timestamp {
        Timestamp::from_millis(hour * self.hour.millis())
    }

    /// The time that the wall clocks of a region show at `time`.
    pub fn calendar(self, time: Timestamp) -> Timestamp {
        if self.hour == Duration::hours(1) {
            return time;
        }
        // A fast clock circles through eight weeks from this Monday, in which no zone of note changes its offset.
        const JANUARY_2024: Timestamp = Timestamp::from_millis(1_704_067_200_000);
        let into_cycle = time.millis().rem_euclid(8 * 168 * self.hour.millis());
        JANUARY_2024 + Duration::hours(1) * Duration::from_millis(into_cycle).per(self.hour)
    }
}
