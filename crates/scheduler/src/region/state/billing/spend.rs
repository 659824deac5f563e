//! What this region has spent on rent and egress, by day and team, and what the other regions report of
//! theirs.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Account, Day, Duration, RegionName, TeamName, Timestamp};
use sunward_protocol::agent::{Spend, Spending};

use crate::region::env::{ClusterId, Env, PerCluster};
use crate::region::interface::{Record, SpendHistory};
use crate::region::outbox::Outbox;

/// The days of spend that are kept. A cap's longest period is a month.
const DAYS_KEPT: i64 = 31;
/// The interval at which spend is stored. After a restart, the time since the last store is billed for the
/// leases that remain.
const STORE_EVERY: Duration = Duration::minutes(1);

#[derive(Default)]
struct ClusterRent {
    /// The rent that has accrued and has not been divided among teams yet, in US dollars.
    unbilled_usd: f64,
    /// The teams that shared the last bill.
    payers: BTreeSet<TeamName>,
}

pub struct SpendTracker {
    history: SpendHistory,
    rent: PerCluster<ClusterRent>,
    billed_at: Timestamp,
    stored_at: Timestamp,
    is_unstored: bool,
    /// Whether a team has stopped paying for a cluster since the last store. The history must then be stored,
    /// because a restart would bill the time since that store only to the teams that remain.
    has_lost_a_payer: bool,
}

impl SpendTracker {
    pub(super) fn new(env: &Env, mut history: SpendHistory) -> Self {
        if history == SpendHistory::default() {
            history.as_of = env.now;
        }
        Self {
            history,
            rent: PerCluster::new(env, |_| ClusterRent::default()),
            billed_at: Timestamp::default(),
            stored_at: Timestamp::default(),
            is_unstored: false,
            has_lost_a_payer: false,
        }
    }

    /// Accrues rent up to the present. `usd_per_hour` gives what a cluster's leases have cost since the last
    /// call.
    pub fn accrue(&mut self, env: &Env, usd_per_hour: impl Fn(ClusterId) -> f64) {
        let hours = (env.now - std::mem::replace(&mut self.history.as_of, env.now)).as_hours();
        if hours > 0.0 {
            env.clusters()
                .for_each(|cluster| self.rent[cluster].unbilled_usd += usd_per_hour(cluster) * hours);
        }
    }

    pub fn unbilled_usd(&self, cluster: ClusterId) -> f64 {
        self.rent[cluster].unbilled_usd
    }

    pub fn has_unbilled_rent(&self) -> bool {
        self.rent.values().any(|rent| rent.unbilled_usd > 0.0)
    }

    /// When rent must next be billed, which is every `timing.plan_every`. `None` while there is nothing to
    /// account for.
    pub fn next_billing(&self, env: &Env, has_leases: bool) -> Option<Timestamp> {
        let is_needed = has_leases || self.has_unbilled_rent() || self.is_unstored || env.policy.has_caps();
        is_needed.then(|| env.now.max(self.billed_at + env.policy.timing.plan_every))
    }

    /// Divides a cluster's unbilled rent among teams. `shares` add up to 1; with none, the fleet pays.
    pub fn bill(&mut self, now: Timestamp, cluster: ClusterId, shares: &BTreeMap<Account, f64>) {
        let usd = std::mem::take(&mut self.rent[cluster].unbilled_usd);
        shares.iter().for_each(|(account, share)| self.charge(now, Some(&account.team), usd * share));
        if shares.is_empty() {
            self.charge(now, None, usd);
        }
        let payers: BTreeSet<_> = shares.keys().map(|account| account.team.clone()).collect();
        self.has_lost_a_payer |= !self.rent[cluster].payers.is_subset(&payers);
        self.rent[cluster].payers = payers;
    }

    /// Records that all clusters have been billed, and stores the history if that is due. `is_last` means
    /// that the last lease has ended, in which case the history is stored immediately.
    pub fn end_billing(&mut self, now: Timestamp, out: &mut Outbox, is_last: bool) {
        self.billed_at = now;
        let cannot_wait = std::mem::take(&mut self.has_lost_a_payer) || is_last;
        if self.is_unstored && (cannot_wait || now >= self.stored_at + STORE_EVERY) {
            self.stored_at = now;
            self.is_unstored = false;
            out.store(self.record());
        }
    }

    pub fn record(&self) -> Record {
        Record::SpendHistory(self.history.clone())
    }

    pub(super) fn charge(&mut self, now: Timestamp, team: Option<&TeamName>, usd: f64) {
        let today = Day::of(now).number();
        self.history.days.retain(|day, _| *day > today - DAYS_KEPT);
        self.history.days.entry(today).or_default().add(team, usd);
        self.is_unstored |= usd > 0.0;
    }

    /// What has been billed in this region from the day of `since` on.
    pub fn spent_since(&self, since: Timestamp) -> Spend {
        let mut spent = Spend::default();
        self.history.days.range(Day::of(since).number()..).for_each(|(_, day)| spent.merge(day));
        spent
    }

    pub fn on_peer_spending(&mut self, peer: RegionName, spending: Spending) {
        self.history.peers.insert(peer, spending);
        self.is_unstored = true;
    }

    /// The last report of each region that is still in the topology.
    pub fn peer_spending(&self, env: &Env) -> impl Iterator<Item = &Spending> {
        self.history.peers.iter().filter(|(peer, _)| env.is_peer(peer)).map(|(_, spending)| spending)
    }
}
