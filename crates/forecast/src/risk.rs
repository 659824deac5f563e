//! The probability and the expected size of a shortfall, for a given capacity.

use serde::Serialize;
use sunward_domain::demand::Quantiles;
use sunward_domain::text::round_step;

use crate::numbers::mean;

/// The distance from a logistic distribution's median to its p90, in units of its scale: ln 9.
const SCALES_TO_P90: f32 = 2.197_224_6;
/// The approximate number of capacities that [`Risk::curve`] evaluates.
const POINTS: f32 = 10.0;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Risk {
    pub capacity_gpus: f32,
    /// The probability that demand exceeds the capacity in a randomly chosen step.
    pub chance: f32,
    /// The mean shortfall over all steps, including the steps that have none.
    pub expected_shortfall_gpus: f32,
}

impl Risk {
    /// The risk at one capacity. Demand on each side of a step's median is modelled as a logistic
    /// distribution through the p10 or the p90.
    pub fn at(capacity_gpus: f32, forecast: &[Quantiles]) -> Self {
        let each = || forecast.iter().map(|step| risk_of_step(*step, capacity_gpus));
        Self {
            capacity_gpus,
            chance: mean(each().map(|step| step.chance)),
            expected_shortfall_gpus: mean(each().map(|step| step.expected_shortfall_gpus)),
        }
    }

    /// The risk at evenly spaced round capacities, from one at which a shortfall is likely to one at which it
    /// is rare.
    pub fn curve(forecast: &[Quantiles]) -> Vec<Self> {
        let low = forecast.iter().map(|step| step.p10).reduce(f32::min).unwrap_or_default();
        let high = forecast.iter().map(|step| step.p90 + (step.p90 - step.p50) / 2.0).fold(low, f32::max);
        let spacing = round_step((high - low) / POINTS).max(1.0);
        let marks = (low / spacing) as u32..=(high / spacing).ceil() as u32;
        marks.map(|mark| Self::at(mark as f32 * spacing, forecast)).collect()
    }
}

fn risk_of_step(Quantiles { p10, p50, p90 }: Quantiles, capacity_gpus: f32) -> Risk {
    let scale = |spread: f32| (spread / SCALES_TO_P90).max(1e-9);
    let below = scale(p50 - p10);
    let above = scale(p90 - p50);
    let logistic = |x: f32| 1.0 / (1.0 + (-x).exp());
    let softplus = |x: f32| x.max(0.0) + (-x.abs()).exp().ln_1p();
    if capacity_gpus >= p50 {
        let distance = (p50 - capacity_gpus) / above;
        let chance = if p90 > p50 { logistic(distance) } else { 0.0 };
        return Risk { capacity_gpus, chance, expected_shortfall_gpus: above * softplus(distance) };
    }
    let distance = (p50 - capacity_gpus) / below;
    let expected_shortfall_gpus = below * softplus(distance) + (above - below) * std::f32::consts::LN_2;
    Risk { capacity_gpus, chance: logistic(distance), expected_shortfall_gpus }
}
