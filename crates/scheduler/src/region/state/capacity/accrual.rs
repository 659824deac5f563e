//! The GPU-hours, cost and carbon that each account has accrued in one cluster since the last posting.
//!
//! Time is metered once for the whole cluster, as a running total for one GPU. An account's amount is its
//! GPUs × that total − its offset. So handling an input costs the same however many jobs run.

use std::collections::BTreeMap;

use sunward_domain::Account;
use sunward_protocol::api::UsageTotals;

/// A number of GPU-hours below this is rounding error.
const NEGLIGIBLE_HOURS: f64 = 1e-9;

#[derive(Default, Clone, Copy)]
struct Accrued {
    gpu_hours: f64,
    usd: f64,
    /// Kilograms of CO₂.
    carbon_kg: f64,
}

impl Accrued {
    /// `self + factor × more`.
    fn plus(self, factor: f64, more: Self) -> Self {
        Self {
            gpu_hours: self.gpu_hours + factor * more.gpu_hours,
            usd: self.usd + factor * more.usd,
            carbon_kg: self.carbon_kg + factor * more.carbon_kg,
        }
    }
}

/// What one GPU costs and emits in an hour.
pub struct GpuRates {
    pub usd_per_hour: f64,
    /// `None` if the grid's carbon intensity is not known.
    pub kg_per_hour: Option<f64>,
}

#[derive(Default)]
struct AccountAccrual {
    milli_gpus: i64,
    /// The sum, over each change in the account's GPUs, of that change × the running total at the time.
    offset: Accrued,
}

#[derive(Default)]
pub struct CostAccrual {
    /// The running total for one GPU that was held throughout.
    per_gpu: Accrued,
    /// The running total for all the GPUs that were paid for, whether held or idle.
    whole_cluster: Accrued,
    is_carbon_known: bool,
    accounts: BTreeMap<Account, AccountAccrual>,
}

/// The amounts of one posting.
pub struct Posting {
    pub by_account: Vec<(Account, UsageTotals)>,
    /// The part that no account held.
    pub idle: UsageTotals,
}

impl CostAccrual {
    pub fn advance(&mut self, hours: f64, gpus_paid_for: f64, rates: GpuRates) {
        let hourly =
            Accrued { gpu_hours: 1.0, usd: rates.usd_per_hour, carbon_kg: rates.kg_per_hour.unwrap_or(0.0) };
        self.per_gpu = self.per_gpu.plus(hours, hourly);
        self.whole_cluster = self.whole_cluster.plus(hours * gpus_paid_for, hourly);
        self.is_carbon_known |= rates.kg_per_hour.is_some();
    }

    /// Changes the GPUs that an account holds. A negative amount releases them.
    pub(super) fn add_gpus(&mut self, account: &Account, milli_gpus: i64) {
        let accrual = self.accounts.entry(account.clone()).or_default();
        accrual.milli_gpus += milli_gpus;
        accrual.offset = accrual.offset.plus(milli_gpus as f64 / 1e3, self.per_gpu);
    }

    pub(super) fn has_accounts(&self) -> bool {
        !self.accounts.is_empty()
    }

    /// Returns what has accrued, and starts again from zero.
    pub fn post(&mut self) -> Posting {
        let per_gpu = std::mem::take(&mut self.per_gpu);
        let is_carbon_known = std::mem::take(&mut self.is_carbon_known);
        let mut idle = std::mem::take(&mut self.whole_cluster);
        let mut by_account = Vec::new();
        for (account, accrual) in &mut self.accounts {
            let offset = std::mem::take(&mut accrual.offset);
            let owed = Accrued::default().plus(-1.0, offset).plus(accrual.milli_gpus as f64 / 1e3, per_gpu);
            idle = idle.plus(-1.0, owed);
            if owed.gpu_hours > NEGLIGIBLE_HOURS {
                let totals = UsageTotals {
                    gpu_hours: owed.gpu_hours,
                    gpu_usd: owed.usd.max(0.0),
                    carbon_kg: is_carbon_known.then_some(owed.carbon_kg.max(0.0)),
                    ..UsageTotals::default()
                };
                by_account.push((account.clone(), totals));
            }
        }
        self.accounts.retain(|_, accrual| accrual.milli_gpus != 0);
        if idle.gpu_hours <= NEGLIGIBLE_HOURS {
            idle = Accrued::default();
        }
        let idle = UsageTotals {
            idle_gpu_hours: idle.gpu_hours,
            idle_usd: idle.usd.max(0.0),
            ..UsageTotals::default()
        };
        Posting { by_account, idle }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn an_account_pays_each_hours_price_for_the_gpus_that_it_held_then() {
        let account = job(&env(""), 1, "").account();
        let at_price = |usd_per_hour| GpuRates { usd_per_hour, kg_per_hour: None };
        let mut accrual = CostAccrual::default();

        accrual.advance(1.0, 8.0, at_price(1.0));
        accrual.add_gpus(&account, 2000);
        accrual.advance(1.0, 8.0, at_price(3.0));
        accrual.add_gpus(&account, -2000);
        accrual.advance(1.0, 8.0, at_price(5.0));
        let Posting { by_account, idle } = accrual.post();

        assert_eq!((by_account[0].1.gpu_hours, by_account[0].1.gpu_usd), (2.0, 6.0));
        assert_eq!((idle.idle_gpu_hours, idle.idle_usd), (22.0, 66.0));
        assert!(!accrual.has_accounts());
    }
}
