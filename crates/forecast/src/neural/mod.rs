//! The neural networks. Each is an encoder of the past followed by an output head, and all are trained in the
//! same way.

mod blocks;
mod encoders;
mod examples;
#[cfg(test)]
mod gradient_tests;
mod heads;
mod inputs;
mod muon;
mod network;
mod parameters;
mod pretraining;
mod training;

use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use sunward_domain::demand::Quantiles;

pub use self::encoders::Primitive;
pub(crate) use self::inputs::Inputs;
use self::network::Network;
pub(crate) use self::network::{Architecture, Design};
pub(crate) use self::parameters::Weights;
pub use self::pretraining::Corpus;
pub(crate) use self::training::train;
use crate::numbers::{map_quantiles, quantiles_of, sort_and_clamp};
use crate::{Device, Error, Model, Past};

/// A trained network with fixed weights.
pub(crate) struct Trained {
    architecture: Architecture,
    network: Network,
    weights: Weights,
    device: Device,
}

impl Trained {
    pub fn load(architecture: Architecture, weights: Weights, device: &Device) -> Result<Self, Error> {
        let vars = VarBuilder::from_tensors(weights.clone().into_iter().collect(), DType::F32, &device.0);
        Ok(Self { architecture, network: Network::new(architecture, vars)?, weights, device: device.clone() })
    }

    pub fn architecture(&self) -> Architecture {
        self.architecture
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The network's inputs. Networks of the same [`Design`] can share them.
    pub fn inputs(&self, past: Past) -> Inputs {
        self.architecture.design.inputs(past)
    }

    pub fn primitives(&self, past: Past) -> Result<Vec<Primitive>, Error> {
        let context = Tensor::new(self.inputs(past).context, &self.device.0)?.unsqueeze(0)?;
        Ok(self.network.encoder.primitives(&context)?)
    }

    pub fn forecast_from(&self, inputs: &Inputs) -> Result<Vec<Quantiles>, Error> {
        let Inputs { context, steps, centre, scale } = inputs;
        let horizon = self.architecture.step.horizon();
        let context = Tensor::from_slice(context, (1, ()), &self.device.0)?;
        let steps = Tensor::from_slice(steps, (1, horizon, ()), &self.device.0)?;
        let levels: Vec<f32> = self.network.forward(&context, &steps)?.flatten_all()?.to_vec1()?;
        let (by_step, _) = levels.as_chunks();
        let to_gpus = |step| map_quantiles(step, |level| centre + level * scale);
        Ok(by_step.iter().copied().map(quantiles_of).map(to_gpus).map(sort_and_clamp).collect())
    }
}

impl Model for Trained {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        self.forecast_from(&self.inputs(past))
    }
}
