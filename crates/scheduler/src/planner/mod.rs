//! The planner: a pure function from the regions' reports to advice on where and when each job would be
//! cheapest.
//!
//! [`plan`] builds a model of the fleet's capacity, and works out what a paid-for GPU-hour is worth. It then
//! costs each job's options, and advises those that beat doing nothing, the largest saving first. It debits the
//! model after each decision, so that the jobs do not all rush to the same cheap cluster.
//! `docs/design/planning.md` describes the calculation.
//!
//! Each module imports only those listed above it:
//!
//! | Module | Question that it answers |
//! |---|---|
//! | `worth` | What is a paid-for GPU-hour worth? |
//! | `job`, `pool`, `region`, `fleet` | What is there to place, and what capacity is left? |
//! | `transfer` | How long does it take, and what does it cost, to bring a job to a cluster? |
//! | `feasibility` | May the job run in this cluster, and can it start there in time? |
//! | `rates` | What does a GPU-hour there cost the job? |
//! | `inaction` | What does it cost to let the job wait, or stay where it is? |
//! | `options` | What does it cost to move it, to rent for it or to preempt for it? |
//! | `decision` | Which is the cheapest, and why? |
//! | `outlook` | What do the coming hours look like, for operators? |

mod decision;
mod feasibility;
mod fleet;
mod inaction;
mod job;
mod options;
mod outlook;
mod pool;
mod rates;
mod region;
#[cfg(test)]
mod tests;
mod transfer;
mod worth;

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

    let empty_plan = |region: &RegionModel| Plan {
        reported_at: region.report().made_at,
        worth: region.pools.iter().map(|pool| (pool.model.clone(), pool.prices.worth)).collect(),
        ..Plan::default()
    };
    let mut fleet = FleetModel::new(problem.topology, problem.policy, regions, &jobs);
    let mut plans: Vec<_> = fleet.regions().iter().map(empty_plan).collect();

    let (mut gainers, mut others) = (Vec::new(), Vec::new());
    for job in &jobs {
        let decision = decide(&fleet, job);
        match decision.saving_rate() {
            Some(rate) => gainers.push((job, rate)),
            None => others.push((job, decision)),
        }
    }
    // A job that cannot wait goes first, whatever it saves.
    let cannot_wait = |job: &JobModel| job.is_at_last_call() && !job.is_running();
    gainers.sort_by(|(a, a_rate), (b, b_rate)| {
        cannot_wait(b).cmp(&cannot_wait(a)).then(b_rate.total_cmp(a_rate))
    });
    for (job, _) in gainers {
        // The earlier decisions may have taken the capacity that this job counted on.
        apply(decide(&fleet, job), job, &mut fleet, &mut plans);
    }
    others.sort_by_key(|(job, _)| job.figures.slack);
    others.into_iter().for_each(|(job, decision)| apply(decision, job, &mut fleet, &mut plans));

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

/// The plan for a region that has only its own report to go by.
pub fn plan_alone(topology: &Topology, policy: &Policy, region: &RegionName, report: &Report) -> Plan {
    let reports = &BTreeMap::from([(region.clone(), report.clone())]);
    let mut solution = plan(&Problem { topology, policy, reports, include_outlook: false });
    solution.plans.remove(region).unwrap_or_default()
}

/// Debits the model for one decision, and adds the decision to `plans`, which has one entry for each region.
fn apply(decision: Decision, job: &JobModel, fleet: &mut FleetModel, plans: &mut [Plan]) {
    match decision {
        Decision::Start(start, why) => {
            let victims = start.preemption.as_ref().map_or(&[][..], |preemption| &preemption.victims);
            fleet.place(job, start.cluster, victims);
            plans[job.holder].advice.push(Advice {
                job: job.figures.id.clone(),
                version: job.figures.version,
                cluster: fleet.cluster(start.cluster).spec.name.clone(),
                why,
                preemption: start.preemption.map(|preemption| preemption.limits),
            });
        }
        Decision::Prefetch { region } => {
            let datasets = fleet.region_mut(region).begin_fetching(job);
            plans[region].prefetch.extend(datasets);
        }
        Decision::Leave { .. } if job.is_running() => {}
        Decision::Leave { declined } => {
            let start = decision::expected_start(fleet, job, declined.as_ref());
            start.hour.into_iter().for_each(|hour| fleet.region_mut(job.holder).book(job, hour));
            plans[job.holder].bookings.extend(start.booking.map(|booking| (job.figures.id.clone(), booking)));
        }
    }
}
