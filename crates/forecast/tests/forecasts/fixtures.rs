//! Series and files for the tests.

use std::path::PathBuf;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::{Quantiles, Step, Tz};
use sunward_domain::{Duration, Timestamp};
use sunward_forecast::{Calendar, Device, Fitted, Kind, Model, Series, Training};
use tempfile::TempDir;

pub const WEEK: usize = 168;
pub const MONDAY: &str = "2026-06-01T00:00:00Z";
pub const TRAINING: Training = Training { device: &Device::CPU, seed: 1, progress: &|_| {} };

pub fn time(text: &str) -> Timestamp {
    text.parse().unwrap()
}

pub fn utc() -> Calendar {
    Calendar::new(Tz::UTC, None)
}

/// Hourly office demand: about 100 GPUs from nine to five on working days, and about 10 otherwise.
pub fn office(start: Timestamp, hours: usize, calendar: &Calendar) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let moments = (0..hours).map(|hour| calendar.moment(start + Duration::hours(hour as i64)));
    let busy = moments.map(|moment| !moment.is_day_off() && (9..17).contains(&moment.hour()));
    busy.map(|is_busy| if is_busy { 100.0 } else { 10.0 } * random.random_range(0.9..1.1)).collect()
}

pub fn hourly(values: Vec<f32>) -> Series {
    Series::new(time(MONDAY), Step::Hour, values, &utc())
}

pub fn train(kind: Kind, series: &Series) -> Fitted {
    Fitted::train(kind, series.past(), TRAINING).unwrap()
}

pub fn predict(kind: Kind, series: &Series) -> Vec<Quantiles> {
    train(kind, series).forecast(series.past()).unwrap()
}

pub fn file(name: &str, content: &str) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, content).unwrap();
    (folder, path)
}
