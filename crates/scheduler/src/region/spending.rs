//! What the fleet and each team have spent, and what their caps still let them rent.
//!
//! A cap stops no job. So a node is rented only if the cap has room for it until the job's time limit,
//! beyond what has been spent and what the nodes already rented may yet cost.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sunward_domain::reason::WhyPending;
use sunward_domain::{
    Account, Day, Duration, JobId, RegionName, SchedulingRequest, TeamName, Timestamp, Usd,
};
use sunward_protocol::agent::{PeerEntry, Spend, Spending};
use sunward_protocol::api::{Caller, SpendStatus};

use super::pool::{Pool, PoolId};
use super::queue::Want;
use super::{Record, Region};

/// The longest period of a cap.
const DAYS_KEPT: i64 = 31;
/// After a restart, the time since is billed for the leases that are still there.
const STORE_EVERY: Duration = Duration::minutes(1);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SpendHistory {
    /// By days since 1970.
    days: BTreeMap<i64, Spend>,
    as_of: Timestamp,
    /// What the other regions last said of theirs.
    peers: BTreeMap<RegionName, Spending>,
}

#[derive(Default)]
pub(super) struct Meter {
    accounts: SpendHistory,
    billed_at: Timestamp,
    stored_at: Timestamp,
    is_unstored: bool,
    /// After a restart, the rent of a team that has left could no longer be told from the rest.
    has_lost_a_payer: bool,
}

impl Meter {
    pub fn new(accounts: SpendHistory, now: Timestamp) -> Self {
        let as_of = if accounts == SpendHistory::default() { now } else { accounts.as_of };
        Self { accounts: SpendHistory { as_of, ..accounts }, ..Self::default() }
    }

    pub fn hear(&mut self, peer: RegionName, spending: Spending) {
        self.accounts.peers.insert(peer, spending);
        self.is_unstored = true;
    }

    pub fn charge(&mut self, now: Timestamp, team: Option<&TeamName>, usd: f64) {
        let today = Day::of(now).number();
        self.accounts.days.retain(|day, _| *day > today - DAYS_KEPT);
        let spend = self.accounts.days.entry(today).or_default();
        spend.fleet += usd;
        team.into_iter().for_each(|team| add(spend, team, usd));
        self.is_unstored |= usd > 0.0;
    }
}

fn add(spend: &mut Spend, team: &TeamName, usd: f64) {
    *spend.teams.entry(team.clone()).or_default() += usd;
}

fn merge(sum: &mut Spend, more: &Spend) {
    sum.fleet += more.fleet;
    more.teams.iter().for_each(|(team, usd)| add(sum, team, *usd));
}

fn part(spend: &Spend, team: Option<&TeamName>) -> f64 {
    team.map_or(spend.fleet, |team| spend.teams.get(team).copied().unwrap_or_default())
}

/// The tightest cap on a team, or on the fleet alone.
struct Budget {
    holder: Option<TeamName>,
    cap: f64,
    spent: f64,
    committed: f64,
}

impl Budget {
    fn left(&self) -> f64 {
        self.cap - self.spent - self.committed
    }
}

impl Region {
    /// Call it before leases or prices change.
    pub(super) fn meter_rent(&mut self) {
        let hours = (self.now - std::mem::replace(&mut self.meter.accounts.as_of, self.now)).as_hours();
        for pool in self.pools.iter_mut().filter(|pool| hours > 0.0 && !pool.leases.is_empty()) {
            pool.unbilled_usd += pool.leases.len() as f64 * pool.usd_per_node_hour() * hours;
        }
    }

    /// `None` while there is nothing to account for.
    pub(super) fn accounts_due(&self) -> Option<Timestamp> {
        let is_renting = self.pools.iter().any(|pool| !pool.leases.is_empty() || pool.unbilled_usd > 0.0);
        (is_renting || self.meter.is_unstored || self.policy.has_caps())
            .then(|| self.now.max(self.meter.billed_at + self.policy.timing.plan_every))
    }

    /// Once a planning round, shares each cluster's rent among the teams that use it or wait for it.
    pub(super) fn keep_accounts(&mut self) {
        if self.accounts_due().is_none_or(|due| due > self.now) {
            return;
        }
        let was_renting = self.pools.iter().any(|pool| pool.unbilled_usd > 0.0);
        (0..self.pools.len()).for_each(|pool| self.bill(pool));
        let (meter, is_last) = (&mut self.meter, self.pools.iter().all(|pool| pool.leases.is_empty()));
        meter.billed_at = self.now;
        let cannot_wait = std::mem::take(&mut meter.has_lost_a_payer) || (is_last && was_renting);
        if meter.is_unstored && (cannot_wait || self.now >= meter.stored_at + STORE_EVERY) {
            (meter.stored_at, meter.is_unstored) = (self.now, false);
            self.out.records.push(Record::SpendHistory(meter.accounts.clone()));
        }
        if self.policy.has_caps() {
            let spending = PeerEntry::Spending(self.own_spending(None).into());
            self.peers.values_mut().for_each(|link| link.set(spending.clone()));
            self.marked.extend(self.queue.unsupplied());
        }
    }

