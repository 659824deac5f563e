//! The planner's picture of the fleet: room now in each cluster, and paid-for GPUs left in each
//! region and hour once running jobs and forecast arrivals have theirs.

use std::collections::BTreeMap;

use sunward_domain::demand::{HORIZON, Quantiles, shares_of_hours};
use sunward_domain::{
    ClusterName, Daily, DatasetName, Duration, Policy, Purchase, RegionName, Shape, Topology, Urgency,
    topology,
};
use sunward_protocol::agent::{JobFigures, Report};

/// The queues' unreported work is taken to be done over this many hours.
const BACKLOG_HOURS: f32 = 24.0;

/// A cluster: the index of its site, and its own index there.
pub(super) type Place = (usize, usize);

pub(super) struct Table<'a> {
    pub topology: &'a Topology,
    pub sites: Vec<Site<'a>>,
    /// What a GPU-hour costs when there is none to spare.
    pub worth: f64,
    pub hour: Duration,
    /// What a grid of unknown intensity counts as, so that it attracts nothing.
    pub dirtiest: Daily,
    /// The GPUs of each rank of the waiting jobs, and their work left: what could share a rented node.
    pub waiting: Vec<(f64, Duration)>,
    /// How many of the reported jobs name each dataset.
    readers: BTreeMap<DatasetName, u32>,
}

pub(super) struct Site<'a> {
    pub spec: &'a topology::Region,
    /// In step with `report.clusters`.
    pub clusters: Vec<&'a topology::Cluster>,
    pub report: &'a mut Report,
    pub paid_gpus: f32,
    /// For jobs that wait, in each hour.
    pub booked: [f32; HORIZON],
    topology: &'a Topology,
}

impl<'a> Table<'a> {
    pub fn new<'j>(
        topology: &'a Topology,
        policy: &Policy,
        reports: impl Iterator<Item = (&'a RegionName, &'a mut Report)>,
        jobs: impl Iterator<Item = &'j JobFigures>,
    ) -> Self {
        let sites: Vec<_> = reports
            .filter_map(|(name, report)| Some(Site::new(topology, topology.region(name)?, report)))
            .collect();
        let on_demand = sites.iter().flat_map(|site| site.clusters.iter().zip(&site.report.clusters));
        let on_demand = on_demand
            .filter(|(spec, _)| spec.purchase == Purchase::OnDemand)
            .map(|(_, market)| market.usd_per_gpu_hour.now());
        let worth = on_demand.reduce(f64::min).unwrap_or(policy.planner.gpu_hour_usd);
        let grids = sites.iter().filter_map(|site| Some(site.report.grams_per_kwh.as_ref()?.mean(0, 24.0)));
        let dirtiest = Daily::Flat(grids.fold(0.0, f64::max));
        let (mut waiting, mut readers) = (Vec::new(), BTreeMap::new());
        for job in jobs {
            waiting
                .extend(job.running_in.is_none().then_some((job.needs.shape.gpus.as_f64(), job.remaining)));
            job.needs.datasets.iter().for_each(|name| *readers.entry(name.clone()).or_default() += 1);
        }
        Self { topology, sites, worth, hour: policy.planner.hour, dirtiest, waiting, readers }
    }

    pub fn site_index(&self, region: &RegionName) -> Option<usize> {
        self.sites.iter().position(|site| site.spec.name == *region)
    }

    pub fn places(&self) -> impl Iterator<Item = (&Site<'a>, Place)> {
        let sites = self.sites.iter().enumerate();
        sites.flat_map(|(index, site)| (0..site.clusters.len()).map(move |cluster| (site, (index, cluster))))
    }

    /// One job's part of the egress of copying a dataset to `site`.
    pub fn share_of_fetch(&self, site: &Site, name: &DatasetName) -> f64 {
        let cost =
            self.topology.dataset(name).map(|data| data.source_for(&site.spec.name, self.topology).1.cost.0);
        cost.unwrap_or_default() / f64::from(self.readers.get(name).copied().unwrap_or(1))
    }

    /// Gives the job room in `place`, and frees the hours that it would have spent where it runs.
    pub fn debit(&mut self, (site, cluster): Place, holder: usize, job: &JobFigures) -> ClusterName {
        let (gpus, hours) = self.load_of(job);
        let from = &mut self.sites[holder];
        if from
            .clusters
            .iter()
            .any(|spec| Some(&spec.name) == job.running_in.as_ref() && !spec.purchase.is_rented())
        {
            add_load(&mut from.report.running, -gpus, hours);
        }
        let (holder, site) = (from.spec, &mut self.sites[site]);
        for (from, bytes) in job.copies(&holder.name, &site.spec.name) {
            *site.report.inbound.entry(from.clone()).or_default() += bytes;
        }
        match site.clusters[cluster].purchase.is_rented() {
            true if site.has_gaps(cluster, job.needs.shape) => {}
            true => site.report.clusters[cluster].nodes_leased += u32::from(job.needs.shape.nodes),
            false => add_load(&mut site.report.running, gpus, hours),
        }
        site.take_nodes(cluster, job.needs.shape);
        site.clusters[cluster].name.clone()
    }

    pub fn book(&mut self, site: usize, hour: usize, job: &JobFigures) {
        let (gpus, hours) = self.load_of(job);
        add_load(&mut self.sites[site].booked[hour.min(HORIZON)..], gpus, hours);
    }

    fn load_of(&self, job: &JobFigures) -> (f32, f32) {
        (job.needs.shape.total_gpus().as_f64() as f32, job.remaining.per(self.hour) as f32)
    }
}

