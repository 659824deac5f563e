//! The random draws from which synthetic series are built.

use std::f32::consts::TAU;
use std::ops::Range;

use rand::Rng;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Poisson, StandardNormal};

/// The length of every synthetic series.
pub(super) const HOURS: usize = 10 * 168;

pub(super) struct Generator<'a>(pub &'a mut ChaCha8Rng);

impl Generator<'_> {
    /// A random run of consecutive hours, at most `longest` long.
    pub fn stretch(&mut self, longest: f32) -> Range<usize> {
        let start = self.below(HOURS);
        start..HOURS.min(start + self.log_uniform(1.0, longest) as usize)
    }

    /// A mean-reverting random walk with a standard deviation of `size`, and a time constant drawn from
    /// `hours`. A positive `tail` makes its steps heavy-tailed, so that it moves in jumps.
    pub fn drift(&mut self, size: f32, hours: Range<f32>, tail: f32) -> Vec<f32> {
        let kept = (-self.log_uniform(hours.start, hours.end).recip()).exp();
        let mut level = self.normal();
        let shock = (1.0 - kept * kept).sqrt() * (-tail * tail).exp();
        let step = |_| {
            let jump = if tail > 0.0 { (tail * self.normal()).exp() } else { 1.0 };
            level = kept * level + shock * self.normal() * jump;
            level * size
        };
        (0..HOURS).map(step).collect()
    }

    /// A wave with a period drawn from `hours`, whose height and phase change within about one period.
    pub fn cycle(&mut self, size: f32, hours: Range<f32>) -> Vec<f32> {
        let period = self.log_uniform(hours.start, hours.end);
        let [cosines, sines] = [(); 2].map(|()| self.drift(size, 0.2 * period..period, 0.0));
        let at = |hour: usize| {
            let (sine, cosine) = (TAU * hour as f32 / period).sin_cos();
            cosines[hour] * cosine + sines[hour] * sine
        };
        (0..HOURS).map(at).collect()
    }

    pub fn chance(&mut self, chance: f64) -> bool {
        self.0.random_bool(chance)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit)
    }

    pub fn between(&mut self, least: f32, most: f32) -> f32 {
        self.0.random_range(least..most)
    }

    /// A log-uniform draw between `least` and `most`.
    pub fn log_uniform(&mut self, least: f32, most: f32) -> f32 {
        self.between(least.ln(), most.ln()).exp()
    }

    /// A log-uniform draw with probability `chance`, and zero otherwise.
    pub fn log_uniform_or_zero(&mut self, chance: f64, least: f32, most: f32) -> f32 {
        if self.chance(chance) { self.log_uniform(least, most) } else { 0.0 }
    }

    pub fn normal(&mut self) -> f32 {
        self.0.sample(StandardNormal)
    }

    pub fn count(&mut self, mean: f32) -> usize {
        Poisson::new(mean).map_or(0, |poisson| self.0.sample(poisson) as usize)
    }
}
