//! Gradient descent, and training on a single series.

use candle_core::DType;
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::Trained;
use super::examples::{Batch, Examples};
use super::network::{Architecture, Design, Network};
use super::parameters::Parameters;
use crate::{Error, Kind, Past, Training};

/// The fraction of the rounds over which the learning rate ramps up.
const WARM_UP: f64 = 0.05;
const VALIDATE_EVERY: usize = 25;

const SINGLE_SERIES: Schedule = Schedule { rounds: 400, batch: 32, rate: 5e-3 };
const TRAINING_EXAMPLES: usize = 4096;
const VALIDATION_EXAMPLES: usize = 256;
/// The fraction at the end of the series that is held out from training, to select the best round.
const HELD_OUT: f64 = 0.15;
/// The minimum history for training, in horizons.
const MIN_HORIZONS: usize = 4;
const MAX_STEPS: usize = 26 * 168;

/// The number of optimiser steps, the batch size and the peak learning rate of a training run.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub rounds: usize,
    pub batch: usize,
    pub rate: f64,
}

/// Trains a new network by gradient descent. If there are `validation` examples, it keeps the weights that
/// had the lowest loss on them.
pub(super) fn fit<O: Optimizer<Config = ParamsAdamW>>(
    architecture: Architecture,
    examples: &Batch,
    validation: Option<&Batch>,
    Schedule { rounds, batch, rate }: Schedule,
    Training { device, seed, progress }: Training,
) -> Result<Trained, Error> {
    let parameters = Parameters::seeded(seed);
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let network = Network::new(architecture, parameters.builder(DType::F32, &device.0))?;
    let settings = ParamsAdamW { beta2: 0.99, weight_decay: 0.05, ..ParamsAdamW::default() };
    let mut optimizer = O::new(parameters.vars().into_values().collect(), settings)?;
    let mut best_loss = f32::INFINITY;
    let mut best_weights = None;
    for round in 1..=rounds {
        let done = round as f64 / rounds as f64;
        optimizer.set_learning_rate(rate * (done / WARM_UP).min(1.0 - done));
        optimizer.backward_step(&examples.sample(batch, &mut random)?.loss(&network)?)?;
        if round % VALIDATE_EVERY == 0
            && let Some(validation) = validation
        {
            let loss = validation.quantile_loss(&network)?.to_scalar()?;
            if loss < best_loss {
                best_loss = loss;
                best_weights = Some(parameters.snapshot()?);
            }
        }
        progress(done as f32);
    }
    Trained::load(architecture, best_weights.map_or_else(|| parameters.snapshot(), Ok)?, device)
}

/// Trains a network from scratch on one series, for steps that have no pretrained network.
pub(crate) fn train(kind: Kind, past: Past, training: Training) -> Result<Trained, Error> {
    let past = past.last(MAX_STEPS);
    let horizon = past.step.horizon();
    if past.len() < MIN_HORIZONS * horizon {
        let needs = past.step.length() * (MIN_HORIZONS * horizon) as f64;
        let has = past.step.length() * past.len() as f64;
        return Err(Error::TooShort { kind, needs, has });
    }
    let architecture = Architecture { kind, step: past.step, design: Design::Window };
    let mut random = ChaCha8Rng::seed_from_u64(training.seed);
    let mut draw = |origins, count| {
        Examples::of(architecture.design, past, origins, count, &mut random)
            .on(DType::F32, &training.device.0)
    };
    let last = past.len() - horizon;
    let split = last - (last as f64 * HELD_OUT) as usize;
    let examples = draw(horizon / 3..=split - horizon, TRAINING_EXAMPLES)?;
    let validation = draw(split..=last, VALIDATION_EXAMPLES)?;
    fit::<AdamW>(architecture, &examples, Some(&validation), SINGLE_SERIES, training)
}
