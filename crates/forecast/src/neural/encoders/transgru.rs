//! The `transgru` encoder: a fast wavelet transform, a GRU in place of positional embeddings, and then
//! multi-head attention.

use std::f64::consts::FRAC_1_SQRT_2;

use candle_core::{Result, Tensor};
use candle_nn::{GRU, RNN, VarBuilder};

use super::{Encoder, WIDTH, Window, tokens, values};
use crate::neural::blocks::Attention;
use crate::neural::inputs::window::CALENDAR_FEATURES;

const LEVELS: usize = 2;
/// The number of patches that are merged into one token, so that a token's length can be halved at every
/// wavelet level.
const MERGED: usize = 2;

pub(in crate::neural) struct TransGru {
    gru: GRU,
    attention: Attention,
    window: Window,
}

impl TransGru {
    pub fn new(window: Window, vars: VarBuilder) -> Result<Self> {
        let gru = candle_nn::gru(
            MERGED * window.patch + CALENDAR_FEATURES,
            WIDTH,
            Default::default(),
            vars.pp("gru"),
        )?;
        Ok(Self { gru, attention: Attention::new(WIDTH, vars.pp("attention"))?, window })
    }
}

/// The Haar wavelet transform of each token: the detail coefficients of each level, followed by the remaining
/// approximation. The output has the same shape as the input.
fn wavelets(signal: &Tensor) -> Result<Tensor> {
    let (batch, count, _) = signal.dims3()?;
    let mut signal = signal.clone();
    let mut bands = Vec::new();
    for _ in 0..LEVELS {
        let pairs = (signal.reshape((batch, count, (), 2))? * FRAC_1_SQRT_2)?;
        bands.push((pairs.narrow(3, 1, 1)? - pairs.narrow(3, 0, 1)?)?.squeeze(3)?);
        signal = pairs.sum(3)?;
    }
    bands.push(signal);
    Tensor::cat(&bands, 2)
}

impl Encoder for TransGru {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let Window { tokens: count, patch } = self.window;
        let signal = values(context, self.window)?.reshape(((), count / MERGED, MERGED * patch))?;
        let merged = tokens(context, self.window)?.reshape((
            (),
            count / MERGED,
            MERGED * self.window.token_width(),
        ))?;
        let calendar = merged.narrow(2, merged.dim(2)? - CALENDAR_FEATURES, CALENDAR_FEATURES)?;
        let states = self.gru.seq(&Tensor::cat(&[wavelets(&signal)?, calendar], 2)?)?;
        self.attention.last(&Tensor::stack(&states.iter().map(|state| state.h()).collect::<Vec<_>>(), 1)?)
    }
}
