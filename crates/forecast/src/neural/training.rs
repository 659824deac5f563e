//! Training: the examples, the quantile loss and gradient descent.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::Step;

use super::parameters::Parameters;
use super::{Inputs, Network, Trained};
use crate::backtest::{PerBand, bands};
use crate::numbers::{LEVELS, mean};
use crate::{Error, Kind, Past, Training};

/// The number of steps that an example samples from each band of horizons. A sample trains nearly as well as
/// the whole horizon.
const STEPS_PER_BAND: usize = 3;
const STEPS: usize = 3 * STEPS_PER_BAND;
/// The largest weight of an example in the loss, as a multiple of a typical weight.
const MAX_WEIGHT: f32 = 10.0;
/// The fraction of the rounds over which the learning rate ramps up.
const WARM_UP: f64 = 0.05;
const VALIDATE_EVERY: usize = 25;

/// The schedule for a network that is trained on one series.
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

/// Training examples, as flat arrays that [`Examples::on`] converts to tensors.
#[derive(Default)]
pub(super) struct Examples {
    count: usize,
    context: Vec<f32>,
    steps: Vec<f32>,
    targets: Vec<f32>,
    weights: Vec<f32>,
}

/// For each band of horizons, the mean error of the better of two naive forecasts: the last value, and the
/// value a day earlier. Losses are divided by it, so that calm and volatile series, and near and far steps,
/// have equal influence.
pub(super) fn naive_errors(past: Past) -> PerBand<f32> {
    let moves =
        |lag: usize| mean(past.values.iter().zip(past.values.iter().skip(lag)).map(|(a, b)| (a - b).abs()));
    let daily = moves(past.step.per_day());
    let daily = if daily > 0.0 { daily } else { f32::MAX };
    bands(past.step).map(|band| moves(band.start.midpoint(band.end).max(1)).min(daily) + 1e-6)
}

impl Examples {
    /// Adds one example. `outcome` is the whole horizon that followed `past`, and `naive` comes from
    /// [`naive_errors`].
    pub fn add(
        &mut self,
        kind: Kind,
        past: Past,
        outcome: &[f32],
        naive: PerBand<f32>,
        random: &mut ChaCha8Rng,
    ) {
        let Inputs { context, steps, centre, scale } = Inputs::of(kind, past);
        let features = steps.len() / outcome.len();
        self.count += 1;
        self.context.extend(context);
        for (band, naive) in bands(past.step).into_iter().zip(naive) {
            for _ in 0..STEPS_PER_BAND {
                let ahead = random.random_range(band.clone());
                self.steps.extend(&steps[ahead * features..][..features]);
                self.targets.push(if scale > 0.0 { (outcome[ahead] - centre) / scale } else { 0.0 });
                self.weights.push((scale / naive).min(MAX_WEIGHT));
            }
        }
    }

    /// Makes `count` examples, at origins drawn uniformly from `origins`.
    pub fn of(
        kind: Kind,
        past: Past,
        origins: std::ops::RangeInclusive<usize>,
        count: usize,
        random: &mut ChaCha8Rng,
    ) -> Self {
        let mut examples = Self::default();
        let naive = naive_errors(past);
        for _ in 0..count {
            let origin = random.random_range(origins.clone());
            examples.add(kind, past.until(origin), past.outcome(origin), naive, random);
        }
        examples
    }

    pub fn on(self, dtype: DType, device: &Device) -> Result<Batch> {
        let tensor = |values| Tensor::from_vec(values, (self.count, STEPS, ()), device)?.to_dtype(dtype);
        let context = Tensor::from_vec(self.context, (self.count, ()), device)?.to_dtype(dtype)?;
        Ok(Batch {
            context,
            steps: tensor(self.steps)?,
            targets: tensor(self.targets)?,
            weights: tensor(self.weights)?,
        })
    }
}

pub(super) struct Batch {
    context: Tensor,
    steps: Tensor,
    targets: Tensor,
    weights: Tensor,
}

