//! Training examples, and a network's quantile loss on them.

use candle_core::{DType, Device, Result, Tensor};
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use super::inputs::Inputs;
use super::network::{Design, Network};
use crate::Past;
use crate::backtest::{PerBand, bands};
use crate::numbers::{LEVELS, mean};

/// The number of steps that an example samples from each band of horizons. A sample trains nearly as well as
/// the whole horizon.
const STEPS_PER_BAND: usize = 3;
const STEPS: usize = 3 * STEPS_PER_BAND;
/// The largest weight of an example in the loss, as a multiple of a typical weight.
const MAX_WEIGHT: f32 = 10.0;

/// Training examples, as flat arrays that [`Examples::on`] converts to tensors.
pub(super) struct Examples {
    design: Design,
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
    pub fn new(design: Design) -> Self {
        Self {
            design,
            count: 0,
            context: Vec::new(),
            steps: Vec::new(),
            targets: Vec::new(),
            weights: Vec::new(),
        }
    }

    /// Adds one example. `outcome` is the whole horizon that followed `past`, and `naive` comes from
    /// [`naive_errors`].
    pub fn add(&mut self, past: Past, outcome: &[f32], naive: PerBand<f32>, random: &mut ChaCha8Rng) {
        let Inputs { context, steps, centre, scale } = self.design.inputs(past);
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
        design: Design,
        past: Past,
        origins: std::ops::RangeInclusive<usize>,
        count: usize,
        random: &mut ChaCha8Rng,
    ) -> Self {
        let mut examples = Self::new(design);
        let naive = naive_errors(past);
        for _ in 0..count {
            let origin = random.random_range(origins.clone());
            examples.add(past.until(origin), past.outcome(origin), naive, random);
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
    pub fn sample(&self, count: usize, random: &mut ChaCha8Rng) -> Result<Self> {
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

    pub fn quantile_loss(&self, network: &Network) -> Result<Tensor> {
        let levels = Tensor::new(&LEVELS, self.context.device())?.to_dtype(self.context.dtype())?;
        let over = network.forward(&self.context, &self.steps)?.broadcast_sub(&self.targets)?;
        (over.relu()? - over.broadcast_mul(&levels)?)?.broadcast_mul(&self.weights)?.mean_all()? * 2.0
    }

    pub fn loss(&self, network: &Network) -> Result<Tensor> {
        let loss = self.quantile_loss(network)?;
        network.encoder.penalty(&self.context)?.map_or(Ok(loss.clone()), |penalty| loss + penalty)
    }
}
