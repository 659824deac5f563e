//! The hourly carbon intensity of a power grid, and an estimate of it for the coming day.

use std::collections::BTreeMap;

use crate::{Daily, Duration, Timestamp};

/// The number of recent days that the estimate averages over.
const DAYS_AVERAGED: usize = 14;
/// A year of 52 whole weeks, so that going back a year keeps the day of the week.
const YEAR_HOURS: i64 = 52 * 168;

/// A grid's carbon intensity in grams of CO₂ per kilowatt-hour, keyed by hours since 1970.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Intensity(BTreeMap<i64, f64>);

fn hour_of(time: Timestamp) -> i64 {
    time.millis().div_euclid(Duration::hours(1).millis())
}

impl FromIterator<(Timestamp, f64)> for Intensity {
    /// Averages the rows that fall within the same hour.
    fn from_iter<Rows: IntoIterator<Item = (Timestamp, f64)>>(rows: Rows) -> Self {
        let mut hours = BTreeMap::<_, Vec<_>>::new();
        for (time, grams) in rows {
            hours.entry(hour_of(time)).or_default().push(grams);
        }
        Self(hours.into_iter().filter_map(|(hour, grams)| Some((hour, mean(grams.iter())?))).collect())
    }
}

fn mean<'a>(values: impl Iterator<Item = &'a f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then_some(sum / count)
}

impl Intensity {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The hour of the data to use for `time`. If the data ended long before `time`, this is the same season
    /// of an earlier year, provided that the data covers it.
    fn data_hour(&self, time: Timestamp) -> Option<i64> {
        let hour = hour_of(time);
        let first = *self.0.keys().next()?;
        let last = *self.0.keys().next_back()?;
        let years = (hour - last + YEAR_HOURS - 1).div_euclid(YEAR_HOURS);
        let is_stale = hour - last > 24 * DAYS_AVERAGED as i64;
        let same_season = hour - years * YEAR_HOURS;
        Some(if is_stale && same_season > first { same_season } else { hour })
    }

    /// Estimates the intensity of the 24 hours from `now`. Each is the mean of the same hour on the latest
    /// days before `now`; no later data is used.
    pub fn coming_day(&self, now: Timestamp) -> Option<Daily> {
        let hour = self.data_hour(now)?;
        let recent = || self.0.range(..hour).rev().take(24 * DAYS_AVERAGED);
        let overall = mean(recent().map(|(_, grams)| grams))?;
        Some(Daily::from_fn(|ahead| {
            let same_hour = recent().filter(|(then, _)| (*then - hour).rem_euclid(24) == ahead as i64);
            mean(same_hour.map(|(_, grams)| grams)).unwrap_or(overall)
        }))
    }

    /// The intensity at `time`, for usage reports. If the data lacks that hour, this is the estimate for it.
    pub fn at(&self, time: Timestamp) -> Option<f64> {
        let known = self.0.get(&self.data_hour(time)?).copied();
        known.or_else(|| Some(self.coming_day(time)?.now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A year of data in which noon has a third of the usual intensity, and the second half has twice that of
    /// the first.
    fn year() -> (Timestamp, Intensity) {
        let start: Timestamp = "2024-01-01T00:00:00Z".parse().unwrap();
        let grams = |hour: i64| (if hour % 24 == 12 { 100 } else { 300 } * (1 + hour / 4392)) as f64;
        (start, (0..8784).map(|hour| (start + Duration::hours(hour), grams(hour))).collect())
    }

    #[test]
    fn the_estimate_uses_only_earlier_days() {
        let (start, year) = year();

        let day = year.coming_day(start + Duration::hours(4392 - 14)).unwrap();

        assert_eq!([day.now(), day.mean(2, 1.0), day.mean(20, 1.0)], [300.0, 100.0, 300.0]);
        assert_eq!(year.coming_day(start), None);
    }

    #[test]
    fn an_old_file_is_read_at_the_same_season() {
        let (_, year) = year();
        let noon = |date: &str| year.coming_day(format!("{date}T12:00:00Z").parse().unwrap()).unwrap().now();

        assert_eq!([noon("2025-01-03"), noon("2026-03-01"), noon("2026-10-01")], [200.0, 100.0, 200.0]);
    }
}
