//! How each kind of network is put together from inputs, an encoder and a head.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sunward_domain::demand::Step;

use super::encoders::{self, Encoder, Perceptron, WithStatistics};
use super::heads::{Direct, Head, Mixing};
use super::inputs::window::{self, Window};
use super::inputs::{Inputs, STATISTICS, statistics};
use crate::{Kind, Past};

/// The inputs and layers of a network.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Design {
    /// The full inputs and a mixing head. Every hourly network that this build trains has this design.
    Mixing,
    /// The window alone and a direct head: the networks for five-minute steps, and the hourly ones in model
    /// files of version 1.
    Window,
    /// The statistics alone and a direct head: `pretrained` in model files of version 1.
    Statistics,
}

impl Design {
    pub fn inputs(self, past: Past) -> Inputs {
        match self {
            Self::Mixing => Inputs::full(past),
            Self::Window => window::inputs(past),
            Self::Statistics => Inputs::statistics(past),
        }
    }
}

/// Everything that determines the shapes of a network's weights.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Architecture {
    pub kind: Kind,
    pub step: Step,
    pub design: Design,
}

impl Architecture {
    /// The architecture of a built-in network.
    pub fn hourly(kind: Kind) -> Self {
        Self { kind, step: Step::Hour, design: Design::Mixing }
    }
}

pub(super) struct Network {
    pub encoder: Box<dyn Encoder>,
    head: Box<dyn Head>,
}

impl Network {
    pub fn new(Architecture { kind, step, design }: Architecture, vars: VarBuilder) -> Result<Self> {
        let head = vars.pp("head");
        let vars = vars.pp("encoder");
        let window = Window::of(step);
        Ok(match (design, kind) {
            (Design::Mixing, Kind::Pretrained) => {
                Self::of(Perceptron::new(&[STATISTICS, 128, 128, 64], vars)?, Mixing::new(64, head)?)
            }
            (Design::Mixing, _) => {
                Self::of(WithStatistics::new(kind, window, 48, vars)?, Mixing::new(48, head)?)
            }
            (Design::Window, _) => Self {
                encoder: encoders::of_window(kind, window, vars)?,
                head: Box::new(Direct::new(encoders::WIDTH, window::STEP_FEATURES, head)?),
            },
            (Design::Statistics, _) => Self::of(
                Perceptron::new(&[statistics::CONTEXT, 128, 128, 64], vars)?,
                Direct::new(64, statistics::STEP_FEATURES, head)?,
            ),
        })
    }

    fn of(encoder: impl Encoder + 'static, head: impl Head + 'static) -> Self {
        Self { encoder: Box::new(encoder), head: Box::new(head) }
    }

    /// Maps `context` of shape (batch, context) and `steps` of shape (batch, step, feature) to (batch, step,
    /// quantile).
    pub fn forward(&self, context: &Tensor, steps: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.encoder.encode(context)?, steps)
    }
}
