//! The planner's model of one region: the free capacity of each cluster now, and the owned or reserved GPUs
//! that are left in each coming hour.
//!
//! An `hour` is a number of forecast hours from now, and is less than [`HORIZON`].

use std::collections::BTreeMap;

use sunward_domain::demand::{HORIZON, Quantiles};
use sunward_domain::{ClusterName, DatasetName, Purchase, RegionName, Shape, Topology, Urgency, topology};
use sunward_protocol::agent::{ClusterReport, Report};

use super::job::JobModel;
use super::pool::{Pool, add_load};

/// The number of hours over which a region's backlog is spread. The backlog is the work of the waiting jobs
/// that the report does not list.
const BACKLOG_HOURS: f32 = 24.0;

pub(super) struct RegionModel<'a> {
    topology: &'a Topology,
    spec: &'a topology::Region,
    /// The region's position in the fleet model.
    index: usize,
    /// The region's report, without its jobs and minus the capacity that has been given out.
    report: Report,
    /// The topology's entry for each of `report.clusters`, in the same order.
    cluster_specs: Vec<&'a topology::Cluster>,
    /// One pool for each GPU model.
    pub pools: Vec<Pool>,
    /// The index in `pools` of each cluster's GPU model.
    cluster_pools: Vec<usize>,
    /// The owned or reserved GPUs that are set aside for waiting jobs, in each hour.
    booked: [f32; HORIZON],
}

/// The position of a cluster in the fleet model.
#[derive(Debug, Clone, Copy)]
pub(super) struct ClusterId {
    pub region: usize,
    /// The cluster's index within its region.
    pub cluster: usize,
}

/// A read-only view of one cluster of a [`RegionModel`].
#[derive(Clone, Copy)]
pub(super) struct ClusterModel<'a> {
    pub id: ClusterId,
    pub region: &'a RegionModel<'a>,
    pub spec: &'a topology::Cluster,
    pub report: &'a ClusterReport,
    /// The region's paid-for GPUs of the cluster's model.
    pub pool: &'a Pool,
}

impl<'a> RegionModel<'a> {
    pub fn new(topology: &'a Topology, spec: &'a topology::Region, index: usize, report: &Report) -> Self {
        let spec_of = |name: &ClusterName| spec.clusters.iter().find(|cluster| cluster.name == *name);
        let mut report = without_jobs(report);
        report.clusters.retain(|cluster| spec_of(&cluster.name).is_some());
        report.running.resize(HORIZON, 0.0);
        let cluster_specs: Vec<_> =
            report.clusters.iter().filter_map(|cluster| spec_of(&cluster.name)).collect();
        let model_of = |cluster: &&topology::Cluster| cluster.gpu_model.to_ascii_uppercase();
        let mut paid_gpus = BTreeMap::new();
        for (spec, cluster) in cluster_specs.iter().zip(&report.clusters) {
            let gpus = if spec.purchase.is_rented() { 0.0 } else { cluster.gpus_ready as f32 };
            *paid_gpus.entry(model_of(spec)).or_insert(0.0) += gpus;
        }
        let cluster_pools =
            cluster_specs.iter().map(|spec| paid_gpus.range(..model_of(spec)).count()).collect();
        let pool = |(model, gpus): (String, f32)| {
            let load = report.loads.remove(&model).unwrap_or_default();
            Pool::new(model, gpus, load)
        };
        let pools = paid_gpus.into_iter().map(pool).collect();
        let mut booked = [0.0; HORIZON];
        add_load(&mut booked, report.backlog_gpu_hours / BACKLOG_HOURS, BACKLOG_HOURS);
        Self { topology, spec, index, report, cluster_specs, pools, cluster_pools, booked }
    }

