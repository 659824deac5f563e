//! The output layers, which compute each step's p10, p50 and p90 from the encoded past and the step's own
//! features.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::blocks::{Dense, repeat_rows, squash};
use super::inputs::{MIXED, STEP_FEATURES};

pub(super) trait Head: Send + Sync {
    /// Maps `encoded` of shape (batch, width) and `steps` of shape (batch, step, feature) to (batch, step,
    /// quantile).
    fn forward(&self, encoded: &Tensor, steps: &Tensor) -> Result<Tensor>;
}

/// A head that computes the p50 itself.
pub(super) struct Direct {
    step: Dense,
    hidden: Dense,
    output: Dense,
}

impl Direct {
    pub fn new(width: usize, features: usize, vars: VarBuilder) -> Result<Self> {
        Ok(Self {
            step: Dense::new(features, width, vars.pp("step"))?,
            hidden: Dense::new(width, width, vars.pp("hidden"))?,
            output: Dense::new(width, 3, vars.pp("output"))?,
        })
    }
}

impl Head for Direct {
    fn forward(&self, encoded: &Tensor, steps: &Tensor) -> Result<Tensor> {
        let hidden = join(encoded, steps, &self.step)?;
        let output = hidden.apply(&self.hidden)?.relu()?.apply(&self.output)?;
        quantiles(&output.narrow(2, 2, 1)?, &softplus(&output.narrow(2, 0, 2)?)?)
    }
}

/// A head whose p50 is a weighted sum of the base forecasts, plus a multiple of the spread. Choosing weights
/// is easier to learn than the values themselves, and stays precise on a series with little noise.
pub(super) struct Mixing {
    step: Dense,
    hidden: Dense,
    weights: Dense,
    output: Dense,
}

impl Mixing {
    pub fn new(width: usize, vars: VarBuilder) -> Result<Self> {
        Ok(Self {
            step: Dense::without_bias(STEP_FEATURES, width, vars.pp("step"))?,
            hidden: Dense::without_bias(width, width, vars.pp("hidden"))?,
            weights: Dense::without_bias(width, MIXED, vars.pp("weights"))?,
            output: Dense::new(width, 3, vars.pp("output"))?,
        })
    }
}

impl Head for Mixing {
    fn forward(&self, encoded: &Tensor, steps: &Tensor) -> Result<Tensor> {
        /// Keeps the first forecasts of a training run near the last value.
        const GAIN: f64 = 0.1;
        let hidden = join(encoded, steps, &self.step)?.apply(&self.hidden)?.relu()?;
        let output = hidden.apply(&self.output)?;
        let spreads = softplus(&output.narrow(2, 0, 2)?)?;
        let mixed = (hidden.apply(&self.weights)? * steps.narrow(2, 0, MIXED)?)?.sum_keepdim(2)?;
        let shift = (output.narrow(2, 2, 1)? * spreads.sum_keepdim(2)?)?;
        quantiles(&((mixed + shift)? * GAIN)?, &spreads)
    }
}

/// The first hidden layer of a head, which adds the encoded past to the embedding of each step.
fn join(encoded: &Tensor, steps: &Tensor, embed: &Dense) -> Result<Tensor> {
    let embedded = squash(steps)?.apply(embed)?;
    (repeat_rows(encoded, steps.dim(1)?)?.reshape(embedded.shape())? + embedded)?.relu()
}

/// The three quantiles, from the median and its distances to the other two.
fn quantiles(median: &Tensor, spreads: &Tensor) -> Result<Tensor> {
    let [below, above] = [0, 1].map(|side| spreads.narrow(2, side, 1));
    Tensor::cat(&[(median - below?)?, median.clone(), (median + above?)?], 2)
}

fn softplus(input: &Tensor) -> Result<Tensor> {
    input.relu()? + (input.abs()?.neg()?.exp()? + 1.0)?.log()?
}
