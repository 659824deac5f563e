//! Tests of a region's forecaster: which model it uses, and what it reports when a model fails.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::Duration;
use sunward_domain::demand::{ByUrgency, Forecast, ForecastRequest, Notice, Step, Tz};
use sunward_forecast::{Calendar, Device, Forecaster, Kind};

use crate::fixtures::*;

const FILE: &str = "urgent-1h.safetensors";

fn forecaster(folder: &Path) -> Forecaster {
    Forecaster::new(utc(), Device::CPU, 1, Some(folder.into()))
}

fn ask(forecaster: &mut Forecaster, history: &[f32]) -> Forecast {
    let first = history.len() as i64;
    let history = ByUrgency { urgent: history.into(), flexible: Vec::new() };
    let begins_at = time(MONDAY) + Duration::hours(first);
    forecaster.forecast(&ForecastRequest { step: Step::Hour, first, begins_at, history })
}

/// Demand that is identical every day, which seasonal-naive predicts better than any network.
fn identical_days(hours: usize) -> Vec<f32> {
    (0..hours).map(|hour| (hour % 24 * 7 % 24 * 10) as f32).collect()
}

/// A model file with a correct checksum, which holds the built-in network with every weight set to NaN.
fn valid_file_of_nans() -> Vec<u8> {
    let built_in = include_bytes!("../../../../models/pretrained.safetensors");
    let tensors = candle_core::safetensors::load_buffer(built_in, &candle_core::Device::Cpu).unwrap();
    let nans: BTreeMap<_, _> =
        tensors.into_iter().map(|(name, tensor)| (name, (tensor * f64::NAN).unwrap())).collect();
    let header =
        |checksum| format!(r#"{{"version":2,"model":"pretrained","step":"1h","blake3":"{checksum}"}}"#);
    let mut hasher = blake3::Hasher::new();
    hasher.update(header(String::new()).as_bytes());
    for (name, tensor) in &nans {
        hasher.update(name.as_bytes()).update(&safetensors::View::data(tensor));
    }
    safetensors::serialize(nans, Some([("sunward".into(), header(hasher.finalize().to_string()))].into()))
        .unwrap()
}

#[test]
fn a_region_is_forecast_from_its_first_hour() {
    let folder = tempfile::tempdir().unwrap();

    let forecast = ask(&mut forecaster(folder.path()), &[16.0]);

    assert_eq!(forecast.arrivals.urgent.len(), 72);
    assert_eq!(forecast.notices, []);
}

#[test]
fn a_new_model_replaces_the_old_only_if_it_backtests_better_and_outlives_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let history = identical_days(3 * WEEK);

    let first = ask(&mut forecaster(folder.path()), &history);
    let restarted = ask(&mut forecaster(folder.path()), &history);

    assert!(
        matches!(first.notices[..], [Notice::ModelReplaced { old_loss, new_loss, .. }] if new_loss < old_loss)
    );
    assert_eq!(restarted.arrivals, first.arrivals);
    assert_eq!(restarted.notices, []);
}

#[test]
fn a_model_that_has_drifted_is_suspended_until_it_does_well_again() {
    let folder = tempfile::tempdir().unwrap();
    let mut forecaster = forecaster(folder.path());
    let history = [office(time(MONDAY), 4 * WEEK, &utc()), identical_days(4 * 24)].concat();

    let drifted = ask(&mut forecaster, &history);
    let later =
        ask(&mut forecaster, &[&history[..], &office(time(MONDAY), 3 * WEEK, &utc())[4 * 24..]].concat());

    assert!(matches!(drifted.notices.last(), Some(Notice::Drifted { .. })), "{:?}", drifted.notices);
    assert_eq!(drifted.arrivals.urgent, predict(Kind::SeasonalNaive, &hourly(history)));
    assert!(later.arrivals.urgent[12].p50 > 55.0, "Sunday was repeated for Monday");
}

#[test]
fn a_damaged_file_falls_back_to_the_built_in_model_with_a_notice() {
    let (folder, _) = file(FILE, "half a mod");

    let forecast = ask(&mut forecaster(folder.path()), &identical_days(50));

    assert!(forecast.notices[0].to_string().contains("urgent-1h.safetensors is damaged"));
    assert_eq!(forecast.arrivals.urgent, predict(Kind::Pretrained, &hourly(identical_days(50))));
}

#[test]
fn a_model_that_gives_nan_falls_back_with_one_notice() {
    let (folder, path) = file(FILE, "");
    std::fs::write(path, valid_file_of_nans()).unwrap();
    let mut forecaster = forecaster(folder.path());

    let [first, second, next_day] = [50, 51, 75].map(|hours| ask(&mut forecaster, &identical_days(hours)));

    assert!(
        first.notices[0].to_string().contains("pretrained gave a value that is not a number"),
        "{:?}",
        first.notices
    );
    assert_eq!(first.arrivals.urgent, predict(Kind::SeasonalNaive, &hourly(identical_days(50))));
    assert_eq!(second.notices, []);
    assert_eq!(next_day.arrivals.urgent, predict(Kind::Pretrained, &hourly(identical_days(75))));
}

#[test]
fn unknown_holidays_are_mentioned_once() {
    let mut forecaster = Forecaster::new(Calendar::new(Tz::UTC, Some("PE")), Device::CPU, 1, None);

    let counts = [1, 2].map(|hours| ask(&mut forecaster, &identical_days(hours)).notices.len());

    assert_eq!(counts, [1, 0]);
}
