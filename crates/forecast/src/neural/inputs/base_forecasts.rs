//! Simple forecasts and parts of forecasts, which a network mixes with weights of its own choosing.
//!
//! The series is split into a daily pattern, a weekly pattern and a residual. Other forecasts look up the
//! past hours that resemble a coming hour.

use sunward_domain::demand::HORIZON;

use super::daily_shape::DailySpectra;
use super::scaled::{HOURS_SEEN, Scaled, WEEK};
use super::statistics::volatility;
use crate::Moment;
use crate::autoregression::Autoregression;
use crate::numbers::{mean, moving_mean, percentiles, tail};

pub(in crate::neural) const COUNT: usize = LEVELS + 14;
pub(super) const STEP_FEATURES: usize = COUNT + 4;
pub(super) const CONTEXT: usize = 51;

const LEVELS: usize = 12;
const RESIDUAL_LAGS: usize = 8;
/// The smallest spread whose logarithm is told apart, in units of the scale.
const SMALL: f32 = 0.02;

pub(super) struct BaseForecasts<'a> {
    series: &'a Scaled<'a>,
    /// The daily pattern of the last weeks, and of the last days.
    daily: [[f32; 24]; 2],
    /// How each hour of the week departs from the daily pattern, and how well that repeats.
    weekly: Weekly,
    /// The series without its daily pattern.
    residuals: Vec<f32>,
    /// The forecasts that are the same for every hour.
    levels: [f32; LEVELS],
    /// An autoregression's forecast of the residuals.
    regressed: Vec<f32>,
    /// The low, median and high value of each hour on working days, and then on days off.
    by_kind_of_day: [[f32; 3]; 48],
    /// The ratio of demand to the medians of `by_kind_of_day`, over the last 4 and 24 hours.
    ratios: [f32; 2],
    /// The mean distance of the residuals from their moving level, by hour.
    noise: [f32; 24],
}

impl<'a> BaseForecasts<'a> {
    pub fn fit(series: &'a Scaled<'a>) -> Self {
        let Scaled { values, clipped, moments, zero, .. } = series;
        let spectra = DailySpectra::of(&detrended(clipped, 25), moments);
        let daily = [21.0, 3.0].map(|half_life_days| spectra.shape(half_life_days));
        let residuals: Vec<_> =
            clipped.iter().zip(*moments).map(|(value, moment)| value - daily[0][moment.hour()]).collect();
        let weekly = Weekly::fit(&residuals, moments);
        let by_kind_of_day = by_kind_of_day(series);
        let ratios = [4, 24].map(|hours| {
            let usual =
                tail(moments, hours).iter().map(|moment| by_kind_of_day[moment.hour_and_kind_of_day()][1]);
            let found = mean(tail(values, hours).iter().copied());
            ((found - zero + 0.2) / (mean(usual) - zero + 0.2)).min(3.0)
        });
        let last = moments[moments.len() - 1];
        let back = |hours: usize| residuals[residuals.len().saturating_sub(hours)];
        let [day, week, fortnight, all] =
            [24, WEEK, 2 * WEEK, HOURS_SEEN].map(|hours| median(tail(&residuals, hours)));
        let levels = [
            back(1),
            back(2) - back(1),
            smoothed(&residuals, 3.0),
            smoothed(&residuals, 12.0),
            smoothed(&residuals, 60.0),
            day,
            week,
            fortnight,
            all,
            daily[1][last.hour()],
            weekly.at(last),
            by_kind_of_day[last.hour_and_kind_of_day()][1],
        ];
        let regressed = Autoregression::with_lags(&residuals, RESIDUAL_LAGS).extend(&residuals, HORIZON);
        let noise = noise_by_hour(&residuals, moments);
        Self { series, daily, weekly, residuals, levels, regressed, by_kind_of_day, ratios, noise }
    }

    /// Statistics that tell which of the forecasts to trust.
    pub fn context(&self) -> Vec<f32> {
        let mut context = self.levels.to_vec();
        context.extend(volatility(&self.residuals, HOURS_SEEN));
        context.extend(volatility(&self.residuals, 48));
        context.extend(slow_changes(&self.residuals));
        let changes: Vec<_> = self.residuals.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let sizes = tail(&changes, 2 * WEEK).iter().map(|change| change.abs());
        context.extend(percentiles(sizes, [0.25, 0.5, 0.95]).map(|size| (size + SMALL).ln()));
        context.push(3.0 * correlation(changes.iter().copied().zip(changes.iter().copied().skip(1))));
        context.push(3.0 * correlation(changes.iter().map(|change| (*change, change.abs()))));
        context.extend(self.daily.map(|shape| (mean(shape.map(f32::abs)) + SMALL).ln()));
        context.push(3.0 * self.weekly.correlation);
        context.extend(self.ratios.map(|ratio| 2.0 * (ratio - 1.0)));
        context.push((self.noise[self.series.moments[self.residuals.len() - 1].hour()] + SMALL).ln());
        context
    }

