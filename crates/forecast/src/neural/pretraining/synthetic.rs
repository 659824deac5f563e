//! Generates the synthetic demand on which the networks are pretrained. No real series went into their
//! weights.
//!
//! The order of the random draws determines the series, and therefore the weights that a seed produces.

use super::activity::{activity, calendar};
use super::generator::{Generator, HOURS};
use super::workloads::{add_timetables, cluster, services, serving, smooth};
use crate::Moment;
use crate::numbers::{mean, percentiles, standard_deviation};

/// Generates one series. Returns its values, and the calendar that the network is given, which may be wrong.
pub(super) fn series(random: &mut Generator) -> (Vec<f32>, Vec<Moment>) {
    let given = calendar(random);
    let mut actual = given.clone();
    if random.chance(0.4) {
        // The real calendar is offset from the given one, by a time zone or by days.
        let shift = if random.chance(0.6) { HOURS - 12 + random.below(25) } else { random.below(168) };
        actual.rotate_right(shift % HOURS);
    }
    let activity = activity(random, &actual);
    let values = match random.between(0.0, 1.0) {
        ..0.12 => serving(random, &actual),
        ..0.24 => services(random, &activity),
        ..0.36 => cluster(random, &activity).arrivals,
        ..0.8 => {
            let in_use = cluster(random, &activity).in_use;
            add_disturbances(random, in_use, &activity, &actual)
        }
        _ => {
            let smooth = smooth(random, &activity);
            add_disturbances(random, smooth, &activity, &actual)
        }
    };
    (values, given)
}

/// Randomly adds demand that real clusters have and a queueing model lacks, such as campaigns and services.
fn add_disturbances(
    random: &mut Generator,
    mut gpus: Vec<f32>,
    activity: &[f32],
    calendar: &[Moment],
) -> Vec<f32> {
    if random.chance(0.4) {
        // Add a second group of users.
        let activity = if random.chance(0.5) { activity.into() } else { self::activity(random, calendar) };
        let more = cluster(random, &activity).in_use;
        let share =
            random.log_uniform(0.2, 2.0) * mean(gpus.iter().copied()) / (mean(more.iter().copied()) + 1e-9);
        combine(&mut gpus, &more, |value, more| value + more * share);
    }
    let spread = standard_deviation(&gpus);
    add_timetables(random, &mut gpus, spread);
    if random.chance(0.25) {
        // Add jobs that last less than an hour.
        let size = spread * random.log_uniform(0.05, 0.6);
        gpus.iter_mut().for_each(|value| *value += size * (0.6 * random.normal()).exp());
    }
    if random.chance(0.1) {
        // Multiply by a slowly varying factor, which gives calm and volatile periods.
        let size = random.between(0.2, 0.9);
        combine(&mut gpus, &random.drift(size, 50.0..600.0, 0.0), |value, spell| value * spell.exp());
    }
    if random.chance(0.15) {
        // Add long-lived services, as a base load that changes in jumps.
        let size = spread * random.log_uniform(0.3, 10.0);
        let tail = random.between(0.5, 1.8);
        let base = random.drift(size, 100.0..3000.0, tail);
        let least = base.iter().copied().fold(f32::MAX, f32::min);
        combine(&mut gpus, &base, |value, base| value + base - least);
    }
    let campaigns = random.log_uniform(0.2, 6.0);
    for _ in 0..random.count(campaigns) {
        let size = spread * random.log_uniform(0.7, 6.0);
        gpus[random.stretch(80.0)].iter_mut().for_each(|value| *value += size);
    }
    add_limits(random, &mut gpus, spread);
    gpus
}

/// Randomly adds a capacity limit, a floor and outages. `spread` is the size of the usual changes in demand.
fn add_limits(random: &mut Generator, gpus: &mut [f32], spread: f32) {
    if random.chance(0.2) {
        // Apply a soft capacity limit.
        let [limit] = percentiles(gpus.iter().copied(), [random.between(0.4, 0.95)]);
        let give = random.between(0.0, 0.4);
        gpus.iter_mut().for_each(|value| *value = value.min(limit) + give * (*value - limit).max(0.0));
    }
    let floor = spread * random.log_uniform_or_zero(0.5, 0.2, 20.0);
    gpus.iter_mut().for_each(|value| *value += floor);
    let outages = if random.chance(0.25) { 1 + random.below(4) } else { 0 };
    for _ in 0..outages {
        let left = if random.chance(0.5) { random.between(0.0, 0.8) } else { 0.0 };
        gpus[random.stretch(60.0)].iter_mut().for_each(|value| *value *= left);
    }
}

fn combine(gpus: &mut [f32], others: &[f32], how: impl Fn(f32, f32) -> f32) {
    gpus.iter_mut().zip(others).for_each(|(value, other)| *value = how(*value, *other));
}
