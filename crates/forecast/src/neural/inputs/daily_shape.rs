//! Estimates a daily pattern, and keeps only as much of each harmonic as repeats from day to day.

use std::f32::consts::TAU;
use std::sync::LazyLock;

use nalgebra::{SMatrix, SVector};

use crate::Moment;
use crate::numbers::percentiles;

type Day = SVector<f32, 24>;

/// The Fourier basis of a day. Rows `2k` and `2k + 1` are the cosine and the sine of `k + 1` cycles.
static WAVES: LazyLock<SMatrix<f32, 24, 24>> = LazyLock::new(|| {
    SMatrix::from_fn(|wave, hour| {
        let cycles = wave / 2 + 1;
        let (sine, cosine) = (TAU * (cycles * hour) as f32 / 24.0).sin_cos();
        let norm = if cycles == 12 { 24f32 } else { 12f32 }.sqrt();
        (if wave % 2 == 0 { cosine } else { sine }) / norm
    })
});

/// The spectrum of each whole day of a series, newest first.
pub(super) struct DailySpectra {
    /// Each day's Fourier coefficients and weight. A volatile day weighs less than a calm one.
    days: Vec<(Day, f32)>,
}

impl DailySpectra {
    /// `deviations` are the series' distances from its moving level.
    pub fn of(deviations: &[f32], moments: &[Moment]) -> Self {
        let spectrum = |(deviations, moments): (&[f32], &[Moment])| {
            let mut day = Day::zeros();
            deviations.iter().zip(moments).for_each(|(value, moment)| day[moment.hour()] = *value);
            *WAVES * day
        };
        let spectra: Vec<_> =
            deviations.rchunks_exact(24).zip(moments.rchunks_exact(24)).map(spectrum).collect();
        let [usual] = percentiles(spectra.iter().map(Day::norm_squared), [0.5]);
        let weight = |day: &Day| (usual + 1e-6) / (day.norm_squared() + 2.0 * usual + 1e-6);
        Self { days: spectra.iter().map(|day| (*day, weight(day))).collect() }
    }

    /// The pattern by local hour, in which a day that is `half_life_days` old has half the weight. Each
    /// harmonic is shrunk towards zero by the share of its power that noise alone would explain.
    pub fn shape(&self, half_life_days: f32) -> [f32; 24] {
        if self.days.len() < 2 {
            return [0.0; 24];
        }
        let fade = |age: usize| 0.5f32.powf(age as f32 / half_life_days);
        let weights: Vec<_> = self.days.iter().enumerate().map(|(age, day)| day.1 * fade(age)).collect();
        let total: f32 = weights.iter().sum();
        let days = || self.days.iter().zip(&weights).map(|((day, _), weight)| (day, weight / total));
        let mean: Day = days().map(|(day, share)| day * share).sum();
        let errors: Day = days().map(|(day, share)| ((day - mean) * share).map(|error| error * error)).sum();
        let powers = mean.component_mul(&mean);
        let harmonic = |squares: &Day, wave: usize| squares[wave] + squares[wave ^ 1];
        let kept = |wave| (1.0 - harmonic(&errors, wave) / (harmonic(&powers, wave) + 1e-12)).max(0.0);
        WAVES.tr_mul(&Day::from_fn(|wave, _| mean[wave] * kept(wave))).into()
    }
}
