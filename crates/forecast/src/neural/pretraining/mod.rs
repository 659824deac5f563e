//! Pretraining on synthetic series, which gives the networks their built-in weights.

mod activity;
mod generator;
mod synthetic;
mod workloads;

use candle_core::DType;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::demand::{HORIZON, Step};

use self::generator::{Generator, HOURS};
use super::examples::{Batch, Examples, naive_errors};
use super::inputs::HOURS_SEEN;
use super::muon::Muon;
use super::training::{Schedule, fit};
use super::{Architecture, Design, Trained};
use crate::{Error, Kind, Past, Training};

const SERIES: usize = 60_000;
const ORIGINS_PER_SERIES: usize = 8;
const FIRST_ORIGIN: usize = 400;
/// The fraction of examples whose history is truncated, to as little as one hour, to imitate a new region.
const SHORT_HISTORY_SHARE: f64 = 0.15;
const PRETRAINED: Schedule = Schedule { rounds: 12_000, batch: 256, rate: 5e-3 };
/// The schedule of the networks that also encode the window, whose rounds take longer.
const WITH_WINDOW: Schedule = Schedule { rounds: 8_000, batch: 128, rate: 5e-3 };

/// Training examples from synthetic series. Several networks can be pretrained on one corpus.
pub struct Corpus {
    examples: Batch,
    effort: f32,
}

impl Corpus {
    /// Generates the examples. `effort` scales the number of series and of training rounds, and was 1 for the
    /// built-in weights.
    pub fn generate(effort: f32, training: Training) -> Result<Self, Error> {
        let series = scaled(SERIES, effort);
        let mut examples = Examples::new(Design::Mixing);
        let mut random = ChaCha8Rng::seed_from_u64(training.seed);
        for done in 1..=series {
            add_series(&mut examples, &mut random);
            (training.progress)(done as f32 / series as f32);
        }
        Ok(Self { examples: examples.on(DType::F32, &training.device.0)?, effort })
    }

    pub(crate) fn train(&self, kind: Kind, training: Training) -> Result<Trained, Error> {
        let full = if kind == Kind::Pretrained { PRETRAINED } else { WITH_WINDOW };
        let schedule = Schedule { rounds: scaled(full.rounds, self.effort), ..full };
        fit::<Muon>(Architecture::hourly(kind), &self.examples, None, schedule, training)
    }
}

fn scaled(full: usize, effort: f32) -> usize {
    (full as f32 * effort).ceil().max(1.0) as usize
}

/// Generates one series, and adds examples from several of its origins.
fn add_series(examples: &mut Examples, random: &mut ChaCha8Rng) {
    let (values, moments) = synthetic::series(&mut Generator(random));
    let whole = Past { step: Step::Hour, values: &values, moments: &moments };
    let naive = naive_errors(whole);
    for _ in 0..ORIGINS_PER_SERIES {
        let origin = random.random_range(FIRST_ORIGIN..HOURS - HORIZON);
        let is_short = random.random_bool(SHORT_HISTORY_SHARE);
        let age = if is_short { 500f32.powf(random.random()) as usize } else { HOURS_SEEN };
        examples.add(whole.until(origin).last(age), whole.outcome(origin), naive, random);
    }
}
