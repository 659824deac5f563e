//! What each account has used in this region and what that cost, by day. No scheduling decision reads it.
//!
//! It errs in the users' favour: a restart loses up to a minute of it, and nothing is charged for the
//! downtime.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sunward_domain::{Account, Attempt, Day, Duration, Job, JobState, Outcome, Purchase, Timestamp};
use sunward_protocol::api::{UsageGroup, UsageRow, UsageTotals};

use crate::region::env::Env;
use crate::region::interface::Record;
use crate::region::outbox::Outbox;

/// The days that are kept: a year, and time to close its accounts.
const DAYS_KEPT: i64 = 400;
const STORE_EVERY: Duration = Duration::minutes(1);

pub struct Chargeback {
    /// The totals of each group. A group here always has a day, and never a region.
    sums: BTreeMap<UsageGroup, UsageTotals>,
    unstored: BTreeSet<UsageGroup>,
    /// The time of the last store. New amounts go to its day, which is right because every region wakes at
    /// midnight.
    stored_at: Timestamp,
    metered_at: Timestamp,
    /// The downtime before this process started, for which nothing was charged.
    downtime: Range<Timestamp>,
}

/// The lowest group of a day.
fn first_of(day: Day) -> UsageGroup {
    UsageGroup { day: Some(day), ..UsageGroup::default() }
}

impl Chargeback {
    pub fn new(sums: BTreeMap<UsageGroup, UsageTotals>, charged_until: Timestamp, now: Timestamp) -> Self {
        Self {
            sums,
            unstored: BTreeSet::new(),
            stored_at: now,
            metered_at: now,
            downtime: charged_until..now,
        }
    }

    /// Returns the time since the last call, and starts the next interval at `now`.
    pub fn take_elapsed(&mut self, now: Timestamp) -> Duration {
        now - std::mem::replace(&mut self.metered_at, now)
    }

    pub fn add(&mut self, account: Option<Account>, purchase: Option<Purchase>, totals: UsageTotals) {
        if totals == UsageTotals::default() {
            return;
        }
        let mut group = UsageGroup { purchase, ..first_of(Day::of(self.stored_at)) };
        if let Some(Account { team, project, user }) = account {
            group = UsageGroup { team: Some(team), project, user: Some(user), ..group };
        }
        *self.sums.entry(group.clone()).or_default() += totals;
        self.unstored.insert(group);
    }

    /// When to store next. `None` while no account accrues anything: idle time is stored with whatever comes
    /// next.
    pub fn next_store(&self, is_accruing: bool) -> Option<Timestamp> {
        (is_accruing || !self.unstored.is_empty()).then(|| self.stored_at + STORE_EVERY)
    }

    pub fn is_store_due(&self, now: Timestamp) -> bool {
        now >= self.stored_at + STORE_EVERY || Day::of(now) != Day::of(self.stored_at)
    }

    pub fn store(&mut self, now: Timestamp, out: &mut Outbox) {
        self.stored_at = now;
        if !self.unstored.is_empty() {
            out.store(Record::ChargedUntil(now));
        }
        for group in std::mem::take(&mut self.unstored) {
            out.store(Record::Charge(UsageRow { totals: self.sums[&group], group }.into()));
        }
        for (group, _) in self.sums.extract_if(..first_of(Day::of(now).plus(-DAYS_KEPT)), |_, _| true) {
            out.store(Record::ForgetCharge(group.into()));
        }
    }

    /// The totals of the days from `from` to `to`, both included.
    pub fn days(&self, from: Day, to: Day) -> impl Iterator<Item = (&UsageGroup, &UsageTotals)> {
        self.sums.range(first_of(from)..first_of(to.plus(1)))
    }

    /// Adds to a job's account, under the purchase type of the cluster that it last ran in.
    fn add_to_job(&mut self, env: &Env, job: &Job, totals: UsageTotals) {
        let cluster = job.progress.attempts.last().and_then(|attempt| env.topology.cluster(&attempt.cluster));
        self.add(Some(job.account()), cluster.map(|(_, cluster)| cluster.purchase), totals);
    }

    pub fn count_first_start(&mut self, env: &Env, job: &Job) {
        let since = job.terms.submitted_at.max(job.progress.not_before.unwrap_or_default());
        let wait_hours = (env.now - since).at_least_zero().as_hours();
        self.add_to_job(env, job, UsageTotals { jobs_started: 1, wait_hours, ..UsageTotals::default() });
    }

    /// Counts the GPU-hours that the job must repeat, because its live attempt is ending with `outcome`.
    pub fn count_lost_work(&mut self, env: &Env, job: &Job, attempt: &Attempt, outcome: Outcome) {
        let is_own_doing =
            matches!(outcome, Outcome::Succeeded | Outcome::Failed | Outcome::Cancelled | Outcome::TimedOut);
        // A service has no work to repeat.
        if is_own_doing || env.is_service(job) {
            return;
        }
        let unsaved = env.now - attempt.placed_at - (job.progress.kept() - attempt.kept_before());
        let uncharged = (self.downtime.end - self.downtime.start.max(env.now - unsaved)).at_least_zero();
        let lost_gpu_hours =
            (unsaved - uncharged).at_least_zero().as_hours() * job.shape().total_gpus().as_f64();
        self.add_to_job(env, job, UsageTotals { lost_gpu_hours, ..UsageTotals::default() });
    }

    /// Counts a deadline as met or missed. A job that is cancelled, or fails before its deadline, counts as
    /// neither.
    pub fn count_deadline(&mut self, env: &Env, job: &Job, state: JobState) {
        let Some(deadline) = job.terms.deadline else { return };
        let is_in_time = env.now <= deadline;
        if !job.is_array() && (state == JobState::Succeeded || (state == JobState::Failed && !is_in_time)) {
            let totals =
                UsageTotals { deadlines: 1, deadlines_met: is_in_time.into(), ..UsageTotals::default() };
            self.add_to_job(env, job, totals);
        }
    }
}
