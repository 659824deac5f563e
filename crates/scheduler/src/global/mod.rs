//! The global actor: from the regions' reports, advises where movable jobs would be cheapest.
//!
//! It stores nothing and commands nothing. A fleet without it runs on, each region by itself.

mod choice;
mod later;
mod offer;
mod outlook;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use sunward_domain::{Policy, RegionName, Timestamp, Topology, Urgency};
use sunward_protocol::agent::{Address, Advice, Message, Plan, Report};

use self::choice::Choice;
use self::offer::Case;
use self::table::Table;
use crate::{Effects, Input, Machine};

/// A plan waits this share of a round for the slowest region, so as not to rent what that one has idle.
const GATHERING: f64 = 0.5;
/// A region that has missed this many rounds is left out of the plan.
const ROUNDS_UNTIL_STALE: f64 = 2.5;
/// The coming hours change slowly, and are most of a message.
const PLANS_PER_OUTLOOK: u64 = 5;

pub struct Global {
    topology: Arc<Topology>,
    policy: Arc<Policy>,
    /// Each region's last report, less what has been advised since, and when it was heard.
    reports: BTreeMap<RegionName, (Timestamp, Report)>,
    /// The regions that have reported since the last plan.
    heard: BTreeSet<RegionName>,
    plan_at: Option<Timestamp>,
    plans_made: u64,
}

impl Global {
    pub fn new(topology: Arc<Topology>, policy: Arc<Policy>) -> Self {
        Self {
            topology,
            policy,
            reports: BTreeMap::new(),
            heard: BTreeSet::new(),
            plan_at: None,
            plans_made: 0,
        }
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
    fn plan(&mut self) -> impl Iterator<Item = (RegionName, Plan)> + use<> {
        let reported = self
            .reports
            .iter_mut()
            .map(|(region, (_, report))| (region.clone(), std::mem::take(&mut report.jobs)));
        let reported: Vec<_> = reported.collect();
        let mut jobs: Vec<_> =
            reported.iter().flat_map(|(region, jobs)| jobs.iter().map(move |job| (region, job))).collect();
        jobs.sort_by_cached_key(|(_, job)| {
            (
                job.running_in.is_some() && job.urgency != Some(Urgency::Critical),
                job.slack.is_none(),
                job.slack,
                job.id.serial,
            )
        });
        let reports = self.reports.iter_mut().map(|(region, (_, report))| (region, report));
        let mut table = Table::new(&self.topology, &self.policy, reports, jobs.iter().map(|(_, job)| *job));
        let mut plans: Vec<_> = table
            .sites
            .iter()
            .map(|site| Plan { reported_at: site.report.made_at, ..Plan::default() })
            .collect();
        for (region, job) in jobs {
            let Some(holder) = table.site_index(region) else { continue };
            let case = Case { table: &table, policy: &self.policy, holder: &table.sites[holder], job };
            match case.choose() {
                Some(Choice::Go(place, why)) => {
                    let cluster = table.debit(place, holder, job);
                    plans[holder].advice.push(Advice {
                        job: job.id.clone(),
                        version: job.version,
                        cluster,
                        why,
                    });
                }
                Some(Choice::Wait((site, cluster), hour, booking)) => {
                    if !table.sites[site].clusters[cluster].purchase.is_rented() {
                        table.book(site, hour, job);
                    }
                    plans[holder].bookings.push((job.id.clone(), booking));
                }
                Some(Choice::Prefetch((site, _))) => {
                    let missing: Vec<_> = table.sites[site].lacks(&job.needs.datasets).cloned().collect();
                    table.sites[site].report.fetching.extend(missing.clone());
                    plans[site].prefetch.extend(missing);
                }
                None if job.running_in.is_none() => {
                    let hour = case.hour_at_holder();
                    table.book(holder, hour, job);
                }
                None => {}
            }
        }
        if self.plans_made.is_multiple_of(PLANS_PER_OUTLOOK) {
            let toll = self.policy.planner.toll;
            plans
                .iter_mut()
                .zip(&table.sites)
                .for_each(|(plan, site)| plan.hours = table.outlook(site, toll));
        }
        self.plans_made += 1;
        table.sites.iter().map(|site| site.spec.name.clone()).collect::<Vec<_>>().into_iter().zip(plans)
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
            for (region, plan) in self.plan() {
                out.send(Address::Region(region), Message::Plan(plan.into()));
            }
        }
        out.wake_by(self.plan_at);
        out
    }
}
