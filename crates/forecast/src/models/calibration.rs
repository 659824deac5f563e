//! Calibrates the width of a model's p10 to p90 range on a backtest of the last few weeks.

use sunward_domain::demand::{HORIZON, Quantiles};

use crate::numbers::{map_quantiles, percentiles, sort_and_clamp};
use crate::{Backtest, Past};

const HOURS_TESTED: usize = 4 * 168;
/// The spacing of backtest origins. It is coprime to 24, so that origins fall at every hour of the day.
const HOURS_APART: usize = 17;
/// The minimum history before a backtest origin, in hours. Errors made with less history do not predict
/// current errors.
const MIN_HISTORY: usize = 168;
/// The fraction of actual values that should lie between p10 and p90.
const COVERAGE: f32 = 0.8;
/// The strength of the prior that the spread needs no correction, as a number of backtest origins.
const PRIOR_ORIGINS: f32 = 100.0;

/// The origins of the backtest. A series of eight days or less has none.
pub(super) fn recent_origins(past: Past) -> impl Iterator<Item = usize> + use<> {
    let first = past.len().saturating_sub(HOURS_TESTED).max(MIN_HISTORY);
    (first..past.len().saturating_sub(24)).step_by(HOURS_APART)
}

/// Multiplies the distances from p50 to p10 and to p90 by `widening`.
pub(super) fn widen(forecast: Vec<Quantiles>, widening: f32) -> Vec<Quantiles> {
    let widen = |step: Quantiles| map_quantiles(step, |gpus| step.p50 + (gpus - step.p50) * widening);
    forecast.into_iter().map(widen).map(sort_and_clamp).collect()
}

/// The factor by which to widen the spread. It moves from 1 towards the factor that would have given the
/// backtest the target [`COVERAGE`], further when there is more evidence.
pub(super) fn widening(backtest: &Backtest) -> f32 {
    // Demand cannot fall below an interval that starts at zero, so such intervals are no evidence about the
    // spread.
    let informative = backtest.outcomes().filter(|outcome| outcome.forecast.p10 > 0.0);
    let distances = informative.map(|outcome| {
        let Quantiles { p10, p50, p90 } = outcome.forecast;
        let actual = outcome.actual;
        let spread = if actual > p50 { p90 - p50 } else { p50 - p10 };
        ((actual - p50).abs() / spread.max(f32::MIN_POSITIVE)).clamp(0.5, 2.0)
    });
    let distances: Vec<_> = distances.collect();
    let origins = distances.len() as f32 / HORIZON as f32;
    let [right] = percentiles(distances, [COVERAGE]);
    right.powf(origins / (origins + PRIOR_ORIGINS))
}
