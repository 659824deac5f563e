//! A two-layer network that gives p10, p50 and p90, trained on the pinball loss.

use candle_core::{Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer, ParamsAdamW};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::{HORIZON, Quantiles};

use crate::ForecastError;
use crate::features::{FEATURES, Series};

const HIDDEN: usize = 24;
const BATCH: usize = 96;
const LEVELS: [f32; 3] = [0.1, 0.5, 0.9];

pub(crate) struct Network {
    hidden: Linear,
    output: Linear,
    optimizer: AdamW,
    random: ChaCha8Rng,
}

impl Network {
    pub fn new(seed: u64) -> Result<Self> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut variables = Vec::new();
        let hidden = linear(FEATURES, HIDDEN, &mut random, &mut variables)?;
        let output = linear(HIDDEN, LEVELS.len(), &mut random, &mut variables)?;
        let optimizer =
            AdamW::new(variables, ParamsAdamW { lr: 0.02, weight_decay: 0.1, ..Default::default() })?;
        Ok(Self { hidden, output, optimizer, random })
    }

    pub fn train(&mut self, series: &Series, steps: usize) -> Result<()> {
        let levels = Tensor::new(&LEVELS, &Device::Cpu)?;
        for _ in 0..steps {
            let (features, truths): (Vec<_>, Vec<_>) = (0..BATCH).map(|_| self.draw_example(series)).unzip();
            let errors = Tensor::from_vec(truths, (BATCH, 1), &Device::Cpu)?
                .broadcast_sub(&self.forward(&features)?)?;
            let pinball = (errors.broadcast_mul(&levels)? + errors.neg()?.relu()?)?;
            self.optimizer.backward_step(&pinball.mean_all()?)?;
        }
        Ok(())
    }

    pub fn predict(&self, series: &Series) -> std::result::Result<Vec<Quantiles>, ForecastError> {
        let features: Vec<_> =
            (0..HORIZON).map(|ahead| series.features(series.values.len(), ahead)).collect();
        let quantiles = |mut levels: Vec<f32>| {
            // The three outputs are trained apart, and may cross.
            levels.sort_by(f32::total_cmp);
            let [p10, p50, p90] = [0, 1, 2].map(|index| levels[index].max(0.0) * series.scale);
            levels
                .iter()
                .all(|level| level.is_finite())
                .then_some(Quantiles { p10, p50, p90 })
                .ok_or(ForecastError::NotANumber)
        };
        self.forward(&features)?.to_vec2()?.into_iter().map(quantiles).collect()
    }

    fn draw_example(&mut self, series: &Series) -> ([f32; FEATURES], f32) {
        let target = self.random.random_range(1..series.values.len());
        let ahead = self.random.random_range(0..HORIZON.min(target));
        (series.features(target - ahead, ahead), series.values[target])
    }

    fn forward(&self, features: &[[f32; FEATURES]]) -> Result<Tensor> {
        let inputs = Tensor::from_slice(features.as_flattened(), (features.len(), FEATURES), &Device::Cpu)?;
        self.output.forward(&self.hidden.forward(&inputs)?.relu()?)
    }
}

/// Candle's own initial weights cannot be seeded on the CPU.
fn linear(
    inputs: usize,
    outputs: usize,
    random: &mut ChaCha8Rng,
    variables: &mut Vec<Var>,
) -> Result<Linear> {
    let bound = (inputs as f32).sqrt().recip();
    let mut draw = |count: usize| (0..count).map(|_| random.random_range(-bound..bound)).collect::<Vec<_>>();
    let weight = Var::from_vec(draw(outputs * inputs), (outputs, inputs), &Device::Cpu)?;
    let bias = Var::from_vec(draw(outputs), outputs, &Device::Cpu)?;
    let layer = Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone()));
    variables.extend([weight, bias]);
    Ok(layer)
}
