//! The global actor: from the regions' reports, advises where movable jobs would be cheapest.
//!
//! It stores nothing and commands nothing. A fleet without it runs on, each region by itself.

mod choice;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use sunward_domain::wire::{Address, Advice, Message, Report};
use sunward_domain::{Haste, Policy, RegionName, Timestamp, Topology};

use self::choice::Chooser;
use self::table::Table;
use crate::{Effects, Input, Machine};

/// A plan waits this share of a round for the slowest region, so as not to rent what that one has idle.
const GATHERING: f64 = 0.5;
/// A region that has missed this many rounds is left out of the plan.
const ROUNDS_UNTIL_STALE: f64 = 2.5;

pub struct Global {
    topology: Arc<Topology>,
    policy: Arc<Policy>,
    /// Each region's last report, less what has been advised since, and when it was heard.
    reports: BTreeMap<RegionName, (Timestamp, Report)>,
    /// The regions that have reported since the last plan.
    heard: BTreeSet<RegionName>,
    plan_at: Option<Timestamp>,
}

impl Global {
    pub fn new(topology: Arc<Topology>, policy: Arc<Policy>) -> Self {
        Self { topology, policy, reports: BTreeMap::new(), heard: BTreeSet::new(), plan_at: None }
    }

    fn hear(&mut self, now: Timestamp, region: RegionName, report: Report) {
        let is_newest = self.reports.get(&region).is_none_or(|(_, last)| last.made_at <= report.made_at);
        if is_newest && self.topology.region(&region).is_some() {
            self.heard.insert(region.clone());
            self.reports.insert(region, (now, report));
            self.plan_at.get_or_insert(now + self.policy.timing.plan_every * GATHERING);
            if self.heard.len() == self.topology.regions.len() {
                self.plan_at = Some(now);
            }
        }
    }

    /// Places jobs one at a time and debits the table after each, so that they do not all answer one
    /// price and herd. Waiting and due jobs come first, least slack first.
    fn plan(&mut self) -> BTreeMap<RegionName, Vec<Advice>> {
        let mut jobs = Vec::new();
        for (region, (_, report)) in &mut self.reports {
            let made_at = report.made_at;
            jobs.extend(report.jobs.drain(..).map(|job| (region.clone(), made_at, job)));
        }
        jobs.sort_by_key(|(.., job)| {
            (
                job.running_in.is_some() && job.haste != Some(Haste::Due),
                job.slack.is_none(),
                job.slack,
                job.id.serial,
            )
        });
        let reports = self.reports.iter_mut().map(|(region, (_, report))| (region, report));
        let waiting = jobs.iter().filter(|(.., job)| job.running_in.is_none());
        let waiting = waiting.map(|(.., job)| (job.needs.shape.gpus.as_f64(), job.remaining)).collect();
        let mut table = Table::new(&self.topology, &self.policy, reports, waiting);
        let mut advice: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (holder, reported_at, job) in jobs {
            let chooser = Chooser {
                table: &table,
                topology: &self.topology,
                policy: &self.policy,
                holder: &holder,
                job: &job,
            };
            if let Some((place, why)) = chooser.choose() {
                let cluster = table.debit(place, &holder, &job);
                advice.entry(holder).or_default().push(Advice {
                    job: job.id,
                    version: job.version,
                    reported_at,
                    cluster,
                    why,
                });
            }
        }
        advice
    }
}

impl Machine for Global {
    type Event = Infallible;
    type Record = Infallible;
    type Task = Infallible;

    fn handle(&mut self, now: Timestamp, input: Input<Infallible>) -> Effects<Infallible, Infallible> {
        let stale_after = self.policy.timing.plan_every * ROUNDS_UNTIL_STALE;
        self.reports.retain(|_, (heard_at, _)| now - *heard_at <= stale_after);
        match input {
            Input::Message(Address::Region(region), Message::Report(report)) => {
                self.hear(now, region, *report)
            }
            Input::Policy(policy) => self.policy = policy,
            _ => {}
        }
        let mut out = Effects::default();
        if self.plan_at.take_if(|due| *due <= now).is_some() {
            self.heard.clear();
            for (region, advice) in self.plan() {
                out.send(Address::Region(region), Message::Advice(advice));
            }
        }
        out.wake_by(self.plan_at);
        out
    }
}
