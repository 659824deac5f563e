//! The GPU use of a replay, by region and over time, for charts.

use std::collections::BTreeMap;

use sunward_domain::{Duration, Purchase, RegionName, Timestamp};

use crate::figures::JobRun;
use crate::{Ledger, Scenario};

/// The most steps in a timeline, which is about as many as a chart can show.
const MAX_STEPS: f64 = 240.0;

/// GPU use and moves between regions, from the scenario's start to its end.
pub struct Timeline {
    pub start: Timestamp,
    pub step: Duration,
    pub regions: BTreeMap<RegionName, RegionUse>,
    /// The number of moves, by source region and target region.
    pub crossings: BTreeMap<(RegionName, RegionName), Crossings>,
}

/// The mean number of GPUs that jobs held in one region, for each step.
#[derive(Clone)]
pub struct RegionUse {
    /// Owned and reserved GPUs held by jobs that were submitted to this region.
    pub own: Vec<f32>,
    /// Owned and reserved GPUs held by jobs that were submitted to another region.
    pub from_other_regions: Vec<f32>,
    pub spot: Vec<f32>,
    pub on_demand: Vec<f32>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Crossings {
    /// Moves of jobs that had not started yet.
    pub waiting: usize,
    /// Moves of jobs that had already run elsewhere.
    pub by_checkpoint: usize,
}

impl Timeline {
    pub fn of(scenario: &Scenario, ledger: &Ledger) -> Self {
        let start = scenario.start;
        let span = scenario.end - start;
        let step = Duration::hours((span.as_hours() / MAX_STEPS).ceil().max(1.0) as i64);
        let zeros = || vec![0.0; span.per(step).ceil().max(1.0) as usize];
        let unused =
            RegionUse { own: zeros(), from_other_regions: zeros(), spot: zeros(), on_demand: zeros() };
        let regions = scenario.topology.regions.iter().map(|region| (region.name.clone(), unused.clone()));
        let mut timeline = Self { start, step, regions: regions.collect(), crossings: BTreeMap::new() };
        JobRun::all(scenario, ledger).iter().for_each(|run| timeline.add(scenario, run));
        timeline
    }

    fn add(&mut self, scenario: &Scenario, JobRun { job, attempts }: &JobRun) {
        let mut place = &job.region;
        for (index, attempt) in attempts.iter().enumerate() {
            let used = self.regions.get_mut(&attempt.region).expect("it ran in the scenario's fleet");
            let steps = match scenario.topology.cluster(&attempt.cluster).map(|(_, cluster)| cluster.purchase)
            {
                Some(Purchase::Spot) => &mut used.spot,
                Some(Purchase::OnDemand) => &mut used.on_demand,
                _ if attempt.region == job.region => &mut used.own,
                _ => &mut used.from_other_regions,
            };
            let [from, until] = [attempt.start, attempt.end].map(|time| (time - self.start).per(self.step));
            add_run(steps, job.gpus().as_f64(), from..until);
            if attempt.region != *place {
                let crossings = self.crossings.entry((place.clone(), attempt.region.clone())).or_default();
                if index == 0 {
                    crossings.waiting += 1;
                } else {
                    crossings.by_checkpoint += 1;
                }
                place = &attempt.region;
            }
        }
    }
}

/// Adds `gpus`, held during `span`, to the mean of each step that `span` overlaps. `span` is measured in
/// steps.
pub fn add_run(steps: &mut [f32], gpus: f64, span: std::ops::Range<f64>) {
    for (step, mean) in steps.iter_mut().enumerate().take(span.end.ceil() as usize).skip(span.start as usize)
    {
        *mean += (gpus * (span.end.min(step as f64 + 1.0) - span.start.max(step as f64))) as f32;
    }
}
