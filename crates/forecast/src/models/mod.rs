//! [`Fitted`], the common interface for training, saving and running every kind of model.

mod auto;
mod baselines;
mod file;

use std::path::Path;

use sunward_domain::demand::{Quantiles, Step};
use sunward_formats::document::{FileError, Malformed};

use self::auto::Auto;
pub(crate) use self::baselines::SeasonalNaive;
use self::baselines::{Arima, SeasonalTrend};
use self::file::ModelFile;
use crate::neural::{self, Trained, Weights};
use crate::{Device, Error, Kind, Model, Past, Primitive, Training};

/// A model that is ready to forecast.
pub struct Fitted {
    kind: Kind,
    step: Step,
    form: Form,
}

enum Form {
    Statistical(&'static dyn Model),
    Network(Trained),
    Auto(Auto),
}

impl Fitted {
    pub fn train(kind: Kind, past: Past, training: Training) -> Result<Self, Error> {
        kind.check_step(past.step)?;
        let form = match (kind, statistical_model(kind)) {
            (_, Some(model)) => Form::Statistical(model),
            (Kind::Pretrained, _) => Form::Network(file::built_in(training.device)?),
            (Kind::Auto, _) => Form::Auto(Auto::adapt(file::built_in(training.device)?, past, training)?),
            _ => Form::Network(neural::train(kind, past, training)?),
        };
        Ok(Self { kind, step: past.step, form })
    }

    /// Trains the `pretrained` network from scratch on synthetic series. `effort` scales the number of series
    /// and of training rounds, and was 1 for the built-in weights.
    pub fn pretrain(effort: f32, training: Training) -> Result<Self, Error> {
        Ok(Self {
            kind: Kind::Pretrained,
            step: Step::Hour,
            form: Form::Network(neural::pretrain(effort, training)?),
        })
    }

    /// The model that a region uses until it has trained one.
    pub(crate) fn initial(step: Step, device: &Device) -> Result<Self, Error> {
        Ok(match step {
            Step::Hour => Self { kind: Kind::Pretrained, step, form: Form::Network(file::built_in(device)?) },
            Step::FiveMinutes => Self { kind: Kind::Arima, step, form: Form::Statistical(&Arima) },
        })
    }

    /// Writes the model to `path` atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let (weights, blend) = match &self.form {
            Form::Statistical(_) => (Weights::new(), None),
            Form::Network(network) => (network.weights().clone(), None),
            Form::Auto(auto) => (auto.network.weights().clone(), Some(auto.blend)),
        };
        ModelFile { kind: self.kind, step: self.step, blend, weights }.write(path)
    }

    pub fn load(path: &Path, device: &Device) -> Result<Self, FileError> {
        let loaded = ModelFile::read(path, device)
            .and_then(|file| Self::from_file(file, device).map_err(file::damaged));
        loaded.map_err(|problem| Malformed::new(None, problem).in_file(path))
    }

    fn from_file(
        ModelFile { kind, step, blend, weights }: ModelFile,
        device: &Device,
    ) -> Result<Self, Error> {
        kind.check_step(step)?;
        let network = |kind| Trained::load(kind, step, weights, device);
        let form = match (statistical_model(kind), kind, blend) {
            (Some(model), ..) => Form::Statistical(model),
            (_, Kind::Auto, Some(blend)) => Form::Auto(Auto { network: network(Kind::Pretrained)?, blend }),
            _ => Form::Network(network(kind)?),
        };
        Ok(Self { kind, step, form })
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The daily shapes with which a `prism` model describes `past`. The list is empty for other models.
    pub fn primitives(&self, past: Past) -> Result<Vec<Primitive>, Error> {
        match &self.form {
            Form::Network(network) if past.step == self.step => network.primitives(past),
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
            Form::Network(network) => network.forecast(past),
            Form::Auto(auto) => auto.forecast(past),
        }?;
        let is_finite = forecast.iter().flat_map(|step| step.levels()).all(f32::is_finite);
        if is_finite { Ok(forecast) } else { Err(Error::NotANumber(self.kind)) }
    }
}

/// The implementation of a statistical model, or `None` for other kinds. These models keep no state
/// between forecasts.
fn statistical_model(kind: Kind) -> Option<&'static dyn Model> {
    match kind {
        Kind::SeasonalNaive => Some(&SeasonalNaive),
        Kind::Arima => Some(&Arima),
        Kind::SeasonalTrend => Some(&SeasonalTrend),
        _ => None,
    }
}
