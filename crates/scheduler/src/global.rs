//! The global machine: gathers the regions' reports, runs the [planner](crate::planner), and sends out the
//! plans.
//!
//! The machine stores nothing, and its plans are only advice. While it is down, each region continues to
//! schedule its own jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use sunward_domain::{Policy, RegionName, Timestamp, Topology};
use sunward_protocol::agent::{Address, Message, Plan, Report};

use crate::planner::{self, Problem};
use crate::{Effects, Input, Machine};

/// The longest wait for the other regions' reports after the first one arrives, as a fraction of
/// `timing.plan_every`. A plan made without a slow region could rent nodes while that region has idle GPUs.
const REPORT_WAIT_ROUNDS: f64 = 0.5;
/// The age at which a report is discarded and its region is left out of the plans, in multiples of
/// `timing.plan_every`.
const ROUNDS_UNTIL_STALE: f64 = 2.5;
/// One plan in this many includes the hourly outlook, which changes slowly and makes up most of a message.
const PLANS_PER_OUTLOOK: u64 = 5;

pub struct Global {
    topology: Arc<Topology>,
    policy: Arc<Policy>,
    /// Each region's latest report, minus the capacity that plans have given out since it arrived.
    reports: BTreeMap<RegionName, Report>,
    /// The arrival time of each entry of `reports`.
    received_at: BTreeMap<RegionName, Timestamp>,
    reported_since_plan: BTreeSet<RegionName>,
    /// When the next plan is due. `None` until a report arrives.
    plan_at: Option<Timestamp>,
    plans_made: u64,
}

impl Global {
    pub fn new(topology: Arc<Topology>, policy: Arc<Policy>) -> Self {
        Self {
            topology,
            policy,
            reports: BTreeMap::new(),
            received_at: BTreeMap::new(),
            reported_since_plan: BTreeSet::new(),
            plan_at: None,
            plans_made: 0,
        }
    }

    fn discard_stale_reports(&mut self, now: Timestamp) {
        let stale_after = self.policy.timing.plan_every * ROUNDS_UNTIL_STALE;
        for (region, _) in self.received_at.extract_if(.., |_, time| now - *time > stale_after) {
            self.reports.remove(&region);
        }
    }

    fn on_report(&mut self, now: Timestamp, region: RegionName, report: Report) {
        let is_outdated = self.reports.get(&region).is_some_and(|latest| report.made_at < latest.made_at);
        if is_outdated || self.topology.region(&region).is_none() {
            return;
        }
        self.reported_since_plan.insert(region.clone());
        self.received_at.insert(region.clone(), now);
        self.reports.insert(region, report);
        if self.reported_since_plan.len() == self.topology.regions.len() {
            self.plan_at = Some(now);
        } else {
            self.plan_at.get_or_insert(now + self.policy.timing.plan_every * REPORT_WAIT_ROUNDS);
        }
    }

    fn make_plans(&mut self) -> BTreeMap<RegionName, Plan> {
        let solution = planner::plan(&Problem {
            topology: &self.topology,
            policy: &self.policy,
            reports: &self.reports,
            include_outlook: self.plans_made.is_multiple_of(PLANS_PER_OUTLOOK),
        });
        self.reports = solution.debited_reports;
        self.reported_since_plan.clear();
        self.plans_made += 1;
        solution.plans
    }
}

impl Machine for Global {
    type Event = Infallible;
    type Record = Infallible;
    type Task = Infallible;

    fn handle(&mut self, now: Timestamp, input: Input<Infallible>) -> Effects<Infallible, Infallible> {
        self.discard_stale_reports(now);
        match input {
            Input::Message(Address::Region(region), Message::Report(report)) => {
                self.on_report(now, region, *report)
            }
            Input::Policy(policy) => self.policy = policy,
            _ => {}
        }
        let mut out = Effects::default();
        if self.plan_at.take_if(|due| *due <= now).is_some() {
            for (region, plan) in self.make_plans() {
                out.send(Address::Region(region), Message::Plan(plan.into()));
            }
        }
        out.wake_by(self.plan_at);
        out
    }
}
