//! The carbon intensity of the region's grid, refreshed each quarter of an hour.

use sunward_domain::carbon::Intensity;
use sunward_domain::{Daily, Timestamp};

use crate::region::env::Env;

/// The refreshes in an hour. In every time zone, local hours begin on a quarter of a UTC hour.
const REFRESHES_PER_HOUR: i64 = 4;

pub struct Carbon {
    series: Intensity,
    /// Grams of CO₂ per kWh now.
    current: Option<f64>,
    /// Grams of CO₂ per kWh for each of the next 24 hours.
    coming_day: Option<Daily>,
    next_refresh: Timestamp,
}

impl Carbon {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { series: Intensity::default(), current: None, coming_day: None, next_refresh: now }
    }

    pub fn set_series(&mut self, now: Timestamp, series: Intensity) {
        self.series = series;
        self.next_refresh = now;
    }

    pub fn grams_per_kwh(&self) -> Option<f64> {
        self.current
    }

    pub fn coming_day(&self) -> Option<&Daily> {
        self.coming_day.as_ref()
    }

    pub fn next_refresh(&self) -> Timestamp {
        self.next_refresh
    }

    /// Reads the series again if a new quarter of an hour has begun, and returns whether it did.
    pub fn refresh_if_due(&mut self, env: &Env) -> bool {
        if env.now < self.next_refresh {
            return false;
        }
        let quarter = env.clock.hour.millis() / REFRESHES_PER_HOUR;
        self.next_refresh = Timestamp::from_millis((env.now.millis() / quarter + 1) * quarter);
        self.coming_day = self.series.coming_day(env.clock.calendar(env.now));
        self.current = self.series.at(env.clock.calendar(env.now));
        true
    }
}