    /// A restart bills its leases from the stored accounts' time, so that must not lie before a first lease.
    pub(super) fn open_accounts(&mut self) {
        if self.pools.iter().all(|pool| pool.leases.is_empty()) {
            (0..self.pools.len()).for_each(|pool| self.bill(pool));
            self.out.records.push(Record::SpendHistory(self.meter.accounts.clone()));
        }
    }

    fn bill(&mut self, pool: PoolId) {
        let usd = std::mem::take(&mut self.pools[pool].unbilled_usd);
        if usd == 0.0 {
            return;
        }
        let shares = self.shares_of_rent(pool);
        shares
            .iter()
            .for_each(|(account, share)| self.meter.charge(self.now, Some(&account.team), usd * share));
        self.meter.charge(self.now, None, if shares.is_empty() { usd } else { 0.0 });
        self.post_tabs(pool, &shares);
        let teams: BTreeSet<_> = shares.into_keys().map(|account| account.team).collect();
        self.meter.has_lost_a_payer |= !self.pools[pool].payers.is_subset(&teams);
        self.pools[pool].payers = teams;
    }

    /// Whose the pool's rent is: those who use it or wait for it, by their GPUs. Empty if it is paid for or nobody's.
    pub(super) fn shares_of_rent(&self, pool: PoolId) -> BTreeMap<Account, f64> {
        let (pool, mut shares) = (&self.pools[pool], BTreeMap::<_, f64>::new());
        if !pool.is_rented() {
            return shares;
        }
        let allocations = pool
            .table
            .allocations()
            .filter_map(|(id, allocation)| Some((self.books.account_of(id)?, allocation.shape)));
        let renters = self.renters_of(pool).map(|want| (&want.request.account, want.request.needs.shape));
        for (account, shape) in allocations.chain(renters) {
            // A job with no GPU still keeps a node leased.
            *shares.entry(account.clone()).or_default() += shape.total_gpus().as_f64().max(1e-3);
        }
        let all: f64 = shares.values().sum();
        shares.values_mut().for_each(|share| *share /= all);
        shares
    }

    /// How long a rented node is yet to be paid for, so that its job can `run`. All of that counts now, or
    /// jobs that begin as a period ends could take more than the next has. A service counts to the period's end.
    fn hours_billed(&self, run: Duration) -> f64 {
        let period = self.policy.renting.cap_period.around(self.now);
        let run = run.at_least_zero() + self.policy.renting.idle_release;
        if run > period.end - period.start { period.end - self.now } else { run }.as_hours()
    }

    /// What a job that has yet to rent would need, for at most a period.
    fn node_hours(&self, request: &SchedulingRequest, boot: Duration) -> f64 {
        let (period, idle) =
            (self.policy.renting.cap_period.around(self.now), self.policy.renting.idle_release);
        f64::from(request.needs.shape.nodes)
            * (boot + request.limit + idle).min(period.end - period.start).as_hours()
    }

    /// Others may leave a node at any time, so each team there is committed to the whole of it.
    fn own_spending(&self, except: Option<&JobId>) -> Spending {
        let since = self.policy.renting.cap_period.around(self.now).start;
        let mut sums = Spending { since, ..Spending::default() };
        self.meter
            .accounts
            .days
            .range(Day::of(since).number()..)
            .for_each(|(_, day)| merge(&mut sums.spent, day));
        for pool in self.pools.iter().filter(|pool| pool.is_rented()) {
            let rate = full_rate(pool);
            sums.spent.fleet += pool.unbilled_usd;
            for node in pool.leases.keys().filter_map(|node| pool.table.node(node)) {
                let mut most = Spend::default();
                for preemption in
                    node.ranks.iter().map(|rank_allocation| &rank_allocation.allocation.preemption)
                {
                    let (usd, teams) =
                        (rate * self.hours_billed(preemption.ends_by - self.now), &mut most.teams);
                    teams.entry(preemption.team.clone()).and_modify(|own| *own = own.max(usd)).or_insert(usd);
                    most.fleet = most.fleet.max(usd);
                }
                merge(&mut sums.committed, &most);
            }
            for Want { request, .. } in self.renters_of(pool).filter(|want| Some(&want.rank.job) != except) {
                let usd = rate * self.node_hours(request, pool.spec.boot());
                sums.committed.fleet += usd;
                add(&mut sums.committed, &request.account.team, usd);
            }
        }
        sums
    }

