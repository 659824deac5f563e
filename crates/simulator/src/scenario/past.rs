//! A scenario that replays the last days of a jobs file, for questions about a fleet that has no scenario file.

use std::path::Path;

use sunward_domain::{Duration, Purchase, Topology};
use sunward_formats::document::FileError;
use sunward_formats::jobs::JobRow;

use super::{Checkpointing, Scenario, market};

impl Scenario {
    /// Replays the jobs that were submitted in the `last` stretch of `jobs`, which must be sorted by submit time.
    /// The earlier jobs are the history.
    ///
    /// Spot clusters are left out unless there is a `market` file, because a topology alone would make them look
    /// unfailing.
    pub fn of_past_jobs(
        mut topology: Topology,
        mut jobs: Vec<JobRow>,
        last: Duration,
        market: Option<&Path>,
    ) -> Result<Self, FileError> {
        let market = market.map(|path| market::read_market(path, &topology)).transpose()?;
        if market.is_none() {
            let regions = topology.regions.iter_mut();
            regions.for_each(|region| region.clusters.retain(|cluster| cluster.purchase != Purchase::Spot));
        }
        let end = jobs.last().map(|job| job.submit).unwrap_or_default();
        let start = jobs.first().map_or(end, |job| job.submit).max(end - last);
        // A job that was killed at its limit can have run a little past it.
        jobs.iter_mut().for_each(|job| job.time_limit = job.time_limit.max(job.runtime));
        let (history, jobs) =
            jobs.into_iter().filter(|job| job.nodes > 0).partition(|job| job.submit < start);
        Ok(Self {
            topology,
            start,
            end,
            development_wait: Duration::minutes(10),
            checkpoint: Checkpointing::TYPICAL,
            jobs,
            history,
            market: market.unwrap_or_default(),
            market_view: Default::default(),
            carbon: Default::default(),
            assumptions: Vec::new(),
        })
    }
}
