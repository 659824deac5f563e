//! The `tcn` encoder: dilated causal convolutions, each with a residual connection.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::{Encoder, WIDTH, Window, tokens};
use crate::neural::blocks::Dense;

/// The dilation of each layer. With a kernel size of two, the last token's receptive field is 32 tokens,
/// which must cover the window.
const DILATIONS: [usize; 5] = [1, 2, 4, 8, 16];

pub(in crate::neural) struct Tcn {
    embed: Dense,
    kernels: Vec<Dense>,
    window: Window,
}

impl Tcn {
    pub fn new(window: Window, vars: VarBuilder) -> Result<Self> {
        let kernels = DILATIONS.iter().map(|dilation| Dense::new(2 * WIDTH, WIDTH, vars.pp(dilation)));
        let embed = Dense::new(window.token_width(), WIDTH, vars.pp("embed"))?;
        Ok(Self { embed, kernels: kernels.collect::<Result<_>>()?, window })
    }
}

impl Encoder for Tcn {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let mut hidden = tokens(context, self.window)?.apply(&self.embed)?;
        // Only the last token's output is used. It depends on every second token of the layer below, and so
        // on down, so each layer computes half as many tokens, from neighbouring pairs.
        for kernel in &self.kernels {
            let (batch, count, _) = hidden.dims3()?;
            let pairs = hidden.pad_with_zeros(1, count % 2, 0)?.reshape((batch, (), 2 * WIDTH))?;
            hidden = (pairs.apply(kernel)?.relu()? + pairs.narrow(2, WIDTH, WIDTH)?)?;
        }
        hidden.squeeze(1)
    }
}
