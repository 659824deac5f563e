//! The pretrained networks, whose weights are part of the binary.

use crate::neural::{Architecture, Trained};
use crate::{Device, Error, Kind};

macro_rules! weights {
    ($name:literal) => {
        include_bytes!(concat!("../../../../models/", $name, ".safetensors"))
    };
}

/// The hourly network of `kind`, which must be one of [`Kind::NETWORKS`].
pub(super) fn network(kind: Kind, device: &Device) -> Result<Trained, Error> {
    let file: &[u8] = match kind {
        Kind::Pretrained => weights!("pretrained"),
        Kind::Tcn => weights!("tcn"),
        Kind::InformerLite => weights!("informer-lite"),
        Kind::TftLite => weights!("tft-lite"),
        Kind::Lstm => weights!("lstm"),
        Kind::Gru => weights!("gru"),
        Kind::Transgru => weights!("transgru"),
        Kind::Prism => weights!("prism"),
        Kind::Auto | Kind::SeasonalNaive | Kind::Arima | Kind::SeasonalTrend => {
            unreachable!("{kind} is not a network")
        }
    };
    let weights = candle_core::safetensors::load_buffer(file, &device.0)?;
    Trained::load(Architecture::hourly(kind), weights.into_iter().collect(), device)
}
