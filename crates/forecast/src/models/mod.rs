//! [`Fitted`], the common interface for training, saving and running every kind of model.

mod auto;
mod baselines;
mod file;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::{Quantiles, Step};
use sunward_domain::validation::nearest;

use self::auto::Auto;
use self::baselines::{Arima, SeasonalTrend};
pub(crate) use self::baselines::{Autoregression, SeasonalNaive};
use crate::neural::Trained;
use crate::{Device, Error, Model, Past, Primitive, Training};

/// A kind of model, as `--model` and model files name it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Auto,
    Pretrained,
    SeasonalNaive,
    Arima,
    SeasonalTrend,
    Tcn,
    InformerLite,
    TftLite,
    Lstm,
    Gru,
    Transgru,
    Prism,
}

impl Kind {
    pub const ALL: [(Self, &str); 12] = [
        (Self::Auto, "auto"),
        (Self::Pretrained, "pretrained"),
        (Self::SeasonalNaive, "seasonal-naive"),
        (Self::Arima, "arima"),
        (Self::SeasonalTrend, "seasonal-trend"),
        (Self::Tcn, "tcn"),
        (Self::InformerLite, "informer-lite"),
        (Self::TftLite, "tft-lite"),
        (Self::Lstm, "lstm"),
        (Self::Gru, "gru"),
        (Self::Transgru, "transgru"),
        (Self::Prism, "prism"),
    ];

    /// The implementation of a statistical model, or `None` for other kinds. These models keep no state
    /// between forecasts.
    fn rule(self) -> Option<&'static dyn Model> {
        match self {
            Self::SeasonalNaive => Some(&SeasonalNaive),
            Self::Arima => Some(&Arima),
            Self::SeasonalTrend => Some(&SeasonalTrend),
            _ => None,
        }
    }

    fn check_step(self, step: Step) -> Result<(), Error> {
        let suits =
            step == Step::Hour || matches!(self, Self::Lstm | Self::Gru | Self::Arima | Self::SeasonalNaive);
        if suits { Ok(()) } else { Err(Error::WrongStep { kind: self, step }) }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(Self::ALL[*self as usize].1)
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.trim().to_lowercase().replace('_', "-");
        let names = Self::ALL.map(|(_, name)| name);
        let found = Self::ALL.iter().find(|(_, name)| *name == word).map(|(kind, _)| *kind);
        found.ok_or_else(|| {
            format!(
                "the nearest model is {}; the models are {}",
                nearest(&word, names).unwrap_or_default(),
                names.join(", ")
            )
        })
    }
}

/// A model that is ready to forecast.
pub struct Fitted {
    kind: Kind,
    step: Step,
    form: Form,
}

enum Form {
    Rule(&'static dyn Model),
    Network(Trained),
    Auto(Auto),
}

impl Fitted {
    pub fn train(kind: Kind, past: Past, training: Training) -> Result<Self, Error> {
        kind.check_step(past.step)?;
        let form = match (kind, kind.rule()) {
            (_, Some(rule)) => Form::Rule(rule),
            (Kind::Pretrained, _) => Form::Network(file::built_in(training.device)?),
            (Kind::Auto, _) => Form::Auto(Auto::adapt(file::built_in(training.device)?, past, training)?),
            _ => Form::Network(Trained::learn(kind, past, training)?),
        };
        Ok(Self { kind, step: past.step, form })
    }

    /// Trains the `pretrained` network from scratch on synthetic series. `effort` scales the number of series
    /// and of training rounds, and was 1 for the built-in weights.
    pub fn pretrain(effort: f32, training: Training) -> Result<Self, Error> {
        Ok(Self {
            kind: Kind::Pretrained,
            step: Step::Hour,
            form: Form::Network(Trained::pretrain(effort, training)?),
        })
    }

    /// The model that a region uses until it has trained one.
    pub(crate) fn initial(step: Step, device: &Device) -> Result<Self, Error> {
        Ok(match step {
            Step::Hour => Self { kind: Kind::Pretrained, step, form: Form::Network(file::built_in(device)?) },
            Step::FiveMinutes => Self { kind: Kind::Arima, step, form: Form::Rule(&Arima) },
        })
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
            Form::Rule(rule) => rule.forecast(past),
            Form::Network(network) => network.forecast(past),
            Form::Auto(auto) => auto.forecast(past),
        }?;
        let is_finite = forecast.iter().flat_map(|step| step.levels()).all(f32::is_finite);
        if is_finite { Ok(forecast) } else { Err(Error::NotANumber(self.kind)) }
    }
}
