//! The network that is trained once, on generated series, and then serves any series without training.

mod features;
mod generated;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::{HORIZON, Step};

pub(super) use self::features::inputs;
use self::features::{CONTEXT, HOURS_SEEN, STEP_FEATURES};
use self::generated::{Generator, HOURS};
use super::blocks::{Dense, Head, squash};
use super::encoders::Encoder;
use super::training::{Examples, Schedule, descend, usual_errors};
use super::{Network, Trained};
use crate::{Error, Kind, Past, Training};

const HIDDEN: usize = 128;
const WIDTH: usize = 64;

const SERIES: usize = 20_000;
const ORIGINS_PER_SERIES: usize = 12;
const FIRST_ORIGIN: usize = 400;
/// The share of examples whose history is cut short, down to one hour, as a new region's is.
const YOUNG: f64 = 0.2;
const SCHEDULE: Schedule = Schedule { rounds: 12_000, batch: 256, rate: 3e-3 };
/// The share of the time that generating takes.
const GENERATING: f32 = 0.3;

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

impl Trained {
    pub fn pretrain(effort: f32, training: Training) -> std::result::Result<Self, Error> {
        let [series, rounds] =
            [SERIES, SCHEDULE.rounds].map(|full| (full as f32 * effort).ceil().max(1.0) as usize);
        let (mut examples, mut random) = (Examples::default(), ChaCha8Rng::seed_from_u64(training.seed));
        for done in 0..series {
            let (values, moments) = Generator(&mut random).series();
            let whole = Past { step: Step::Hour, values: &values, moments: &moments };
            let usual = usual_errors(whole);
            for _ in 0..ORIGINS_PER_SERIES {
                let origin = random.random_range(FIRST_ORIGIN..HOURS - HORIZON);
                let age = if random.random_bool(YOUNG) {
                    500f32.powf(random.random()) as usize
                } else {
                    HOURS_SEEN
                };
                examples.add(
                    Kind::Pretrained,
                    whole.until(origin).last(age),
                    whole.outcome(origin),
                    usual,
                    &mut random,
                );
            }
            (training.progress)(GENERATING * done as f32 / series as f32);
        }
        let progress = &|share| (training.progress)(GENERATING + (1.0 - GENERATING) * share);
        descend(
            (Kind::Pretrained, Step::Hour),
            examples,
            None,
            Schedule { rounds, ..SCHEDULE },
            Training { progress, ..training },
        )
    }
}
