//! Where a run's work was done, and when.

use std::collections::BTreeMap;

use sunward_domain::{Duration, Purchase, RegionName, Timestamp};

use crate::figures::Story;
use crate::{Ledger, Scenario};

/// About as many as a chart can show.
const MOST_STEPS: f64 = 240.0;

/// From the scenario's start to its end.
pub struct Timeline {
    pub start: Timestamp,
    pub step: Duration,
    pub regions: BTreeMap<RegionName, RegionUse>,
    /// By where from and where to.
    pub crossings: BTreeMap<(RegionName, RegionName), Crossings>,
}

/// The mean GPUs that jobs held in each step.
#[derive(Clone)]
pub struct RegionUse {
    /// Paid for, and held by jobs that were submitted there.
    pub own: Vec<f32>,
    /// Paid for, and held by jobs from elsewhere.
    pub guests: Vec<f32>,
    pub spot: Vec<f32>,
    pub on_demand: Vec<f32>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Crossings {
    /// Jobs that went before they had started.
    pub waiting: usize,
    pub by_checkpoint: usize,
}

impl Timeline {
    pub fn of(scenario: &Scenario, ledger: &Ledger) -> Self {
        let (start, span) = (scenario.start, scenario.end - scenario.start);
        let step = Duration::hours((span.as_hours() / MOST_STEPS).ceil().max(1.0) as i64);
        let zeros = || vec![0.0; span.per(step).ceil().max(1.0) as usize];
        let unused = RegionUse { own: zeros(), guests: zeros(), spot: zeros(), on_demand: zeros() };
        let regions = scenario.topology.regions.iter().map(|region| (region.name.clone(), unused.clone()));
        let mut timeline = Self { start, step, regions: regions.collect(), crossings: BTreeMap::new() };
        Story::all(scenario, ledger).iter().for_each(|story| timeline.add(scenario, story));
        timeline
    }

    fn add(&mut self, scenario: &Scenario, Story { job, attempts }: &Story) {
        let mut place = &job.region;
        for (index, attempt) in attempts.iter().enumerate() {
            let used = self.regions.get_mut(&attempt.region).expect("it ran in the scenario's fleet");
            let steps = match scenario.topology.cluster(&attempt.cluster).map(|(_, cluster)| cluster.purchase)
            {
                Some(Purchase::Spot) => &mut used.spot,
                Some(Purchase::OnDemand) => &mut used.on_demand,
                _ if attempt.region == job.region => &mut used.own,
                _ => &mut used.guests,
            };
            let [from, until] = [attempt.start, attempt.end].map(|time| (time - self.start).per(self.step));
            add_run(steps, job.gpus().as_f64(), from..until);
            if attempt.region != *place {
                let crossings = self.crossings.entry((place.clone(), attempt.region.clone())).or_default();
                *if index == 0 { &mut crossings.waiting } else { &mut crossings.by_checkpoint } += 1;
                place = &attempt.region;
            }
        }
    }
}

/// Adds to each step's mean what `gpus` come to when they are held over `span`, which is in steps.
pub fn add_run(steps: &mut [f32], gpus: f64, span: std::ops::Range<f64>) {
    for (step, mean) in steps.iter_mut().enumerate().take(span.end.ceil() as usize).skip(span.start as usize)
    {
        *mean += (gpus * (span.end.min(step as f64 + 1.0) - span.start.max(step as f64))) as f32;
    }
}
