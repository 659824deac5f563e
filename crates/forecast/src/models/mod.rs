//! [`Fitted`], the common interface for training, saving and running every kind of model.

mod auto;
mod baselines;
mod built_in;
mod calibration;
mod file;

use std::path::Path;

use sunward_domain::demand::{Quantiles, Step};
use sunward_formats::document::{FileError, Malformed};

use self::auto::Auto;
use self::baselines::Arima;
pub(crate) use self::baselines::SeasonalNaive;
use self::calibration::{recent_origins, widen, widening};
use self::file::{ModelFile, Version};
use crate::neural::{self, Architecture, Design, Trained, Weights};
use crate::{Backtest, Corpus, Device, Error, Kind, Model, Past, Primitive, Training};

/// A model that is ready to forecast.
pub struct Fitted {
    kind: Kind,
    step: Step,
    form: Form,
}

enum Form {
    Statistical(&'static dyn Model),
    /// A network, and the factor that widens its p10 to p90 range if that has been calibrated.
    Network(Trained, Option<f32>),
    Auto(Auto),
}

impl Fitted {
    pub fn train(kind: Kind, past: Past, training: Training) -> Result<Self, Error> {
        kind.check_step(past.step)?;
        let form = match (baselines::of_kind(kind), kind, past.step) {
            (Some(model), ..) => Form::Statistical(model),
            (_, Kind::Auto, _) => Form::Auto(Auto::adapt(past, training)?),
            (_, Kind::Pretrained, _) => Form::Network(built_in::network(kind, training.device)?, None),
            (.., Step::FiveMinutes) => Form::Network(neural::train(kind, past, training)?, None),
            (.., Step::Hour) => {
                let network = built_in::network(kind, training.device)?;
                let widening = widening(&Backtest::run(&network, past, recent_origins(past))?);
                Form::Network(network, Some(widening))
            }
        };
        Ok(Self { kind, step: past.step, form })
    }

    /// Trains the `pretrained` network from scratch, on a [`Corpus`] that it generates with `effort`.
    pub fn pretrain(effort: f32, training: Training) -> Result<Self, Error> {
        let [generating, learning] =
            [0.0, 0.5].map(|from| move |done| (training.progress)(from + done / 2.0));
        let corpus = Corpus::generate(effort, Training { progress: &generating, ..training })?;
        Self::pretrain_on(&corpus, Kind::Pretrained, Training { progress: &learning, ..training })
    }

    /// Trains one of [`Kind::NETWORKS`] from scratch, in the way that its built-in weights were trained.
    pub fn pretrain_on(corpus: &Corpus, kind: Kind, training: Training) -> Result<Self, Error> {
        Ok(Self { kind, step: Step::Hour, form: Form::Network(corpus.train(kind, training)?, None) })
    }

    /// The model that a region uses until it has trained one.
    pub(crate) fn initial(step: Step, device: &Device) -> Result<Self, Error> {
        Ok(match step {
            Step::Hour => Self {
                kind: Kind::Pretrained,
                step,
                form: Form::Network(built_in::network(Kind::Pretrained, device)?, None),
            },
            Step::FiveMinutes => Self { kind: Kind::Arima, step, form: Form::Statistical(&Arima) },
        })
    }

    /// Writes the model to `path` atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let (network, weights, blend, widening) = match &self.form {
            Form::Statistical(_) => (None, Weights::new(), None, None),
            Form::Network(network, widening) => (Some(network), network.weights().clone(), None, *widening),
            Form::Auto(auto) => (auto.networks().next(), auto.weights(), Some(auto.blend.clone()), None),
        };
        let is_mixing = network.is_some_and(|network| network.architecture().design == Design::Mixing);
        let version = if is_mixing { Version::Two } else { Version::One };
        ModelFile { version, kind: self.kind, step: self.step, blend, widening, weights }.write(path)
    }

    pub fn load(path: &Path, device: &Device) -> Result<Self, FileError> {
        let loaded = ModelFile::read(path, device)
            .and_then(|file| Self::from_file(file, device).map_err(file::damaged));
        loaded.map_err(|problem| Malformed::new(None, problem).in_file(path))
    }

    fn from_file(file: ModelFile, device: &Device) -> Result<Self, Error> {
        let ModelFile { version, kind, step, blend, widening, weights } = file;
        kind.check_step(step)?;
        let design = match (version, kind, step) {
            (Version::Two, _, Step::Hour) => Design::Mixing,
            (_, Kind::Auto | Kind::Pretrained, _) => Design::Statistics,
            _ => Design::Window,
        };
        let form = match (baselines::of_kind(kind), kind, blend) {
            (Some(model), ..) => Form::Statistical(model),
            (_, Kind::Auto, Some(blend)) => Form::Auto(Auto::load(blend, design, &weights, device)?),
            _ => {
                Form::Network(Trained::load(Architecture { kind, step, design }, weights, device)?, widening)
            }
        };
        Ok(Self { kind, step, form })
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The daily shapes with which a `prism` model describes `past`. The list is empty for other models.
    pub fn primitives(&self, past: Past) -> Result<Vec<Primitive>, Error> {
        match &self.form {
            Form::Network(network, _) if past.step == self.step => network.primitives(past),
            _ => Ok(Vec::new()),
        }
    }
}

impl Model for Fitted {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        if past.step != self.step {
            return Err(Error::OtherStep { trained: self.step, given: past.step });
        }
        if past.values.is_empty() {
            return Err(Error::NoHistory);
        }
        let forecast = match &self.form {
            Form::Statistical(model) => model.forecast(past),
            Form::Network(network, None) => network.forecast(past),
            Form::Network(network, Some(widening)) => Ok(widen(network.forecast(past)?, *widening)),
            Form::Auto(auto) => auto.forecast(past),
        }?;
        let is_finite = forecast.iter().flat_map(|step| step.levels()).all(f32::is_finite);
        if is_finite { Ok(forecast) } else { Err(Error::NotANumber(self.kind)) }
    }
}
