//! The `tcn` encoder: dilated causal convolutions, each with a residual connection.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::{Encoder, WIDTH, Window, tokens};
use crate::neural::blocks::Dense;

/// The dilation of each layer. With a kernel size of two, the last token's receptive field is 32 tokens.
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
        let count = self.window.tokens;
        let mut hidden = tokens(context, self.window)?.apply(&self.embed)?;
        for (kernel, dilation) in self.kernels.iter().zip(DILATIONS) {
            let earlier = hidden.pad_with_zeros(1, dilation, 0)?.narrow(1, 0, count)?;
            hidden = (Tensor::cat(&[&earlier, &hidden], 2)?.apply(kernel)?.relu()? + hidden)?;
        }
        hidden.narrow(1, count - 1, 1)?.squeeze(1)
    }
}
