//! The kinds of model, and their names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::Step;
use sunward_domain::validation::nearest;

use crate::Error;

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

    /// The neural networks. Each has built-in weights for hourly steps.
    pub const NETWORKS: [Self; 8] = [
        Self::Pretrained,
        Self::Tcn,
        Self::InformerLite,
        Self::TftLite,
        Self::Lstm,
        Self::Gru,
        Self::Transgru,
        Self::Prism,
    ];

    pub(crate) fn check_step(self, step: Step) -> Result<(), Error> {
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