    /// `None` without caps. A region that is cut off counts with what it last said.
    pub(super) fn fleet_spending(&self, except: Option<&JobId>) -> Option<Spending> {
        let mut sums = self.policy.has_caps().then(|| self.own_spending(except))?;
        for theirs in self
            .meter
            .accounts
            .peers
            .iter()
            .filter(|(peer, _)| self.peers.contains_key(peer))
            .map(|(_, it)| it)
        {
            merge(&mut sums.committed, &theirs.committed);
            if theirs.since == sums.since {
                merge(&mut sums.spent, &theirs.spent);
            }
        }
        Some(sums)
    }

    fn cap_on(&self, team: Option<&TeamName>) -> Option<f64> {
        team.map_or(self.policy.renting.cap, |team| self.policy.team(team)?.cap)
    }

    /// What the fleet's cap has room for.
    pub(super) fn fleet_budget(&self) -> Option<f64> {
        Some(self.budget(&self.fleet_spending(None)?, None)?.left())
    }

    fn budget(&self, sums: &Spending, team: Option<&TeamName>) -> Option<Budget> {
        let budgets = [None, team].into_iter().filter_map(|holder| {
            let (spent, committed) = (part(&sums.spent, holder), part(&sums.committed, holder));
            Some(Budget { holder: holder.cloned(), cap: self.cap_on(holder)?, spent, committed })
        });
        budgets.min_by(|a, b| a.left().total_cmp(&b.left()))
    }

    pub(super) fn most_usd_per_node_hour(&self, sums: &Spending, request: &SchedulingRequest) -> Option<f64> {
        let budget = self.budget(sums, Some(&request.account.team))?;
        Some(budget.left().max(0.0) / self.node_hours(request, Duration::ZERO).max(f64::EPSILON))
    }

    /// The cap that keeps the job from renting in `pool`.
    pub(super) fn over_cap(
        &self,
        id: Option<&JobId>,
        request: &SchedulingRequest,
        pool: PoolId,
    ) -> Option<WhyPending> {
        let (sums, pool) = (self.fleet_spending(id)?, &self.pools[pool]);
        self.refusal(
            &sums,
            &request.account.team,
            full_rate(pool) * self.node_hours(request, pool.spec.boot()),
        )
    }

    /// The cap that keeps these jobs of one team from having `time` for a limit, on the nodes rented for them.
    pub(super) fn over_cap_with_limit(&self, ids: &[JobId], time: Duration) -> Option<WhyPending> {
        let sums = self.fleet_spending(None)?;
        let more_rent = |id: &JobId| {
            let job = self.job(id);
            let running = job.progress.live().and_then(|attempt| self.pool_named(&attempt.cluster));
            let pool = running.or_else(|| Some(self.claim_of(id)?.0)).or_else(|| self.queue.get(id)?.rent)?;
            let longer = (time - job.terms.time).at_least_zero();
            Some(full_rate(&self.pools[pool]) * f64::from(job.shape().nodes) * longer.as_hours())
        };
        let asked = Some(ids.iter().filter_map(more_rent).sum()).filter(|usd| *usd > 0.0)?;
        self.refusal(&sums, &self.job(ids.first()?).owner.team, asked)
    }

    fn refusal(&self, sums: &Spending, team: &TeamName, asked: f64) -> Option<WhyPending> {
        let budget = self.budget(sums, Some(team))?;
        (asked > budget.left()).then(|| WhyPending::OverCap {
            holder: budget.holder.map_or("the fleet".into(), |team| format!("team {team}")),
            cap: Usd(budget.cap),
            spent: Usd(budget.spent),
            committed: Usd(budget.committed),
            asked: Usd(asked),
        })
    }

    pub(super) fn spend_status(&self, caller: &Caller) -> Vec<SpendStatus> {
        let sums = self.own_spending(None);
        let teams = self.policy.teams.iter().map(|team| &team.name).filter(|team| caller.may_see_team(team));
        let status = |team: Option<&TeamName>| SpendStatus {
            team: team.cloned(),
            spent_usd: part(&sums.spent, team),
            committed_usd: part(&sums.committed, team),
            cap_usd: self.cap_on(team),
        };
        let matters = |it: &SpendStatus| {
            it.team.is_none() || it.cap_usd.is_some() || it.spent_usd + it.committed_usd > 0.0
        };
        [None].into_iter().chain(teams.map(Some)).map(status).filter(matters).collect()
    }
}

/// For a node, with no off-peak discount: a job may outlast that.
fn full_rate(pool: &Pool) -> f64 {
    pool.offer().usd_per_gpu_hour * f64::from(pool.spec.gpus_per_node)
}
