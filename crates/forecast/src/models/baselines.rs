//! The statistical models. Each is fitted afresh at every origin, and gives one path; its spread is the
//! spread of the errors that the same fit makes from earlier origins.

use std::f64::consts::TAU;

use nalgebra::{DMatrix, DVector};
use sunward_domain::demand::Quantiles;

use crate::backtest::yesterday;
use crate::numbers::{LEVELS, mean, percentiles, ridge, tidy};
use crate::{Error, Model, Moment, Past};

const STEPS_FITTED: usize = 6 * 168;
const ORIGINS_REHEARSED: usize = 96;
/// Prime to a day, so that rehearsals begin at every hour.
const ORIGINS_APART: usize = 5;

/// `path` gives the steps after an origin, from the values before it.
fn with_spread(past: Past, path: impl Fn(usize) -> Vec<f32>) -> Vec<Quantiles> {
    let origins = (1..past.len()).rev().step_by(ORIGINS_APART).take(ORIGINS_REHEARSED);
    let mut errors = vec![Vec::new(); past.step.horizon()];
    for origin in origins {
        for ((errors, guess), actual) in errors.iter_mut().zip(path(origin)).zip(past.outcome(origin)) {
            errors.push(actual - guess);
        }
    }
    let mut spread = [0.0; 3];
    let quantiles = |(guess, errors): (f32, Vec<f32>)| {
        // A step further ahead than the history is long keeps the spread of the one before.
        if errors.len() >= 3 {
            spread = percentiles(errors, LEVELS);
        }
        tidy([guess + spread[0].min(0.0), guess, guess + spread[2].max(0.0)])
    };
    path(past.len()).into_iter().zip(errors).map(quantiles).collect()
}

pub(crate) struct SeasonalNaive;

impl Model for SeasonalNaive {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let steps = 0..past.step.horizon();
        Ok(with_spread(past, |origin| {
            steps.clone().map(|ahead| yesterday(past.until(origin), ahead)).collect()
        }))
    }
}

/// ARIMA(48,0,0).
pub(crate) struct Arima;

impl Model for Arima {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let past = past.last(STEPS_FITTED);
        let fit = Autoregression::fit(past.values);
        Ok(with_spread(past, |origin| fit.extend(&past.values[..origin], past.step.horizon())))
    }
}

pub(crate) struct Autoregression {
    mean: f32,
    /// For the oldest lag first.
    weights: Vec<f32>,
}

impl Autoregression {
    /// By the Yule-Walker equations, whose solution never explodes. A short series gets fewer lags.
    pub fn fit(values: &[f32]) -> Self {
        const LAGS: usize = 48;
        const NOISE_ADDED: f64 = 0.002;
        let (lags, mean) = (LAGS.min(values.len() / 4), mean(values.iter().copied()));
        let centred =
            DVector::from_iterator(values.len(), values.iter().map(|value| f64::from(value - mean)));
        let overlap =
            |lag: usize| centred.rows(lag, values.len() - lag).dot(&centred.rows(0, values.len() - lag));
        let overlaps: Vec<_> = (0..=lags).map(overlap).collect();
        let gram = DMatrix::from_fn(lags, lags, |row, column| overlaps[row.abs_diff(column)]);
        let weights = ridge(
            gram,
            &DVector::from_row_slice(&overlaps[1..]),
            &DVector::repeat(lags, overlaps[0] * NOISE_ADDED),
        );
        Self { mean, weights: weights.iter().rev().map(|weight| *weight as f32).collect() }
    }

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

/// A trend that may bend each week, plus daily and weekly shapes, days off, holidays and seasons.
pub(crate) struct SeasonalTrend;

const WEEKS_BACK: usize = 6;
const TERMS: usize = 1 + WEEKS_BACK + 3 + 8 + 4 + 4;

fn terms(weeks_ago: f64, moment: Moment) -> [f64; TERMS] {
    let day = f64::from(moment.minute) / 1440.0;
    let week = (f64::from(moment.weekday) + day) / 7.0;
    let waves = |phase: f64, count: u8| {
        (1..=count).flat_map(move |times| <[f64; 2]>::from((TAU * f64::from(times) * phase).sin_cos()))
    };
    let is_off = f64::from(moment.is_day_off());
    // Each bend is zero from now on, so the trend carries on level rather than run away.
    let bends = (0..WEEKS_BACK).map(|week| (weeks_ago - week as f64).clamp(0.0, 1.0));
    let mut all = [1.0]
        .into_iter()
        .chain(bends)
        .chain([is_off, moment.is_holiday.into(), moment.is_season.into()])
        .chain(waves(day, 4))
        .chain(waves(day, 2).map(|wave| wave * is_off))
        .chain(waves(week, 2));
    std::array::from_fn(|_| all.next().expect("as many as TERMS"))
}

impl Model for SeasonalTrend {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        /// As if this many more steps had shown no effect of each term.
        const DOUBT: f64 = 5.0;
        let past = past.last(STEPS_FITTED);
        let weeks_ago = |step: usize| (past.len() as f64 - step as f64) / (7 * past.step.per_day()) as f64;
        let rows = past.moments.iter().enumerate().flat_map(|(step, moment)| terms(weeks_ago(step), *moment));
        let terms = DMatrix::from_iterator(TERMS, past.moments.len(), rows);
        let known = terms.columns(0, past.len());
        let values = DVector::from_iterator(past.len(), past.values.iter().map(|value| f64::from(*value)));
        let penalties = DVector::from_fn(TERMS, |term, _| if term == 0 { 0.0 } else { DOUBT });
        let fitted = terms.tr_mul(&ridge(known * known.transpose(), &(known * values), &penalties));
        let path = |origin: usize| {
            fitted.rows(origin, past.step.horizon()).iter().map(|gpus| *gpus as f32).collect()
        };
        Ok(with_spread(past, path))
    }
}
