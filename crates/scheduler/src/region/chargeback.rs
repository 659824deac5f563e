//! What each account has used here and what that cost, day by day. No decision reads it.
//!
//! It errs in the users' favour: a restart loses up to a minute of it, and counts nothing for the time between.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sunward_domain::{Account, Day, Duration, JobId, JobState, Outcome, Purchase, Timestamp, Usd};
use sunward_protocol::api::{ApiError, Caller, UsageGroup, UsagePage, UsageRequest, UsageRow, UsageTotals};

use super::pool::PoolId;
use super::tabs::Rates;
use super::{Record, Region};

/// A year, and time to close it.
const DAYS_KEPT: i64 = 400;
const STORE_EVERY: Duration = Duration::minutes(1);

pub(super) struct Chargeback {
    /// Each has a day and no region.
    sums: BTreeMap<UsageGroup, UsageTotals>,
    unstored: BTreeSet<UsageGroup>,
    /// What is posted goes to the day of this time. Every region wakes at midnight.
    stored_at: Timestamp,
    metered_at: Timestamp,
    /// From what was last stored before this process to its start.
    uncounted: Range<Timestamp>,
    /// Of the grid, in this quarter of an hour.
    pub grams_per_kwh: Option<f64>,
}

impl Chargeback {
    pub fn new(sums: BTreeMap<UsageGroup, UsageTotals>, until: Timestamp, now: Timestamp) -> Self {
        Self {
            sums,
            unstored: BTreeSet::new(),
            stored_at: now,
            metered_at: now,
            uncounted: until..now,
            grams_per_kwh: None,
        }
    }

    fn add(&mut self, account: Option<Account>, purchase: Option<Purchase>, totals: UsageTotals) {
        if totals == UsageTotals::default() {
            return;
        }
        let mut group = UsageGroup { purchase, ..first_of(Day::of(self.stored_at)) };
        if let Some(Account { team, project, user }) = account {
            (group.team, group.project, group.user) = (Some(team), project, Some(user));
        }
        *self.sums.entry(group.clone()).or_default() += totals;
        self.unstored.insert(group);
    }
}

fn first_of(day: Day) -> UsageGroup {
    UsageGroup { day: Some(day), ..UsageGroup::default() }
}

impl Region {
    /// Call it before attempts, leases or prices change.
    pub(super) fn meter_use(&mut self) {
        let before = std::mem::replace(&mut self.chargeback.metered_at, self.now);
        if before == self.now {
            return;
        }
        let grams_per_kwh = self.chargeback.grams_per_kwh;
        for pool in &mut self.pools {
            let (nodes, usd_per_hour) = match pool.is_rented() {
                true => (pool.leases.len() as f64, pool.usd_per_gpu_hour()),
                false => (pool.spec.nodes.into(), pool.spec.usd_per_gpu_hour.unwrap_or(0.0)),
            };
            let rates =
                Rates { usd_per_hour, kg_per_hour: grams_per_kwh.map(|grams| 1e3 * pool.spec.tonnes(grams)) };
            pool.tabs.pass((self.now - before).as_hours(), nodes * f64::from(pool.spec.gpus_per_node), rates);
        }
        let stored_at = self.chargeback.stored_at;
        if self.now >= stored_at + STORE_EVERY || Day::of(self.now) != Day::of(stored_at) {
            self.store_charges();
        }
    }

    /// `None` while nobody is running anything up. Idle time can wait for whatever comes next.
    pub(super) fn charges_due(&self) -> Option<Timestamp> {
        let is_open =
            !self.chargeback.unstored.is_empty() || self.pools.iter().any(|pool| pool.tabs.are_open());
        is_open.then(|| self.chargeback.stored_at + STORE_EVERY)
    }

    fn store_charges(&mut self) {
        self.post_all_tabs();
        let Chargeback { sums, unstored, stored_at, .. } = &mut self.chargeback;
        *stored_at = self.now;
        self.out.records.extend((!unstored.is_empty()).then_some(Record::ChargedUntil(self.now)));
        let rows = std::mem::take(unstored).into_iter().map(|group| UsageRow { totals: sums[&group], group });
        self.out.records.extend(rows.map(|row| Record::Charge(row.into())));
        let stale = sums.extract_if(..first_of(Day::of(self.now).plus(-DAYS_KEPT)), |_, _| true);
        self.out.records.extend(stale.map(|(group, _)| Record::ForgetCharge(group.into())));
    }

    fn post_all_tabs(&mut self) {
        (0..self.pools.len()).for_each(|pool| self.post_tabs(pool, &self.shares_of_rent(pool)));
    }

