//! Finds the sizes of a fleet's reserved clusters that cost the least in total, by replaying a scenario at each
//! size that it tries.

mod search;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use sunward_domain::demand::Forecast;
use sunward_domain::topology::{Cluster, Region};
use sunward_domain::{ClusterName, Policy, RegionName};

use crate::figures::{JobRun, rent};
use crate::{Figures, ForecastMode, Forecaster, Ledger, ReplayError, Scenario, replay};

/// The percentage points by which a size may miss more deadlines or waits than the fleet does now. Two runs of
/// one fleet differ by about this much.
const TOLERANCE_PCT: f64 = 0.1;

/// The outcome of replaying the scenario with one set of sizes.
#[derive(Debug, Clone)]
pub struct Trial {
    /// The nodes of each cluster whose size is searched, in the order in which the clusters were given.
    pub nodes: Vec<u32>,
    /// Each region's paid-for nodes and rent, and the egress of the jobs that were submitted there, in dollars.
    pub usd_by_region: BTreeMap<RegionName, f64>,
    pub figures: Figures,
}

impl Trial {
    pub fn usd(&self) -> f64 {
        self.usd_by_region.values().sum()
    }

    fn serves_as_well_as(&self, other: &Self) -> bool {
        let failures = |it: &Figures| [it.missed_pct, it.missed_work_pct, it.development_late_pct];
        failures(&self.figures)
            .into_iter()
            .zip(failures(&other.figures))
            .all(|(own, theirs)| own <= theirs + TOLERANCE_PCT)
    }
}

pub struct Sizing<'a> {
    pub scenario: &'a Scenario,
    pub policy: &'a Policy,
    /// The clusters whose sizes are searched, each with the size to start from.
    pub clusters: Vec<(ClusterName, u32)>,
    /// The most replays to make, apart from that of the fleet as it is.
    pub most_trials: usize,
}

impl Sizing<'_> {
    /// Returns the trial of the fleet as it is, and the cheapest trial that meets deadlines and waits as well.
    /// `on_trial` is called after each replay.
    pub fn search(
        &self,
        mut forecaster: Forecaster,
        on_trial: &(dyn Fn() + Sync),
    ) -> Result<[Trial; 2], ReplayError> {
        // Arrivals do not depend on the fleet, so the first replay's forecasts serve all the others.
        let recorded = Arc::new(Mutex::new(BTreeMap::<_, Forecast>::new()));
        let recorder = recorded.clone();
        let present = |(name, _): &(ClusterName, u32)| {
            self.scenario.topology.cluster(name).map_or(0, |(_, spec)| spec.nodes)
        };
        let now = self.trial(
            self.clusters.iter().map(present).collect(),
            Box::new(move |region, request| {
                let forecast = forecaster(region, request)?;
                let mut recorded = recorder.lock().expect("no replay has panicked");
                Some(
                    recorded.entry((region.clone(), request.step, request.first)).or_insert(forecast).clone(),
                )
            }),
        )?;
        on_trial();

        let evaluate = |nodes: &[u32]| {
            let recorded = recorded.clone();
            let forecaster: Forecaster = Box::new(move |region, request| {
                let recorded = recorded.lock().expect("no replay has panicked");
                recorded.get(&(region.clone(), request.step, request.first)).cloned()
            });
            // A size at which some job can never run is simply not a candidate.
            let trial =
                self.trial(nodes.to_vec(), forecaster).ok().filter(|trial| trial.serves_as_well_as(&now));
            on_trial();
            trial.map(|trial| (trial.usd(), trial))
        };
        let start: Vec<_> = self.clusters.iter().map(|(_, nodes)| *nodes).collect();
        let best = search::minimise(&start, self.most_trials, evaluate).filter(|best| best.usd() < now.usd());
        let best = best.unwrap_or_else(|| now.clone());
        Ok([now, best])
    }

    fn trial(&self, nodes: Vec<u32>, forecaster: Forecaster) -> Result<Trial, ReplayError> {
        let mut scenario = self.scenario.clone();
        for cluster in scenario.topology.regions.iter_mut().flat_map(|region| &mut region.clusters) {
            if let Some(index) = self.clusters.iter().position(|(name, _)| *name == cluster.name) {
                cluster.nodes = nodes[index];
            }
        }
        let ledger = replay(&scenario, self.policy, ForecastMode::Learned(forecaster), |_| {})?;
        let runs = JobRun::all(&scenario, &ledger);
        let cost = |region: &Region| {
            let clusters = region.clusters.iter().map(|cluster| cost_of(&scenario, &ledger, region, cluster));
            let egress =
                runs.iter().filter(|run| run.job.region == region.name).map(|run| run.egress(&scenario));
            (region.name.clone(), clusters.chain(egress).sum())
        };
        let usd_by_region = scenario.topology.regions.iter().map(cost).collect();
        Ok(Trial { nodes, usd_by_region, figures: Figures::of(&scenario, &ledger) })
    }
}

/// What a cluster cost in a replay, in dollars. Paid-for GPUs are also charged for the work that they did after
/// the scenario's end. Otherwise a fleet that is too small would gain by putting its work off until then.
fn cost_of(scenario: &Scenario, ledger: &Ledger, region: &Region, cluster: &Cluster) -> f64 {
    if cluster.purchase.is_rented() {
        return rent(scenario, region, cluster, &ledger.leases);
    }
    let gpus = f64::from(cluster.nodes) * f64::from(cluster.gpus_per_node);
    let late_gpu_hours = JobRun::all(scenario, ledger).into_iter().map(|run| {
        let own = run.attempts.iter().filter(|attempt| attempt.cluster == cluster.name);
        let hours =
            own.map(|attempt| (attempt.end - attempt.start.max(scenario.end)).at_least_zero().as_hours());
        hours.sum::<f64>() * run.job.gpus().as_f64()
    });
    let gpu_hours = gpus * (scenario.end - scenario.start).as_hours() + late_gpu_hours.sum::<f64>();
    gpu_hours * cluster.usd_per_gpu_hour.unwrap_or(0.0)
}
