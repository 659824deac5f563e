//! The statistical models. Each is refitted at every origin and gives a point forecast. Its quantiles come
//! from the errors that the same fit makes at earlier origins.

use std::f64::consts::TAU;

use nalgebra::{DMatrix, DVector};
use sunward_domain::demand::Quantiles;

use crate::autoregression::Autoregression;
use crate::backtest::yesterday;
use crate::numbers::{LEVELS, percentiles, quantiles_of, ridge, sort_and_clamp};
use crate::{Error, Kind, Model, Moment, Past};

const STEPS_FITTED: usize = 6 * 168;
const ERROR_ORIGINS: usize = 96;
/// The spacing of the earlier origins at which errors are measured. It is coprime to 24, so that they fall at
/// every hour of the day.
const ORIGINS_APART: usize = 5;

/// The implementation of a statistical model, or `None` for other kinds. These models keep no state
/// between forecasts.
pub(super) fn of_kind(kind: Kind) -> Option<&'static dyn Model> {
    match kind {
        Kind::SeasonalNaive => Some(&SeasonalNaive),
        Kind::Arima => Some(&Arima),
        Kind::SeasonalTrend => Some(&SeasonalTrend),
        _ => None,
    }
}

/// Adds quantiles to a point forecast, from its errors at earlier origins. `path` returns the point forecast
/// for an origin.
fn with_spread(past: Past, path: impl Fn(usize) -> Vec<f32>) -> Vec<Quantiles> {
    let origins = (1..past.len()).rev().step_by(ORIGINS_APART).take(ERROR_ORIGINS);
    let mut errors = vec![Vec::new(); past.step.horizon()];
    for origin in origins {
        for ((errors, guess), actual) in errors.iter_mut().zip(path(origin)).zip(past.outcome(origin)) {
            errors.push(actual - guess);
        }
    }
    let mut spread = Quantiles::default();
    let quantiles = |(guess, errors): (f32, Vec<f32>)| {
        // With a short history, distant steps have too few errors. They reuse the spread of the previous
        // step.
        if errors.len() >= 3 {
            spread = quantiles_of(percentiles(errors, LEVELS));
        }
        sort_and_clamp(Quantiles {
            p10: guess + spread.p10.min(0.0),
            p50: guess,
            p90: guess + spread.p90.max(0.0),
        })
    };
    path(past.len()).into_iter().zip(errors).map(quantiles).collect()
}

/// The model that repeats the last day.
pub(crate) struct SeasonalNaive;

impl Model for SeasonalNaive {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let steps = 0..past.step.horizon();
        Ok(with_spread(past, |origin| {
            steps.clone().map(|ahead| yesterday(past.until(origin), ahead)).collect()
        }))
    }
}

/// An ARIMA(48,0,0) model, which is a plain autoregression on 48 lags.
pub(crate) struct Arima;

impl Model for Arima {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let past = past.last(STEPS_FITTED);
        let fit = Autoregression::fit(past.values);
        Ok(with_spread(past, |origin| fit.extend(&past.values[..origin], past.step.horizon())))
    }
}

/// A ridge regression on a piecewise-linear trend with a knot each week, daily and weekly harmonics, days
/// off, holidays and seasons.
pub(crate) struct SeasonalTrend;

const WEEKS_BACK: usize = 6;
const TERMS: usize = 1 + WEEKS_BACK + 3 + 8 + 4 + 4;

/// The regressors of [`SeasonalTrend`] for one step.
fn terms(weeks_ago: f64, moment: Moment) -> [f64; TERMS] {
    let day = f64::from(moment.minute) / 1440.0;
    let week = (f64::from(moment.weekday) + day) / 7.0;
    let waves = |phase: f64, count: u8| {
        (1..=count).flat_map(move |times| <[f64; 2]>::from((TAU * f64::from(times) * phase).sin_cos()))
    };
    let is_off = f64::from(moment.is_day_off());
    // Every trend term is zero in the future, so the forecast stays level and does not extrapolate a slope.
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
        /// The ridge penalty, equivalent to this many extra steps in which a term had no effect.
        const RIDGE_PENALTY: f64 = 5.0;
        let past = past.last(STEPS_FITTED);
        let weeks_ago = |step: usize| (past.len() as f64 - step as f64) / (7 * past.step.per_day()) as f64;
        let rows = past.moments.iter().enumerate().flat_map(|(step, moment)| terms(weeks_ago(step), *moment));
        let terms = DMatrix::from_iterator(TERMS, past.moments.len(), rows);
        let known = terms.columns(0, past.len());
        let values = DVector::from_iterator(past.len(), past.values.iter().map(|value| f64::from(*value)));
        let penalties = DVector::from_fn(TERMS, |term, _| if term == 0 { 0.0 } else { RIDGE_PENALTY });
        let fitted = terms.tr_mul(&ridge(known * known.transpose(), &(known * values), &penalties));
        let path = |origin: usize| {
            fitted.rows(origin, past.step.horizon()).iter().map(|gpus| *gpus as f32).collect()
        };
        Ok(with_spread(past, path))
    }
}
