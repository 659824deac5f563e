//! Forecasts from past origins, and how they compare with what happened.

use serde::Serialize;
use sunward_domain::demand::{Quantiles, Step};

use crate::numbers::{mean, percentiles, pinball};
use crate::{Error, Model, Past};

/// Values above this share of those tested are the peaks.
const PEAK_LEVEL: f32 = 0.9;

/// A forecast from each origin.
pub struct Backtest<'a> {
    known: Past<'a>,
    pub forecasts: Vec<(usize, Vec<Quantiles>)>,
    /// Steps whose values were made up to fill a gap, in order.
    unscored: &'a [usize],
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Scores {
    /// The steps ahead that these are for, counting from 1.
    pub from_step: usize,
    pub to_step: usize,
    pub smape_pct: f32,
    /// The mean error over that of the same time yesterday. Absent where yesterday was always right.
    pub mase: Option<f32>,
    /// The quantile loss, over the same.
    pub pinball: Option<f32>,
    pub rmse: f32,
    /// Absent where demand never changed.
    pub r2: Option<f32>,
    /// The mean error in the highest tenth of the values, as a share of them.
    pub peak_error_pct: Option<f32>,
    /// The share of values from p10 to p90.
    pub coverage: f32,
}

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

    pub fn leaving_out(self, filled: &'a [usize]) -> Self {
        Self { unscored: filled, ..self }
    }

    /// Every forecast step whose value is known.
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

    /// For each band of horizons up to `horizon` steps.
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
        let (level, squared) = (average(&|it| it.actual), average(&|it| error(it).powi(2)));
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

/// Near, middle and far horizons, whose errors differ most.
pub(crate) fn bands(step: Step) -> [std::ops::Range<usize>; 3] {
    match step {
        Step::Hour => [0..6, 6..24, 24..step.horizon()],
        Step::FiveMinutes => [0..1, 1..4, 4..step.horizon()],
    }
}

/// The last day, repeated. With less than a day, the last value.
pub(crate) fn yesterday(past: Past, ahead: usize) -> f32 {
    let day = past.step.per_day();
    past.values[past.len().checked_sub(day).map_or(past.len() - 1, |from| from + ahead % day)]
}