    /// The forecasts for the hour `ahead`, counted from 0. Some are differences from another forecast, or
    /// sizes by which to shift one.
    pub fn forecasts(&self, ahead: usize) -> impl Iterator<Item = f32> + use<> {
        let Scaled { values, coming, zero, .. } = self.series;
        let moment = coming[ahead];
        let [low, usual, high] = self.by_kind_of_day[moment.hour_and_kind_of_day()];
        let weeks_ago = |weeks: usize| values.get((values.len() + ahead).checked_sub(weeks * WEEK)?).copied();
        let [rescaled_by_hours, rescaled_by_day] = self.ratios.map(|ratio| (usual - zero) * (ratio - 1.0));
        let daily = self.daily[0][moment.hour()];
        let weekly = self.weekly.at(moment);
        let same_weekday =
            weeks_ago(1).map_or(usual, |_| percentiles((1..=6).map_while(weeks_ago), [0.5])[0]);
        self.levels.into_iter().chain([
            daily,
            self.daily[1][moment.hour()],
            weekly,
            weekly * self.weekly.correlation.max(0.0),
            daily + self.regressed[ahead],
            low - usual,
            usual,
            high - usual,
            rescaled_by_hours,
            rescaled_by_day,
            weeks_ago(1).unwrap_or(usual) - usual,
            same_weekday - usual,
            (usual - zero).min(3.0),
            self.noise[moment.hour()],
        ])
    }

    /// Features that tell how uncertain the hour `ahead` is.
    pub fn spreads(&self, ahead: usize) -> [f32; STEP_FEATURES - COUNT] {
        let Scaled { moments, coming, zero, .. } = self.series;
        let moment = coming[ahead];
        let [low, usual, high] = self.by_kind_of_day[moment.hour_and_kind_of_day()];
        [
            (high - low + SMALL).ln(),
            (usual - zero + SMALL).min(20.0).ln(),
            (self.noise[moment.hour()] + SMALL).ln(),
            f32::from(moment.is_day_off()) - f32::from(moments[moments.len() - 1].is_day_off()),
        ]
    }
}

/// A smooth pattern over the hours of the week.
struct Weekly {
    shape: [f32; WEEK],
    /// The correlation of each hour with the same hour of the other weeks.
    correlation: f32,
}

impl Weekly {
    fn fit(residuals: &[f32], moments: &[Moment]) -> Self {
        let deviations: Vec<_> = moving_mean(&detrended(residuals, WEEK + 1), 13).collect();
        let hours = || moments.iter().map(|moment| moment.hour_of_week()).zip(&deviations);
        let mut totals = [0.0; WEEK];
        let mut counts = [0.5; WEEK];
        for (slot, deviation) in hours() {
            totals[slot] += deviation;
            counts[slot] += 1.0;
        }
        let others = hours().map(|(slot, own)| (*own, (totals[slot] - own) / (counts[slot] - 1.0)));
        let correlation = correlation(others);
        Self { shape: std::array::from_fn(|slot| totals[slot] / counts[slot]), correlation }
    }

    fn at(&self, moment: Moment) -> f32 {
        self.shape[moment.hour_of_week()]
    }
}

/// The low, median and high value in each [`Moment::hour_and_kind_of_day`] over the last four weeks. An empty
/// slot takes the values of the same hour on the other kind of day.
fn by_kind_of_day(series: &Scaled) -> [[f32; 3]; 48] {
    let mut slots = [(); 48].map(|()| Vec::with_capacity(20));
    for (value, moment) in tail(&series.values, 4 * WEEK).iter().zip(tail(series.moments, 4 * WEEK)) {
        slots[moment.hour_and_kind_of_day()].push(*value);
    }
    std::array::from_fn(|slot| {
        let slot = if slots[slot].is_empty() { (slot + 24) % 48 } else { slot };
        percentiles(slots[slot].iter().copied(), [0.15, 0.5, 0.85])
    })
}

/// How the level moves over days, which tells a series that returns to its level from one that wanders: the
/// size of its changes, and its autocorrelation, at lags from half a day to two weeks.
fn slow_changes(residuals: &[f32]) -> Vec<f32> {
    let half_days: Vec<_> = residuals.rchunks(12).map(|hours| mean(hours.iter().copied())).collect();
    let level = median(&half_days);
    let describe = |lag: usize| {
        let pairs = || half_days.iter().zip(half_days.iter().skip(lag)).map(|(a, b)| (a - level, b - level));
        let [usual] = percentiles(pairs().map(|(a, b)| (a - b).abs()), [0.5]);
        [if half_days.len() > lag { (usual + SMALL).ln() } else { 0.0 }, 2.0 * correlation(pairs())]
    };
    [1, 2, 4, 7, 14, 28].into_iter().flat_map(describe).collect()
}

fn noise_by_hour(residuals: &[f32], moments: &[Moment]) -> [f32; 24] {
    let mut totals = [0.0; 24];
    for (deviation, moment) in detrended(residuals, 7).iter().zip(moments) {
        totals[moment.hour()] += deviation.abs();
    }
    totals.map(|total| total / residuals.len().div_ceil(24) as f32)
}

/// The distances of `values` from their moving mean.
fn detrended(values: &[f32], width: usize) -> Vec<f32> {
    values.iter().zip(moving_mean(values, width)).map(|(value, level)| value - level).collect()
}

/// The exponentially weighted mean of `values`, with a time constant of `hours`.
fn smoothed(values: &[f32], hours: f32) -> f32 {
    let kept = (-hours.recip()).exp();
    let add = |(total, mass): (f32, f32), value: &f32| (total * kept + value, mass * kept + 1.0);
    let (total, mass) = tail(values, 6 * hours as usize).iter().fold((0.0, 0.0), add);
    total / mass
}

fn median(values: &[f32]) -> f32 {
    percentiles(values.iter().copied(), [0.5])[0]
}

/// The correlation of two quantities about zero.
fn correlation(pairs: impl Iterator<Item = (f32, f32)>) -> f32 {
    let add = |[ab, aa, bb]: [f32; 3], (a, b): (f32, f32)| [ab + a * b, aa + a * a, bb + b * b];
    let [ab, aa, bb] = pairs.fold([0.0, 1e-3, 1e-3], add);
    ab / (aa * bb).sqrt()
}
