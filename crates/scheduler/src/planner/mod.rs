//! The planner: a pure function from the regions' reports to advice on where and when each job would be
//! cheapest.
//!
//! [`plan`] builds a model of the fleet's capacity, and then takes the jobs one at a time. It debits the
//! model after each decision, so that the jobs do not all rush to the same cheap cluster.
//! `docs/design/planning.md` describes the rules and the costs.
//!
//! Each module imports only those listed above it:
//!
//! | Module | Question that it answers |
//! |---|---|
//! | `job`, `region`, `fleet` | What is there to place, and what capacity is left? |
//! | `transfer` | How long does it take, and what does it cost, to bring a job to a cluster? |
//! | `feasibility` | May the job run in this cluster, and can it start there in time? |
//! | `cost` | What would the job cost there? |
//! | `placement` | Which feasible cluster is the cheapest now? |
//! | `start_now`, `start_later` | Is that cluster, or a later start, clearly better than doing nothing? |
//! | `decision` | Which of those rules applies to the job? |
//! | `outlook` | What do the coming hours look like, for operators? |

mod cost;
mod decision;
mod feasibility;
mod fleet;
mod job;
mod outlook;
mod placement;
mod region;
mod start_later;
mod start_now;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::BTreeMap;

use sunward_domain::{Policy, RegionName, Topology};
use sunward_protocol::agent::{Advice, Plan, Report};

use self::decision::{Decision, decide};
use self::fleet::FleetModel;
use self::job::JobModel;
use self::region::RegionModel;

/// Everything that a plan depends on.
#[derive(Debug, Clone, Copy)]
pub struct Problem<'a> {
    pub topology: &'a Topology,
    pub policy: &'a Policy,
    /// The latest report of each region. Regions and clusters that are not in the topology are ignored.
    pub reports: &'a BTreeMap<RegionName, Report>,
    /// Whether to fill in [`Plan::hours`], the hourly outlook that operators see. No advice depends on it.
    pub include_outlook: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Solution {
    /// The plan for each region that reported.
    pub plans: BTreeMap<RegionName, Plan>,
    /// The reports without their jobs, and minus the capacity that `plans` gives out. If a region's next
    /// report is late, its entry here takes that report's place, so that the same capacity is not given out
    /// twice.
    pub debited_reports: BTreeMap<RegionName, Report>,
}

/// Decides where and when each reported job should run.
pub fn plan(problem: &Problem) -> Solution {
    let mut regions = Vec::new();
    let mut jobs = Vec::new();
    for (name, report) in problem.reports {
        let Some(spec) = problem.topology.region(name) else { continue };
        let index = regions.len();
        regions.push(RegionModel::new(problem.topology, spec, index, report));
        jobs.extend(report.jobs.iter().map(|figures| JobModel::new(figures, index, problem.policy)));
    }
    jobs.sort_by_cached_key(JobModel::planning_order);

    let empty_plan = |region: &RegionModel| Plan { reported_at: region.report().made_at, ..Plan::default() };
    let mut plans: Vec<_> = regions.iter().map(empty_plan).collect();
    let mut fleet = FleetModel::new(problem.topology, problem.policy, regions, &jobs);
    for job in &jobs {
        apply(decide(&fleet, job), job, &mut fleet, &mut plans);
    }

    if problem.include_outlook {
        for (plan, region) in plans.iter_mut().zip(fleet.regions()) {
            plan.hours = outlook::of_region(&fleet, region);
        }
    }
    Solution {
        plans: fleet.regions().iter().map(|region| region.name().clone()).zip(plans).collect(),
        debited_reports: fleet.into_reports(),
    }
}

/// Debits the model for one decision, and adds the decision to `plans`, which has one entry for each region.
fn apply(decision: Decision, job: &JobModel, fleet: &mut FleetModel, plans: &mut [Plan]) {
    match decision {
        Decision::Start { cluster, why } => {
            fleet.place(job, cluster);
            plans[job.holder].advice.push(Advice {
                job: job.figures.id.clone(),
                version: job.figures.version,
                cluster: fleet.cluster(cluster).spec.name.clone(),
                why,
            });
        }
        Decision::Book(start) => {
            if !fleet.cluster(start.cluster).is_rented() {
                fleet.region_mut(start.cluster.region).book(job, start.hour);
            }
            plans[job.holder].bookings.push((job.figures.id.clone(), start.booking));
        }
        Decision::Prefetch { region } => {
            let datasets = fleet.region_mut(region).begin_fetching(job);
            plans[region].prefetch.extend(datasets);
        }
        Decision::KeepWaiting { expected_hour } => fleet.region_mut(job.holder).book(job, expected_hour),
        Decision::KeepRunning => {}
    }
}
