//! The time axis that terminal charts and SVG charts share.

use chrono::DateTime;
use sunward_domain::demand::Tz;
use sunward_domain::{Duration, Timestamp};

/// A time axis with steps of equal length.
#[derive(Clone, Copy)]
pub struct Axis {
    pub start: Timestamp,
    pub step: Duration,
    pub zone: Tz,
}

impl Axis {
    pub fn local(&self, step: usize) -> DateTime<Tz> {
        (self.start + self.step * step as f64).utc().with_timezone(&self.zone)
    }

    /// Returns the indexes, among the first `steps`, at which a new `period` begins in local time.
    /// Periods are compared by number, because a day may have no 00:00 when the clocks change.
    pub fn beginnings(self, period: Duration, steps: usize) -> impl Iterator<Item = usize> {
        let number = move |time: DateTime<Tz>| {
            time.naive_local().and_utc().timestamp_millis().div_euclid(period.millis())
        };
        let before = move |step: usize| Self { start: self.start - self.step, ..self }.local(step);
        (0..steps).filter(move |step| number(self.local(*step)) != number(before(*step)))
    }
}
