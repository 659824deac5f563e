//! Small statistics.

use nalgebra::{DMatrix, DVector};
use sunward_domain::demand::Quantiles;

pub(crate) const LEVELS: [f32; 3] = [0.1, 0.5, 0.9];

/// Zero for no values.
pub(crate) fn mean(values: impl IntoIterator<Item = f32>) -> f32 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0u32), |(sum, count), value| (sum + f64::from(value), count + 1));
    (sum / f64::from(count.max(1))) as f32
}

/// Zeros for no values.
pub(crate) fn percentiles<const N: usize>(
    values: impl IntoIterator<Item = f32>,
    levels: [f32; N],
) -> [f32; N] {
    let mut sorted: Vec<_> = values.into_iter().collect();
    sorted.sort_unstable_by(f32::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return [0.0; N] };
    levels.map(|level| {
        let place = level * last as f32;
        let (below, above) = (sorted[place as usize], sorted[place.ceil() as usize]);
        below + (above - below) * place.fract()
    })
}

/// In order and not below zero. A NaN stays one, so that it is noticed.
pub(crate) fn tidy(mut levels: [f32; 3]) -> Quantiles {
    levels.sort_unstable_by(f32::total_cmp);
    let [p10, p50, p90] = levels.map(|gpus| if gpus < 0.0 { 0.0 } else { gpus });
    Quantiles { p10, p50, p90 }
}

/// Scaled so that a forecast with no spread scores its absolute error.
pub(crate) fn pinball(forecast: Quantiles, actual: f32) -> f32 {
    let loss = |(level, guess): (f32, f32)| (level * (actual - guess)).max((level - 1.0) * (actual - guess));
    2.0 * mean(LEVELS.into_iter().zip(forecast.levels()).map(loss))
}

/// Least squares with each coefficient pulled toward zero, from `XᵀX` and `Xᵀy`.
pub(crate) fn ridge(gram: DMatrix<f64>, moments: &DVector<f64>, penalties: &DVector<f64>) -> DVector<f64> {
    let system = (gram + DMatrix::from_diagonal(penalties)).cholesky();
    system.map_or_else(|| DVector::zeros(moments.len()), |system| system.solve(moments))
}
