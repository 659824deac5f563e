//! The encoders, which summarise a window of the past as one vector. The networks differ only in their
//! encoder.
//!
//! Each follows the idea of a published model, at a size that can be trained on a few weeks of one series.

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
    /// Maps inputs of shape (batch, context) to summaries of shape (batch, width).
    fn encode(&self, context: &Tensor) -> Result<Tensor>;

    /// An optional regularisation term, which is added to the training loss.
    fn penalty(&self, _context: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// The learned daily shapes and their weights in `context`, a batch of one. Only `prism` has any.
    fn primitives(&self, _context: &Tensor) -> Result<Vec<Primitive>> {
        Ok(Vec::new())
    }
}

/// Reshapes `context` to (batch, token, feature). A token's features are its patch of values, followed by its
/// calendar features.
fn tokens(context: &Tensor, window: Window) -> Result<Tensor> {
    context.reshape(((), window.tokens, window.token_width()))
}

/// The demand values of `context` without the calendar features, in the shape (batch, step).
fn values(context: &Tensor, window: Window) -> Result<Tensor> {
    tokens(context, window)?.narrow(2, 0, window.patch)?.flatten_from(1)
}

/// Learned positional embeddings, of shape (token, width).
fn positions(window: Window, vars: &VarBuilder) -> Result<Tensor> {
    vars.get_with_hints((window.tokens, WIDTH), "positions", Init::Uniform { lo: -0.2, up: 0.2 })
}
