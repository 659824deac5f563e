//! The inputs of the pretrained network: statistics of the past, and simple predictions for each hour to
//! forecast.
//!
//! The calendar is used only to find the past hours that resemble a future hour. No hour or weekday has a
//! meaning of its own, so a series in the wrong time zone loses little accuracy. Changing any number in this
//! file invalidates the built-in weights.

use std::f32::consts::TAU;

use sunward_domain::demand::HORIZON;

use crate::autoregression::Autoregression;
use crate::neural::Inputs;
use crate::numbers::{mean, percentiles};
use crate::{Moment, Past};

pub(super) const HOURS_SEEN: usize = 6 * WEEK;
pub(super) const CONTEXT: usize = 84;
pub(super) const STEP_FEATURES: usize = 14;

const WEEK: usize = 168;
const LAGS: [usize; 9] = [1, 2, 3, 6, 12, 24, 48, 84, WEEK];
/// The distance from the median, in units of the scale, at which values are clipped. The daily means, the
/// seasonal profiles, the autoregression and the long-range volatility use the clipped values.
const CLIP: f32 = 5.0;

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
        slot: |moment| moment.hour() + 24 * usize::from(moment.is_day_off()),
        half_life_hours: 500.0,
        smooth_hours: 3,
        level_hours: WEEK + 1,
    },
    Seasonality {
        slot: |moment| moment.hour() + 24 * usize::from(moment.effective_weekday),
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

fn tail<T>(values: &[T], count: usize) -> &[T] {
    &values[values.len().saturating_sub(count)..]
}

fn moving_mean(values: &[f32], width: usize) -> impl Iterator<Item = f32> {
    let mut totals = vec![0.0];
    values.iter().for_each(|value| totals.push(totals[totals.len() - 1] + f64::from(*value)));
    (0..values.len()).map(move |index| {
        let from = index.saturating_sub(width / 2);
        let to = values.len().min(index + width / 2 + 1);
        ((totals[to] - totals[from]) / (to - from) as f64) as f32
    })
}

/// The logarithm of the mean absolute change over each of the [`LAGS`], within the last `span` hours.
fn volatility(values: &[f32], span: usize) -> impl Iterator<Item = f32> {
    LAGS.into_iter().filter(move |lag| *lag <= span).map(move |lag| {
        let values = tail(values, span + lag);
        let moves = values.iter().zip(values.iter().skip(lag)).map(|(before, after)| (after - before).abs());
        if values.len() > lag { (mean(moves) + 0.01).ln() } else { 0.0 }
    })
}

/// For each hour of the day, its latest value and its median, minimum and maximum over the last week.
fn by_hour(values: &[f32], moments: &[Moment]) -> [[f32; 4]; 24] {
    std::array::from_fn(|hour| {
        let week = tail(values, WEEK).iter().zip(tail(moments, WEEK));
        let mut same = week.filter(|(_, moment)| moment.hour() == hour).map(|(value, _)| *value);
        let [median, least, most] = percentiles(same.clone(), [0.5, 0.0, 1.0]);
        [same.next_back().unwrap_or_default(), median, least, most]
    })
}

/// Computes the network's inputs. Values are centred on the last value, and scaled by their mean distance
/// from the last week's median.
pub(in crate::neural) fn inputs(past: Past) -> Inputs {
    let past = past.last(HOURS_SEEN);
    let count = past.len();
    let gpus = past.values;
    let moments = &past.moments[..count];
    let last = gpus[count - 1];
    let [median] = percentiles(tail(gpus, WEEK).iter().copied(), [0.5]);
    let distance = |gpus: &[f32]| mean(gpus.iter().map(|value| (value - median).abs()));
    // A few hours of history cannot show how much a series varies, so a fraction of its level is added.
    let prior = median * (1e-4 + 0.3 / (count * count) as f32);
    let scale = 0.7 * distance(tail(gpus, WEEK)) + 0.3 * distance(gpus) + prior;
    // Just after a spike, widen the scale so that a return to the median stays within the range seen in
    // training.
    let scale = scale.max((last - median).abs() / 6.0);
    let scaled = |gpus: f32| gpus / scale.max(f32::MIN_POSITIVE);
    let values: Vec<_> = gpus.iter().map(|value| scaled(value - last)).collect();
    let middle = scaled(median - last);
    let clipped: Vec<_> = values.iter().map(|value| value.max(middle - CLIP).min(middle + CLIP)).collect();

    let mut context = vec![(count as f32 / WEEK as f32).ln(), scaled(last).min(10.0)];
    context.extend((2..14).map(|back| values[count.saturating_sub(back)]));
    let day = |back: usize| tail(&clipped[..count.saturating_sub(24 * back).max(1)], 24);
    context.extend((0..7).map(|back| mean(day(back).iter().copied())));
    for span in [24, WEEK, 4 * WEEK] {
        context.extend(percentiles(tail(&values, span).iter().copied(), [0.0, 0.1, 0.5, 0.9, 1.0]));
    }
    for (values, span) in [(&values, 6), (&values, 24), (&clipped, WEEK), (&clipped, HOURS_SEEN)] {
        context.extend(volatility(values, span));
    }
    let profiles = SEASONALITIES.each_ref().map(|seasonality| seasonality.measure(&clipped, moments));
    context.extend(profiles.iter().flat_map(|profile| profile.features));

    let regressed = Autoregression::fit(&clipped).extend(&clipped, HORIZON);
    let by_hour = by_hour(&values, moments);
    let in_season = mean(tail(moments, HORIZON).iter().map(|moment| moment.is_season.into()));
    let mut steps = Vec::with_capacity(HORIZON * STEP_FEATURES);
    for ((moment, regressed), ahead) in past.coming().iter().zip(regressed).zip(1u8..) {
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
    Inputs { context, steps, centre: last, scale }
}
