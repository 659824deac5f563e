//! The encoders, which summarise the past as one vector. The networks differ mainly in their encoder.
//!
//! Each encoder of the window follows the idea of a published model, at a size that one core can train.

mod informer;
mod perceptron;
mod prism;
mod recurrent;
mod tcn;
mod tft;
mod transgru;

use candle_core::{Result, Tensor};
use candle_nn::{Init, VarBuilder};

use self::informer::Informer;
pub(super) use self::perceptron::{Perceptron, WithStatistics};
pub use self::prism::Primitive;
use self::prism::Prism;
use self::recurrent::Recurrent;
use self::tcn::Tcn;
use self::tft::Tft;
use self::transgru::TransGru;
use super::inputs::window::Window;
use crate::Kind;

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

/// The encoder with which a network of `kind` reads the window.
pub(super) fn of_window(kind: Kind, window: Window, vars: VarBuilder) -> Result<Box<dyn Encoder>> {
    Ok(match kind {
        Kind::Tcn => Box::new(Tcn::new(window, vars)?),
        Kind::InformerLite => Box::new(Informer::new(window, vars)?),
        Kind::TftLite => Box::new(Tft::new(window, vars)?),
        Kind::Lstm => Box::new(Recurrent::lstm(window, vars)?),
        Kind::Gru => Box::new(Recurrent::gru(window, vars)?),
        Kind::Transgru => Box::new(TransGru::new(window, vars)?),
        Kind::Prism => Box::new(Prism::new(window, vars)?),
        Kind::Auto | Kind::Pretrained | Kind::SeasonalNaive | Kind::Arima | Kind::SeasonalTrend => {
            candle_core::bail!("{kind} has no encoder of the window")
        }
    })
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
