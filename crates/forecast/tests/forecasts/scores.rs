//! Tests of scores and risks against directly calculated values.

use sunward_domain::demand::Quantiles;
use sunward_forecast::{Backtest, Error, Model, Past, Risk};

use crate::fixtures::*;

struct Always(Quantiles);

impl Model for Always {
    fn forecast(&self, _: Past) -> Result<Vec<Quantiles>, Error> {
        Ok(vec![self.0; 72])
    }
}

#[track_caller]
fn assert_near(found: f32, expected: f32) {
    assert!((found - expected).abs() < 0.002 * expected.abs().max(1.0), "{found} is not {expected}");
}

#[test]
fn scores_are_as_defined() {
    let series = hourly([vec![0.0; 24], vec![10.0, 30.0]].concat());
    let model = Always(Quantiles { p10: 5.0, p50: 10.0, p90: 20.0 });

    let [scores] = &Backtest::run(&model, series.past(), [24]).unwrap().scores(2)[..] else { panic!() };

    assert_near(scores.smape_pct, 50.0);
    assert_near(scores.mase.unwrap(), 0.5);
    assert_near(scores.pinball.unwrap(), (1.5 + 21.5) / 3.0 / 20.0);
    assert_near(scores.rmse, 200f32.sqrt());
    assert_near(scores.r2.unwrap(), -1.0);
    assert_near(scores.peak_error_pct.unwrap(), 200.0 / 3.0);
    assert_near(scores.coverage, 0.5);
    assert_near(
        Backtest::run(&model, series.past(), [24]).unwrap().leaving_out(&[25]).scores(2)[0].coverage,
        1.0,
    );
}

#[test]
fn a_constant_series_has_no_relative_scores() {
    let series = hourly(vec![0.0; 100]);

    let scores = Backtest::run(&Always(Quantiles::default()), series.past(), [24]).unwrap().scores(72);

    assert!(
        scores
            .iter()
            .all(|band| (band.mase, band.r2, band.smape_pct, band.coverage) == (None, None, 0.0, 1.0))
    );
}

#[test]
fn the_risk_curve_passes_through_the_quantiles_and_its_shortfall_is_the_area_above() {
    let forecast = [Quantiles { p10: 90.0, p50: 100.0, p90: 140.0 }];
    for (capacity, chance) in [(90.0, 0.9), (100.0, 0.5), (140.0, 0.1)] {
        assert_near(Risk::at(capacity, &forecast).chance, chance);
        let area = (0..4000)
            .map(|step| Risk::at(capacity + (step as f32 + 0.5) / 10.0, &forecast).chance / 10.0)
            .sum();
        assert_near(Risk::at(capacity, &forecast).expected_shortfall_gpus, area);
    }
    let certain = [Quantiles::certain(8.0)];
    assert_eq!([5.0, 8.0].map(|gpus| Risk::at(gpus, &certain).chance), [1.0, 0.0]);
    assert_near(Risk::at(5.0, &certain).expected_shortfall_gpus, 3.0);
}
