//! The kinds of synthetic workload, each as hourly GPUs.

use super::activity::day_shape;
use super::generator::{Generator, HOURS};
use crate::Moment;
use crate::numbers::standard_deviation;

/// The GPUs that arriving jobs ask for in each hour, and the GPUs that running jobs hold.
pub(super) struct Cluster {
    pub arrivals: Vec<f32>,
    pub in_use: Vec<f32>,
}

/// Simulates a cluster of unlimited capacity, whose jobs have heavy-tailed sizes and durations.
pub(super) fn cluster(random: &mut Generator, activity: &[f32]) -> Cluster {
    let rate =
        if random.chance(0.1) { random.log_uniform(0.005, 0.3) } else { random.log_uniform(0.3, 20.0) };
    let usual_hours = random.log_uniform(0.3, 12.0);
    let longest = random.log_uniform(10.0, 150.0);
    let length_spread = random.between(0.7, 1.9);
    let size_spread = random.between(0.2, 1.4);
    let mut arrivals = vec![0.0; HOURS + 1];
    let mut changes = vec![0.0; HOURS + 1];
    let mut part_hours = vec![0.0; HOURS + 1];
    // Users who already hold many GPUs submit fewer jobs.
    let restraint = random.log_uniform_or_zero(0.3, 0.3, 2.0);
    let (mut held, mut usual) = (0f32, 0f32);
    for (hour, activity) in activity.iter().enumerate() {
        held += changes[hour.saturating_sub(1)];
        usual += (held - usual) / (hour + 1).min(1000) as f32;
        let feedback = ((usual + 1.0) / (held + 1.0)).min(2.0).powf(restraint);
        for _ in 0..random.count(rate * feedback * activity.exp()) {
            let gpus = (size_spread * random.normal()).exp().ceil();
            let start = hour as f32 + random.between(0.0, 1.0);
            let end = start + (usual_hours * (length_spread * random.normal()).exp()).min(longest);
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
pub(super) fn smooth(random: &mut Generator, activity: &[f32]) -> Vec<f32> {
    let strength = random.between(0.2, 1.0);
    let kept = (-random.log_uniform(0.2, 8.0).recip()).exp();
    let follow = |level: &mut f32, activity: &f32| {
        *level = kept * *level + (1.0 - kept) * (activity * strength).exp();
        Some(*level)
    };
    activity.iter().scan(1.0, follow).collect()
}

/// Replicas that follow the traffic of a service, which has a strong daily pattern and little noise. Some
/// series count only the replicas that start in each hour.
pub(super) fn serving(random: &mut Generator, calendar: &[Moment]) -> Vec<f32> {
    let [shape, other_shape] = [(); 2].map(|()| day_shape(random));
    let daily = random.between(0.3, 1.3);
    let rest = random.log_uniform_or_zero(0.7, 0.1, 1.2);
    let shape_at_rest = random.between(0.0, 0.4);
    let weekly = random.log_uniform_or_zero(0.5, 0.02, 0.2);
    let habits = random.drift(weekly, 1.0..24.0, 0.5);
    let [noise, trend] = [1.0..12.0, 24.0..1000.0].map(|hours| {
        let size = random.log_uniform(0.02, 0.25);
        random.drift(size, hours, 0.3)
    });
    let floor = random.log_uniform_or_zero(0.5, 0.05, 1.0);
    let replicas = random.log_uniform(3.0, 200.0);
    let traffic = |(hour, moment): (usize, &Moment)| {
        let usual = daily * shape[hour % 24];
        let change = if moment.is_day_off() { shape_at_rest * other_shape[hour % 24] - rest } else { 0.0 };
        (replicas * (floor + (usual + change + habits[hour % 168] + noise[hour] + trend[hour]).exp())).ceil()
    };
    let running: Vec<_> = calendar.iter().enumerate().map(traffic).collect();
    if random.chance(0.65) {
        return running;
    }
    (0..HOURS).map(|hour| (running[hour] - running[hour.saturating_sub(1)]).max(0.0)).collect()
}

/// A fleet of long-lived services, which grows or shrinks in jumps, with a few short jobs on top.
pub(super) fn services(random: &mut Generator, activity: &[f32]) -> Vec<f32> {
    let tail = random.between(0.8, 2.0);
    let mut gpus = random.drift(1.0, 300.0..5000.0, tail);
    let slope = random.log_uniform_or_zero(0.6, 0.0003, 0.005);
    let growth = random.drift(slope, 100.0..2000.0, 0.0);
    let jobs = cluster(random, activity).in_use;
    let share = random.log_uniform(0.01, 0.4) / (standard_deviation(&jobs) + 1e-3);
    let spells = random.drift(0.8, 30.0..400.0, 0.0);
    let mut grown = 0.0;
    for hour in 0..HOURS {
        grown += growth[hour];
        gpus[hour] += grown + (share * jobs[hour]).min(2.0) * spells[hour].exp();
    }
    add_timetables(random, &mut gpus, 0.15);
    for _ in 0..random.count(1.0) {
        let size = random.log_uniform(0.2, 4.0);
        gpus[random.stretch(150.0)].iter_mut().for_each(|value| *value += size);
    }
    let floor = random.log_uniform(1.0, 20.0) - gpus.iter().copied().fold(f32::MAX, f32::min);
    gpus.iter().map(|value| value + floor).collect()
}

/// Sometimes adds jobs of about `size` that start on a timetable, which is suspended now and then.
pub(super) fn add_timetables(random: &mut Generator, gpus: &mut [f32], size: f32) {
    let timetables = if random.chance(0.25) { 1 + random.below(3) } else { 0 };
    for _ in 0..timetables {
        let period = [24, 24, 24, 24, 24, 12, 8, 168][random.below(8)];
        let length = 1 + random.below(period.min(24) * 2 / 3);
        let size = size * random.log_uniform(0.5, 5.0);
        let variation = random.between(0.0, 0.4);
        let lateness = 1 + random.below(3);
        let switches = f64::from(random.log_uniform(0.01, 0.2));
        let mut is_running = random.chance(0.7);
        for due in (random.below(period)..HOURS).step_by(period) {
            is_running ^= random.chance(if is_running { switches / 2.0 } else { switches });
            if is_running && random.chance(0.93) {
                let size = size * (variation * random.normal()).exp();
                gpus.iter_mut()
                    .skip(due + random.below(lateness))
                    .take(length)
                    .for_each(|value| *value += size);
            }
        }
    }
}