    /// The idle part goes by `shares`, as it does for a cap.
    pub(super) fn post_tabs(&mut self, pool: PoolId, shares: &BTreeMap<Account, f64>) {
        let ((held, idle), purchase) = (self.pools[pool].tabs.post(), Some(self.pools[pool].spec.purchase));
        if shares.is_empty() {
            self.chargeback.add(None, purchase, idle);
        }
        for (account, share) in shares {
            let (idle_gpu_hours, idle_usd) = (idle.idle_gpu_hours * share, idle.idle_usd * share);
            self.chargeback.add(
                Some(account.clone()),
                purchase,
                UsageTotals { idle_gpu_hours, idle_usd, ..idle },
            );
        }
        held.into_iter().for_each(|(account, used)| self.chargeback.add(Some(account), purchase, used));
    }

    /// It counts towards the caps too.
    pub(super) fn charge_egress(&mut self, account: Option<Account>, Usd(egress_usd): Usd) {
        self.meter.charge(self.now, account.as_ref().map(|account| &account.team), egress_usd);
        self.chargeback.add(account, None, UsageTotals { egress_usd, ..UsageTotals::default() });
    }

    /// To the kind of purchase on which it last ran.
    fn charge_job(&mut self, id: &JobId, totals: UsageTotals) {
        let job = self.job(id);
        let cluster =
            job.progress.attempts.last().and_then(|attempt| self.topology.cluster(&attempt.cluster));
        let (account, purchase) = (job.account(), cluster.map(|(_, cluster)| cluster.purchase));
        self.chargeback.add(Some(account), purchase, totals);
    }

    pub(super) fn count_first_start(&mut self, id: &JobId) {
        let job = self.job(id);
        let since = job.terms.submitted_at.max(job.progress.not_before.unwrap_or_default());
        let wait_hours = (self.now - since).at_least_zero().as_hours();
        self.charge_job(id, UsageTotals { jobs_started: 1, wait_hours, ..UsageTotals::default() });
    }

    /// Call it while the attempt is still live.
    pub(super) fn count_lost_work(&mut self, id: &JobId, outcome: Outcome) {
        let job = self.job(id);
        let is_its_own_end =
            matches!(outcome, Outcome::Succeeded | Outcome::Failed | Outcome::Cancelled | Outcome::TimedOut);
        // A service has done its work as it went.
        let must_redo = !is_its_own_end && !self.policy.class(job.spec.class).restarts;
        let Some(attempt) = job.progress.live().filter(|_| must_redo) else { return };
        let unsaved = self.now - attempt.placed_at - (job.progress.kept() - attempt.kept_before());
        let Range { start, end } = self.chargeback.uncounted;
        let lost = (unsaved - (end - start.max(self.now - unsaved)).at_least_zero()).at_least_zero();
        let lost_gpu_hours = lost.as_hours() * job.shape().total_gpus().as_f64();
        self.charge_job(id, UsageTotals { lost_gpu_hours, ..UsageTotals::default() });
    }

    /// A job that is cancelled, or fails while there is still time, says nothing of the schedule.
    pub(super) fn count_deadline(&mut self, id: &JobId, state: JobState) {
        let job = self.job(id);
        let Some(deadline) = job.terms.deadline.filter(|_| !job.is_array()) else { return };
        let is_in_time = self.now <= deadline;
        if state == JobState::Succeeded || (state == JobState::Failed && !is_in_time) {
            self.charge_job(
                id,
                UsageTotals { deadlines: 1, deadlines_met: is_in_time.into(), ..UsageTotals::default() },
            );
        }
    }

    /// This region's part, up to this moment.
    pub(super) fn usage(&mut self, caller: &Caller, request: &UsageRequest) -> Result<UsagePage, ApiError> {
        let ((from, to), after) = (request.days(Day::of(self.now))?, request.after()?);
        self.post_all_tabs();
        let is_visible = |group: &UsageGroup| match &group.team {
            Some(team) => caller.may_see_team(team),
            None => caller.check_operator().is_ok(),
        };
        let (by, mut sums) = (request.groupings(), BTreeMap::<_, UsageTotals>::new());
        let days = self.chargeback.sums.range(first_of(from)..first_of(to.plus(1)));
        for (group, totals) in days.filter(|(group, _)| is_visible(group)) {
            let group = UsageGroup { region: Some(self.name.clone()), ..group.clone() }.reduced_to(&by);
            if after.as_ref().is_none_or(|after| group > *after) {
                *sums.entry(group).or_default() += *totals;
            }
        }
        Ok(UsagePage::new(from, to, sums, false))
    }
}
