//! What the networks read. Changing any number in this module invalidates the built-in weights, and every
//! model file.

mod base_forecasts;
mod daily_shape;
mod scaled;
pub(super) mod statistics;
pub(super) mod window;

use self::base_forecasts::BaseForecasts;
pub(super) use self::base_forecasts::COUNT as BASE_FORECASTS;
pub(super) use self::scaled::HOURS_SEEN;
use self::scaled::Scaled;
use crate::Past;

/// The number of statistics at the start of the context of [`Inputs::full`].
pub(super) const STATISTICS: usize = statistics::CONTEXT + base_forecasts::CONTEXT;
pub(super) const STEP_FEATURES: usize = base_forecasts::STEP_FEATURES + statistics::STEP_FEATURES;
/// The number of forecasts at the start of each step's features in [`Inputs::full`].
pub(super) const MIXED: usize = BASE_FORECASTS + statistics::FORECASTS;

/// A network's normalised inputs at one origin. An output `y` of the network means `centre + y × scale` GPUs.
pub(crate) struct Inputs {
    /// The features of the past, for the encoder.
    pub(super) context: Vec<f32>,
    /// The features of each step to forecast, concatenated, for the head.
    pub(super) steps: Vec<f32>,
    pub(super) centre: f32,
    pub(super) scale: f32,
}

impl Inputs {
    /// The statistics of an hourly series.
    pub(super) fn statistics(past: Past) -> Self {
        statistics::inputs(&Scaled::of(past))
    }

    /// The statistics, the base forecasts and the window of an hourly series.
    pub(super) fn full(past: Past) -> Self {
        let scaled = Scaled::of(past);
        let Self { mut context, steps: described, centre, scale } = statistics::inputs(&scaled);
        let base = BaseForecasts::fit(&scaled);
        context.extend(base.context());
        context.extend(window::inputs(past).context);
        let mut steps = Vec::with_capacity(past.step.horizon() * STEP_FEATURES);
        for (ahead, described) in described.chunks(statistics::STEP_FEATURES).enumerate() {
            steps.extend(base.forecasts(ahead));
            steps.extend(described);
            steps.extend(base.spreads(ahead));
        }
        Self { context, steps, centre, scale }
    }
}
