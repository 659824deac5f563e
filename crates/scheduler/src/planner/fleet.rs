//! The planner's model of the whole fleet: its regions, and the figures that are derived from all reports
//! together.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Daily, DatasetName, Duration, Policy, Purchase, RegionName, Topology};
use sunward_protocol::agent::Report;

use super::job::JobModel;
use super::region::{ClusterId, ClusterModel, RegionModel};
use super::worth::{Balance, Prices};
use crate::tuning;

pub(super) struct FleetModel<'a> {
    pub topology: &'a Topology,
    pub policy: &'a Policy,
    regions: Vec<RegionModel<'a>>,
    /// The daily mean carbon intensity of the most polluting grid that was reported, in grams per kWh.
    worst_carbon_intensity: Daily,
    waiting_jobs: Vec<WaitingJob>,
    /// The number of reported jobs that read each dataset.
    dataset_readers: BTreeMap<DatasetName, u32>,
}

/// The size of a waiting job, which shows how much of a newly rented node the job could fill.
pub(super) struct WaitingJob {
    pub gpus_per_rank: f64,
    pub remaining: Duration,
}

impl<'a> FleetModel<'a> {
    pub fn new(
        topology: &'a Topology,
        policy: &'a Policy,
        mut regions: Vec<RegionModel<'a>>,
        jobs: &[JobModel],
    ) -> Self {
        let models: BTreeSet<_> =
            regions.iter().flat_map(|region| &region.pools).map(|pool| pool.model.clone()).collect();
        for model in models {
            let prices = prices_of(&model, &regions, policy);
            let pools = regions.iter_mut().flat_map(|region| &mut region.pools);
            pools.filter(|pool| pool.model == model).for_each(|pool| pool.prices = prices);
        }

        let grids = regions.iter().filter_map(|region| region.report().grams_per_kwh.as_ref());
        let worst_carbon_intensity = Daily::Flat(grids.map(|grid| grid.mean(0, 24.0)).fold(0.0, f64::max));

        let waiting_jobs = jobs
            .iter()
            .filter(|job| !job.is_running())
            .map(|job| WaitingJob {
                gpus_per_rank: job.shape().gpus.as_f64(),
                remaining: job.figures.remaining,
            })
            .collect();

        let mut dataset_readers = BTreeMap::new();
        for dataset in jobs.iter().flat_map(|job| &job.figures.needs.datasets) {
            *dataset_readers.entry(dataset.clone()).or_default() += 1;
        }
        Self { topology, policy, regions, worst_carbon_intensity, waiting_jobs, dataset_readers }
    }

    pub fn regions(&self) -> &[RegionModel<'a>] {
        &self.regions
    }

    pub fn region_mut(&mut self, index: usize) -> &mut RegionModel<'a> {
        &mut self.regions[index]
    }

    pub fn holder_of(&self, job: &JobModel) -> &RegionModel<'a> {
        &self.regions[job.holder]
    }

    /// The cluster in which the job runs, or `None` if it waits.
    pub fn cluster_of(&self, job: &JobModel) -> Option<ClusterModel<'_>> {
        job.figures.running_in.as_ref()?;
        self.holder_of(job).clusters().find(|cluster| cluster.runs(job))
    }

    pub fn cluster(&self, id: ClusterId) -> ClusterModel<'_> {
        self.regions[id.region].cluster(id.cluster)
    }

    /// All clusters, by region name and then in the order of the region's report. Among clusters of equal
    /// cost, the planner chooses the first.
    pub fn clusters(&self) -> impl Iterator<Item = ClusterModel<'_>> {
        self.regions.iter().flat_map(RegionModel::clusters)
    }

    /// The carbon intensity of a region's grid, in grams per kWh. A region that reports none counts as the
    /// worst in the fleet, so that missing data attracts no jobs.
    pub fn carbon_intensity<'r>(&'r self, region: &'r RegionModel) -> &'r Daily {
        region.report().grams_per_kwh.as_ref().unwrap_or(&self.worst_carbon_intensity)
    }

    /// The jobs that were reported as waiting, including those that this plan has placed.
    pub fn waiting_jobs(&self) -> &[WaitingJob] {
        &self.waiting_jobs
    }

    /// The number of reported jobs that read a dataset, and at least 1.
    pub fn readers_of(&self, dataset: &DatasetName) -> u32 {
        self.dataset_readers.get(dataset).copied().unwrap_or(1)
    }

    /// Moves the job's load from wherever it runs to `cluster`, where it preempts these of the reported victims.
    pub fn place(&mut self, job: &JobModel, cluster: ClusterId, victims: &[usize]) {
        let holder = self.regions[job.holder].name();
        self.regions[job.holder].remove_job(job);
        self.regions[cluster.region].add_job(job, cluster.cluster, victims, holder);
    }

    pub fn into_reports(self) -> BTreeMap<RegionName, Report> {
        self.regions.into_iter().map(|region| (region.name().clone(), region.into_report())).collect()
    }
}

/// The prices of a GPU model. Its reference price is its lowest on-demand price at full tariff, or
/// `planner.gpu_hour_usd` if it has none. Nodes that cost nothing, such as those of a site's own Slurm, do not count.
fn prices_of(model: &str, regions: &[RegionModel], policy: &Policy) -> Prices {
    let clusters = |purchase| {
        let all = regions.iter().flat_map(RegionModel::clusters);
        all.filter(move |cluster| {
            cluster.purchase() == purchase && cluster.pool.model == model && cluster.spec.nodes > 0
        })
    };
    let on_demand = clusters(Purchase::OnDemand);
    let prices = on_demand.map(|cluster| cluster.report.usd_per_gpu_hour.highest()).filter(|usd| *usd > 0.0);
    let reference = prices.reduce(f64::min).unwrap_or(policy.planner.gpu_hour_usd);
    if !policy.planner.looks_ahead {
        return Prices { reference, worth: reference * tuning::BLIND_WORTH, marginal: 0.0 };
    }
    let mut balance = Balance::new();
    for pool in regions.iter().flat_map(|region| &region.pools).filter(|pool| pool.model == model) {
        balance.add_region(pool.paid_gpus, &pool.load);
    }
    for cluster in clusters(Purchase::Spot) {
        let gpus = f64::from(cluster.report.nodes_expected) * f64::from(cluster.spec.gpus_per_node);
        balance.add_spot(gpus * tuning::SPOT_YIELD, cluster.price());
    }
    let marginal = balance.worth(reference);
    let can_rent = clusters(Purchase::OnDemand).chain(clusters(Purchase::Spot)).next().is_some();
    Prices {
        reference,
        worth: if can_rent { marginal } else { reference * tuning::WORTH_WITHOUT_RENT },
        marginal,
    }
}
