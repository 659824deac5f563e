//! A time series of demand at regular steps, and the view of it that a model receives.

mod read;

use std::path::Path;

use sunward_domain::Timestamp;
use sunward_domain::demand::Step;
use sunward_formats::document::FileError;

use crate::{Calendar, Moment};

#[derive(Debug, Clone, PartialEq)]
pub struct Series {
    start: Timestamp,
    step: Step,
    values: Vec<f32>,
    /// The local time of each value, and of each step of one horizon after the last value.
    moments: Vec<Moment>,
    filled: Vec<usize>,
}

impl Series {
    pub fn new(start: Timestamp, step: Step, values: Vec<f32>, calendar: &Calendar) -> Self {
        let steps = 0..values.len() + step.horizon();
        let moments = steps.map(|index| calendar.moment(start + step.length() * index as f64)).collect();
        Self { start, step, values, moments, filled: Vec::new() }
    }

    /// Reads a series from a table. Also returns one message for each kind of repair that the data needed.
    pub fn read(path: &Path, step: Step, calendar: &Calendar) -> Result<(Self, Vec<String>), FileError> {
        read::read_series(path, step, calendar)
    }

    pub fn step(&self) -> Step {
        self.step
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The sorted indices of the steps that had no value in the file, and were filled in.
    pub fn filled(&self) -> &[usize] {
        &self.filled
    }

    /// The time at which step `index` begins.
    pub fn time(&self, index: usize) -> Timestamp {
        self.start + self.step.length() * index as f64
    }

    /// The index of the first step that begins at or after `time`.
    pub fn index_from(&self, time: Timestamp) -> usize {
        (time - self.start).per(self.step.length()).ceil() as usize
    }

    pub fn past(&self) -> Past<'_> {
        Past { step: self.step, values: &self.values, moments: &self.moments }
    }
}

/// The part of a series before an origin, which is the step from which a forecast is made. It contains no
/// later values, so a model cannot see the future.
#[derive(Debug, Clone, Copy)]
pub struct Past<'a> {
    pub(crate) step: Step,
    pub(crate) values: &'a [f32],
    /// The local time of each value, and then of each step to forecast.
    pub(crate) moments: &'a [Moment],
}

impl<'a> Past<'a> {
    /// The past as it was after the first `origin` steps.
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

    /// The local time of each step to forecast.
    pub(crate) fn coming(self) -> &'a [Moment] {
        &self.moments[self.len()..]
    }

    /// The actual values from `origin` onwards, up to one horizon of them.
    pub(crate) fn outcome(self, origin: usize) -> &'a [f32] {
        &self.values[origin..self.len().min(origin + self.step.horizon())]
    }
}
