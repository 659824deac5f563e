//! A linear autoregression, which is both the `arima` model and an input of the networks.

use nalgebra::{DMatrix, DVector};

use crate::numbers::{mean, ridge};

pub(crate) struct Autoregression {
    mean: f32,
    /// The coefficient of each lag, oldest first.
    weights: Vec<f32>,
}

impl Autoregression {
    pub fn fit(values: &[f32]) -> Self {
        Self::with_lags(values, 48)
    }

    /// Fits the coefficients by the Yule-Walker equations, whose solution is always stable. A short series
    /// gets fewer lags.
    pub fn with_lags(values: &[f32], lags: usize) -> Self {
        const NOISE_ADDED: f64 = 0.002;
        let lags = lags.min(values.len() / 4);
        let mean = mean(values.iter().copied());
        let centred =
            DVector::from_iterator(values.len(), values.iter().map(|value| f64::from(value - mean)));
        let covariance =
            |lag: usize| centred.rows(lag, values.len() - lag).dot(&centred.rows(0, values.len() - lag));
        let covariances: Vec<_> = (0..=lags).map(covariance).collect();
        let gram = DMatrix::from_fn(lags, lags, |row, column| covariances[row.abs_diff(column)]);
        let weights = ridge(
            gram,
            &DVector::from_row_slice(&covariances[1..]),
            &DVector::repeat(lags, covariances[0] * NOISE_ADDED),
        );
        Self { mean, weights: weights.iter().rev().map(|weight| *weight as f32).collect() }
    }

    /// Predicts the `steps` values that follow `values`.
    pub fn extend(&self, values: &[f32], steps: usize) -> Vec<f32> {
        let lags = self.weights.len();
        let mut path = vec![0.0; lags.saturating_sub(values.len())];
        path.extend(values[values.len().saturating_sub(lags)..].iter().map(|value| value - self.mean));
        for step in 0..steps {
            path.push(path[step..].iter().zip(&self.weights).map(|(value, weight)| value * weight).sum());
        }
        path[lags..].iter().map(|value| value + self.mean).collect()
    }
}
