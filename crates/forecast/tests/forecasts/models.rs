//! Tests of the properties that every model must have.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::{Quantiles, Step};
use sunward_forecast::{Backtest, Device, Error, Fitted, Kind, Model, Series, Training};

use crate::fixtures::*;

const ORIGIN: usize = 3 * WEEK;

fn offices(hours: usize) -> Vec<f32> {
    office(time(MONDAY), hours, &utc())
}

/// Checks that a model learns, survives saving and loading, and cannot see the future. It trains on two
/// series that diverge at `ORIGIN`, which also shows that training is deterministic.
fn check(kind: Kind) {
    let real = hourly(offices(ORIGIN + WEEK));
    let changed = hourly(
        real.values().iter().zip(0..).map(|(gpus, hour)| if hour < ORIGIN { *gpus } else { 900.0 }).collect(),
    );
    let [model, other] =
        [&real, &changed].map(|series| Fitted::train(kind, series.past().until(ORIGIN), TRAINING).unwrap());
    let origins = [ORIGIN - 30, ORIGIN, ORIGIN + 30];
    let [before, after] = [(&model, &real), (&other, &changed)]
        .map(|(model, series)| Backtest::run(model, series.past(), origins).unwrap().forecasts);

    assert_eq!(before[..2], after[..2], "an earlier forecast saw the future");
    assert_ne!(before[2], after[2]);
    assert_eq!(before[1].1.len(), 72);
    assert!(before[1].1.iter().all(|step| step.levels().is_sorted()));
    assert!(before[1].1.iter().all(|step| step.p10 >= 0.0));
    let scores = Backtest::run(&model, real.past(), (ORIGIN..ORIGIN + WEEK).step_by(7)).unwrap().scores(72);
    assert!(scores[1].r2.unwrap() > if kind == Kind::SeasonalNaive { 0.2 } else { 0.5 }, "{scores:?}");

    let (_folder, path) = file("model.safetensors", "");
    model.save(&path).unwrap();
    assert_eq!(
        Fitted::load(&path, &Device::CPU).unwrap().forecast(real.past().until(ORIGIN)).unwrap(),
        before[1].1
    );
}

macro_rules! learns_repeats_is_kept_and_never_sees_the_future {
    ($($test:ident: $kind:ident,)+) => {
        mod learns_repeats_is_kept_and_never_sees_the_future {$(
            #[test]
            fn $test() {
                super::check(super::Kind::$kind);
            }
        )+}
    };
}

learns_repeats_is_kept_and_never_sees_the_future! {
    auto: Auto,
    pretrained: Pretrained,
    seasonal_naive: SeasonalNaive,
    arima: Arima,
    seasonal_trend: SeasonalTrend,
    tcn: Tcn,
    informer_lite: InformerLite,
    tft_lite: TftLite,
    lstm: Lstm,
    gru: Gru,
    transgru: Transgru,
    prism: Prism,
}

#[test]
fn a_constant_or_very_short_series_is_forecast_to_stay_as_it_is() {
    for (kind, _) in Kind::ALL {
        for (gpus, hours) in [(0.0, 1), (0.0, 500), (40.0, 1), (40.0, 5), (40.0, 500), (1e9, 500)] {
            let forecast = predict(kind, &hourly(vec![gpus; hours]));
            let tolerance = if hours < 24 { 0.3 } else { 0.001 } * gpus;
            assert!(
                forecast.iter().all(|step| (step.p50 - gpus).abs() <= tolerance),
                "{kind}, {hours} h of {gpus}: {forecast:?}"
            );
        }
    }
}

#[test]
fn a_lone_burst_or_a_sudden_change_gives_a_forecast_of_the_same_order() {
    for (before, during, after) in [(0.0, 64.0, 0.0), (0.0, 64.0, 64.0), (1e6, 0.0, 0.0), (1.0, 1e6, 1.0)] {
        for hours_since in [0, 1, 30, 400] {
            let series = hourly([vec![before; 500], vec![during], vec![after; hours_since]].concat());
            for kind in Kind::NETWORKS {
                let highest = predict(kind, &series).iter().map(|step| step.p90).fold(0.0, f32::max);
                assert!(highest < 4.0 * f32::max(before, during), "{kind}: {highest} after {during}");
            }
        }
    }
}