fn add_load(load: &mut [f32], gpus: f32, hours: f32) {
    load.iter_mut().zip(shares_of_hours(hours)).for_each(|(load, share)| *load += gpus * share);
}

impl<'a> Site<'a> {
    fn new(topology: &'a Topology, spec: &'a topology::Region, report: &'a mut Report) -> Self {
        let find = |name: &ClusterName| spec.clusters.iter().find(|cluster| cluster.name == *name);
        report.clusters.retain(|cluster| find(&cluster.name).is_some());
        report.running.resize(HORIZON, 0.0);
        let clusters: Vec<_> = report.clusters.iter().filter_map(|cluster| find(&cluster.name)).collect();
        let paid = clusters.iter().zip(&report.clusters).filter(|(spec, _)| !spec.purchase.is_rented());
        let paid_gpus = paid.map(|(_, cluster)| cluster.gpus_ready as f32).sum();
        let mut booked = [0.0; HORIZON];
        add_load(&mut booked, report.backlog_gpu_hours / BACKLOG_HOURS, BACKLOG_HOURS);
        Self { spec, clusters, report, paid_gpus, booked, topology }
    }

    pub fn lacks<'n>(&self, datasets: &'n [DatasetName]) -> impl Iterator<Item = &'n DatasetName> {
        let has_replica = |name| {
            self.topology.dataset(name).is_some_and(|data| data.replicas.contains_key(&self.spec.name))
        };
        datasets.iter().filter(move |name| !has_replica(name) && !self.report.fetched.contains(name))
    }

    /// Whether a gang of this shape could start now, in whole nodes. At ease, it displaces nobody.
    pub fn has_room(&self, cluster: usize, shape: Shape, urgency: Urgency) -> bool {
        let nodes = &self.report.clusters[cluster].nodes_by_free_gpus[urgency as usize];
        nodes.iter().skip(shape.gpus.devices()).sum::<u32>() >= shape.nodes.into()
    }

    /// Whether it would fit beside other jobs, on nodes that are leased anyway.
    pub fn has_gaps(&self, cluster: usize, shape: Shape) -> bool {
        let nodes = &self.report.clusters[cluster].nodes_by_free_gpus[Urgency::Low as usize];
        nodes.iter().skip(shape.gpus.devices()).rev().skip(1).sum::<u32>() >= shape.nodes.into()
    }

    fn take_nodes(&mut self, cluster: usize, shape: Shape) {
        for nodes in &mut self.report.clusters[cluster].nodes_by_free_gpus {
            let (devices, mut ranks) = (shape.gpus.devices(), u32::from(shape.nodes));
            for free in devices..nodes.len() {
                let taken = nodes[free].min(ranks);
                nodes[free] -= taken;
                nodes[free - devices] += taken;
                ranks -= taken;
            }
        }
    }

    pub fn arrivals(&self, hour: usize) -> Quantiles {
        self.report.arrivals.get(hour).copied().unwrap_or_default()
    }

    pub fn headroom(&self, hour: usize) -> f32 {
        self.report.headroom.get(hour).copied().unwrap_or_default()
    }

    /// The paid-for GPUs that running jobs leave.
    pub fn spare(&self, hour: usize) -> f32 {
        self.paid_gpus - self.report.running[hour]
    }

    /// The first later hour, up to `last`, from which `gpus` are not spoken for until a run of `hours` ends.
    pub fn first_room(&self, gpus: f32, hours: f32, last: usize) -> Option<usize> {
        let left =
            |hour| self.spare(hour) - self.arrivals(hour).p50 - self.headroom(hour) - self.booked[hour];
        let (length, mut start) = (hours.ceil().clamp(1.0, HORIZON as f32) as usize, 1);
        while start <= last.min(HORIZON - 1) {
            match (start..HORIZON.min(start + length)).rfind(|hour| left(*hour) < gpus) {
                Some(full) => start = full + 1,
                None => return Some(start),
            }
        }
        None
    }

    /// How many paid-for GPUs the region is expected to lack in `hour`, with `extra` more in use.
    pub fn shortfall(&self, hour: usize, extra: f32) -> f32 {
        self.arrivals(hour).expect(|arrivals| (arrivals - self.spare(hour) + extra).max(0.0))
    }

    /// The GPU-hours that others are expected to go without because `gpus` are in use for `hours`,
    /// on top of `extra`.
    pub fn crowding(&self, gpus: f32, hours: f32, extra: f32) -> f32 {
        let added = |hour| self.shortfall(hour, extra + gpus) - self.shortfall(hour, extra);
        shares_of_hours(hours).enumerate().map(|(hour, share)| share * added(hour)).sum()
    }
}
