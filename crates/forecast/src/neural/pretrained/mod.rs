//! The pretrained network, which is trained once on synthetic series, and then forecasts any series without
//! further training.

mod features;
mod synthetic;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::{HORIZON, Step};

pub(super) use self::features::inputs;
use self::features::{CONTEXT, HOURS_SEEN, STEP_FEATURES};
use self::synthetic::{Generator, HOURS};
use super::blocks::{Dense, Head, squash};
use super::encoders::Encoder;
use super::training::{Examples, Schedule, fit, naive_errors};
use super::{Network, Trained};
use crate::{Error, Kind, Past, Training};

const HIDDEN: usize = 128;
const WIDTH: usize = 64;

const SERIES: usize = 20_000;
const ORIGINS_PER_SERIES: usize = 12;
const FIRST_ORIGIN: usize = 400;
/// The fraction of examples whose history is truncated, to as little as one hour, to imitate a new region.
const SHORT_HISTORY_SHARE: f64 = 0.2;
const SCHEDULE: Schedule = Schedule { rounds: 12_000, batch: 256, rate: 3e-3 };
/// The fraction of the pretraining time that is spent generating series, for progress reports.
const GENERATION_SHARE: f32 = 0.3;

struct Perceptron([Dense; 3]);

impl Encoder for Perceptron {
    fn encode(&self, context: &Tensor) -> Result<Tensor> {
        let [first, second, last] = &self.0;
        squash(context)?.apply(first)?.relu()?.apply(second)?.relu()?.apply(last)
    }
}

pub(super) fn network(encoder: VarBuilder, head: VarBuilder) -> Result<Network> {
    let dense = |layer: usize, inputs, outputs| Dense::new(inputs, outputs, encoder.pp(layer));
    let layers = [dense(0, CONTEXT, HIDDEN)?, dense(1, HIDDEN, HIDDEN)?, dense(2, HIDDEN, WIDTH)?];
    Ok(Network { encoder: Box::new(Perceptron(layers)), head: Head::new(WIDTH, STEP_FEATURES, head)? })
}

/// Trains the network from scratch. `effort` scales the number of series and of training rounds.
pub(crate) fn pretrain(effort: f32, training: Training) -> std::result::Result<Trained, Error> {
    let scaled = |full: usize| (full as f32 * effort).ceil().max(1.0) as usize;
    let series = scaled(SERIES);
    let rounds = scaled(SCHEDULE.rounds);
    let mut examples = Examples::default();
    let mut random = ChaCha8Rng::seed_from_u64(training.seed);
    for done in 0..series {
        let (values, moments) = Generator(&mut random).series();
        let whole = Past { step: Step::Hour, values: &values, moments: &moments };
        let naive = naive_errors(whole);
        for _ in 0..ORIGINS_PER_SERIES {
            let origin = random.random_range(FIRST_ORIGIN..HOURS - HORIZON);
            let age = if random.random_bool(SHORT_HISTORY_SHARE) {
                500f32.powf(random.random()) as usize
            } else {
                HOURS_SEEN
            };
            examples.add(
                Kind::Pretrained,
                whole.until(origin).last(age),
                whole.outcome(origin),
                naive,
                &mut random,
            );
        }
        (training.progress)(GENERATION_SHARE * done as f32 / series as f32);
    }
    let progress = &|share| (training.progress)(GENERATION_SHARE + (1.0 - GENERATION_SHARE) * share);
    fit(
        Kind::Pretrained,
        Step::Hour,
        examples,
        None,
        Schedule { rounds, ..SCHEDULE },
        Training { progress, ..training },
    )
}
