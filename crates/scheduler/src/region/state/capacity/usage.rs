//! What each account uses in this region now, and its moving average. Fair share is computed from these.

use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::{Account, Class, Duration, Resources, Timestamp};
use sunward_protocol::agent::Usage;

use crate::allocation::{AllocationId, AllocationState};
use crate::region::env::Env;
use crate::region::interface::Record;
use crate::region::outbox::Outbox;

/// The most rows that are stored and sent to peers. Beyond that, the accounts that use least are left out.
const ROWS_KEPT: usize = 1000;
/// An average is dropped when its GPUs and CPUs are both below this many thousandths.
const NEGLIGIBLE: f64 = 1.0;
/// The interval at which the averages are stored. They move slowly, so a restart can afford to lose this
/// much.
const STORE_EVERY: Duration = Duration::minutes(1);
/// The interval at which unchanged usage is sent to peers, as a fraction of the averages' half-life.
const REFRESH_FRACTION: f64 = 0.05;

/// The account and class that an allocation is charged to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsageOwner {
    pub account: Account,
    pub class: Class,
    pub is_non_preemptible: bool,
}

/// The key under which allocations are summed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsageKey {
    pub owner: UsageOwner,
    /// Whether the allocation is in a cluster whose GPUs fair share divides.
    pub is_shared: bool,
    pub state: AllocationState,
}

/// The resources of one allocation, and the sum that they count towards.
#[derive(PartialEq)]
pub(super) struct Charge {
    pub key: UsageKey,
    pub amount: Resources<i64>,
}

/// A sum of charges. It is in integers, so that adding and removing charges leaves no rounding error.
#[derive(Default)]
struct Total {
    sum: Resources<i64>,
    charges: usize,
}

#[derive(Default)]
pub struct UsageTracker {
    charges: BTreeMap<AllocationId, Charge>,
    totals: BTreeMap<UsageKey, Total>,
    averages: BTreeMap<(Account, Class), Resources<f64>>,
    averaged_at: Timestamp,
    reported_at: Timestamp,
    /// Whether a charge has changed since `reported_at`.
    has_changed: bool,
    stored_at: Timestamp,
}

impl UsageTracker {
    pub(super) fn new((as_of, rows): (Timestamp, Vec<Usage>)) -> Self {
        let averages = rows.into_iter().map(|row| ((row.account, row.class), row.average)).collect();
        Self { averages, averaged_at: as_of, has_changed: true, ..Self::default() }
    }

    pub(super) fn charge_of(&self, id: &AllocationId) -> Option<&Charge> {
        self.charges.get(id)
    }

    pub(super) fn set(&mut self, id: &AllocationId, charge: Option<Charge>) {
        if let Some(old) = self.charges.remove(id) {
            let total = self.totals.get_mut(&old.key).expect("every charge is in a total");
            total.sum = total.sum - old.amount;
            total.charges -= 1;
            if total.charges == 0 {
                self.totals.remove(&old.key);
            }
        }
        if let Some(new) = charge {
            let total = self.totals.entry(new.key.clone()).or_default();
            total.sum += new.amount;
            total.charges += 1;
            self.charges.insert(id.clone(), new);
        }
        self.has_changed = true;
    }

    pub fn account_of(&self, id: &AllocationId) -> Option<&Account> {
        self.charges.get(id).map(|charge| &charge.key.owner.account)
    }

    pub fn totals(&self) -> impl Iterator<Item = (&UsageKey, Resources<i64>)> {
        self.totals.iter().map(|(key, total)| (key, total.sum))
    }

    pub fn averages(&self) -> impl Iterator<Item = (&Account, Class, Resources<f64>)> {
        self.averages.iter().map(|((account, class), average)| (account, *class, *average))
    }

    /// The resources of live attempts. Claims are left out, since nothing runs in them yet.
    pub fn in_use(&self) -> impl Iterator<Item = (&UsageOwner, Resources<f64>)> {
        let live = self.totals().filter(|(key, _)| key.state != AllocationState::Claimed);
        live.map(|(key, sum)| (&key.owner, sum.as_f64()))
    }

    /// Brings the moving averages up to the present.
    pub fn decay(&mut self, env: &Env) {
        if env.now <= self.averaged_at {
            return;
        }
        let elapsed = env.now - std::mem::replace(&mut self.averaged_at, env.now);
        let kept = 0.5_f64.powf(elapsed.per(env.policy.queue.half_life));
        let mut averages = std::mem::take(&mut self.averages);
        averages.values_mut().for_each(|average| *average = *average * kept);
        for (owner, amount) in self.in_use() {
            *averages.entry((owner.account.clone(), owner.class)).or_default() += amount * (1.0 - kept);
        }
        self.averages = averages;
    }

    /// Returns the usage rows to send to peers, or `None` if they are not due. They are due at most once
    /// every `timing.plan_every` after a change, and otherwise often enough to follow the averages. Also
    /// stores the rows, at most once every [`STORE_EVERY`], and sets a wake-up for the next report.
    pub fn take_due_report(&mut self, env: &Env, out: &mut Outbox) -> Option<Arc<[Usage]>> {
        if self.totals.is_empty() && self.averages.is_empty() && !self.has_changed {
            return None;
        }
        let refresh = env.policy.queue.half_life * REFRESH_FRACTION;
        let due = self.reported_at + if self.has_changed { env.policy.timing.plan_every } else { refresh };
        if env.now < due {
            out.wake_by(due);
            return None;
        }
        self.decay(env);
        if !self.has_changed {
            self.averages.retain(|_, average| average.gpus >= NEGLIGIBLE || average.cpus >= NEGLIGIBLE);
        }
        self.reported_at = env.now;
        self.has_changed = false;
        let rows = self.rows();
        if env.now >= self.stored_at + STORE_EVERY {
            self.stored_at = env.now;
            out.store(Record::Usage(env.now, rows.clone()));
        }
        out.wake_by(env.now + refresh);
        Some(rows.into())
    }

    fn rows(&self) -> Vec<Usage> {
        let mut rows = BTreeMap::new();
        let idle = |account: &Account, class, average| Usage {
            account: account.clone(),
            class,
            now: Resources::default(),
            average,
        };
        for (account, class, average) in self.averages() {
            rows.insert((account, class), idle(account, class, average));
        }
        for (UsageOwner { account, class, .. }, amount) in self.in_use() {
            rows.entry((account, *class))
                .or_insert_with(|| idle(account, *class, Resources::default()))
                .now += amount;
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        rows.sort_by(|a, b| (b.now.gpus + b.average.gpus).total_cmp(&(a.now.gpus + a.average.gpus)));
        rows.truncate(ROWS_KEPT);
        rows
    }

    pub(super) fn check_invariants<'a>(
        &self,
        allocations: impl Iterator<Item = (&'a AllocationId, Resources<i64>)>,
    ) {
        let charged: BTreeMap<_, _> = self.charges.iter().map(|(id, charge)| (id, charge.amount)).collect();
        assert_eq!(charged, allocations.collect(), "usage does not match the allocations");
        let sum_of_totals = self.totals().fold(Resources::default(), |all, (_, sum)| all + sum);
        let sum_of_charges = charged.into_values().fold(Resources::default(), |all, amount| all + amount);
        assert_eq!(sum_of_totals, sum_of_charges, "the totals of usage are wrong");
    }
}
