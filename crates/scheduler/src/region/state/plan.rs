//! The planner's latest plan for this region, and whether the region follows it.

use std::collections::BTreeMap;

use sunward_domain::policy::PlannerMode;
use sunward_domain::reason::{Booking, FleetNote};
use sunward_domain::{Duration, JobId, Timestamp};
use sunward_protocol::agent::PreemptionLimits;
use sunward_protocol::api::{Caller, PlannedHour};

use crate::region::env::{ClusterId, Env};
use crate::region::interface::Record;
use crate::region::outbox::Outbox;

/// The age at which advice and bookings are ignored, in multiples of `timing.plan_every`.
const ADVICE_LIFETIME: f64 = 2.0;
/// The age at which the hourly outlook is no longer shown, in multiples of `timing.plan_every`. Only every
/// fifth plan carries one.
const OUTLOOK_LIFETIME: f64 = 12.0;
/// How long the planner may be silent before the region plans by itself. It is long enough for the planner to
/// restart, because a region alone may rent while other regions have idle GPUs.
const SILENCE_BEFORE_PLANNING_ALONE: Duration = Duration::minutes(5);

/// The planner's advice that a job should preempt other jobs in a cluster.
#[derive(Clone, Copy)]
pub struct AdvisedPreemption {
    /// `None` for a cluster of another region.
    pub cluster: Option<ClusterId>,
    pub limits: PreemptionLimits,
}

pub struct PlanState {
    mode: PlannerMode,
    /// The time of the report that the latest plan was made from.
    reported_at: Timestamp,
    /// The jobs that the planner keeps waiting for cheaper capacity.
    bookings: BTreeMap<JobId, Booking>,
    /// The planner's outlook for the coming hours, and the time of the report that it was made from.
    outlook: Option<(Timestamp, Vec<PlannedHour>)>,
    next_report: Timestamp,
    preemptions: BTreeMap<JobId, AdvisedPreemption>,
    /// What one paid-for GPU-hour is worth in US dollars, by GPU model in capitals.
    worth: BTreeMap<String, f64>,
    /// When `worth` was worked out. `None` until it has been.
    priced_at: Option<Timestamp>,
    /// When the planner last sent a plan, or else when the region started.
    heard_at: Timestamp,
}

impl PlanState {
    pub fn new(mode: PlannerMode, now: Timestamp) -> Self {
        Self {
            mode,
            reported_at: Timestamp::default(),
            bookings: BTreeMap::new(),
            outlook: None,
            next_report: now,
            preemptions: BTreeMap::new(),
            worth: BTreeMap::new(),
            priced_at: None,
            heard_at: now,
        }
    }

    pub fn mode(&self, env: &Env) -> PlannerMode {
        if env.policy.planner.enabled { self.mode } else { PlannerMode::Paused }
    }

    /// Sets the mode, and returns whether that changed it. Moves that have begun continue.
    pub fn set_mode(&mut self, env: &Env, out: &mut Outbox, caller: &Caller, mode: PlannerMode) -> bool {
        if std::mem::replace(&mut self.mode, mode) == mode {
            return false;
        }
        // A planner that was paused has not been silent.
        self.heard_at = env.now;
        out.store(Record::PlannerMode(mode));
        out.emit(env, FleetNote::PlannerSet { by: caller.user().clone(), mode });
        true
    }

    fn is_fresh(&self, env: &Env, reported_at: Timestamp, rounds: f64) -> bool {
        self.mode(env) != PlannerMode::Paused
            && env.now - reported_at <= env.policy.timing.plan_every * rounds
    }

    /// Records that the planner has sent a plan, with its outlook if it has one. Returns false if the plan is
    /// stale or the planner paused.
    pub fn accept(&mut self, env: &Env, reported_at: Timestamp, hours: Vec<PlannedHour>) -> bool {
        if !self.is_fresh(env, reported_at, ADVICE_LIFETIME) {
            return false;
        }
        self.heard_at = env.now;
        if !hours.is_empty() {
            self.outlook = Some((reported_at, hours));
        }
        true
    }

