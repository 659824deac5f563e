//! The *window*, which is the most recent steps in patches, each with its calendar features.

use std::f32::consts::TAU;

use sunward_domain::demand::Step;

use super::Inputs;
use crate::numbers::{mean, percentiles};
use crate::{Moment, Past};

pub(in crate::neural) const CALENDAR_FEATURES: usize = 6;
const GUESSES: usize = 4;
pub(in crate::neural) const STEP_FEATURES: usize = GUESSES + 2 + CALENDAR_FEATURES;

/// The shape of the input window. Each token holds a *patch* of several steps, because attention and
/// recurrence over 168 single steps would be too slow.
#[derive(Clone, Copy)]
pub(in crate::neural) struct Window {
    pub tokens: usize,
    pub patch: usize,
}

impl Window {
    pub fn of(step: Step) -> Self {
        match step {
            Step::Hour => Self { tokens: 28, patch: 6 },
            Step::FiveMinutes => Self { tokens: 30, patch: 1 },
        }
    }

    pub fn steps(self) -> usize {
        self.tokens * self.patch
    }

    pub fn token_width(self) -> usize {
        self.patch + CALENDAR_FEATURES
    }
}

fn calendar_features(moment: Moment) -> [f32; CALENDAR_FEATURES] {
    let hour = TAU * f32::from(moment.minute) / 1440.0;
    let weekday = TAU * f32::from(moment.weekday) / 7.0;
    [
        hour.sin(),
        hour.cos(),
        weekday.sin(),
        weekday.cos(),
        moment.is_day_off().into(),
        moment.is_season.into(),
    ]
}

pub(in crate::neural) fn inputs(past: Past) -> Inputs {
    let window = Window::of(past.step);
    let day = past.step.per_day();
    let week = past.last(7 * day).values;
    let centre = mean(week.iter().copied());
    let scale = mean(week.iter().map(|value| (value - centre).abs())) + centre * 1e-3;
    let level = |value: f32| if scale > 0.0 { (value - centre) / scale } else { 0.0 };
    // A series that is shorter than the window is padded with its first step.
    let index = |back: usize| past.len().saturating_sub(back);
    let value = |back: usize| level(past.values[index(back)]);

    let mut context = Vec::with_capacity(window.tokens * window.token_width());
    for later_tokens in (0..window.tokens).rev() {
        let newest = later_tokens * window.patch + 1;
        context.extend((newest..newest + window.patch).rev().map(value));
        context.extend(calendar_features(past.moments[index(newest)]));
    }
    let [recent] = percentiles((1..=window.steps().min(day)).map(value), [0.5]);
    let steps = past.coming().iter().enumerate().flat_map(|(ahead, moment)| {
        let guesses = [value(1), recent, value(day - ahead % day), value(7 * day - ahead)];
        let distance = [(ahead as f32).ln_1p() - 2.5, 2.0 / (ahead + 1) as f32];
        guesses.into_iter().chain(distance).chain(calendar_features(*moment))
    });
    Inputs { context, steps: steps.collect(), centre, scale }
}
