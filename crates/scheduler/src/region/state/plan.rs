//! The planner's latest plan for this region, and whether the region follows it.

use std::collections::BTreeMap;

use sunward_domain::policy::PlannerMode;
use sunward_domain::reason::{Booking, FleetNote};
use sunward_domain::{JobId, Timestamp};
use sunward_protocol::api::{Caller, PlannedHour};

use crate::region::env::Env;
use crate::region::interface::Record;
use crate::region::outbox::Outbox;

/// The age at which advice and bookings are ignored, in multiples of `timing.plan_every`.
const ADVICE_LIFETIME: f64 = 2.0;
/// The age at which the hourly outlook is no longer shown, in multiples of `timing.plan_every`. Only every
/// fifth plan carries one.
const OUTLOOK_LIFETIME: f64 = 12.0;

pub struct PlanState {
    mode: PlannerMode,
    /// The time of the report that the latest plan was made from.
    reported_at: Timestamp,
    /// The jobs that the planner keeps waiting for cheaper capacity.
    bookings: BTreeMap<JobId, Booking>,
    /// The planner's outlook for the coming hours, and the time of the report that it was made from.
    outlook: Option<(Timestamp, Vec<PlannedHour>)>,
    next_report: Timestamp,
}

impl PlanState {
    pub fn new(mode: PlannerMode, now: Timestamp) -> Self {
        Self {
            mode,
            reported_at: Timestamp::default(),
            bookings: BTreeMap::new(),
            outlook: None,
            next_report: now,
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
        out.store(Record::PlannerMode(mode));
        out.emit(env, FleetNote::PlannerSet { by: caller.user().clone(), mode });
        true
    }

    fn is_fresh(&self, env: &Env, reported_at: Timestamp, rounds: f64) -> bool {
        self.mode(env) != PlannerMode::Paused
            && env.now - reported_at <= env.policy.timing.plan_every * rounds
    }

    /// Makes a plan the latest one, with no bookings yet. Returns false if the plan is stale or the planner
    /// paused.
    pub fn accept(&mut self, env: &Env, reported_at: Timestamp, hours: Vec<PlannedHour>) -> bool {
        if !self.is_fresh(env, reported_at, ADVICE_LIFETIME) {
            return false;
        }
        self.reported_at = reported_at;
        if !hours.is_empty() {
            self.outlook = Some((reported_at, hours));
        }
        self.bookings.clear();
        true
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
