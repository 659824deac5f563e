//! What a paid-for GPU-hour is worth, from the backlog and the forecast.
//!
//! A GPU-hour that is used now is one that need not be found later. It saves rent if work would otherwise fall
//! due faster than the paid-for GPUs can do it, and saves nothing if they catch up first. Its worth is therefore
//! the rent times the chance of such a shortfall.

use sunward_domain::demand::HORIZON;
use sunward_protocol::agent::Load;

use crate::tuning;

pub(super) type Hourly = [f32; HORIZON];

/// The prices of one GPU model, in US dollars per GPU-hour.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Prices {
    /// What a GPU-hour costs when nothing cheaper is left.
    pub reference: f64,
    /// What a paid-for GPU-hour is worth, when it is put off, taken from another job or wasted in a restart.
    pub worth: f64,
    /// What a free paid-for GPU-hour costs in a region whose own jobs will want it.
    pub marginal: f64,
}

/// The fleet's supply of one GPU model, and the demand for it.
pub(super) struct Balance {
    /// The paid-for GPUs that stay-home jobs and friction leave for flexible jobs.
    usable: Hourly,
    /// The GPUs that flexible jobs need if each waits until its last start.
    due: Hourly,
    spot_gpus: f64,
    lowest_spot_price: Option<f64>,
}

impl Balance {
    pub fn new() -> Self {
        Self { usable: [0.0; _], due: [0.0; _], spot_gpus: 0.0, lowest_spot_price: None }
    }

    pub fn add_region(&mut self, paid_gpus: f32, load: &Load) {
        for hour in 0..HORIZON {
            self.usable[hour] +=
                (paid_gpus * (1.0 - tuning::FRICTION as f32) - load.stay_home[hour]).max(0.0);
            self.due[hour] += load.latest[hour];
        }
    }

    pub fn add_spot(&mut self, gpus: f64, usd_per_gpu_hour: f64) {
        self.spot_gpus += gpus;
        self.lowest_spot_price =
            Some(self.lowest_spot_price.map_or(usd_per_gpu_hour, |low| low.min(usd_per_gpu_hour)));
    }

    /// The expected rent that one more GPU-hour of work would cause: the spot price if the paid-for GPUs fall
    /// short, and the `reference` price if the spot nodes do too.
    pub fn worth(&self, reference: f64) -> f64 {
        let spot = self.lowest_spot_price.unwrap_or(reference).min(reference);
        let rent = spot * self.chance_of_shortfall(0.0)
            + (reference - spot) * self.chance_of_shortfall(self.spot_gpus);
        rent + (reference - rent) * tuning::LEAST_WORTH
    }

    /// The chance that the work which is due by some hour exceeds what can be done by then, with `extra_gpus`
    /// beside the paid-for ones. It is taken at the hour at which it is highest.
    fn chance_of_shortfall(&self, extra_gpus: f64) -> f64 {
        let (mut due, mut done) = (0.0, 0.0);
        let mut worst = f64::NEG_INFINITY;
        for hour in 0..HORIZON {
            due += f64::from(self.due[hour]);
            done += f64::from(self.usable[hour]) + extra_gpus;
            if due > 0.0 {
                let spread = due * tuning::DEMAND_SPREAD / (hour as f64 + 1.0).powf(tuning::SPREAD_DECAY);
                worst = worst.max((due - done) / spread);
            }
        }
        normal_cdf(worst)
    }
}

/// For each hour, the chance that all of a region's paid-for GPUs will be wanted. Work that finds no GPU is
/// carried over to the next hour.
pub(super) fn chance_of_being_full(paid_gpus: f32, load: &Load) -> Hourly {
    let mut backlog = 0.0;
    std::array::from_fn(|hour| {
        let excess = load.stay_home[hour].min(paid_gpus) + load.earliest[hour] + backlog - paid_gpus;
        backlog = excess.max(0.0);
        let spread = f64::from(paid_gpus) * tuning::LOAD_SPREAD * (hour as f64 + 1.0).sqrt();
        (1.0 - tuning::IDLE_DISCOUNT * (1.0 - normal_cdf(f64::from(excess + ONE_MORE_GPU) / spread))) as f32
    })
}

/// The extra demand, in GPUs, whose cost is the marginal price.
const ONE_MORE_GPU: f32 = 1.0;

/// The logistic approximation of the standard normal distribution function, which is within 0.01 of it.
fn normal_cdf(z: f64) -> f64 {
    1.0 / (1.0 + (-1.702 * z).exp())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The worth of a GPU-hour in a fleet of 100 paid-for and 50 spot GPUs, at $4 for spot and $10 on demand.
    fn worth_if_due(gpus: f32) -> f64 {
        let mut balance = Balance::new();
        let load = Load { stay_home: vec![0.0; HORIZON], earliest: Vec::new(), latest: vec![gpus; HORIZON] };
        balance.add_region(100.0, &load);
        balance.add_spot(50.0, 4.0);
        balance.worth(10.0)
    }

    #[test]
    fn a_gpu_hour_is_worth_little_then_the_spot_price_and_then_the_on_demand_price() {
        let [idle, needs_spot, needs_on_demand] = [20.0, 110.0, 400.0].map(worth_if_due);

        assert!(idle < 1.0, "{idle}");
        assert!((4.0..7.0).contains(&needs_spot), "{needs_spot}");
        assert!((9.9..=10.0).contains(&needs_on_demand), "{needs_on_demand}");
    }
}
