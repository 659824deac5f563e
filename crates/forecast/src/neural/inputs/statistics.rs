//! Statistics of the past, and simple predictions for each hour to forecast.
//!
//! The calendar is used only to find the past hours that resemble a future hour. No hour or weekday has a
//! meaning of its own, so a series in the wrong time zone loses little accuracy.

use std::f32::consts::TAU;

use sunward_domain::demand::HORIZON;

use super::Inputs;
use super::scaled::{HOURS_SEEN, Scaled, WEEK};
use crate::Moment;
use crate::autoregression::Autoregression;
use crate::numbers::{mean, moving_mean, percentiles, tail};

pub(in crate::neural) const CONTEXT: usize = 84;
pub(in crate::neural) const STEP_FEATURES: usize = 14;
/// The number of predictions at the start of each step's features.
pub(super) const FORECASTS: usize = 9;

const LAGS: [usize; 9] = [1, 2, 3, 6, 12, 24, 48, 84, WEEK];

/// One candidate seasonality: a way to group hours that are expected to have similar demand.
struct Seasonality {
    /// Maps an hour to its group, or *slot*.
    slot: fn(Moment) -> usize,
    /// The age at which an hour has half the weight of the latest hour.
    half_life_hours: f32,
    /// The width of the moving average that smooths the series.
    smooth_hours: usize,
    /// The width of the moving average that is subtracted as the series' level.
    level_hours: usize,
}

const SEASONALITIES: [Seasonality; 4] = [
    Seasonality { slot: Moment::hour, half_life_hours: 48.0, smooth_hours: 1, level_hours: 25 },
    Seasonality { slot: Moment::hour, half_life_hours: 500.0, smooth_hours: 1, level_hours: 25 },
    Seasonality {
        slot: Moment::hour_and_kind_of_day,
        half_life_hours: 500.0,
        smooth_hours: 3,
        level_hours: WEEK + 1,
    },
    Seasonality {
        slot: Moment::hour_of_week,
        half_life_hours: 500.0,
        smooth_hours: 3,
        level_hours: WEEK + 1,
    },
];

/// A [`Seasonality`] fitted to a series.
struct Profile {
    /// The weighted mean deviation from the level in each slot.
    shape: [f32; WEEK],
    /// Context features: the profile's correlation with the series, its amplitude, and its mean over the last
    /// 1, 6 and 24 hours.
    features: [f32; 5],
}

impl Seasonality {
    fn measure(&self, values: &[f32], moments: &[Moment]) -> Profile {
        let smoothed = moving_mean(values, self.smooth_hours).zip(moving_mean(values, self.level_hours));
        let fade = 0.5f32.powf(self.half_life_hours.recip());
        let mut weight = fade.powi(values.len() as i32);
        let hours = smoothed.zip(moments).map(|((value, level), moment)| {
            weight /= fade;
            ((self.slot)(*moment), weight, value - level)
        });
        let hours: Vec<_> = hours.collect();
        let mut totals = [0.0; WEEK];
        let mut masses = [0.05; WEEK];
        for (slot, weight, deviation) in &hours {
            totals[*slot] += weight * deviation;
            masses[*slot] += weight;
        }
        // Compare each hour with the mean of the other hours in its slot. If the hour itself were included, a
        // single week would always appear to repeat perfectly.
        let mut agreement = 0.0;
        let mut expected = 1e-3;
        let mut found = 1e-3;
        let mut mass = 0.0;
        for (slot, weight, deviation) in &hours {
            let others = (totals[*slot] - weight * deviation) / (masses[*slot] - weight);
            agreement += weight * others * deviation;
            expected += weight * others * others;
            found += weight * deviation * deviation;
            mass += weight;
        }
        let shape: [f32; WEEK] = std::array::from_fn(|slot| totals[slot] / masses[slot]);
        let recent_mean = |count| mean(tail(&hours, count).iter().map(|(slot, ..)| shape[*slot]));
        let correlation = agreement / (expected * found).sqrt();
        let features =
            [3.0 * correlation, (expected / mass).sqrt(), recent_mean(1), recent_mean(6), recent_mean(24)];
        Profile { shape, features }
    }
}

/// The logarithm of the mean absolute change over each of the [`LAGS`], within the last `span` hours.
pub(super) fn volatility(values: &[f32], span: usize) -> impl Iterator<Item = f32> {
    LAGS.into_iter().filter(move |lag| *lag <= span).map(move |lag| {
        let values = tail(values, span + lag);
        let moves = values.iter().zip(values.iter().skip(lag)).map(|(before, after)| (after - before).abs());
        if values.len() > lag { (mean(moves) + 0.01).ln() } else { 0.0 }
    })
}

/// For each hour of the day, its latest value and its median, minimum and maximum over the last week.
fn by_hour(values: &[f32], moments: &[Moment]) -> [[f32; 4]; 24] {
    let mut hours = [(); 24].map(|()| Vec::with_capacity(8));
    for (value, moment) in tail(values, WEEK).iter().zip(tail(moments, WEEK)) {
        hours[moment.hour()].push(*value);
    }
    hours.map(|same| {
        let latest = same.last().copied().unwrap_or_default();
        let [median, least, most] = percentiles(same, [0.5, 0.0, 1.0]);
        [latest, median, least, most]
    })
}

pub(super) fn inputs(series: &Scaled) -> Inputs {
    let Scaled { values, clipped, moments, coming, zero, centre, scale } = series;
    let count = values.len();
    let mut context = vec![(count as f32 / WEEK as f32).ln(), (-zero).min(10.0)];
    context.extend((2..14).map(|back| values[count.saturating_sub(back)]));
    let day = |back: usize| tail(&clipped[..count.saturating_sub(24 * back).max(1)], 24);
    context.extend((0..7).map(|back| mean(day(back).iter().copied())));
    for span in [24, WEEK, 4 * WEEK] {
        context.extend(percentiles(tail(values, span).iter().copied(), [0.0, 0.1, 0.5, 0.9, 1.0]));
    }
    for (values, span) in [(values, 6), (values, 24), (clipped, WEEK), (clipped, HOURS_SEEN)] {
        context.extend(volatility(values, span));
    }
    let profiles = SEASONALITIES.each_ref().map(|seasonality| seasonality.measure(clipped, moments));
    context.extend(profiles.iter().flat_map(|profile| profile.features));

    let regressed = Autoregression::fit(clipped).extend(clipped, HORIZON);
    let by_hour = by_hour(values, moments);
    let in_season = mean(tail(moments, HORIZON).iter().map(|moment| moment.is_season.into()));
    let mut steps = Vec::with_capacity(HORIZON * STEP_FEATURES);
    for ((moment, regressed), ahead) in coming.iter().zip(regressed).zip(1u8..) {
        let ahead = f32::from(ahead);
        for (seasonality, profile) in SEASONALITIES.iter().zip(&profiles) {
            steps.push(profile.shape[(seasonality.slot)(*moment)]);
        }
        steps.extend(by_hour[moment.hour()]);
        steps.extend([regressed, ahead.ln() - 2.5, (TAU * ahead / 24.0).cos(), 2.0 / ahead]);
        steps.extend([
            f32::from(moment.is_holiday && !moment.is_weekend),
            f32::from(moment.is_season) - in_season,
        ]);
    }
    Inputs { context, steps, centre: *centre, scale: *scale }
}
