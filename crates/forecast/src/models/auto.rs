//! The default: the pretrained network and the statistical models, weighted by recent backtests, with
//! the spread calibrated on the same. Weeks of one series are thin evidence, so both lean to the network.

use serde::{Deserialize, Serialize};
use sunward_domain::demand::Quantiles;

use super::baselines::{Arima, SeasonalNaive, SeasonalTrend};
use crate::neural::Trained;
use crate::numbers::{percentiles, tidy};
use crate::{Backtest, Error, Model, Past, Training};

const HOURS_TESTED: usize = 4 * 168;
/// Prime to a day, so that origins fall at every hour.
const HOURS_APART: usize = 11;
/// A backtest from less history says nothing of how a model does now.
const LEAST_HISTORY: usize = 168;
/// The weights if all did equally well: the network, arima, seasonal-trend and seasonal-naive.
const PRIOR: [f32; 4] = [0.8, 0.1, 0.05, 0.05];
/// A weight falls with this power of the loss, so 12% more loss halves it.
const SHARPNESS: i32 = 6;
/// A model with a smaller share is not worth asking.
const LEAST_SHARE: f32 = 0.02;
const COVERAGE: f32 = 0.8;
/// As if this many more origins had shown the spread to be right.
const DOUBT: f32 = 100.0;

pub(super) struct Auto {
    pub network: Trained,
    pub blend: Blend,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Blend {
    /// In the order of `PRIOR`. They add up to 1.
    shares: [f32; 4],
    /// What the distances from p50 to p10 and p90 are multiplied by.
    widening: f32,
}

impl Blend {
    fn combine<'a>(
        &self,
        forecasts: impl Iterator<Item = (f32, &'a [Quantiles])>,
        steps: usize,
    ) -> Vec<Quantiles> {
        let mut sums = vec![[0.0; 3]; steps];
        for (share, forecast) in forecasts {
            for (sum, step) in sums.iter_mut().zip(forecast) {
                sum.iter_mut().zip(step.levels()).for_each(|(sum, gpus)| *sum += share * gpus);
            }
        }
        sums.into_iter().map(|sum| tidy(sum.map(|gpus| sum[1] + (gpus - sum[1]) * self.widening))).collect()
    }
}

impl Auto {
    fn members(&self) -> [&dyn Model; 4] {
        [&self.network, &Arima, &SeasonalTrend, &SeasonalNaive]
    }

    pub fn adapt(network: Trained, past: Past, training: Training) -> Result<Self, Error> {
        let mut auto = Self { network, blend: Blend { shares: [1.0, 0.0, 0.0, 0.0], widening: 1.0 } };
        let first = past.len().saturating_sub(HOURS_TESTED).max(LEAST_HISTORY);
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
    normalised(normalised(weights).map(|share| if share < LEAST_SHARE { 0.0 } else { share }))
}

/// Moves toward the factor at which the backtest would have had the right coverage.
fn widening(backtest: &Backtest) -> f32 {
    // A band that ends at zero cannot be missed below, so it says nothing of the spread there.
    let informative = backtest.outcomes().filter(|outcome| outcome.forecast.p10 > 0.0);
    let distances = informative.map(|outcome| {
        let (Quantiles { p10, p50, p90 }, actual) = (outcome.forecast, outcome.actual);
        (actual - p50).abs() / (if actual > p50 { p90 - p50 } else { p50 - p10 }).max(f32::MIN_POSITIVE)
    });
    let distances: Vec<_> = distances.collect();
    let origins = distances.len() as f32 / sunward_domain::demand::HORIZON as f32;
    let [right] = percentiles(distances, [COVERAGE]);
    right.clamp(0.5, 2.0).powf(origins / (origins + DOUBT))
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
