//! What each account uses now, and has used lately, here and in other regions.

use std::collections::BTreeMap;
use std::sync::Arc;

use sunward_domain::{Account, Class, Duration, Timestamp};
use sunward_protocol::agent::{PeerEntry, PeerKey, Usage};

use super::pool::PoolId;
use super::{Record, Region};
use crate::allocation::{Allocation, AllocationId, AllocationState, amount_of};

/// Rows that are told to peers and stored. Beyond this, the lightest users are left out.
const ROWS_KEPT: usize = 1000;
/// An average below a thousandth of a GPU is forgotten.
const NEGLIGIBLE: f64 = 1.0;
/// The average moves slowly, so a restart may lose this much of it.
const STORE_EVERY: Duration = Duration::minutes(1);

/// Whose a tenant is, and of which kind.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Payer {
    pub account: Account,
    pub class: Class,
    pub is_non_preemptible: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Heading {
    pub payer: Payer,
    pub is_paid_for: bool,
    pub state: AllocationState,
}

#[derive(Default)]
pub(super) struct Books {
    charges: BTreeMap<AllocationId, (Heading, [i64; 3])>,
    /// The sums of the charges, and how many each is of. Whole numbers, so that they never drift.
    pub totals: BTreeMap<Heading, ([i64; 3], usize)>,
    pub averages: BTreeMap<(Account, Class), [f64; 3]>,
    averaged_at: Timestamp,
    /// What peers were last told was in use, when, and whether that is out of date.
    told_at: Timestamp,
    has_news: bool,
    stored_at: Timestamp,
}

impl Books {
    pub fn restore((as_of, rows): (Timestamp, Vec<Usage>)) -> Self {
        let averages = rows.into_iter().map(|row| ((row.account, row.class), row.average)).collect();
        Self { averages, averaged_at: as_of, has_news: true, ..Self::default() }
    }

    /// Returns whether anything changed.
    fn charge(&mut self, id: &AllocationId, charge: Option<(Heading, [i64; 3])>) -> bool {
        if self.charges.get(id) == charge.as_ref() {
            return false;
        }
        if let Some((heading, amount)) = self.charges.remove(id) {
            let (sum, count) = self.totals.get_mut(&heading).expect("every charge is in a total");
            (*sum, *count) = (std::array::from_fn(|kind| sum[kind] - amount[kind]), *count - 1);
            if *count == 0 {
                self.totals.remove(&heading);
            }
        }
        if let Some((heading, amount)) = charge {
            let (sum, count) = self.totals.entry(heading.clone()).or_default();
            (*sum, *count) = (std::array::from_fn(|kind| sum[kind] + amount[kind]), *count + 1);
            self.charges.insert(id.clone(), (heading, amount));
        }
        self.has_news = true;
        true
    }

    pub fn account_of(&self, id: &AllocationId) -> Option<&Account> {
        self.charges.get(id).map(|(heading, _)| &heading.payer.account)
    }

    /// Live attempts. A claim uses nothing yet.
    pub fn in_use(&self) -> impl Iterator<Item = (&Payer, [f64; 3])> {
        let live = self.totals.iter().filter(|(heading, _)| heading.state != AllocationState::Claimed);
        live.map(|(heading, (sum, _))| (&heading.payer, sum.map(|amount| amount as f64)))
    }

    pub fn age(&mut self, now: Timestamp, half_life: Duration) {
        if now <= self.averaged_at {
            return;
        }
        let kept = 0.5_f64.powf((now - std::mem::replace(&mut self.averaged_at, now)).per(half_life));
        let mut averages = std::mem::take(&mut self.averages);
        averages.values_mut().flatten().for_each(|average| *average *= kept);
        for (payer, amount) in self.in_use() {
            let average = averages.entry((payer.account.clone(), payer.class)).or_default();
            *average = std::array::from_fn(|kind| average[kind] + amount[kind] * (1.0 - kept));
        }
        self.averages = averages;
    }

    fn rows(&self) -> Vec<Usage> {
        let mut rows: BTreeMap<_, _> =
            self.averages.iter().map(|(key, average)| (key.clone(), ([0.0; 3], *average))).collect();
        for (payer, amount) in self.in_use() {
            let (now, _) = rows.entry((payer.account.clone(), payer.class)).or_default();
            *now = std::array::from_fn(|kind| now[kind] + amount[kind]);
        }
        let mut rows: Vec<_> = rows
            .into_iter()
            .map(|((account, class), (now, average))| Usage { account, class, now, average })
            .collect();
        rows.sort_by(|a, b| (b.now[0] + b.average[0]).total_cmp(&(a.now[0] + a.average[0])));
        rows.truncate(ROWS_KEPT);
        rows
    }
}

impl Region {
    /// The only way onto or off a floor, so that the books always match the tenants.
    pub(super) fn set_tenant(
        &mut self,
        pool: PoolId,
        id: AllocationId,
        allocation: Option<(Allocation, Payer)>,
    ) -> Option<Arc<Allocation>> {
        let pool = &mut self.pools[pool];
        let charge = allocation.as_ref().map(|(allocation, payer)| {
            let heading = Heading {
                payer: payer.clone(),
                is_paid_for: pool.spec.is_shared_out(),
                state: allocation.state,
            };
            (heading, amount_of(allocation.shape).map(|amount| amount * i64::from(allocation.shape.nodes)))
        });
        let before = self.books.charges.get(&id);
        if matches!(id, AllocationId::Attempt(_)) && before != charge.as_ref() {
            before
                .into_iter()
                .for_each(|(heading, amount)| pool.tabs.take(&heading.payer.account, -amount[0]));
            charge.iter().for_each(|(heading, amount)| pool.tabs.take(&heading.payer.account, amount[0]));
        }
        self.books.age(self.now, self.policy.queue.half_life);
        if self.books.charge(&id, charge) {
            self.queue.note_change();
            pool.review(self.now);
        }
        match allocation {
            Some((allocation, _)) => {
                pool.table.put(id, allocation);
                None
            }
            None => pool.table.remove(&id),
        }
    }

    /// A region that is cut off counts as using what it last said.
    pub(super) fn usage_elsewhere(&self) -> impl Iterator<Item = &Usage> {
        self.peers.values().flat_map(|link| match link.mirrored(&PeerKey::Usage) {
            Some(PeerEntry::Usage(rows)) => &rows[..],
            _ => &[],
        })
    }

    /// Tells the peers of a change, at most once a planning round, and of the averages once in a while.
    pub(super) fn share_usage(&mut self) {
        let books = &mut self.books;
        let pause =
            if books.has_news { self.policy.timing.plan_every } else { self.policy.queue.half_life * 0.05 };
        if books.totals.is_empty() && books.averages.is_empty() && !books.has_news {
            return;
        }
        if self.now < books.told_at + pause {
            return self.out.wake_by(books.told_at + pause);
        }
        books.age(self.now, self.policy.queue.half_life);
        if !books.has_news {
            books.averages.retain(|_, average| average[0] >= NEGLIGIBLE || average[1] >= NEGLIGIBLE);
        }
        (books.told_at, books.has_news) = (self.now, false);
        let rows = books.rows();
        if self.now >= books.stored_at + STORE_EVERY {
            books.stored_at = self.now;
            self.out.records.push(Record::Usage(self.now, rows.clone()));
        }
        let rows: Arc<[Usage]> = rows.into();
        self.peers.values_mut().for_each(|link| link.set(PeerEntry::Usage(rows.clone())));
        self.out.wake_by(self.now + self.policy.queue.half_life * 0.05);
    }
}
