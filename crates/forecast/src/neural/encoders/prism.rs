//! The `prism` encoder. It describes each past day as a mixture of learned daily shapes, and adds a learned
//! spectral filter with a low and a high band.

use std::f32::consts::TAU;

use candle_core::{DType, Result, Tensor};
use candle_nn::ops::softmax;
use candle_nn::{Init, VarBuilder};
use serde::Serialize;

use super::{Encoder, WIDTH, Window, tokens, values};
use crate::neural::blocks::Dense;

const PRIMITIVES: usize = 6;
const DAY: usize = 24;
/// The number of frequencies in the low band, which covers up to two cycles a day.
const LOW_CYCLES: usize = 15;
const REBUILDING_WEIGHT: f64 = 0.1;
const DISTINCTNESS_WEIGHT: f64 = 0.1;
const SMOOTHNESS_WEIGHT: f64 = 0.1;

/// One of the 24-hour shapes that `prism` has learned, as it appears in the last week of a series.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Primitive {
    /// The demand in each hour from local midnight, relative to the week's mean and in units of its mean
    /// absolute deviation.
    pub shape: Vec<f32>,
    /// The shape's mean weight over the days of the last week.
    pub weight: f32,
}

pub(in crate::neural) struct Prism {
    dictionary: Tensor,
    /// The Fourier basis, of shape (wave, step), with a cosine and a sine for each frequency.
    waves: Tensor,
    gains: Tensor,
    mixes: Dense,
    low: Dense,
    high: Dense,
    window: Window,
}

impl Prism {
    pub fn new(window: Window, vars: VarBuilder) -> Result<Self> {
        let steps = window.steps();
        let wave = |index: usize| {
            let wave = index / steps;
            let step = index % steps;
            let (sine, cosine) = (TAU * (wave / 2 * step % steps) as f32 / steps as f32).sin_cos();
            (if wave.is_multiple_of(2) { cosine } else { sine })
                * (if wave < 2 { 1.0 } else { 2.0 } / steps as f32).sqrt()
        };
        let waves =
            Tensor::from_iter((0..steps * steps).map(wave), vars.device())?.reshape((steps, steps))?;
        Ok(Self {
            dictionary: vars.get_with_hints(
                (PRIMITIVES, DAY),
                "dictionary",
                Init::Uniform { lo: -0.05, up: 0.05 },
            )?,
            waves: waves.to_dtype(vars.dtype())?,
            gains: vars.get_with_hints(steps / 2, "gains", Init::Const(1.0))?,
            mixes: Dense::new(steps / DAY * PRIMITIVES, WIDTH, vars.pp("mixes"))?,
            low: Dense::without_bias(steps, WIDTH, vars.pp("low"))?,
            high: Dense::without_bias(DAY, WIDTH, vars.pp("high"))?,
            window,
        })
    }

    /// The window's values in the shape (batch × day, hour). Each day is rotated to start at local midnight,
    /// so that a learned shape always refers to the same hours.
    fn days(&self, context: &Tensor) -> Result<Tensor> {
        let Window { tokens: count, patch } = self.window;
        let clocks =
            tokens(context, self.window)?.narrow(1, count - 1, 1)?.narrow(2, patch, 2)?.squeeze(1)?;
        let mut places = Vec::new();
        for clock in clocks.to_dtype(DType::F32)?.to_vec2::<f32>()? {
            let last_hour =
                (clock[0].atan2(clock[1]).rem_euclid(TAU) / TAU * DAY as f32 + 0.01) as usize % DAY;
            places.extend((0..self.window.steps()).map(|hour| ((hour + DAY - 1 - last_hour) % DAY) as u32));
        }
        let places = Tensor::from_iter(places, context.device())?.reshape(((), DAY))?;
        values(context, self.window)?.reshape(((), DAY))?.contiguous()?.gather(&places, 1)
    }

    /// The weight of each shape in each day, as (batch × day, primitive). A shape that is closer to the day
    /// gets a larger weight.
    fn weights(&self, days: &Tensor) -> Result<Tensor> {
        const SHARPNESS: f64 = 4.0;
        let distances = days.unsqueeze(1)?.broadcast_sub(&self.dictionary)?.sqr()?.mean(2)?;
        softmax(&(distances * -SHARPNESS)?, 1)
    }
}

impl Encoder for Prism {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let batch = context.dim(0)?;
        let steps = self.window.steps();
        let mixes = self.weights(&self.days(context)?)?.reshape((batch, ()))?.apply(&self.mixes)?;
        let spectrum = values(context, self.window)?.contiguous()?.matmul(&self.waves.t()?)?;
        let filtered =
            spectrum.reshape((batch, (), 2))?.broadcast_mul(&self.gains.unsqueeze(1)?)?.flatten_from(1)?;
        let band = |from, count| {
            filtered.narrow(1, from, count)?.contiguous()?.matmul(&self.waves.narrow(0, from, count)?)
        };
        let low = band(0, 2 * LOW_CYCLES)?;
        let high = band(2 * LOW_CYCLES, steps - 2 * LOW_CYCLES)?;
        // Only the last day of the high band is used, because older bursts do not predict the next one.
        (mixes + low.apply(&self.low)?)? + high.narrow(1, steps - DAY, DAY)?.apply(&self.high)?
    }

    /// Penalises shapes that reconstruct the days badly, that resemble each other, or that are too rough to
    /// interpret.
    fn penalty(&self, context: &Tensor) -> Result<Option<Tensor>> {
        let days = self.days(context)?;
        let missed = (self.weights(&days)?.matmul(&self.dictionary)? - days)?.sqr()?.mean_all()?;
        let units =
            self.dictionary.broadcast_div(&(self.dictionary.sqr()?.sum_keepdim(1)? + 1e-6)?.sqrt()?)?;
        let others = Tensor::eye(PRIMITIVES, units.dtype(), units.device())?.affine(-1.0, 1.0)?;
        let likeness = (units.matmul(&units.t()?)? * others)?.sqr()?.mean_all()?;
        let earlier = self.dictionary.narrow(1, 0, DAY - 1)?;
        let later = self.dictionary.narrow(1, 1, DAY - 1)?;
        let roughness = (later - earlier)?.sqr()?.mean_all()?;
        let penalty = ((missed * REBUILDING_WEIGHT)? + (likeness * DISTINCTNESS_WEIGHT)?)?;
        (penalty + (roughness * SMOOTHNESS_WEIGHT)?).map(Some)
    }

    /// The learned shapes are generic, so each is averaged with the days that it describes.
    fn primitives(&self, context: &Tensor) -> Result<Vec<Primitive>> {
        let days = self.days(context)?;
        let weights = self.weights(&days)?.t()?.contiguous()?;
        let totals = (weights.matmul(&days)? + &self.dictionary)?;
        let shapes = totals.broadcast_div(&(weights.sum_keepdim(1)? + 1.0)?)?.to_vec2()?.into_iter();
        let weights = weights.mean(1)?.to_vec1()?;
        Ok(shapes.zip(weights).map(|(shape, weight)| Primitive { shape, weight }).collect())
    }
}
