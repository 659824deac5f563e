//! What to advise for one job: its best option, if that beats doing nothing.

use sunward_domain::reason::{Booking, WhyMove};
use sunward_domain::{Purchase, Usd};

use super::feasibility;
use super::fleet::FleetModel;
use super::inaction::{self, Inaction};
use super::job::JobModel;
use super::options::{self, Start};

pub(super) enum Decision {
    /// Advise the holder to start the job in a cluster now, or to move it there.
    Start(Start, WhyMove),
    /// Ask `region` to fetch the job's datasets, so that a later plan can send the job there.
    Prefetch { region: usize },
    /// Leave the job as it is. `declined` is its best option, which costs more than that.
    Leave { declined: Option<Start> },
}

impl Decision {
    /// What the decision saves for each GPU-hour, or `None` if it changes nothing.
    pub fn saving_rate(&self) -> Option<f64> {
        match self {
            Self::Start(start, _) => Some(start.saving_rate),
            Self::Prefetch { .. } => Some(0.0),
            Self::Leave { .. } => None,
        }
    }
}

pub(super) fn decide(fleet: &FleetModel, job: &JobModel) -> Decision {
    let Some(inaction) = Inaction::of(fleet, job) else { return Decision::Leave { declined: None } };
    let is_better = |start: &Start| start.saving_rate > 0.0 || inaction.is_ruled_out;
    match options::best(fleet, job, inaction, |region| region.has_datasets_of(job)) {
        Some(start) if is_better(&start) => {
            let why = why_move(fleet, job, inaction, &start);
            Decision::Start(start, why)
        }
        declined if job.figures.needs.datasets.is_empty() || is_being_fetched(fleet, job) => {
            Decision::Leave { declined }
        }
        declined => match options::best(fleet, job, inaction, |region| !region.has_datasets_of(job)) {
            Some(start) if is_better(&start) => Decision::Prefetch { region: start.cluster.region },
            _ => Decision::Leave { declined },
        },
    }
}

/// Whether a region that the job may use is fetching one of its datasets.
fn is_being_fetched(fleet: &FleetModel, job: &JobModel) -> bool {
    fleet.clusters().any(|cluster| {
        job.figures.needs.datasets.iter().any(|name| cluster.region.report().fetching.contains(name))
            && feasibility::is_allowed(fleet, job, cluster)
    })
}

fn why_move(fleet: &FleetModel, job: &JobModel, inaction: Inaction, start: &Start) -> WhyMove {
    let (cost, otherwise) = (Usd(start.cost), Usd(start.cost_of_inaction));
    let Some(current) = fleet.cluster_of(job) else {
        let is_on_demand = fleet.cluster(start.cluster).purchase() == Purchase::OnDemand;
        return if start.preemption.is_some() {
            WhyMove::Deadline { cost, worth: otherwise }
        } else if is_on_demand && job.is_at_ease() && !inaction.is_ruled_out {
            WhyMove::OffPeak { cost, later: otherwise }
        } else {
            WhyMove::Room { cost, worth: otherwise }
        };
    };
    match inaction.stopped {
        _ if current.is_rented() => WhyMove::Cheaper { cost, staying: otherwise },
        Some((within, _)) => WhyMove::Sunrise {
            cost,
            staying: otherwise,
            short_gpus: current.pool.shortfall_at(1).max(job.gpus()).into(),
            within,
        },
        None => WhyMove::Greener { cost, staying: otherwise },
    }
}

/// When a job that keeps waiting is expected to start.
pub(super) struct ExpectedStart {
    /// The hour from which it uses its holder's paid-for GPUs, or `None` if it is expected to rent.
    pub hour: Option<usize>,
    /// The start as it is shown to the user, if the job passes up rented nodes to wait for it.
    pub booking: Option<Booking>,
}

/// The off-peak start that the job is waiting for, or else the first hour in which its holder has paid-for GPUs
/// for it, or else the hour in which its slack runs out.
pub(super) fn expected_start(fleet: &FleetModel, job: &JobModel, declined: Option<&Start>) -> ExpectedStart {
    let holder = fleet.holder_of(job);
    let last_hour = job.figures.slack.map_or(0, |slack| slack.per(fleet.policy.planner.hour) as usize);
    let paid_for =
        holder.clusters().find(|cluster| !cluster.is_rented() && feasibility::is_compatible(job, *cluster));
    let free = paid_for.and_then(|cluster| Some((cluster, holder.first_free_hour(job, last_hour)?)));
    let free = free.map(|(cluster, hour)| (cluster, hour, cluster.pool.price_at(hour)));
    let off_peak =
        || inaction::cheapest_later_rent(fleet, job).map(|later| (later.cluster, later.hour, later.rate));
    let Some((cluster, hour, rate)) = free.or_else(off_peak) else {
        return ExpectedStart { hour: Some(last_hour), booking: None };
    };
    let passed_up = declined.filter(|start| fleet.cluster(start.cluster).is_rented() && job.is_at_ease());
    let booking = passed_up.map(|start| Booking {
        cluster: cluster.spec.name.clone(),
        starts_in: fleet.policy.planner.hour * hour as f64,
        cost: Usd(rate * job.run.gpu_hours()),
        instead_of: Some(fleet.cluster(start.cluster).spec.name.clone()),
        cost_now: Usd(start.cost),
    });
    ExpectedStart { hour: (!cluster.is_rented()).then_some(hour), booking }
}
