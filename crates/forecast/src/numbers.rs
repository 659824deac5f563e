//! Small statistical helpers.

use nalgebra::{DMatrix, DVector};
use sunward_domain::demand::Quantiles;

/// The probabilities of the three quantiles in a forecast.
pub(crate) const LEVELS: [f32; 3] = [0.1, 0.5, 0.9];

/// The arithmetic mean, or zero if there are no values.
pub(crate) fn mean(values: impl IntoIterator<Item = f32>) -> f32 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0u32), |(sum, count), value| (sum + f64::from(value), count + 1));
    (sum / f64::from(count.max(1))) as f32
}

pub(crate) fn standard_deviation(values: &[f32]) -> f32 {
    let centre = mean(values.iter().copied());
    mean(values.iter().map(|value| (value - centre).powi(2))).sqrt()
}

/// The linearly interpolated quantiles of `values` at `levels` from 0 to 1, or zeros if there are no values.
pub(crate) fn percentiles<const N: usize>(
    values: impl IntoIterator<Item = f32>,
    levels: [f32; N],
) -> [f32; N] {
    let mut sorted: Vec<_> = values.into_iter().collect();
    sorted.sort_unstable_by(f32::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return [0.0; N] };
    levels.map(|level| {
        let place = level * last as f32;
        let below = sorted[place as usize];
        let above = sorted[place.ceil() as usize];
        below + (above - below) * place.fract()
    })
}

/// The last `count` values, or all of them if there are fewer.
pub(crate) fn tail<T>(values: &[T], count: usize) -> &[T] {
    &values[values.len().saturating_sub(count)..]
}

/// The mean of the `width` values around each value, or of as many as there are near the ends.
pub(crate) fn moving_mean(values: &[f32], width: usize) -> impl Iterator<Item = f32> + use<> {
    let count = values.len();
    let mut total = 0.0;
    let mut totals = vec![total];
    totals.extend(values.iter().map(|value| {
        total += f64::from(*value);
        total
    }));
    (0..count).map(move |index| {
        let from = index.saturating_sub(width / 2);
        let to = count.min(index + width / 2 + 1);
        ((totals[to] - totals[from]) / (to - from) as f64) as f32
    })
}

/// Names three values that are in the order of [`LEVELS`].
pub(crate) fn quantiles_of([p10, p50, p90]: [f32; 3]) -> Quantiles {
    Quantiles { p10, p50, p90 }
}

pub(crate) fn map_quantiles(quantiles: Quantiles, f: impl FnMut(f32) -> f32) -> Quantiles {
    quantiles_of(quantiles.levels().map(f))
}

/// Sorts the quantiles, and raises negative ones to zero. A NaN is kept, so that the caller can detect it.
pub(crate) fn sort_and_clamp(quantiles: Quantiles) -> Quantiles {
    let mut levels = quantiles.levels();
    levels.sort_unstable_by(f32::total_cmp);
    quantiles_of(levels.map(|gpus| if gpus < 0.0 { 0.0 } else { gpus }))
}

/// The mean quantile (pinball) loss, scaled so that it equals the absolute error for a forecast with no
/// spread.
pub(crate) fn pinball(forecast: Quantiles, actual: f32) -> f32 {
    let loss = |(level, guess): (f32, f32)| (level * (actual - guess)).max((level - 1.0) * (actual - guess));
    2.0 * mean(LEVELS.into_iter().zip(forecast.levels()).map(loss))
}

/// Solves a ridge regression, given `gram` (`XᵀX`), `moments` (`Xᵀy`) and each coefficient's penalty. Returns
/// zeros if the system is singular.
pub(crate) fn ridge(gram: DMatrix<f64>, moments: &DVector<f64>, penalties: &DVector<f64>) -> DVector<f64> {
    let system = (gram + DMatrix::from_diagonal(penalties)).cholesky();
    system.map_or_else(|| DVector::zeros(moments.len()), |system| system.solve(moments))
}