    pub fn spec(&self) -> &'a topology::Region {
        self.spec
    }

    pub fn name(&self) -> &'a RegionName {
        &self.spec.name
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn into_report(self) -> Report {
        Report { loads: self.pools.into_iter().map(|pool| (pool.model, pool.load)).collect(), ..self.report }
    }

    pub fn cluster(&self, index: usize) -> ClusterModel<'_> {
        ClusterModel {
            id: ClusterId { region: self.index, cluster: index },
            region: self,
            spec: self.cluster_specs[index],
            report: &self.report.clusters[index],
            pool: &self.pools[self.cluster_pools[index]],
        }
    }

    pub fn clusters(&self) -> impl Iterator<Item = ClusterModel<'_>> {
        (0..self.cluster_specs.len()).map(|index| self.cluster(index))
    }

    /// The job's datasets of which the region has neither a replica nor a fetched copy.
    pub fn missing_datasets<'j>(&self, job: &JobModel<'j>) -> impl Iterator<Item = &'j DatasetName> {
        let has_replica = |name| {
            self.topology.dataset(name).is_some_and(|dataset| dataset.replicas.contains_key(self.name()))
        };
        let datasets = job.figures.needs.datasets.iter();
        datasets.filter(move |name| !has_replica(name) && !self.report.fetched.contains(name))
    }

    pub fn has_datasets_of(&self, job: &JobModel) -> bool {
        self.missing_datasets(job).next().is_none()
    }

    pub fn paid_gpus(&self) -> f32 {
        self.pools.iter().map(|pool| pool.paid_gpus).sum()
    }

    /// The owned or reserved GPUs that are set aside for waiting jobs in `hour`.
    pub fn booked_gpus(&self, hour: usize) -> f32 {
        self.booked[hour]
    }

    /// The GPUs that jobs not yet submitted are forecast to use in `hour`. Zero without a forecast.
    pub fn forecast_gpus(&self, hour: usize) -> Quantiles {
        self.report.arrivals.get(hour).copied().unwrap_or_default()
    }

    /// The extra GPUs that stay-home jobs (`Part::Urgent`) would use in `hour` if their demand reached its
    /// 90th percentile.
    pub fn headroom(&self, hour: usize) -> f32 {
        self.report.headroom.get(hour).copied().unwrap_or_default()
    }

    /// The first hour in `1..=last_hour` from which enough owned or reserved GPUs are unclaimed for the job's
    /// whole run, or `None` if there is no such hour. Running jobs, the median forecast, headroom and earlier
    /// bookings all count as claims.
    pub fn first_free_hour(&self, job: &JobModel, last_hour: usize) -> Option<usize> {
        let paid_gpus = self.paid_gpus();
        let unclaimed = |hour: usize| {
            paid_gpus
                - self.report.running[hour]
                - self.forecast_gpus(hour).p50
                - self.headroom(hour)
                - self.booked[hour]
        };
        let gpus = job.gpus();
        let length = (job.hours as f32).ceil().clamp(1.0, HORIZON as f32) as usize;
        let mut start = 1;
        while start <= last_hour.min(HORIZON - 1) {
            match (start..HORIZON.min(start + length)).rfind(|hour| unclaimed(*hour) < gpus) {
                Some(full_hour) => start = full_hour + 1,
                None => return Some(start),
            }
        }
        None
    }

    /// Debits the capacity that the job needs to start now in `cluster`, and counts its files as being copied
    /// here. `victims` are the indices of the cluster's reported victims that the job preempts.
    pub fn add_job(&mut self, job: &JobModel, cluster: usize, victims: &[usize], holder: &RegionName) {
        let mut indices = 0..;
        self.report.clusters[cluster]
            .victims
            .retain(|_| indices.next().is_some_and(|index| !victims.contains(&index)));
        for (source, bytes) in job.figures.copies(holder, self.name()) {
            *self.report.inbound.entry(source.clone()).or_default() += bytes;
        }
        let shape = job.shape();
        if !self.cluster(cluster).is_rented() {
            add_load(&mut self.report.running, job.gpus(), job.hours as f32);
            if job.is_running() || holder != self.name() {
                self.pools[self.cluster_pools[cluster]].add_job(
                    job.gpus(),
                    job.hours as f32,
                    job.slack_hours,
                );
            }
        } else if !self.cluster(cluster).fits_on_partly_used_nodes(shape) {
            self.report.clusters[cluster].nodes_leased += u32::from(shape.nodes);
        }
        for histogram in &mut self.report.clusters[cluster].nodes_by_free_gpus {
            take_fullest_nodes(histogram, shape);
        }
    }

    /// Credits the hours that a departing job would have spent on the region's owned or reserved GPUs, if it
    /// runs on any.
    pub fn remove_job(&mut self, job: &JobModel) {
        let left = self.clusters().position(|cluster| cluster.runs(job) && !cluster.is_rented());
        if let Some(cluster) = left {
            add_load(&mut self.report.running, -job.gpus(), job.hours as f32);
            self.pools[self.cluster_pools[cluster]].add_job(-job.gpus(), job.hours as f32, job.slack_hours);
        }
    }

    /// Sets aside owned or reserved GPUs for a waiting job that will start in `start_hour`, which may be
    /// beyond the horizon.
    pub fn book(&mut self, job: &JobModel, start_hour: usize) {
        add_load(&mut self.booked[start_hour.min(HORIZON)..], job.gpus(), job.hours as f32);
    }

    /// Counts the job's missing datasets as being fetched, and returns them.
    pub fn begin_fetching(&mut self, job: &JobModel) -> Vec<DatasetName> {
        let missing: Vec<_> = self.missing_datasets(job).cloned().collect();
        self.report.fetching.extend_from_slice(&missing);
        missing
    }
}

