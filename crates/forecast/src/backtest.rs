//! A backtest forecasts from several past times, called origins, and scores each forecast against what
//! happened.

use serde::Serialize;
use sunward_domain::demand::{Quantiles, Step};

use crate::numbers::{mean, percentiles, pinball};
use crate::{Error, Model, Past};

/// The quantile of the actual values from which a value counts as a peak.
const PEAK_LEVEL: f32 = 0.9;

/// One model's forecasts from several origins of a known series.
pub struct Backtest<'a> {
    known: Past<'a>,
    /// Each origin, as a number of steps into the series, with the forecast made there.
    pub forecasts: Vec<(usize, Vec<Quantiles>)>,
    /// The sorted indices of steps that are not scored, because their values only fill gaps in the data.
    unscored: &'a [usize],
}

/// A backtest's accuracy over one band of horizons.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Scores {
    /// The first step ahead that the scores cover, counting from 1.
    pub from_step: usize,
    /// The last step ahead that the scores cover.
    pub to_step: usize,
    /// The symmetric mean absolute percentage error of the median.
    pub smape_pct: f32,
    /// The mean absolute error, divided by that of a forecast that repeats yesterday. `None` if repeating
    /// yesterday made no error.
    pub mase: Option<f32>,
    /// The mean quantile loss, with the same divisor as `mase`.
    pub pinball: Option<f32>,
    /// The root mean squared error of the median, in GPUs.
    pub rmse: f32,
    /// The coefficient of determination. `None` if demand never changed.
    pub r2: Option<f32>,
    /// The mean absolute error on the highest tenth of the actual values, as a percentage of their mean.
    pub peak_error_pct: Option<f32>,
    /// The fraction of actual values that lie between p10 and p90.
    pub coverage: f32,
}

/// One step of one forecast, with the value that occurred.
#[derive(Clone, Copy)]
pub(crate) struct Outcome {
    pub origin: usize,
    pub ahead: usize,
    pub forecast: Quantiles,
    pub actual: f32,
}

impl<'a> Backtest<'a> {
    pub fn run(
        model: &dyn Model,
        known: Past<'a>,
        origins: impl IntoIterator<Item = usize>,
    ) -> Result<Self, Error> {
        let forecasts = origins.into_iter().map(|origin| Ok((origin, model.forecast(known.until(origin))?)));
        Ok(Self::of(known, forecasts.collect::<Result<_, Error>>()?))
    }

    pub(crate) fn of(known: Past<'a>, forecasts: Vec<(usize, Vec<Quantiles>)>) -> Self {
        Self { known, forecasts, unscored: &[] }
    }

    /// Excludes the steps with the sorted indices `filled` from scoring.
    pub fn leaving_out(self, filled: &'a [usize]) -> Self {
        Self { unscored: filled, ..self }
    }

    /// Every forecast step whose actual value is known.
    pub(crate) fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.forecasts.iter().flat_map(move |(origin, forecast)| {
            let steps = forecast.iter().zip(self.known.outcome(*origin)).enumerate();
            let steps =
                steps.filter(move |(ahead, _)| self.unscored.binary_search(&(origin + ahead)).is_err());
            steps.map(|(ahead, (forecast, actual))| Outcome {
                origin: *origin,
                ahead,
                forecast: *forecast,
                actual: *actual,
            })
        })
    }

    /// The mean quantile loss, in GPUs.
    pub(crate) fn loss(&self) -> f32 {
        mean(self.outcomes().map(|outcome| pinball(outcome.forecast, outcome.actual)))
    }

    /// The scores for each band of horizons, up to `horizon` steps ahead.
    pub fn scores(&self, horizon: usize) -> Vec<Scores> {
        let bands = bands(self.known.step).into_iter().map(|band| band.start..band.end.min(horizon));
        bands.filter_map(|band| self.score(band)).collect()
    }

    fn score(&self, band: std::ops::Range<usize>) -> Option<Scores> {
        let outcomes: Vec<_> = self.outcomes().filter(|outcome| band.contains(&outcome.ahead)).collect();
        let average = |of: &dyn Fn(&Outcome) -> f32| mean(outcomes.iter().map(of));
        let ratio = |part: f32, whole: f32| (whole > 0.0).then(|| part / whole);
        let error = |outcome: &Outcome| (outcome.actual - outcome.forecast.p50).abs();
        let naive = average(&|it| (it.actual - yesterday(self.known.until(it.origin), it.ahead)).abs());
        let level = average(&|it| it.actual);
        let squared = average(&|it| error(it).powi(2));
        let [high] = percentiles(outcomes.iter().map(|it| it.actual), [PEAK_LEVEL]);
        let at_peaks = |of: &dyn Fn(&Outcome) -> f32| {
            average(&|it| if it.actual >= high && it.actual > 0.0 { of(it) } else { 0.0 })
        };
        (!outcomes.is_empty()).then(|| Scores {
            from_step: band.start + 1,
            to_step: band.end,
            smape_pct: average(&|it| ratio(200.0 * error(it), it.actual + it.forecast.p50).unwrap_or(0.0)),
            mase: ratio(average(&error), naive),
            pinball: ratio(average(&|it| pinball(it.forecast, it.actual)), naive),
            rmse: squared.sqrt(),
            r2: ratio(squared, average(&|it| (it.actual - level).powi(2))).map(|left| 1.0 - left),
            peak_error_pct: ratio(100.0 * at_peaks(&error), at_peaks(&|it| it.actual)),
            coverage: average(&|it| f32::from((it.forecast.p10..=it.forecast.p90).contains(&it.actual))),
        })
    }
}

/// One value for each band of horizons: near, middle and far.
pub(crate) type PerBand<T> = [T; 3];

/// The steps ahead that belong to each band. Bands are scored separately because their errors differ widely.
pub(crate) fn bands(step: Step) -> PerBand<std::ops::Range<usize>> {
    match step {
        Step::Hour => [0..6, 6..24, 24..step.horizon()],
        Step::FiveMinutes => [0..1, 1..4, 4..step.horizon()],
    }
}

/// The seasonal-naive forecast for the step `ahead`: the value at the same time on the last known day. With
/// less than a day of history, it is the last value.
pub(crate) fn yesterday(past: Past, ahead: usize) -> f32 {
    let day = past.step.per_day();
    past.values[past.len().checked_sub(day).map_or(past.len() - 1, |from| from + ahead % day)]
}
