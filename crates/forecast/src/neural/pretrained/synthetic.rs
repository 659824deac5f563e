//! Generates the synthetic demand on which the pretrained network is trained. No real series went into its
//! weights.
//!
//! The order of the random draws determines the series, and therefore the weights that a seed produces.

use std::f32::consts::TAU;

use rand::Rng;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Poisson, StandardNormal};

use crate::Moment;
use crate::numbers::{mean, percentiles};

pub(super) const HOURS: usize = 10 * 168;
const SATURDAY: u8 = 5;

pub(super) struct Generator<'a>(pub &'a mut ChaCha8Rng);

impl Generator<'_> {
    /// Generates one series. Returns its values, and the calendar that the network is given, which may be
    /// wrong.
    pub fn series(&mut self) -> (Vec<f32>, Vec<Moment>) {
        let given = self.calendar();
        let mut actual = given.clone();
        if self.chance(0.4) {
            // The real calendar is offset from the given one, by a time zone or by days.
            let shift = if self.chance(0.6) { HOURS - 12 + self.below(25) } else { self.below(168) };
            actual.rotate_right(shift % HOURS);
        }
        let activity = self.activity(&actual);
        let values = match self.between(0.0, 1.0) {
            ..0.15 => self.cluster(&activity).arrivals,
            ..0.7 => {
                let in_use = self.cluster(&activity).in_use;
                self.add_disturbances(in_use, &activity, &actual)
            }
            _ => {
                let smooth = self.smooth(&activity);
                self.add_disturbances(smooth, &activity, &actual)
            }
        };
        (values, given)
    }

    fn calendar(&mut self) -> Vec<Moment> {
        let first_day = self.below(7);
        let season_from = if self.chance(0.3) { self.below(HOURS / 24) } else { HOURS };
        let season = season_from..season_from + 4 + self.below(28);
        let days = (0..HOURS / 24).flat_map(|day| {
            let weekday = ((first_day + day) % 7) as u8;
            let is_holiday = self.chance(0.025);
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

    /// The logarithm of the users' activity in each hour: daily and weekly patterns, plus short-term and
    /// long-term random drift.
    fn activity(&mut self, calendar: &[Moment]) -> Vec<f32> {
        let shape = self.day_shape();
        let other_shape = self.day_shape();
        let shift = self.below(24);
        let daily = self.log_uniform_or_zero(0.8, 0.08, 1.0);
        let rest = self.log_uniform_or_zero(0.65, 0.1, 1.5);
        let weekly = self.log_uniform_or_zero(0.4, 0.02, 0.2);
        let daily_at_rest = if rest > 0.0 { self.between(0.2, 1.0) } else { 1.0 };
        let slowdown = rest * self.between(0.0, 0.5);
        let weekdays = [(); 7].map(|()| self.normal() * weekly);
        let [amplitude, morph] = [(); 2].map(|()| {
            let size = self.between(0.0, 0.6);
            self.drift(size, 48.0..600.0, 0.0)
        });
        let short = self.log_uniform(0.03, 0.5);
        let long = self.log_uniform(0.02, 0.35);
        let noise = self.drift(short, 1.0..24.0, 0.0);
        let trend = self.drift(long, 24.0..1000.0, 0.0);
        if self.chance(0.12) {
            // A strict timetable, with almost no activity outside working hours, and usually none on days
            // off.
            let length = 4 + self.below(11);
            let depth = self.log_uniform(1.5, 8.0);
            let drift_scale = self.log_uniform(0.1, 1.0);
            let rests = self.chance(0.8);
            let level = |(hour, moment): (usize, &Moment)| {
                let is_idle = (hour + shift) % 24 >= length || rests && moment.is_day_off();
                ((noise[hour] + trend[hour]) * drift_scale + 1.0 - depth * f32::from(is_idle)).min(3.0)
            };
            return calendar.iter().enumerate().map(level).collect();
        }
        let level = |(hour, moment): (usize, &Moment)| {
            let day =
                daily * amplitude[hour].exp() * (shape[hour % 24] + morph[hour] * other_shape[hour % 24]);
            let seasonal = if moment.is_day_off() {
                day * daily_at_rest - rest
            } else {
                day - slowdown * f32::from(moment.is_season)
            };
            (seasonal + weekdays[(hour + shift) / 24 % 7] + noise[hour] + trend[hour]).min(3.0)
        };
        calendar.iter().enumerate().map(level).collect()
    }

    /// A random daily pattern, with a mean of zero and a standard deviation of one.
    fn day_shape(&mut self) -> [f32; 24] {
        let shape: [f32; 24] = if self.chance(0.3) {
            // A single block of busy hours, such as office hours or a nightly batch.
            let start = self.below(24);
            let length = 4 + self.below(13);
            std::array::from_fn(|hour| f32::from((hour + start) % 24 < length))
        } else {
            let fall = self.between(1.0, 2.5);
            let waves = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0]
                .map(|times| (times, self.normal() / times.powf(fall), self.between(0.0, 1.0)));
            let at = |day: f32| {
                waves.iter().map(|(times, size, phase)| size * (TAU * (times * day + phase)).cos()).sum()
            };
            std::array::from_fn(|hour| at(hour as f32 / 24.0))
        };
        let centre = mean(shape);
        let spread = spread(&shape);
        shape.map(|value| (value - centre) / spread)
    }

    /// Simulates a cluster of unlimited capacity, whose jobs have heavy-tailed sizes and durations.
    fn cluster(&mut self, activity: &[f32]) -> Cluster {
        let rate = if self.chance(0.1) { self.log_uniform(0.005, 0.3) } else { self.log_uniform(0.3, 20.0) };
        let usual_hours = self.log_uniform(0.3, 12.0);
        let longest = self.log_uniform(10.0, 500.0);
        let length_spread = self.between(0.7, 1.9);
        let size_spread = self.between(0.2, 1.4);
        let mut arrivals = vec![0.0; HOURS + 1];
        let mut changes = vec![0.0; HOURS + 1];
        let mut part_hours = vec![0.0; HOURS + 1];
        for (hour, activity) in activity.iter().enumerate() {
            for _ in 0..self.count(rate * activity.exp()) {
                let gpus = (size_spread * self.normal()).exp().ceil();
                let start = hour as f32 + self.between(0.0, 1.0);
                let end = start + (usual_hours * (length_spread * self.normal()).exp()).min(longest);
                arrivals[hour] += gpus;
                for (time, change) in [(start, gpus), (end.min(HOURS as f32), -gpus)] {
                    changes[time as usize] += change;
                    part_hours[time as usize] += change * time.fract();
                }
            }
        }
        let in_use = changes.iter().zip(part_hours).take(HOURS).scan(0f32, |gpus, (change, part_hour)| {
            *gpus += change;
            Some((*gpus - part_hour).max(0.0))
        });
        Cluster { in_use: in_use.collect(), arrivals: arrivals[..HOURS].into() }
    }

    /// Demand that follows the activity smoothly and with a lag, as in a very large fleet.
    fn smooth(&mut self, activity: &[f32]) -> Vec<f32> {
        let strength = self.between(0.2, 1.0);
        let kept = (-self.log_uniform(0.2, 8.0).recip()).exp();
        let follow = |level: &mut f32, activity: &f32| {
            *level = kept * *level + (1.0 - kept) * (activity * strength).exp();
            Some(*level)
        };
        activity.iter().scan(1.0, follow).collect()
    }

    /// Randomly adds effects that real clusters have and a queueing model lacks, such as campaigns, capacity
    /// limits and outages.
    fn add_disturbances(&mut self, mut gpus: Vec<f32>, activity: &[f32], calendar: &[Moment]) -> Vec<f32> {
        let combine = |gpus: &mut [f32], others: &[f32], how: &dyn Fn(f32, f32) -> f32| {
            gpus.iter_mut().zip(others).for_each(|(value, other)| *value = how(*value, *other));
        };
        if self.chance(0.4) {
            // Add a second group of users.
            let activity = if self.chance(0.5) { activity.into() } else { self.activity(calendar) };
            let more = self.cluster(&activity).in_use;
            let share =
                self.log_uniform(0.2, 2.0) * mean(gpus.iter().copied()) / (mean(more.iter().copied()) + 1e-9);
            combine(&mut gpus, &more, &|value, more| value + more * share);
        }
        let spread = spread(&gpus);
        if self.chance(0.3) {
            // Multiply by a slowly varying factor, which gives calm and volatile periods.
            let size = self.between(0.2, 0.9);
            combine(&mut gpus, &self.drift(size, 50.0..600.0, 0.0), &|value, spell| value * spell.exp());
        }
        if self.chance(0.35) {
            // Add long-lived services, as a base load that changes in jumps.
            let size = spread * self.log_uniform(0.3, 10.0);
            let tail = self.between(0.5, 1.8);
            let base = self.drift(size, 100.0..3000.0, tail);
            let least = base.iter().copied().fold(f32::MAX, f32::min);
            combine(&mut gpus, &base, &|value, base| value + base - least);
        }
        let campaigns = self.log_uniform(0.2, 6.0);
        for _ in 0..self.count(campaigns) {
            let size = spread * self.log_uniform(0.7, 6.0);
            self.stretch(&mut gpus, 150.0).for_each(|value| *value += size);
        }
        if self.chance(0.2) {
            // Apply a soft capacity limit.
            let [limit] = percentiles(gpus.iter().copied(), [self.between(0.4, 0.95)]);
            let give = self.between(0.0, 0.4);
            gpus.iter_mut().for_each(|value| *value = value.min(limit) + give * (*value - limit).max(0.0));
        }
        let floor = spread * self.log_uniform_or_zero(0.5, 0.2, 20.0);
        gpus.iter_mut().for_each(|value| *value += floor);
        let outages = if self.chance(0.25) { 1 + self.below(4) } else { 0 };
        for _ in 0..outages {
            let left = if self.chance(0.5) { self.between(0.0, 0.8) } else { 0.0 };
            self.stretch(&mut gpus, 60.0).for_each(|value| *value *= left);
        }
        gpus
    }

    /// A random run of consecutive hours, at most `longest` long.
    fn stretch<'a>(
        &mut self,
        gpus: &'a mut [f32],
        longest: f32,
    ) -> impl Iterator<Item = &'a mut f32> + use<'a> {
        gpus.iter_mut().skip(self.below(HOURS)).take(self.log_uniform(1.0, longest) as usize)
    }

    /// A mean-reverting random walk with a standard deviation of `size`, and a time constant drawn from
    /// `hours`. A positive `tail` makes its steps heavy-tailed, so that it moves in jumps.
    fn drift(&mut self, size: f32, hours: std::ops::Range<f32>, tail: f32) -> Vec<f32> {
        let kept = (-self.log_uniform(hours.start, hours.end).recip()).exp();
        let mut level = self.normal();
        let shock = (1.0 - kept * kept).sqrt() * (-tail * tail).exp();
        let step = |_| {
            level = kept * level + shock * self.normal() * (tail * self.normal()).exp();
            level * size
        };
        (0..HOURS).map(step).collect()
    }

    fn chance(&mut self, chance: f64) -> bool {
        self.0.random_bool(chance)
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit)
    }

    fn between(&mut self, least: f32, most: f32) -> f32 {
        self.0.random_range(least..most)
    }

    /// A log-uniform draw between `least` and `most`.
    fn log_uniform(&mut self, least: f32, most: f32) -> f32 {
        self.between(least.ln(), most.ln()).exp()
    }

    /// A log-uniform draw with probability `chance`, and zero otherwise.
    fn log_uniform_or_zero(&mut self, chance: f64, least: f32, most: f32) -> f32 {
        if self.chance(chance) { self.log_uniform(least, most) } else { 0.0 }
    }

    fn normal(&mut self) -> f32 {
        self.0.sample(StandardNormal)
    }

    fn count(&mut self, mean: f32) -> usize {
        Poisson::new(mean).map_or(0, |poisson| self.0.sample(poisson) as usize)
    }
}

struct Cluster {
    arrivals: Vec<f32>,
    in_use: Vec<f32>,
}

/// The standard deviation of `values`.
fn spread(values: &[f32]) -> f32 {
    let centre = mean(values.iter().copied());
    mean(values.iter().map(|value| (value - centre).powi(2))).sqrt()
}
