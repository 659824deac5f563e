//! The `lstm` and `gru` encoders, whose summary is the hidden state after the last token.

use candle_core::{Result, Tensor};
use candle_nn::{GRU, LSTM, RNN, VarBuilder};

use super::{Encoder, WIDTH, Window, tokens};

pub(in crate::neural) struct Recurrent<Cell> {
    cell: Cell,
    window: Window,
}

impl Recurrent<LSTM> {
    pub fn lstm(window: Window, vars: VarBuilder) -> Result<Self> {
        Ok(Self { cell: candle_nn::lstm(window.token_width(), WIDTH, Default::default(), vars)?, window })
    }
}

impl Recurrent<GRU> {
    pub fn gru(window: Window, vars: VarBuilder) -> Result<Self> {
        Ok(Self { cell: candle_nn::gru(window.token_width(), WIDTH, Default::default(), vars)?, window })
    }
}

impl<Cell: RNN + Send + Sync> Encoder for Recurrent<Cell> {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let states = self.cell.seq(&tokens(context, self.window)?)?;
        self.cell.states_to_tensor(&states[states.len() - 1..])?.flatten_from(1)
    }
}
