//! When the users of a synthetic cluster are active: their calendar, and their daily and weekly habits.

use std::f32::consts::TAU;

use super::generator::{Generator, HOURS};
use crate::Moment;
use crate::numbers::{mean, standard_deviation};

const SATURDAY: u8 = 5;

/// A calendar that starts on a random weekday, with a few holidays and sometimes a season.
pub(super) fn calendar(random: &mut Generator) -> Vec<Moment> {
    let first_day = random.below(7);
    let season_from = if random.chance(0.3) { random.below(HOURS / 24) } else { HOURS };
    let season = season_from..season_from + 4 + random.below(28);
    let days = (0..HOURS / 24).flat_map(|day| {
        let weekday = ((first_day + day) % 7) as u8;
        let is_holiday = random.chance(0.025);
        let is_season = season.contains(&day);
        let is_weekend = weekday >= SATURDAY;
        let effective_weekday = if is_holiday && !is_weekend { SATURDAY + 1 } else { weekday };
        (0..24).map(move |hour| Moment {
            minute: hour * 60,
            weekday,
            effective_weekday,
            is_weekend,
            is_holiday,
            is_season,
        })
    });
    days.collect()
}

/// The logarithm of the users' activity in each hour: daily and weekly patterns, plus random
/// changes over hours, days and weeks.
pub(super) fn activity(random: &mut Generator, calendar: &[Moment]) -> Vec<f32> {
    let shape = day_shape(random);
    let other_shape = day_shape(random);
    let shift = random.below(24);
    let daily = random.log_uniform_or_zero(0.8, 0.08, 1.0);
    let rest = random.log_uniform_or_zero(0.5, 0.1, 1.5);
    let weekly = random.log_uniform_or_zero(0.25, 0.02, 0.2);
    let daily_at_rest = if rest > 0.0 { random.between(0.2, 1.0) } else { 1.0 };
    let slowdown = rest * random.between(0.0, 0.5);
    let weekdays = [(); 7].map(|()| random.normal() * weekly);
    let [amplitude, morph] = [(); 2].map(|()| {
        let size = random.between(0.0, 0.6);
        random.drift(size, 48.0..600.0, 0.0)
    });
    let short = random.log_uniform(0.08, 0.5);
    let long = random.log_uniform_or_zero(0.4, 0.02, 0.35);
    let noise = random.drift(short, 1.0..24.0, 0.0);
    let waves = random.log_uniform_or_zero(0.4, 0.05, 0.35);
    let cycle = random.cycle(waves, 40.0..250.0);
    let trend = random.drift(long, 100.0..1000.0, 0.0);
    let wander = |hour: usize| noise[hour] + cycle[hour] + trend[hour];
    if random.chance(0.12) {
        // A strict timetable, with almost no activity outside working hours, and usually none on days
        // off.
        let length = 4 + random.below(11);
        let depth = random.log_uniform(1.5, 8.0);
        let drift_scale = random.log_uniform(0.1, 1.0);
        let rests = random.chance(0.8);
        let level = |(hour, moment): (usize, &Moment)| {
            let is_idle = (hour + shift) % 24 >= length || rests && moment.is_day_off();
            (wander(hour) * drift_scale + 1.0 - depth * f32::from(is_idle)).min(3.0)
        };
        return calendar.iter().enumerate().map(level).collect();
    }
    let level = |(hour, moment): (usize, &Moment)| {
        let day = daily * amplitude[hour].exp() * (shape[hour % 24] + morph[hour] * other_shape[hour % 24]);
        let seasonal = if moment.is_day_off() {
            day * daily_at_rest - rest
        } else {
            day - slowdown * f32::from(moment.is_season)
        };
        (seasonal + weekdays[(hour + shift) / 24 % 7] + wander(hour)).min(3.0)
    };
    calendar.iter().enumerate().map(level).collect()
}

/// A random daily pattern, with a mean of zero and a standard deviation of one.
pub(super) fn day_shape(random: &mut Generator) -> [f32; 24] {
    let shape: [f32; 24] = if random.chance(0.3) {
        // A single block of busy hours, such as office hours or a nightly batch.
        let start = random.below(24);
        let length = 4 + random.below(13);
        std::array::from_fn(|hour| f32::from((hour + start) % 24 < length))
    } else if random.chance(0.4) {
        // A few peaks, such as a morning, an afternoon and an evening.
        let start = random.between(0.0, 24.0);
        let peaks: Vec<_> = (0..2 + random.below(3))
            .map(|_| {
                (start + random.between(0.0, 15.0), random.log_uniform(0.8, 3.5), random.between(0.4, 1.0))
            })
            .collect();
        let at = |hour: f32| {
            let height = |(centre, width, size): &(f32, f32, f32)| {
                let distance = (hour - centre + 12.0).rem_euclid(24.0) - 12.0;
                size * (-0.5 * (distance / width).powi(2)).exp()
            };
            (peaks.iter().map(height).sum::<f32>() + 0.2).ln()
        };
        std::array::from_fn(|hour| at(hour as f32))
    } else {
        let fall = random.between(1.0, 2.5);
        let waves = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0]
            .map(|times| (times, random.normal() / times.powf(fall), random.between(0.0, 1.0)));
        let at = |day: f32| {
            waves.iter().map(|(times, size, phase)| size * (TAU * (times * day + phase)).cos()).sum()
        };
        std::array::from_fn(|hour| at(hour as f32 / 24.0))
    };
    let centre = mean(shape);
    let spread = standard_deviation(&shape);
    shape.map(|value| (value - centre) / spread)
}
