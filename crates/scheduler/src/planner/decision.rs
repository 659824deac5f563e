//! The order in which the planner's rules are tried for one job.

use sunward_domain::reason::WhyMove;

use super::feasibility;
use super::fleet::FleetModel;
use super::job::JobModel;
use super::region::ClusterId;
use super::start_later::{self, BookedStart};
use super::start_now;

pub(super) enum Decision {
    /// Advise the holder to start the job in `cluster` now, or to move it there.
    Start {
        cluster: ClusterId,
        why: WhyMove,
    },
    /// Let the job wait for a cheaper hour.
    Book(BookedStart),
    /// Ask `region` to fetch the job's datasets, so that a later plan can send the job there.
    Prefetch {
        region: usize,
    },
    /// Give no advice on a waiting job, which will probably start in its holder in `expected_hour`.
    KeepWaiting {
        expected_hour: usize,
    },
    KeepRunning,
}

pub(super) fn decide(fleet: &FleetModel, job: &JobModel) -> Decision {
    let best_now = start_now::best_move(fleet, job, &|region| region.has_datasets_of(job));
    if best_now.is_none()
        && let Some(region) = region_worth_prefetching(fleet, job)
    {
        return Decision::Prefetch { region };
    }
    if let Some(start) = start_later::book(fleet, job, best_now.as_ref().map(|best| best.to)) {
        return Decision::Book(start);
    }
    match best_now.or_else(|| start_later::rent_off_peak(fleet, job)) {
        Some(best) => Decision::Start { cluster: best.to.cluster.id, why: best.why },
        None if job.is_running() => Decision::KeepRunning,
        None => Decision::KeepWaiting { expected_hour: start_later::expected_start_at_holder(fleet, job) },
    }
}

/// The region that the job would be sent to if its datasets were there. `None` while a region that the job
/// may use is fetching one of them.
fn region_worth_prefetching(fleet: &FleetModel, job: &JobModel) -> Option<usize> {
    let datasets = &job.figures.needs.datasets;
    if datasets.is_empty() {
        return None;
    }
    let is_being_fetched = fleet.clusters().any(|cluster| {
        datasets.iter().any(|name| cluster.region.report().fetching.contains(name))
            && feasibility::is_allowed(fleet, job, cluster)
    });
    if is_being_fetched {
        return None;
    }
    let best = start_now::best_move(fleet, job, &|region| !region.has_datasets_of(job))?;
    Some(best.to.cluster.id.region)
}
