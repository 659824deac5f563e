//! `auto`, the default model: a weighted average of pretrained networks and statistical models.
//!
//! Recent backtests set the weights and calibrate the spread. A few weeks of one series are weak evidence, so
//! the weights stay near a prior unless the members' losses differ widely.

use std::cell::OnceCell;

use serde::{Deserialize, Serialize};
use sunward_domain::demand::{HORIZON, Quantiles};

use super::calibration::{recent_origins, widen, widening};
use super::{baselines, built_in};
use crate::neural::{Architecture, Design, Inputs, Trained, Weights};
use crate::{Backtest, Device, Error, Kind, Model, Past, Training};

/// Each member with its weight if all losses were equal. Model files list the weights in this order, and
/// those of version 1 have only the first four. The networks are the three fastest, and more would hardly add
/// accuracy.
const MEMBERS: [(Kind, f32); 6] = [
    (Kind::Pretrained, 0.31),
    (Kind::Arima, 0.03),
    (Kind::SeasonalTrend, 0.02),
    (Kind::SeasonalNaive, 0.02),
    (Kind::Tcn, 0.31),
    (Kind::Prism, 0.31),
];
/// The exponent in `weight = prior × (lowest loss / loss) ^ SHARPNESS`. At 6, a loss that is 12% higher
/// halves the weight.
const SHARPNESS: i32 = 6;
/// The smallest weight for which a member is worth running. Smaller weights become zero.
const MIN_SHARE: f32 = 0.05;

pub(super) struct Auto {
    members: Vec<Member>,
    pub blend: Blend,
}

enum Member {
    Network(Trained),
    Statistical(&'static dyn Model),
}

/// How `auto` combines its members' forecasts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Blend {
    /// The members' weights, in the order of [`MEMBERS`]. They sum to 1.
    shares: Vec<f32>,
    /// The factor applied to the distances from p50 to p10 and to p90.
    widening: f32,
}

impl Auto {
    /// Fits the blend to backtests of each member on the recent part of `past`.
    pub fn adapt(past: Past, training: Training) -> Result<Self, Error> {
        let members = members(MEMBERS.len(), |kind| built_in::network(kind, training.device))?;
        let origins: Vec<_> = recent_origins(past).collect();
        let mut backtests: Vec<_> = members.iter().map(|_| Backtest::of(past, Vec::new())).collect();
        for (done, origin) in origins.iter().enumerate() {
            let inputs = OnceCell::new();
            for (member, backtest) in members.iter().zip(&mut backtests) {
                backtest.forecasts.push((*origin, member.forecast(past.until(*origin), &inputs)?));
            }
            (training.progress)((done + 1) as f32 / origins.len() as f32);
        }
        let shares = shares(&backtests.iter().map(Backtest::loss).collect::<Vec<_>>());
        let averaged = origins.iter().enumerate().map(|(index, origin)| {
            let forecasts = backtests.iter().map(|backtest| &backtest.forecasts[index].1);
            (*origin, average(shares.iter().copied().zip(forecasts)))
        });
        let widening = widening(&Backtest::of(past, averaged.collect()));
        Ok(Self { members, blend: Blend { shares, widening } })
    }

    /// The opposite of [`Auto::weights`].
    pub fn load(blend: Blend, design: Design, weights: &Weights, device: &Device) -> Result<Self, Error> {
        let network = |kind| {
            let prefix = prefix(kind);
            let own = weights
                .iter()
                .filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?.to_owned(), tensor.clone())))
                .filter(|(name, _)| !name.contains('/'));
            Trained::load(Architecture { design, ..Architecture::hourly(kind) }, own.collect(), device)
        };
        Ok(Self { members: members(blend.shares.len(), network)?, blend })
    }

    pub fn networks(&self) -> impl Iterator<Item = &Trained> {
        self.members.iter().filter_map(|member| match member {
            Member::Network(network) => Some(network),
            Member::Statistical(_) => None,
        })
    }

    /// The tensors of all the networks, for a model file.
    pub fn weights(&self) -> Weights {
        let named = self.networks().flat_map(|network| {
            let prefix = prefix(network.architecture().kind);
            network.weights().iter().map(move |(name, tensor)| (format!("{prefix}{name}"), tensor.clone()))
        });
        named.collect()
    }
}

impl Model for Auto {
    fn forecast(&self, past: Past) -> Result<Vec<Quantiles>, Error> {
        let inputs = OnceCell::new();
        let asked = self.blend.shares.iter().zip(&self.members).filter(|(share, _)| **share > 0.0);
        let forecasts = asked.map(|(share, member)| Ok((*share, member.forecast(past, &inputs)?)));
        let forecasts: Vec<_> = forecasts.collect::<Result<_, Error>>()?;
        Ok(widen(average(forecasts.iter().map(|(share, steps)| (*share, steps))), self.blend.widening))
    }
}

impl Member {
    /// Forecasts from `past`. The networks share their `inputs`, which the first of them computes.
    fn forecast(&self, past: Past, inputs: &OnceCell<Inputs>) -> Result<Vec<Quantiles>, Error> {
        match self {
            Self::Network(network) => network.forecast_from(inputs.get_or_init(|| network.inputs(past))),
            Self::Statistical(model) => model.forecast(past),
        }
    }
}

/// The first `count` of [`MEMBERS`].
fn members(count: usize, network: impl Fn(Kind) -> Result<Trained, Error>) -> Result<Vec<Member>, Error> {
    let member = |kind| match baselines::of_kind(kind) {
        Some(model) => Ok(Member::Statistical(model)),
        None => network(kind).map(Member::Network),
    };
    MEMBERS.iter().take(count).map(|(kind, _)| member(*kind)).collect()
}

/// What a model file puts before the names of a member's tensors.
fn prefix(kind: Kind) -> String {
    if kind == Kind::Pretrained { String::new() } else { format!("{kind}/") }
}

fn shares(losses: &[f32]) -> Vec<f32> {
    let least = losses.iter().copied().fold(f32::MAX, f32::min).max(f32::MIN_POSITIVE);
    let normalised = |weights: Vec<f32>| weights.iter().map(|it| it / weights.iter().sum::<f32>()).collect();
    let weight = |((_, prior), loss): (&(Kind, f32), &f32)| prior * (least / loss.max(least)).powi(SHARPNESS);
    let shares: Vec<_> = normalised(MEMBERS.iter().zip(losses).map(weight).collect());
    normalised(shares.into_iter().map(|share| if share < MIN_SHARE { 0.0 } else { share }).collect())
}

/// The sum of each quantile over forecasts that come with their shares.
fn average<'a>(forecasts: impl Iterator<Item = (f32, &'a Vec<Quantiles>)>) -> Vec<Quantiles> {
    let mut sums = vec![Quantiles::default(); HORIZON];
    for (share, forecast) in forecasts {
        for (sum, step) in sums.iter_mut().zip(forecast) {
            sum.p10 += share * step.p10;
            sum.p50 += share * step.p50;
            sum.p90 += share * step.p90;
        }
    }
    sums
}