impl Batch {
    fn sample(&self, count: usize, random: &mut ChaCha8Rng) -> Result<Self> {
        let all = self.context.dim(0)? as u32;
        let picked =
            Tensor::from_iter((0..count).map(|_| random.random_range(0..all)), self.context.device())?;
        let pick = |tensor: &Tensor| tensor.index_select(&picked, 0);
        Ok(Self {
            context: pick(&self.context)?,
            steps: pick(&self.steps)?,
            targets: pick(&self.targets)?,
            weights: pick(&self.weights)?,
        })
    }

    fn quantile_loss(&self, network: &Network) -> Result<Tensor> {
        let levels = Tensor::new(&LEVELS, self.context.device())?.to_dtype(self.context.dtype())?;
        let over = network.forward(&self.context, &self.steps)?.broadcast_sub(&self.targets)?;
        (over.relu()? - over.broadcast_mul(&levels)?)?.broadcast_mul(&self.weights)?.mean_all()? * 2.0
    }

    pub fn loss(&self, network: &Network) -> Result<Tensor> {
        let loss = self.quantile_loss(network)?;
        network.encoder.penalty(&self.context)?.map_or(Ok(loss.clone()), |penalty| loss + penalty)
    }
}

/// Trains a new network by gradient descent. If there are `validation` examples, it keeps the weights that
/// had the lowest loss on them.
pub(super) fn fit(
    kind: Kind,
    step: Step,
    examples: Examples,
    validation: Option<Examples>,
    Schedule { rounds, batch, rate }: Schedule,
    Training { device, seed, progress }: Training,
) -> std::result::Result<Trained, Error> {
    let parameters = Parameters::seeded(seed);
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let network = Network::new(kind, step, parameters.builder(DType::F32, &device.0))?;
    let settings = ParamsAdamW { beta2: 0.99, weight_decay: 0.05, ..ParamsAdamW::default() };
    let mut optimizer = AdamW::new(parameters.vars().into_values().collect(), settings)?;
    let examples = examples.on(DType::F32, &device.0)?;
    let validation = validation.map(|validation| validation.on(DType::F32, &device.0)).transpose()?;
    let mut best_loss = f32::INFINITY;
    let mut best_weights = None;
    for round in 1..=rounds {
        let done = round as f64 / rounds as f64;
        optimizer.set_learning_rate(rate * (done / WARM_UP).min(1.0 - done));
        optimizer.backward_step(&examples.sample(batch, &mut random)?.loss(&network)?)?;
        if round % VALIDATE_EVERY == 0
            && let Some(validation) = &validation
        {
            let loss = validation.quantile_loss(&network)?.to_scalar()?;
            if loss < best_loss {
                best_loss = loss;
                best_weights = Some(parameters.snapshot()?);
            }
        }
        progress(done as f32);
    }
    Trained::load(kind, step, best_weights.map_or_else(|| parameters.snapshot(), Ok)?, device)
}

/// Trains a network from scratch on one series.
pub(crate) fn train(kind: Kind, past: Past, training: Training) -> std::result::Result<Trained, Error> {
    let past = past.last(MAX_STEPS);
    let horizon = past.step.horizon();
    if past.len() < MIN_HORIZONS * horizon {
        let needs = past.step.length() * (MIN_HORIZONS * horizon) as f64;
        let has = past.step.length() * past.len() as f64;
        return Err(Error::TooShort { kind, needs, has });
    }
    let mut random = ChaCha8Rng::seed_from_u64(training.seed);
    let last = past.len() - horizon;
    let split = last - (last as f64 * HELD_OUT) as usize;
    let examples = Examples::of(kind, past, horizon / 3..=split - horizon, TRAINING_EXAMPLES, &mut random);
    let validation = Examples::of(kind, past, split..=last, VALIDATION_EXAMPLES, &mut random);
    fit(kind, past.step, examples, Some(validation), SINGLE_SERIES, training)
}
