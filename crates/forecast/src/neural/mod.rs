//! The neural networks. Each is an encoder of the past followed by the same kind of output head, and all are
//! trained in the same way.

mod blocks;
mod encoders;
#[cfg(test)]
mod gradient_tests;
mod parameters;
mod pretrained;
mod training;
mod window;

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use sunward_domain::demand::{Quantiles, Step};

use self::blocks::Head;
pub use self::encoders::Primitive;
use self::encoders::{Encoder, Informer, Prism, Recurrent, Tcn, Tft, TransGru, WIDTH};
pub(crate) use self::parameters::Weights;
pub(crate) use self::pretrained::pretrain;
pub(crate) use self::training::train;
use self::window::Window;
use crate::numbers::{map_quantiles, quantiles_of, sort_and_clamp};
use crate::{Device, Error, Kind, Model, Past};

/// A network's normalised inputs at one origin. An output `y` of the network means `centre + y × scale` GPUs.
struct Inputs {
    /// The features of the past, for the encoder.
    context: Vec<f32>,
    /// The features of each step to forecast, concatenated, for the head.
    steps: Vec<f32>,
    centre: f32,
    scale: f32,
}

impl Inputs {
    fn of(kind: Kind, past: Past) -> Self {
        if kind == Kind::Pretrained { pretrained::inputs(past) } else { window::inputs(past) }
    }
}

struct Network {
    encoder: Box<dyn Encoder>,
    head: Head,
}

impl Network {
    fn new(kind: Kind, step: Step, vars: VarBuilder) -> candle_core::Result<Self> {
        let window = Window::of(step);
        let head = vars.pp("head");
        let vars = vars.pp("encoder");
        let encoder: Box<dyn Encoder> = match kind {
            Kind::Pretrained => return pretrained::network(vars, head),
            Kind::Tcn => Box::new(Tcn::new(window, vars)?),
            Kind::InformerLite => Box::new(Informer::new(window, vars)?),
            Kind::TftLite => Box::new(Tft::new(window, vars)?),
            Kind::Lstm => Box::new(Recurrent::lstm(window, vars)?),
            Kind::Gru => Box::new(Recurrent::gru(window, vars)?),
            Kind::Transgru => Box::new(TransGru::new(window, vars)?),
            Kind::Prism => Box::new(Prism::new(window, vars)?),
            Kind::Auto | Kind::SeasonalNaive | Kind::Arima | Kind::SeasonalTrend => {
                candle_core::bail!("{kind} is not a network")
            }
        };
        Ok(Self { encoder, head: Head::new(WIDTH, window::STEP_FEATURES, head)? })
    }

    /// Maps `context` of shape (batch, context) and `steps` of shape (batch, step, feature) to (batch, step,
    /// quantile).
    fn forward(&self, context: &Tensor, steps: &Tensor) -> candle_core::Result<Tensor> {
        self.head.forward(&self.encoder.encode(context)?, steps)
    }
}

/// A trained network with fixed weights.
pub(crate) struct Trained {
    kind: Kind,
    network: Network,
    weights: Weights,
    device: Device,
}

impl Trained {
    pub fn load(kind: Kind, step: Step, weights: Weights, device: &Device) -> Result<Self, Error> {
        let vars = VarBuilder::from_tensors(weights.clone().into_iter().collect(), DType::F32, &device.0);
        Ok(Self { kind, network: Network::new(kind, step, vars)?, weights, device: device.clone() })
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    pub fn primitives(&self, past: Past) -> Result<Vec<Primitive>, Error> {
        let context = Tensor::new(Inputs::of(self.kind, past).context, &self.device.0)?.unsqueeze(0)?;
        Ok(self.network.encoder.primitives(&context)?)
    }
}

impl Model for Trained {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let Inputs { context, steps, centre, scale } = Inputs::of(self.kind, past);
        let context = Tensor::new(context, &self.device.0)?.unsqueeze(0)?;
        let steps = Tensor::from_vec(steps, (1, past.step.horizon(), ()), &self.device.0)?;
        let levels: Vec<f32> = self.network.forward(&context, &steps)?.flatten_all()?.to_vec1()?;
        let (by_step, _) = levels.as_chunks();
        let to_gpus = |step| map_quantiles(step, |level| centre + level * scale);
        Ok(by_step.iter().copied().map(quantiles_of).map(to_gpus).map(sort_and_clamp).collect())
    }
}
