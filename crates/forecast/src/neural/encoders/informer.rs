//! The `informer-lite` encoder: sparse attention, max-pooling to half as many tokens, and then full
//! attention.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::{Encoder, WIDTH, Window, positions, tokens};
use crate::neural::blocks::{Attention, Dense};

const ACTIVE_QUERIES: usize = 10;

pub(in crate::neural) struct Informer {
    embed: Dense,
    positions: Tensor,
    sparse: Attention,
    distil: Dense,
    summary: Attention,
    window: Window,
}

impl Informer {
    pub fn new(window: Window, vars: VarBuilder) -> Result<Self> {
        Ok(Self {
            embed: Dense::new(window.token_width(), WIDTH, vars.pp("embed"))?,
            positions: positions(window, &vars)?,
            sparse: Attention::new(WIDTH, vars.pp("sparse"))?,
            distil: Dense::new(WIDTH, WIDTH, vars.pp("distil"))?,
            summary: Attention::new(WIDTH, vars.pp("summary"))?,
            window,
        })
    }
}

impl Encoder for Informer {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let embedded = tokens(context, self.window)?.apply(&self.embed)?.broadcast_add(&self.positions)?;
        let attended = self.sparse.sparse(&embedded, ACTIVE_QUERIES)?.apply(&self.distil)?.elu(1.0)?;
        let pairs = attended.reshape(((), self.window.tokens / 2, 2 * WIDTH))?;
        self.summary.last(&pairs.narrow(2, 0, WIDTH)?.maximum(&pairs.narrow(2, WIDTH, WIDTH)?)?)
    }
}
