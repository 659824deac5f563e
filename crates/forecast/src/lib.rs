//! Probabilistic forecasts of GPU demand, with a p10, a p50 and a p90 for each step.
//!
//! A [`Series`] holds demand at regular steps. An *origin* is the step from which a forecast is made, and a
//! [`Past`] is the part of a series before an origin. [`Fitted::train`] trains any [`Kind`] of [`Model`] on a
//! `Past`, and a [`Backtest`] scores it. A [`Forecaster`] does all of this for a running region.

mod autoregression;
mod backtest;
mod calendar;
mod device;
mod forecaster;
mod kind;
mod models;
mod neural;
mod numbers;
mod reservation;
mod risk;
mod semantics;
mod series;

use sunward_domain::Duration;
use sunward_domain::demand::{Quantiles, Step};

pub use self::backtest::{Backtest, Scores};
pub use self::calendar::Calendar;
use self::calendar::Moment;
pub use self::device::{Device, DeviceChoice};
pub use self::forecaster::Forecaster;
pub use self::kind::Kind;
pub use self::models::Fitted;
pub use self::neural::{Corpus, Primitive};
pub use self::reservation::{Reservation, Terms};
pub use self::risk::Risk;
pub use self::semantics::Workload;
pub use self::series::{Past, Series};

pub trait Model: Send + Sync {
    /// Forecasts one horizon of steps, starting with the step after `past`. `past` must have at least one
    /// value.
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error>;
}

/// The settings of a training run.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    pub device: &'a Device,
    /// The random seed. Training with the same seed gives the same model.
    pub seed: u64,
    /// A callback that receives the fraction of the work that is done, from 0 to 1.
    pub progress: &'a dyn Fn(f32),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{kind} needs {needs} of history to learn from, and has {has}; give more, or use the model arima"
    )]
    TooShort { kind: Kind, needs: Duration, has: Duration },
    #[error("there is no value before the first step to forecast")]
    NoHistory,
    #[error("{kind} does not forecast in steps of {step}; use the model lstm, gru, arima or seasonal-naive")]
    WrongStep { kind: Kind, step: Step },
    #[error("the model was trained on steps of {trained}, not {given}; use --step {trained}")]
    OtherStep { trained: Step, given: Step },
    #[error("{0} gave a value that is not a number; train it again")]
    NotANumber(Kind),
    #[error("this build cannot use a GPU; build one with `make cuda`, or use --device cpu")]
    NotBuiltForCuda,
    #[error("no GPU can be used ({0}); use --device cpu")]
    NoGpu(candle_core::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}
