//! `auto`, the default model: a weighted average of the pretrained network and the statistical models.
//!
//! Recent backtests set the weights and calibrate the spread. A few weeks of one series are weak evidence, so
//! both are biased towards the network's own forecast.

use serde::{Deserialize, Serialize};
use sunward_domain::demand::Quantiles;

use super::baselines::{Arima, SeasonalNaive, SeasonalTrend};
use crate::neural::Trained;
use crate::numbers::{map_quantiles, percentiles, sort_and_clamp};
use crate::{Backtest, Error, Model, Past, Training};

const HOURS_TESTED: usize = 4 * 168;
/// The spacing of backtest origins. It is coprime to 24, so that origins fall at every hour of the day.
const HOURS_APART: usize = 11;
/// The minimum history before a backtest origin, in hours. Errors made with less history do not predict
/// current errors.
const MIN_HISTORY: usize = 168;
/// The members' weights if their losses were equal, in the order network, arima, seasonal-trend,
/// seasonal-naive.
const PRIOR: [f32; 4] = [0.8, 0.1, 0.05, 0.05];
/// The exponent in `weight = prior × (lowest loss / loss) ^ SHARPNESS`. At 6, a loss that is 12% higher
/// halves the weight.
const SHARPNESS: i32 = 6;
/// The smallest weight for which a member is worth running. Smaller weights become zero.
const MIN_SHARE: f32 = 0.02;
/// The fraction of actual values that should lie between p10 and p90.
const COVERAGE: f32 = 0.8;
/// The strength of the prior that the spread needs no correction, as a number of backtest origins.
const PRIOR_ORIGINS: f32 = 100.0;

pub(super) struct Auto {
    pub network: Trained,
    pub blend: Blend,
}

/// How `auto` combines its members' forecasts.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Blend {
    /// The members' weights, in the order of [`PRIOR`]. They sum to 1.
    shares: [f32; 4],
    /// The factor applied to the distances from p50 to p10 and to p90.
    widening: f32,
}

impl Blend {
    fn combine<'a>(
        &self,
        forecasts: impl Iterator<Item = (f32, &'a [Quantiles])>,
        steps: usize,
    ) -> Vec<Quantiles> {
        let mut sums = vec![Quantiles::default(); steps];
        for (share, forecast) in forecasts {
            for (sum, step) in sums.iter_mut().zip(forecast) {
                sum.p10 += share * step.p10;
                sum.p50 += share * step.p50;
                sum.p90 += share * step.p90;
            }
        }
        let widen = |sum: Quantiles| map_quantiles(sum, |gpus| sum.p50 + (gpus - sum.p50) * self.widening);
        sums.into_iter().map(widen).map(sort_and_clamp).collect()
    }
}

impl Auto {
    fn members(&self) -> [&dyn Model; 4] {
        [&self.network, &Arima, &SeasonalTrend, &SeasonalNaive]
    }

    /// Fits the blend to backtests of each member on the recent part of `past`.
    pub fn adapt(network: Trained, past: Past, training: Training) -> Result<Self, Error> {
        let mut auto = Self { network, blend: Blend { shares: [1.0, 0.0, 0.0, 0.0], widening: 1.0 } };
        let first = past.len().saturating_sub(HOURS_TESTED).max(MIN_HISTORY);
        let origins: Vec<_> = (first..past.len().saturating_sub(24)).step_by(HOURS_APART).collect();
        let mut backtests = Vec::new();
        for member in auto.members() {
            backtests.push(Backtest::run(member, past, origins.iter().copied())?);
            (training.progress)(backtests.len() as f32 / PRIOR.len() as f32);
        }
        let losses: Vec<_> = backtests.iter().map(Backtest::loss).collect();
        if losses[0] > 0.0 {
            auto.blend.shares = shares(&losses);
            let combined = origins.iter().enumerate().map(|(index, origin)| {
                let forecasts = backtests.iter().map(|backtest| &backtest.forecasts[index].1[..]);
                (
                    *origin,
                    auto.blend.combine(auto.blend.shares.into_iter().zip(forecasts), past.step.horizon()),
                )
            });
            auto.blend.widening = widening(&Backtest::of(past, combined.collect()));
        }
        Ok(auto)
    }
}

fn shares(losses: &[f32]) -> [f32; 4] {
    let least = losses.iter().copied().fold(f32::MAX, f32::min).max(f32::MIN_POSITIVE);
    let normalised = |weights: [f32; 4]| weights.map(|weight| weight / weights.iter().sum::<f32>());
    let weights =
        std::array::from_fn(|member| PRIOR[member] * (least / losses[member].max(least)).powi(SHARPNESS));
    normalised(normalised(weights).map(|share| if share < MIN_SHARE { 0.0 } else { share }))
}

/// The factor by which to widen the spread. It moves from 1 towards the factor that would have given the
/// backtest the target [`COVERAGE`], further when there is more evidence.
fn widening(backtest: &Backtest) -> f32 {
    // Demand cannot fall below an interval that starts at zero, so such intervals are no evidence about the
    // spread.
    let informative = backtest.outcomes().filter(|outcome| outcome.forecast.p10 > 0.0);
    let distances = informative.map(|outcome| {
        let Quantiles { p10, p50, p90 } = outcome.forecast;
        let actual = outcome.actual;
        (actual - p50).abs() / (if actual > p50 { p90 - p50 } else { p50 - p10 }).max(f32::MIN_POSITIVE)
    });
    let distances: Vec<_> = distances.collect();
    let origins = distances.len() as f32 / sunward_domain::demand::HORIZON as f32;
    let [right] = percentiles(distances, [COVERAGE]);
    right.clamp(0.5, 2.0).powf(origins / (origins + PRIOR_ORIGINS))
}

impl Model for Auto {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let asked = self.blend.shares.into_iter().zip(self.members()).filter(|(share, _)| *share > 0.0);
        let forecasts: Vec<_> =
            asked.map(|(share, member)| Ok((share, member.forecast(past)?))).collect::<Result<_, Error>>()?;
        Ok(self
            .blend
            .combine(forecasts.iter().map(|(share, steps)| (*share, &steps[..])), past.step.horizon()))
    }
}
