//! The ways to sum up a window of the past. They are all that tells these networks apart.
//!
//! Each follows the idea of a published model, at a size that a few weeks of one series can train.

mod informer;
mod prism;
mod recurrent;
mod tcn;
mod tft;
mod transgru;

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};

pub(super) use self::informer::Informer;
pub use self::prism::Primitive;
pub(super) use self::prism::Prism;
pub(super) use self::recurrent::Recurrent;
pub(super) use self::tcn::Tcn;
pub(super) use self::tft::Tft;
pub(super) use self::transgru::TransGru;
use super::window::Window;

pub(super) const WIDTH: usize = 32;

pub(super) trait Encoder: Send + Sync {
    /// (batch, context) to (batch, width).
    fn encode(&self, context: &Tensor) -> Result<Tensor>;

    /// Added to the loss in training.
    fn penalty(&self, _context: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// Of a batch of one.
    fn primitives(&self, _context: &Tensor) -> Result<Vec<Primitive>> {
        Ok(Vec::new())
    }
}

/// (batch, token, the patch's values and then its calendar).
fn tokens(context: &Tensor, window: Window) -> Result<Tensor> {
    context.reshape(((), window.tokens, window.token_width()))
}

/// (batch, step).
fn values(context: &Tensor, window: Window) -> Result<Tensor> {
    tokens(context, window)?.narrow(2, 0, window.patch)?.flatten_from(1)
}

/// Learned, for attention to tell its tokens' places by.
fn positions(window: Window, vars: &VarBuilder) -> Result<Tensor> {
    vars.get_with_hints((window.tokens, WIDTH), "positions", Init::Uniform { lo: -0.2, up: 0.2 })
}
