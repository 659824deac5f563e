//! Tests that the kinds of job that arrive can improve a forecast.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::{Quantiles, Tz};
use sunward_forecast::{Backtest, Fitted, Kind, Model, Series, Workload};

use crate::fixtures::*;

const ORIGIN: usize = 8 * WEEK;

/// A series and its table of jobs, in which each `prepare` job adds 10 GPUs of demand for six hours, starting
/// six hours later. From the hour `changed_from`, every job in the table has a new name.
fn sweeps(changed_from: usize) -> (Series, String) {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let mut gpus = vec![50.0; ORIGIN + 2 * WEEK];
    let mut names = Vec::new();
    for hour in 0..gpus.len() {
        let prepares = ((hour / 6 * 2_654_435_761) >> 7) % 3 == 0 && random.random_bool(0.9);
        gpus.iter_mut().skip(hour + 6).take(6).for_each(|gpus| *gpus += 10.0 * f32::from(prepares));
        names.push(if hour >= changed_from {
            "other"
        } else if prepares {
            "prepare"
        } else {
            "notebook"
        });
    }
    let series = hourly(gpus);
    let rows: String = names
        .iter()
        .enumerate()
        .map(|(hour, name)| format!("{},{name}-{hour}\n", series.time(hour)))
        .collect();
    (series, format!("submit,name\n{rows}"))
}

fn informed(series: &Series, jobs: &str) -> Box<dyn Model> {
    let (_folder, path) = file("jobs.csv", jobs);
    let past = series.past().until(ORIGIN);
    let model = Fitted::train(Kind::SeasonalTrend, past, TRAINING).unwrap();
    Workload::read(&path, series, Tz::UTC, None).unwrap().inform(Box::new(model), past).unwrap()
}

#[test]
fn jobs_that_precede_a_rise_improve_the_forecast() {
    let (series, jobs) = sweeps(usize::MAX);
    let error = |model: &dyn Model| {
        Backtest::run(model, series.past(), ORIGIN..ORIGIN + WEEK).unwrap().scores(6)[0].rmse
    };

    let plain = error(&train(Kind::SeasonalTrend, &series));
    let informed = error(&*informed(&series, &jobs));

    assert!(informed < 0.9 * plain, "{informed} against {plain}");
}

#[test]
fn later_jobs_change_no_earlier_forecast() {
    let forecasts = |changed_from| -> [Vec<Quantiles>; 2] {
        let (series, jobs) = sweeps(changed_from);
        let model = informed(&series, &jobs);
        [ORIGIN, ORIGIN + 3].map(|origin| model.forecast(series.past().until(origin)).unwrap())
    };

    let real = forecasts(usize::MAX);
    let changed = forecasts(ORIGIN);

    assert_eq!(real[0], changed[0]);
    assert_ne!(real[1], changed[1]);
}

#[test]
fn jobs_of_another_time_or_without_one_are_refused() {
    let read = |jobs, epoch: Option<&str>| {
        let (_folder, path) = file("jobs.csv", jobs);
        Workload::read(&path, &hourly(vec![1.0; 5]), Tz::UTC, epoch.map(time))
            .map(drop)
            .map_err(|error| error.to_string())
    };
    assert!(
        read("submit,team\n2020-01-01 10:00,a", None).unwrap_err().contains("has no job from 2026-06-01")
    );
    assert!(read("creation_time,qos\n60,LS", None).unwrap_err().contains("--jobs-epoch"));
    assert!(read("creation_time,qos\n60,LS", Some(MONDAY)).is_ok());
}
