//! For an amount of capacity, how likely a shortfall is and how large.

use serde::Serialize;
use sunward_domain::demand::Quantiles;
use sunward_domain::text::round_step;

use crate::numbers::mean;

/// A logistic distribution's p90 lies this many scales above its median: ln 9.
const SCALES_TO_P90: f32 = 2.197_224_6;
const POINTS: f32 = 10.0;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Risk {
    pub capacity_gpus: f32,
    /// That demand is above the capacity, in a step picked at random.
    pub chance: f32,
    /// The mean over all steps, short or not.
    pub expected_shortfall_gpus: f32,
}

impl Risk {
    /// Each side of a step's median is taken as logistic, through its p10 or p90.
    pub fn at(capacity_gpus: f32, forecast: &[Quantiles]) -> Self {
        let each = || forecast.iter().map(|step| exceedance(*step, capacity_gpus));
        Self {
            capacity_gpus,
            chance: mean(each().map(|(chance, _)| chance)),
            expected_shortfall_gpus: mean(each().map(|(_, shortfall)| shortfall)),
        }
    }

    /// At round amounts, from where a shortfall is likely to where it is rare.
    pub fn curve(forecast: &[Quantiles]) -> Vec<Self> {
        let low = forecast.iter().map(|step| step.p10).reduce(f32::min).unwrap_or_default();
        let high = forecast.iter().map(|step| step.p90 + (step.p90 - step.p50) / 2.0).fold(low, f32::max);
        let spacing = round_step((high - low) / POINTS).max(1.0);
        let marks = (low / spacing) as u32..=(high / spacing).ceil() as u32;
        marks.map(|mark| Self::at(mark as f32 * spacing, forecast)).collect()
    }
}

fn exceedance(Quantiles { p10, p50, p90 }: Quantiles, capacity: f32) -> (f32, f32) {
    let scale = |spread: f32| (spread / SCALES_TO_P90).max(1e-9);
    let (below, above) = (scale(p50 - p10), scale(p90 - p50));
    let softplus = |x: f32| x.max(0.0) + (-x.abs()).exp().ln_1p();
    if capacity >= p50 {
        let distance = (p50 - capacity) / above;
        let chance = if p90 > p50 { 1.0 / (1.0 + (-distance).exp()) } else { 0.0 };
        return (chance, above * softplus(distance));
    }
    let distance = (p50 - capacity) / below;
    (1.0 / (1.0 + (-distance).exp()), below * softplus(distance) + (above - below) * std::f32::consts::LN_2)
}
