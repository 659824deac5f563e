//! The recent part of an hourly series, in the units that the networks use.

use crate::numbers::{mean, percentiles, tail};
use crate::{Moment, Past};

pub(super) const WEEK: usize = 168;
pub(in crate::neural) const HOURS_SEEN: usize = 6 * WEEK;
/// The distance from the last week's median, in units of the scale, at which values are clipped.
const CLIP: f32 = 5.0;

/// Up to six weeks of demand, centred on the last value, and scaled by its mean distance from the last week's
/// median.
pub(super) struct Scaled<'a> {
    pub values: Vec<f32>,
    /// The values with outliers clipped, for statistics that one spike would otherwise dominate.
    pub clipped: Vec<f32>,
    /// The local time of each value.
    pub moments: &'a [Moment],
    /// The local time of each hour to forecast.
    pub coming: &'a [Moment],
    /// The scaled value of no demand.
    pub zero: f32,
    pub centre: f32,
    pub scale: f32,
}

impl<'a> Scaled<'a> {
    pub fn of(past: Past<'a>) -> Self {
        let past = past.last(HOURS_SEEN);
        let count = past.len();
        let gpus = past.values;
        let last = gpus[count - 1];
        let [median] = percentiles(tail(gpus, WEEK).iter().copied(), [0.5]);
        let distance = |gpus: &[f32]| mean(gpus.iter().map(|value| (value - median).abs()));
        // A few hours of history cannot show how much a series varies, so a fraction of its level is added.
        let prior = median * (1e-4 + 0.3 / (count * count) as f32);
        let scale = 0.7 * distance(tail(gpus, WEEK)) + 0.3 * distance(gpus) + prior;
        // Just after a spike, widen the scale so that a return to the median stays within the range seen in
        // training.
        let scale = scale.max((last - median).abs() / 6.0);
        let scaled = |gpus: f32| (gpus - last) / scale.max(f32::MIN_POSITIVE);
        let values: Vec<_> = gpus.iter().copied().map(scaled).collect();
        let middle = scaled(median);
        let clipped = values.iter().map(|value| value.max(middle - CLIP).min(middle + CLIP)).collect();
        let (moments, coming) = past.moments.split_at(count);
        Self { values, clipped, moments, coming, zero: scaled(0.0), centre: last, scale }
    }
}
