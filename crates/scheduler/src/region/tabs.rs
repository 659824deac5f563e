//! What each account has run up on one cluster since the last posting. Time is metered for the cluster as
//! a whole, so an input costs the same however many jobs run.

use std::collections::BTreeMap;

use sunward_domain::Account;
use sunward_protocol::api::UsageTotals;

/// Below this, a difference of sums is rounding.
const NEGLIGIBLE_HOURS: f64 = 1e-9;

/// Hours, US dollars and kilograms of CO₂.
type Reading = [f64; 3];

#[derive(Default)]
pub(super) struct Tabs {
    /// For one GPU that was held throughout.
    per_gpu: Reading,
    /// For all the GPUs that were paid for, held or not.
    capacity: Reading,
    is_carbon_known: bool,
    open: BTreeMap<Account, Tab>,
}

#[derive(Default)]
struct Tab {
    milli_gpus: i64,
    /// What those GPUs would have run up before they were taken, less what others did before they were left.
    credit: Reading,
}

/// What one GPU costs while time passes.
pub(super) struct Rates {
    pub usd_per_hour: f64,
    pub kg_per_hour: Option<f64>,
}

fn plus(sum: Reading, times: f64, more: Reading) -> Reading {
    std::array::from_fn(|kind| sum[kind] + times * more[kind])
}

impl Tabs {
    pub fn pass(&mut self, hours: f64, gpus_paid_for: f64, Rates { usd_per_hour, kg_per_hour }: Rates) {
        let rates = [1.0, usd_per_hour, kg_per_hour.unwrap_or(0.0)];
        self.per_gpu = plus(self.per_gpu, hours, rates);
        self.capacity = plus(self.capacity, hours * gpus_paid_for, rates);
        self.is_carbon_known |= kg_per_hour.is_some();
    }

    /// A negative amount gives GPUs back.
    pub fn take(&mut self, account: &Account, milli_gpus: i64) {
        let tab = self.open.entry(account.clone()).or_default();
        tab.milli_gpus += milli_gpus;
        tab.credit = plus(tab.credit, milli_gpus as f64 / 1e3, self.per_gpu);
    }

    pub fn are_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Starts afresh. Returns what each account held, and what none did.
    pub fn post(&mut self) -> (Vec<(Account, UsageTotals)>, UsageTotals) {
        let (per_gpu, mut idle) = (std::mem::take(&mut self.per_gpu), std::mem::take(&mut self.capacity));
        let (is_carbon_known, mut held) = (std::mem::take(&mut self.is_carbon_known), Vec::new());
        self.open.retain(|account, tab| {
            let owed = std::mem::take(&mut tab.credit).map(|credit| -credit);
            let owed @ [gpu_hours, usd, kg] = plus(owed, tab.milli_gpus as f64 / 1e3, per_gpu);
            idle = plus(idle, -1.0, owed);
            if gpu_hours > NEGLIGIBLE_HOURS {
                let (gpu_usd, carbon_kg) = (usd.max(0.0), is_carbon_known.then_some(kg.max(0.0)));
                held.push((
                    account.clone(),
                    UsageTotals { gpu_hours, gpu_usd, carbon_kg, ..UsageTotals::default() },
                ));
            }
            tab.milli_gpus != 0
        });
        let [idle_gpu_hours, usd, _] = if idle[0] > NEGLIGIBLE_HOURS { idle } else { Reading::default() };
        (held, UsageTotals { idle_gpu_hours, idle_usd: usd.max(0.0), ..UsageTotals::default() })
    }
}