    /// Forgets the last plan's bookings and preemptions. Returns the jobs that were advised to preempt.
    pub fn begin_plan(&mut self, reported_at: Timestamp) -> Vec<JobId> {
        self.reported_at = reported_at;
        self.bookings.clear();
        std::mem::take(&mut self.preemptions).into_keys().collect()
    }

    pub fn is_planner_silent(&self, env: &Env) -> bool {
        let rounds = env.policy.timing.plan_every * OUTLOOK_LIFETIME;
        env.now - self.heard_at > SILENCE_BEFORE_PLANNING_ALONE.max(rounds)
    }

    /// Whether no plan has said lately what a GPU-hour is worth, so that the region must work it out.
    pub fn needs_prices(&self, env: &Env) -> bool {
        self.priced_at.is_none_or(|time| env.now - time > SILENCE_BEFORE_PLANNING_ALONE)
    }

    pub fn set_worth(&mut self, env: &Env, worth: BTreeMap<String, f64>) {
        if !worth.is_empty() {
            self.worth.extend(worth);
            self.priced_at = Some(env.now);
        }
    }

    /// What one paid-for GPU-hour of a cluster's GPU model is worth, in US dollars.
    pub fn worth(&self, env: &Env, cluster: ClusterId) -> f64 {
        let worth = self.worth.get(&env.cluster(cluster).gpu_model.to_ascii_uppercase());
        worth.copied().unwrap_or(env.policy.planner.gpu_hour_usd)
    }

    pub fn advise_preemption(&mut self, id: JobId, preemption: AdvisedPreemption) {
        self.preemptions.insert(id, preemption);
    }

    /// The first moment at which the advice that a job should preempt no longer holds. `None` if it has none.
    pub fn preemption_expires_at(&self, env: &Env, id: &JobId) -> Option<Timestamp> {
        let lifetime = env.policy.timing.plan_every * ADVICE_LIFETIME + Duration::from_millis(1);
        self.preemption(env, id).map(|_| self.reported_at + lifetime)
    }

    pub fn preemption(&self, env: &Env, id: &JobId) -> Option<AdvisedPreemption> {
        self.preemptions.get(id).copied().filter(|_| self.is_fresh(env, self.reported_at, ADVICE_LIFETIME))
    }

    pub fn reported_at(&self) -> Timestamp {
        self.reported_at
    }

    pub fn book(&mut self, id: JobId, booking: Booking) {
        self.bookings.insert(id, booking);
    }

    fn fresh_bookings(&self, env: &Env) -> Option<&BTreeMap<JobId, Booking>> {
        self.is_fresh(env, self.reported_at, ADVICE_LIFETIME).then_some(&self.bookings)
    }

    pub fn booking(&self, env: &Env, id: &JobId) -> Option<&Booking> {
        self.fresh_bookings(env)?.get(id)
    }

    pub fn bookings(&self, env: &Env) -> impl Iterator<Item = (&JobId, &Booking)> {
        self.fresh_bookings(env).into_iter().flatten()
    }

    pub fn outlook(&self, env: &Env) -> Option<&(Timestamp, Vec<PlannedHour>)> {
        self.outlook.as_ref().filter(|(reported_at, _)| self.is_fresh(env, *reported_at, OUTLOOK_LIFETIME))
    }

    pub fn report_now(&mut self, env: &Env) {
        self.next_report = env.now;
    }

    /// Returns whether a report to the planner is due, and sets a wake-up for the next one. It is always
    /// false while the planner is paused. Reports are due once at each multiple of `timing.plan_every`, so
    /// that all regions' reports reach the planner together.
    pub fn take_due_report(&mut self, env: &Env, out: &mut Outbox) -> bool {
        if self.mode(env) == PlannerMode::Paused {
            return false;
        }
        let is_due = env.now >= self.next_report;
        if is_due {
            let every = env.policy.timing.plan_every.millis();
            self.next_report = Timestamp::from_millis((env.now.millis() / every + 1) * every);
        }
        out.wake_by(self.next_report);
        is_due
    }
}
