//! The encoders that read the statistics of the past.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::{Encoder, Primitive, WIDTH, Window, of_window};
use crate::Kind;
use crate::neural::blocks::{Dense, squash};
use crate::neural::inputs::STATISTICS;

/// A multilayer perceptron on the statistics at the start of the context.
pub(in crate::neural) struct Perceptron {
    inputs: usize,
    layers: Vec<Dense>,
}

impl Perceptron {
    /// `widths` starts with the number of statistics, and ends with the width of the summary.
    pub fn new(widths: &[usize], vars: VarBuilder) -> Result<Self> {
        let layers =
            widths.windows(2).enumerate().map(|(layer, pair)| Dense::new(pair[0], pair[1], vars.pp(layer)));
        Ok(Self { inputs: widths[0], layers: layers.collect::<Result<_>>()? })
    }
}

impl Encoder for Perceptron {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let first = squash(&context.narrow(1, 0, self.inputs)?.contiguous()?)?.apply(&self.layers[0])?;
        self.layers[1..].iter().try_fold(first, |hidden, layer| hidden.relu()?.apply(layer))
    }
}

/// Adds an encoder's summary of the window to a small perceptron's summary of the statistics, which reach
/// five weeks further back.
pub(in crate::neural) struct WithStatistics {
    statistics: Perceptron,
    window: Box<dyn Encoder>,
    project: Dense,
}

impl WithStatistics {
    pub fn new(kind: Kind, window: Window, width: usize, vars: VarBuilder) -> Result<Self> {
        Ok(Self {
            statistics: Perceptron::new(&[STATISTICS, 64, width], vars.pp("statistics"))?,
            window: of_window(kind, window, vars.pp("window"))?,
            project: Dense::without_bias(WIDTH, width, vars.pp("project"))?,
        })
    }
}

/// The part of `context` that follows the statistics.
fn window_of(context: &Tensor) -> Result<Tensor> {
    context.narrow(1, STATISTICS, context.dim(1)? - STATISTICS)?.contiguous()
}

impl Encoder for WithStatistics {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        self.statistics.encode(context)? + self.window.encode(&window_of(context)?)?.apply(&self.project)?
    }

    fn penalty(&self, context: &Tensor) -> Result<Option<Tensor>> {
        self.window.penalty(&window_of(context)?)
    }

    fn primitives(&self, context: &Tensor) -> Result<Vec<Primitive>> {
        self.window.primitives(&window_of(context)?)
    }
}
