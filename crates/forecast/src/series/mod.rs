//! Demand at regular steps, and the view of it that a model gets.

mod read;

use sunward_domain::Timestamp;
use sunward_domain::demand::Step;

use crate::{Calendar, Moment};

#[derive(Debug, Clone, PartialEq)]
pub struct Series {
    start: Timestamp,
    step: Step,
    values: Vec<f32>,
    /// One for each value, and for a horizon beyond.
    moments: Vec<Moment>,
    filled: Vec<usize>,
}

impl Series {
    pub fn new(start: Timestamp, step: Step, values: Vec<f32>, calendar: &Calendar) -> Self {
        let steps = 0..values.len() + step.horizon();
        let moments = steps.map(|index| calendar.moment(start + step.length() * index as f64)).collect();
        Self { start, step, values, moments, filled: Vec::new() }
    }

    pub fn step(&self) -> Step {
        self.step
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The steps that had no value in the file, in order.
    pub fn filled(&self) -> &[usize] {
        &self.filled
    }

    /// When step `index` begins.
    pub fn time(&self, index: usize) -> Timestamp {
        self.start + self.step.length() * index as f64
    }

    /// The first step that begins at or after `time`.
    pub fn index_from(&self, time: Timestamp) -> usize {
        (time - self.start).per(self.step.length()).ceil() as usize
    }

    pub fn past(&self) -> Past<'_> {
        Past { step: self.step, values: &self.values, moments: &self.moments }
    }
}

/// All that is known at one origin. It holds no later value, so no model can see one.
#[derive(Debug, Clone, Copy)]
pub struct Past<'a> {
    pub(crate) step: Step,
    pub(crate) values: &'a [f32],
    /// One for each value, and then for each step to forecast.
    pub(crate) moments: &'a [Moment],
}

impl<'a> Past<'a> {
    /// What was known after the first `origin` steps.
    pub fn until(self, origin: usize) -> Self {
        let moments = &self.moments[..origin + self.step.horizon()];
        Self { values: &self.values[..origin], moments, ..self }
    }

    pub(crate) fn last(self, steps: usize) -> Self {
        let from = self.len().saturating_sub(steps);
        Self { values: &self.values[from..], moments: &self.moments[from..], ..self }
    }

    pub(crate) fn len(self) -> usize {
        self.values.len()
    }

    pub(crate) fn coming(self) -> &'a [Moment] {
        &self.moments[self.len()..]
    }

    /// What came after `origin`: a horizon, or as much of one as is known.
    pub(crate) fn outcome(self, origin: usize) -> &'a [f32] {
        &self.values[origin..self.len().min(origin + self.step.horizon())]
    }
}
