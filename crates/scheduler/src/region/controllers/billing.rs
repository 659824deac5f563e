//! Meters the time that passes, and divides its cost among accounts, both for the caps and for the
//! chargeback.

use std::collections::BTreeMap;

use sunward_domain::{Account, Duration};
use sunward_protocol::agent::PeerEntry;
use sunward_protocol::api::UsageTotals;

use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::caps::Caps;
use crate::region::state::{Billing, Capacity, GpuRates, Leases, Peers, Queue};

/// The weight, in GPUs, of a job with no GPU in the division of rent. Such a job still keeps a node leased.
const MIN_WEIGHT: f64 = 1e-3;

pub struct BillingController<'a> {
    pub env: &'a Env,
    pub leases: &'a Leases,
    pub queue: &'a Queue,
    pub out: &'a mut Outbox,
    pub capacity: &'a mut Capacity,
    pub billing: &'a mut Billing,
}

impl BillingController<'_> {
    /// Accrues cost for the time since the last input. It is the first step of every input, because it
    /// assumes that the present leases, prices and attempts have not changed since the last input.
    pub fn meter(&mut self) {
        let env = self.env;
        self.billing.spend.accrue(env, |cluster| {
            self.leases[cluster].count_billed() as f64 * self.leases[cluster].market().usd_per_node_hour()
        });
        let elapsed = self.billing.chargeback.take_elapsed(env.now);
        if elapsed == Duration::ZERO {
            return;
        }
        for cluster in env.clusters() {
            let spec = env.cluster(cluster);
            let (nodes, usd_per_hour) = if env.is_rented(cluster) {
                (self.leases[cluster].count_billed() as f64, self.leases[cluster].market().usd_per_gpu_hour())
            } else {
                (spec.nodes.into(), spec.usd_per_gpu_hour.unwrap_or(0.0))
            };
            let kg_per_hour = self.billing.carbon.grams_per_kwh().map(|grams| 1e3 * spec.tonnes(grams));
            let gpus = nodes * f64::from(spec.gpus_per_node);
            self.capacity.accrual_mut(cluster).advance(
                elapsed.as_hours(),
                gpus,
                GpuRates { usd_per_hour, kg_per_hour },
            );
        }
        if self.billing.chargeback.is_store_due(env.now) {
            self.post_all();
            self.billing.chargeback.store(env.now, self.out);
        }
    }

    /// Divides the rent among teams, every `timing.plan_every`. If there are caps, it also reports the spend
    /// to the peers.
    pub fn bill_if_due(&mut self, peers: &mut Peers) {
        let env = self.env;
        if self.billing.spend.next_billing(env, !self.leases.is_empty()).is_none_or(|due| due > env.now) {
            return;
        }
        let is_last = self.billing.spend.has_unbilled_rent() && self.leases.is_empty();
        self.bill_all();
        self.billing.spend.end_billing(env.now, self.out, is_last);
        if env.policy.has_caps() {
            let caps = Caps {
                env,
                capacity: self.capacity,
                leases: self.leases,
                queue: self.queue,
                billing: self.billing,
            };
            peers.publish_to_all(&PeerEntry::Spending(caps.own_spending(None).into()));
            self.out.enqueue_all(self.queue.unsupplied());
        }
    }

    /// Stores the spend if the coming lease is the only one. A restart bills its leases from the time of the
    /// stored spend, so that time must not be earlier than the first lease.
    pub fn before_new_lease(&mut self) {
        if self.leases.is_empty() {
            self.bill_all();
            self.out.store(self.billing.spend.record());
        }
    }

    /// Sets the wake-ups for the next billing, the next store of the chargeback and the next quarter of an
    /// hour.
    pub fn request_wake_ups(&mut self) {
        self.out.wake_by(self.billing.carbon.next_refresh());
        self.out.wake_by(self.billing.spend.next_billing(self.env, !self.leases.is_empty()));
        self.out.wake_by(self.billing.chargeback.next_store(self.capacity.is_accruing()));
    }

    fn bill_all(&mut self) {
        for cluster in self.env.clusters() {
            if self.billing.spend.unbilled_usd(cluster) != 0.0 {
                let shares = self.shares_of_rent(cluster);
                self.billing.spend.bill(self.env.now, cluster, &shares);
                self.post(cluster, &shares);
            }
        }
    }

    /// Moves everything that has accrued into the chargeback.
    pub fn post_all(&mut self) {
        self.env.clusters().for_each(|cluster| self.post(cluster, &self.shares_of_rent(cluster)));
    }

    /// Moves one cluster's accrued amounts into the chargeback. Idle time is divided by `shares`, each
    /// account's fraction of the rent, which the spending caps use too.
    fn post(&mut self, cluster: ClusterId, shares: &BTreeMap<Account, f64>) {
        let posting = self.capacity.accrual_mut(cluster).post();
        let idle = posting.idle;
        let purchase = Some(self.env.cluster(cluster).purchase);
        let chargeback = &mut self.billing.chargeback;
        if shares.is_empty() {
            chargeback.add(None, purchase, idle);
        }
        for (account, share) in shares {
            let part = UsageTotals {
                idle_gpu_hours: idle.idle_gpu_hours * share,
                idle_usd: idle.idle_usd * share,
                ..idle
            };
            chargeback.add(Some(account.clone()), purchase, part);
        }
        posting
            .by_account
            .into_iter()
            .for_each(|(account, used)| chargeback.add(Some(account), purchase, used));
    }

    /// Each account's fraction of a cluster's rent, by the GPUs that it uses or waits for there. It is empty
    /// for a cluster that is not rented, and for one that nobody uses.
    fn shares_of_rent(&self, cluster: ClusterId) -> BTreeMap<Account, f64> {
        let mut shares = BTreeMap::<_, f64>::new();
        if !self.env.is_rented(cluster) {
            return shares;
        }
        let allocations = self.capacity.table(cluster).allocations();
        let users = allocations
            .filter_map(|(id, allocation)| Some((self.capacity.usage().account_of(id)?, allocation.shape)));
        let renters =
            self.queue.renters(cluster).map(|entry| (&entry.request.account, entry.request.needs.shape));
        for (account, shape) in users.chain(renters) {
            *shares.entry(account.clone()).or_default() += shape.total_gpus().as_f64().max(MIN_WEIGHT);
        }
        let total: f64 = shares.values().sum();
        shares.values_mut().for_each(|share| *share /= total);
        shares
    }
}