#[test]
fn a_forecast_from_one_hour_of_history_has_a_wide_spread() {
    let Quantiles { p10, p90, .. } = predict(Kind::Auto, &hourly(vec![40.0]))[24];
    assert!(p10 < 35.0, "{p10}");
    assert!(p90 > 45.0, "{p90}");
}

#[test]
fn a_network_for_five_minute_steps_reports_how_much_history_it_needs() {
    let series = Series::new(time(MONDAY), Step::FiveMinutes, vec![8.0; 12], &utc());
    let error = Fitted::train(Kind::Gru, series.past(), TRAINING).err().unwrap();
    assert!(error.to_string().starts_with("gru needs 3h20m of history to learn from, and has 1h"), "{error}");
}

#[test]
fn every_network_beats_arima_on_noisy_demand_and_covers_four_fifths_of_it() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut busyness = 0.0f32;
    let noisy = offices(8 * WEEK).into_iter().map(|gpus| {
        busyness = 0.8 * busyness + random.random_range(-0.3..0.3);
        (gpus + 30.0) * busyness.exp()
    });
    let series = hourly(noisy.collect());
    let scores = |kind| {
        let model = Fitted::train(kind, series.past().until(4 * WEEK), TRAINING).unwrap();
        Backtest::run(&model, series.past(), (4 * WEEK..8 * WEEK).step_by(19)).unwrap().scores(72).remove(2)
    };
    let arima = scores(Kind::Arima);

    for kind in Kind::NETWORKS.into_iter().chain([Kind::Auto]) {
        let network = scores(kind);
        assert!(network.pinball < arima.pinball, "{kind}: {network:?}");
        assert!((0.75..0.85).contains(&network.coverage), "{kind}: {network:?}");
    }
}

#[test]
fn a_gru_forecasts_ten_steps_of_five_minutes_from_thirty() {
    let wave = |step: usize| if step % 12 < 6 { 20.0 } else { 80.0 };
    let series = Series::new(time(MONDAY), Step::FiveMinutes, (0..600).map(wave).collect(), &utc());

    let model = train(Kind::Gru, &series);

    let forecast = model.forecast(series.past()).unwrap();
    assert_eq!(
        forecast.iter().map(|step| step.p50 > 50.0).collect::<Vec<_>>(),
        (0..10).map(|step| step >= 6).collect::<Vec<_>>()
    );
    assert!(matches!(model.forecast(hourly(vec![1.0]).past()), Err(Error::OtherStep { .. })));
    assert!(matches!(Fitted::train(Kind::Auto, series.past(), TRAINING), Err(Error::WrongStep { .. })));
}

#[test]
fn prism_finds_the_office_day_among_its_primitives_whatever_the_hour() {
    let series = hourly(offices(ORIGIN + 5));

    let primitives = train(Kind::Prism, &series).primitives(series.past()).unwrap();

    let is_office =
        |shape: &[f32]| shape[10..16].iter().all(|busy| shape[..8].iter().all(|quiet| *busy > quiet + 0.5));
    let share: f32 = primitives.iter().filter(|it| is_office(&it.shape)).map(|it| it.weight).sum();
    assert!((0.55..0.9).contains(&share), "{primitives:?}");
}

#[test]
fn pretraining_is_seeded() {
    let forecast = |seed| {
        Fitted::pretrain(0.001, Training { seed, ..TRAINING })
            .unwrap()
            .forecast(hourly(offices(50)).past())
            .unwrap()
    };
    assert_eq!(forecast(1), forecast(1));
    assert_ne!(forecast(1), forecast(2));
}
