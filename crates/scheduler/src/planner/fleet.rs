//! The planner's model of the whole fleet: its regions, and the figures that are derived from all reports
//! together.

use std::collections::BTreeMap;

use sunward_domain::{Daily, DatasetName, Duration, Policy, Purchase, RegionName, Topology};
use sunward_protocol::agent::Report;

use super::job::JobModel;
use super::region::{ClusterId, ClusterModel, RegionModel};

pub(super) struct FleetModel<'a> {
    pub topology: &'a Topology,
    pub policy: &'a Policy,
    regions: Vec<RegionModel<'a>>,
    reference_price: f64,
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
        regions: Vec<RegionModel<'a>>,
        jobs: &[JobModel],
    ) -> Self {
        let clusters = regions.iter().flat_map(RegionModel::clusters);
        let on_demand_prices =
            clusters.filter(|cluster| cluster.purchase() == Purchase::OnDemand).map(ClusterModel::price);
        let reference_price = on_demand_prices.reduce(f64::min).unwrap_or(policy.planner.gpu_hour_usd);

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
        Self {
            topology,
            policy,
            regions,
            reference_price,
            worst_carbon_intensity,
            waiting_jobs,
            dataset_readers,
        }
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

    pub fn cluster(&self, id: ClusterId) -> ClusterModel<'_> {
        self.regions[id.region].cluster(id.cluster)
    }

    /// All clusters, by region name and then in the order of the region's report. Among clusters of equal
    /// cost, the planner chooses the first.
    pub fn clusters(&self) -> impl Iterator<Item = ClusterModel<'_>> {
        self.regions.iter().flat_map(RegionModel::clusters)
    }

    /// The value of one GPU-hour, in dollars: the lowest on-demand price, or `planner.gpu_hour_usd` if there
    /// is none. It is what a GPU-hour costs when no GPU is spare, so wasted GPU time is charged at this
    /// price.
    pub fn reference_price(&self) -> f64 {
        self.reference_price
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

    /// Moves the job's load from wherever it runs to `cluster`.
    pub fn place(&mut self, job: &JobModel, cluster: ClusterId) {
        let holder = self.regions[job.holder].name();
        self.regions[job.holder].remove_job(job);
        self.regions[cluster.region].add_job(job, cluster.cluster, holder);
    }

    pub fn into_reports(self) -> BTreeMap<RegionName, Report> {
        self.regions.into_iter().map(|region| (region.name().clone(), region.into_report())).collect()
    }
}
