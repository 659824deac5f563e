//! The region's accounts: the spend that caps are checked against, and the chargeback that `sunward usage`
//! shows.

mod carbon;
mod chargeback;
mod spend;

use sunward_domain::{Account, Usd};
use sunward_protocol::api::UsageTotals;

use self::carbon::Carbon;
use self::spend::SpendTracker;
use crate::region::env::Env;
use crate::region::interface::SpendHistory;

pub use self::chargeback::Chargeback;

pub struct Billing {
    pub spend: SpendTracker,
    pub chargeback: Chargeback,
    pub carbon: Carbon,
}

impl Billing {
    pub fn new(env: &Env, history: SpendHistory, chargeback: Chargeback) -> Self {
        Self { spend: SpendTracker::new(env, history), chargeback, carbon: Carbon::new(env.now) }
    }

    /// Charges the cost of a transfer, to an account or else to the fleet. It counts towards the caps.
    pub fn charge_egress(&mut self, env: &Env, account: Option<Account>, Usd(egress_usd): Usd) {
        self.spend.charge(env.now, account.as_ref().map(|account| &account.team), egress_usd);
        self.chargeback.add(account, None, UsageTotals { egress_usd, ..UsageTotals::default() });
    }
}
