//! What the pretrained network sees: statistics of the past, and simple guesses at each coming hour.
//!
//! The calendar only says which past hours are like a coming one. No hour or weekday means anything in
//! itself, so a series in the wrong time zone loses little. The weights depend on every number here.

use std::f32::consts::TAU;

use sunward_domain::demand::HORIZON;

use crate::models::Autoregression;
use crate::neural::Inputs;
use crate::numbers::{mean, percentiles};
use crate::{Moment, Past};

pub(super) const HOURS_SEEN: usize = 6 * WEEK;
pub(super) const CONTEXT: usize = 84;
pub(super) const STEP_FEATURES: usize = 14;

const WEEK: usize = 168;
const LAGS: [usize; 9] = [1, 2, 3, 6, 12, 24, 48, 84, WEEK];
/// In scales from the median. Outliers count in full only in the last day.
const CLIP: f32 = 5.0;

/// A way in which a series may repeat itself.
struct Habit {
    /// Hours in the same slot are alike.
    slot: fn(Moment) -> usize,
    half_life_hours: f32,
    /// The series is smoothed over this many hours, and its level over `level_hours` is taken out.
    smooth_hours: usize,
    level_hours: usize,
}

const HABITS: [Habit; 4] = [
    Habit { slot: Moment::hour, half_life_hours: 48.0, smooth_hours: 1, level_hours: 25 },
    Habit { slot: Moment::hour, half_life_hours: 500.0, smooth_hours: 1, level_hours: 25 },
    Habit {
        slot: |moment| moment.hour() + 24 * usize::from(moment.is_day_off()),
        half_life_hours: 500.0,
        smooth_hours: 3,
        level_hours: WEEK + 1,
    },
    Habit {
        slot: |moment| moment.hour() + 24 * usize::from(moment.feels_like),
        half_life_hours: 500.0,
        smooth_hours: 3,
        level_hours: WEEK + 1,
    },
];

impl Habit {
    /// The mean departure from the level in each slot, and figures of how well that has fitted.
    fn measure(&self, values: &[f32], moments: &[Moment]) -> ([f32; WEEK], [f32; 5]) {
        let smoothed = moving_mean(values, self.smooth_hours).zip(moving_mean(values, self.level_hours));
        let fade = 0.5f32.powf(self.half_life_hours.recip());
        let mut weight = fade.powi(values.len() as i32);
        let hours = smoothed.zip(moments).map(|((value, level), moment)| {
            weight /= fade;
            ((self.slot)(*moment), weight, value - level)
        });
        let hours: Vec<_> = hours.collect();
        let (mut totals, mut masses) = ([0.0; WEEK], [0.05; WEEK]);
        for (slot, weight, departure) in &hours {
            totals[*slot] += weight * departure;
            masses[*slot] += weight;
        }
        // Each hour is held against the others in its slot, or one week would always seem to repeat itself.
        let (mut agreement, mut expected, mut found, mut mass) = (0.0, 1e-3, 1e-3, 0.0);
        for (slot, weight, departure) in &hours {
            let others = (totals[*slot] - weight * departure) / (masses[*slot] - weight);
            agreement += weight * others * departure;
            expected += weight * others * others;
            found += weight * departure * departure;
            mass += weight;
        }
        let shape: [f32; WEEK] = std::array::from_fn(|slot| totals[slot] / masses[slot]);
        let lately = |count| mean(tail(&hours, count).iter().map(|(slot, ..)| shape[*slot]));
        let correlation = agreement / (expected * found).sqrt();
        (shape, [3.0 * correlation, (expected / mass).sqrt(), lately(1), lately(6), lately(24)])
    }
}

fn tail<T>(values: &[T], count: usize) -> &[T] {
    &values[values.len().saturating_sub(count)..]
}

fn moving_mean(values: &[f32], width: usize) -> impl Iterator<Item = f32> {
    let mut totals = vec![0.0];
    values.iter().for_each(|value| totals.push(totals[totals.len() - 1] + f64::from(*value)));
    (0..values.len()).map(move |index| {
        let (from, to) = (index.saturating_sub(width / 2), values.len().min(index + width / 2 + 1));
        ((totals[to] - totals[from]) / (to - from) as f64) as f32
    })
}

/// How far the series has moved over each lag, within the last `span` hours.
fn restlessness(values: &[f32], span: usize) -> impl Iterator<Item = f32> {
    LAGS.into_iter().filter(move |lag| *lag <= span).map(move |lag| {
        let values = tail(values, span + lag);
        let moves = values.iter().zip(values.iter().skip(lag)).map(|(before, after)| (after - before).abs());
        if values.len() > lag { (mean(moves) + 0.01).ln() } else { 0.0 }
    })
}

/// For each hour of the day: its last value, and its median, least and most in the last week.
fn by_hour(values: &[f32], moments: &[Moment]) -> [[f32; 4]; 24] {
    std::array::from_fn(|hour| {
        let week = tail(values, WEEK).iter().zip(tail(moments, WEEK));
        let mut same = week.filter(|(_, moment)| moment.hour() == hour).map(|(value, _)| *value);
        let [median, least, most] = percentiles(same.clone(), [0.5, 0.0, 1.0]);
        [same.next_back().unwrap_or_default(), median, least, most]
    })
}

/// Everything is measured from the last value, in mean distances from the last week's median.
pub(in crate::neural) fn inputs(past: Past) -> Inputs {
    let past = past.last(HOURS_SEEN);
    let (count, gpus, moments) = (past.len(), past.values, &past.moments[..past.len()]);
    let (last, [median]) = (gpus[count - 1], percentiles(tail(gpus, WEEK).iter().copied(), [0.5]));
    let distance = |gpus: &[f32]| mean(gpus.iter().map(|value| (value - median).abs()));
    // A few hours cannot show how far a series moves, so its level stands in.
    let doubt = median * (1e-4 + 0.3 / (count * count) as f32);
    let scale = 0.7 * distance(tail(gpus, WEEK)) + 0.3 * distance(gpus) + doubt;
    // Just after a spike, the way back down must stay within what the network has seen.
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
        context.extend(restlessness(values, span));
    }
    let habits = HABITS.each_ref().map(|habit| habit.measure(&clipped, moments));
    context.extend(habits.iter().flat_map(|(_, fit)| fit));

    let (regressed, by_hour) =
        (Autoregression::fit(&clipped).extend(&clipped, HORIZON), by_hour(&values, moments));
    let in_season = mean(tail(moments, HORIZON).iter().map(|moment| moment.is_season.into()));
    let mut steps = Vec::with_capacity(HORIZON * STEP_FEATURES);
    for ((moment, regressed), ahead) in past.coming().iter().zip(regressed).zip(1u8..) {
        let ahead = f32::from(ahead);
        steps.extend(HABITS.iter().zip(&habits).map(|(habit, (shape, _))| shape[(habit.slot)(*moment)]));
        steps.extend(by_hour[moment.hour()]);
        steps.extend([regressed, ahead.ln() - 2.5, (TAU * ahead / 24.0).cos(), 2.0 / ahead]);
        steps.extend([
            f32::from(moment.is_holiday && !moment.is_weekend),
            f32::from(moment.is_season) - in_season,
        ]);
    }
    Inputs { context, steps, centre: last, scale }
}
