//! The paid-for GPUs of one model in one region, over the coming hours.

use sunward_domain::demand::{HORIZON, shares_of_hours};
use sunward_protocol::agent::Load;

use super::worth::{self, Hourly, Prices};

#[derive(Clone)]
pub(super) struct Pool {
    /// The GPU model's name, in capitals.
    pub model: String,
    pub paid_gpus: f32,
    pub load: Load,
    pub prices: Prices,
    chance_full: Hourly,
}

impl Pool {
    pub fn new(model: String, paid_gpus: f32, mut load: Load) -> Self {
        for series in [&mut load.stay_home, &mut load.earliest, &mut load.latest] {
            series.resize(HORIZON, 0.0);
        }
        let chance_full = worth::chance_of_being_full(paid_gpus, &load);
        Self { model, paid_gpus, load, prices: Prices::default(), chance_full }
    }

    /// The marginal price of a GPU-hour here in `hour`. It falls with the chance that other work wants the GPU.
    pub fn price_at(&self, hour: usize) -> f64 {
        self.prices.marginal * f64::from(self.chance_full[hour])
    }

    /// The mean marginal price over the next `hours`.
    pub fn mean_price(&self, hours: f64) -> f64 {
        let hours = hours.clamp(f64::from(f32::EPSILON), HORIZON as f64);
        let parts = shares_of_hours(hours as f32).enumerate();
        parts.map(|(hour, share)| f64::from(share) * self.price_at(hour)).sum::<f64>() / hours
    }

    /// The GPUs by which stay-home jobs and jobs at their last start exceed the paid-for ones in `hour`.
    pub fn shortfall_at(&self, hour: usize) -> f32 {
        self.load.stay_home[hour] + self.load.latest[hour] - self.paid_gpus
    }

    /// The hours until stay-home jobs and jobs at their last start would leave fewer than `gpus`, or infinity if
    /// they never do. An hour's load counts as that of its middle, and the first hour is taken as it is now.
    pub fn hours_left_alone(&self, gpus: f32) -> f64 {
        let spare = |hour: usize| -self.shortfall_at(hour) - gpus;
        let Some(short) = (1..HORIZON).find(|hour| spare(*hour) < 0.0) else { return f64::INFINITY };
        let (before, after) = (spare(short - 1).max(0.0), spare(short));
        short as f64 - 0.5 + f64::from(before / (before - after))
    }

    /// Adds a job's load for the next `hours`, or with negative `gpus` removes it. `slack` is in hours.
    pub fn add_job(&mut self, gpus: f32, hours: f32, slack: usize) {
        add_load(&mut self.load.earliest, gpus, hours);
        add_load(&mut self.load.latest[slack.min(HORIZON)..], gpus, hours);
        self.chance_full = worth::chance_of_being_full(self.paid_gpus, &self.load);
    }
}

/// Adds `gpus` to the first `hours` entries of an hourly load. A partial last hour gets its fraction.
pub(super) fn add_load(load: &mut [f32], gpus: f32, hours: f32) {
    for (load, share) in load.iter_mut().zip(shares_of_hours(hours)) {
        *load += gpus * share;
    }
}
