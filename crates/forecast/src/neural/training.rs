//! Examples, the quantile loss, and gradient descent.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::Step;

use super::parameters::Parameters;
use super::{Inputs, Network, Trained};
use crate::backtest::bands;
use crate::numbers::{LEVELS, mean};
use crate::{Error, Kind, Past, Training};

/// An example has this many steps of each band of horizons, which teaches nearly as much as all would.
const STEPS_PER_BAND: usize = 3;
const STEPS: usize = 3 * STEPS_PER_BAND;
/// The most that an example counts, as a multiple of a typical one.
const HEAVIEST: f32 = 10.0;
const WARM_UP: f64 = 0.05;
const CHECK_EVERY: usize = 25;

/// For a network that learns from one series.
const OWN_SERIES: Schedule = Schedule { rounds: 400, batch: 32, rate: 5e-3 };
const OWN_EXAMPLES: usize = 4096;
const OWN_CHECKS: usize = 256;
/// The share of the series, at its end, that picks the best round and is not trained on.
const HELD_OUT: f64 = 0.15;
const LEAST_HORIZONS: usize = 4;
const MOST_STEPS: usize = 26 * 168;

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    pub rounds: usize,
    pub batch: usize,
    pub rate: f64,
}

#[derive(Default)]
pub(super) struct Examples {
    count: usize,
    context: Vec<f32>,
    steps: Vec<f32>,
    targets: Vec<f32>,
    weights: Vec<f32>,
}

/// For each band of horizons, the error of the better of two naive forecasts.
/// Losses count relative to it, so that calm and wild series, and near and far steps, matter alike.
pub(super) fn usual_errors(past: Past) -> [f32; 3] {
    let moves =
        |lag: usize| mean(past.values.iter().zip(past.values.iter().skip(lag)).map(|(a, b)| (a - b).abs()));
    let daily = Some(moves(past.step.per_day())).filter(|error| *error > 0.0).unwrap_or(f32::MAX);
    bands(past.step).map(|band| moves(band.start.midpoint(band.end).max(1)).min(daily) + 1e-6)
}

impl Examples {
    /// `outcome` is the whole horizon that came after `past`.
    pub fn add(&mut self, kind: Kind, past: Past, outcome: &[f32], usual: [f32; 3], random: &mut ChaCha8Rng) {
        let Inputs { context, steps, centre, scale } = Inputs::of(kind, past);
        let features = steps.len() / outcome.len();
        self.count += 1;
        self.context.extend(context);
        for (band, usual) in bands(past.step).into_iter().zip(usual) {
            for _ in 0..STEPS_PER_BAND {
                let ahead = random.random_range(band.clone());
                self.steps.extend(&steps[ahead * features..][..features]);
                self.targets.push(if scale > 0.0 { (outcome[ahead] - centre) / scale } else { 0.0 });
                self.weights.push((scale / usual).min(HEAVIEST));
            }
        }
    }

    /// From `count` origins at random within `origins`.
    pub fn of(
        kind: Kind,
        past: Past,
        origins: std::ops::RangeInclusive<usize>,
        count: usize,
        random: &mut ChaCha8Rng,
    ) -> Self {
        let (mut examples, usual) = (Self::default(), usual_errors(past));
        for _ in 0..count {
            let origin = random.random_range(origins.clone());
            examples.add(kind, past.until(origin), past.outcome(origin), usual, random);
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
        let (context, steps) = (pick(&self.context)?, pick(&self.steps)?);
        Ok(Self { context, steps, targets: pick(&self.targets)?, weights: pick(&self.weights)? })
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

/// Trains a new network. With `checks`, the weights kept are those that did best on them.
pub(super) fn descend(
    (kind, step): (Kind, Step),
    examples: Examples,
    checks: Option<Examples>,
    Schedule { rounds, batch, rate }: Schedule,
    Training { device, seed, progress }: Training,
) -> std::result::Result<Trained, Error> {
    let (parameters, mut random) = (Parameters::seeded(seed), ChaCha8Rng::seed_from_u64(seed));
    let network = Network::new(kind, step, parameters.builder(DType::F32, &device.0))?;
    let settings = ParamsAdamW { beta2: 0.99, weight_decay: 0.05, ..ParamsAdamW::default() };
    let mut optimizer = AdamW::new(parameters.vars().into_values().collect(), settings)?;
    let examples = examples.on(DType::F32, &device.0)?;
    let checks = checks.map(|checks| checks.on(DType::F32, &device.0)).transpose()?;
    let mut best = (f32::INFINITY, None);
    for round in 1..=rounds {
        let done = round as f64 / rounds as f64;
        optimizer.set_learning_rate(rate * (done / WARM_UP).min(1.0 - done));
        optimizer.backward_step(&examples.sample(batch, &mut random)?.loss(&network)?)?;
        if let Some(checks) = checks.as_ref().filter(|_| round % CHECK_EVERY == 0) {
            let loss = checks.quantile_loss(&network)?.to_scalar()?;
            if loss < best.0 {
                best = (loss, Some(parameters.snapshot()?));
            }
        }
        progress(done as f32);
    }
    Trained::load(kind, step, best.1.map_or_else(|| parameters.snapshot(), Ok)?, device)
}

impl Trained {
    /// From nothing but this series.
    pub fn learn(kind: Kind, past: Past, training: Training) -> std::result::Result<Self, Error> {
        let (past, horizon, length) = (past.last(MOST_STEPS), past.step.horizon(), past.step.length());
        if past.len() < LEAST_HORIZONS * horizon {
            let (needs, has) = (length * (LEAST_HORIZONS * horizon) as f64, length * past.len() as f64);
            return Err(Error::TooShort { kind, needs, has });
        }
        let mut random = ChaCha8Rng::seed_from_u64(training.seed);
        let last = past.len() - horizon;
        let split = last - (last as f64 * HELD_OUT) as usize;
        let examples = Examples::of(kind, past, horizon / 3..=split - horizon, OWN_EXAMPLES, &mut random);
        let checks = Examples::of(kind, past, split..=last, OWN_CHECKS, &mut random);
        descend((kind, past.step), examples, Some(checks), OWN_SERIES, training)
    }
}