impl ClusterModel<'_> {
    pub fn purchase(self) -> Purchase {
        self.spec.purchase
    }

    pub fn is_rented(self) -> bool {
        self.spec.purchase.is_rented()
    }

    /// The current price, in dollars per GPU-hour.
    pub fn price(self) -> f64 {
        self.report.usd_per_gpu_hour.now()
    }

    pub fn runs(self, job: &JobModel) -> bool {
        job.figures.running_in.as_ref() == Some(&self.spec.name)
    }

    pub fn is_in_holder_of(self, job: &JobModel) -> bool {
        self.id.region == job.holder
    }

    /// The number of nodes on which one rank could start now, counting the GPUs that a job of this urgency may
    /// preempt. `Urgency::Low` counts only free GPUs.
    pub fn nodes_for(self, shape: Shape, urgency: Urgency) -> u32 {
        self.report.nodes_by_free_gpus[urgency as usize].iter().skip(shape.gpus.devices()).sum()
    }

    pub fn has_capacity(self, shape: Shape, urgency: Urgency) -> bool {
        self.nodes_for(shape, urgency) >= shape.nodes.into()
    }

    /// Whether a gang of this shape fits beside other jobs, so that no further node has to be rented for it.
    pub fn fits_on_partly_used_nodes(self, shape: Shape) -> bool {
        let histogram = &self.report.nodes_by_free_gpus[Urgency::Low as usize];
        // The last entry counts the empty nodes.
        let Some((_, partly_used)) = histogram.split_last() else { return false };
        partly_used.iter().skip(shape.gpus.devices()).sum::<u32>() >= shape.nodes.into()
    }
}

/// Copies a report except for its jobs, which are most of its size.
fn without_jobs(report: &Report) -> Report {
    Report {
        made_at: report.made_at,
        clusters: report.clusters.clone(),
        arrivals: report.arrivals.clone(),
        headroom: report.headroom.clone(),
        running: report.running.clone(),
        jobs: Vec::new(),
        backlog_gpu_hours: report.backlog_gpu_hours,
        fetched: report.fetched.clone(),
        fetching: report.fetching.clone(),
        inbound: report.inbound.clone(),
        grams_per_kwh: report.grams_per_kwh.clone(),
        loads: report.loads.clone(),
    }
}

/// Puts a gang's ranks on the fullest nodes that fit them. `histogram[n]` is the number of nodes with `n`
/// free GPUs.
fn take_fullest_nodes(histogram: &mut [u32], shape: Shape) {
    let devices = shape.gpus.devices();
    let mut ranks_left = u32::from(shape.nodes);
    for free in devices..histogram.len() {
        let taken = histogram[free].min(ranks_left);
        histogram[free] -= taken;
        histogram[free - devices] += taken;
        ranks_left -= taken;
    }
}
