//! The `tft-lite` encoder: variable selection, gating and attention.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::ops::softmax;

use super::{Encoder, WIDTH, Window, positions, tokens};
use crate::neural::blocks::{Attention, Dense, Gated};

pub(in crate::neural) struct Tft {
    /// The feature count and the embedding of each input variable: the demand, the hour, the weekday and the
    /// kind of day.
    variables: Vec<(usize, Dense)>,
    select: Dense,
    positions: Tensor,
    enrich: Gated,
    attention: Attention,
    finish: Gated,
    window: Window,
}

impl Tft {
    pub fn new(window: Window, vars: VarBuilder) -> Result<Self> {
        let sizes = [("demand", window.patch), ("hour", 2), ("weekday", 2), ("day", 2)];
        let variables =
            sizes.iter().map(|(name, size)| Ok((*size, Dense::new(*size, WIDTH, vars.pp(name))?)));
        Ok(Self {
            variables: variables.collect::<Result<_>>()?,
            select: Dense::new(window.token_width(), sizes.len(), vars.pp("select"))?,
            positions: positions(window, &vars)?,
            enrich: Gated::new(WIDTH, vars.pp("enrich"))?,
            attention: Attention::new(WIDTH, vars.pp("attention"))?,
            finish: Gated::new(WIDTH, vars.pp("finish"))?,
            window,
        })
    }
}

impl Encoder for Tft {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let tokens = tokens(context, self.window)?;
        let weights = softmax(&tokens.apply(&self.select)?, 2)?;
        let mut selected = self.positions.clone();
        let mut from = 0;
        for (index, (size, embed)) in self.variables.iter().enumerate() {
            let embedded = tokens.narrow(2, from, *size)?.apply(embed)?;
            selected = embedded.broadcast_mul(&weights.narrow(2, index, 1)?)?.broadcast_add(&selected)?;
            from += size;
        }
        self.attention.last(&selected.apply(&self.enrich)?)?.apply(&self.finish)
    }
}
