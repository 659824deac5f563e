//! The planner's picture of the fleet: room now in each cluster, and paid-for GPUs left in each
//! region and hour once running jobs and forecast arrivals have theirs.

use sunward_domain::demand::HORIZON;
use sunward_domain::wire::{JobFigures, Report};
use sunward_domain::{ClusterName, Duration, Haste, Policy, Purchase, RegionName, Shape, Topology, topology};

/// A cluster: the index of its site, and its own index there.
pub(super) type Place = (usize, usize);

pub(super) struct Table<'a> {
    pub sites: Vec<Site<'a>>,
    /// What a GPU-hour costs when there is none to spare.
    pub worth: f64,
    pub hour: Duration,
    /// The GPUs of each rank of the waiting jobs, and their work left: what could share a rented node.
    pub waiting: Vec<(f64, Duration)>,
}

pub(super) struct Site<'a> {
    pub spec: &'a topology::Region,
    /// In step with `report.clusters`.
    pub clusters: Vec<&'a topology::Cluster>,
    pub report: &'a mut Report,
    paid_gpus: f32,
}

impl<'a> Table<'a> {
    pub fn new(
        topology: &'a Topology,
        policy: &Policy,
        reports: impl Iterator<Item = (&'a RegionName, &'a mut Report)>,
        waiting: Vec<(f64, Duration)>,
    ) -> Self {
        let sites: Vec<_> =
            reports.filter_map(|(name, report)| Some(Site::new(topology.region(name)?, report))).collect();
        let on_demand = sites.iter().flat_map(|site| site.clusters.iter().zip(&site.report.clusters));
        let on_demand = on_demand
            .filter(|(spec, _)| spec.purchase == Purchase::OnDemand)
            .map(|(_, now)| now.usd_per_gpu_hour);
        let worth = on_demand.reduce(f64::min).unwrap_or(policy.planner.gpu_hour_usd);
        Self { sites, worth, hour: policy.planner.hour, waiting }
    }

    pub fn site(&self, region: &RegionName) -> Option<&Site<'a>> {
        self.sites.iter().find(|site| site.spec.name == *region)
    }

    /// Gives the job room in `place`, and frees the hours that it would have spent where it runs.
    pub fn debit(&mut self, (site, cluster): Place, holder: &RegionName, job: &JobFigures) -> ClusterName {
        let (gpus, hours) =
            (job.needs.shape.total_gpus().as_f64() as f32, job.remaining.per(self.hour) as f32);
        if let Some(from) = self.sites.iter_mut().find(|site| site.spec.name == *holder)
            && from
                .clusters
                .iter()
                .any(|spec| Some(&spec.name) == job.running_in.as_ref() && !spec.purchase.is_rented())
        {
            from.add_load(-gpus, hours);
        }
        let site = &mut self.sites[site];
        site.take_nodes(cluster, job.needs.shape);
        if !site.clusters[cluster].purchase.is_rented() {
            site.add_load(gpus, hours);
        }
        site.clusters[cluster].name.clone()
    }
}

impl<'a> Site<'a> {
    fn new(spec: &'a topology::Region, report: &'a mut Report) -> Self {
        let find = |name: &ClusterName| spec.clusters.iter().find(|cluster| cluster.name == *name);
        report.clusters.retain(|cluster| find(&cluster.name).is_some());
        report.running.resize(HORIZON, 0.0);
        let clusters: Vec<_> = report.clusters.iter().filter_map(|cluster| find(&cluster.name)).collect();
        let paid = clusters.iter().zip(&report.clusters).filter(|(spec, _)| !spec.purchase.is_rented());
        let paid_gpus = paid.map(|(_, cluster)| cluster.gpus_ready as f32).sum();
        Self { spec, clusters, report, paid_gpus }
    }

    /// Whether a gang of this shape could start now, in whole nodes. At ease, it displaces nobody.
    pub fn has_room(&self, cluster: usize, shape: Shape, haste: Haste) -> bool {
        let nodes = &self.report.clusters[cluster].nodes_by_free_gpus[haste as usize];
        nodes.iter().skip(shape.gpus.devices()).sum::<u32>() >= shape.nodes.into()
    }

    /// Whether it would fit beside other jobs, on nodes that are leased anyway.
    pub fn has_gaps(&self, cluster: usize, shape: Shape) -> bool {
        let nodes = &self.report.clusters[cluster].nodes_by_free_gpus[Haste::Easy as usize];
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

    fn add_load(&mut self, gpus: f32, hours: f32) {
        for (load, share) in self.report.running.iter_mut().zip(shares_of_hours(hours)) {
            *load += gpus * share;
        }
    }

    /// How many paid-for GPUs the region is expected to lack in `hour`, with `extra` more in use.
    pub fn shortfall(&self, hour: usize, extra: f32) -> f32 {
        let spare = self.paid_gpus - self.report.running[hour] - extra;
        self.report
            .arrivals
            .get(hour)
            .copied()
            .unwrap_or_default()
            .expect(|arrivals| (arrivals - spare).max(0.0))
    }

    /// The GPU-hours that others are expected to go without because `gpus` are in use for `hours`,
    /// on top of `extra`.
    pub fn crowding(&self, gpus: f32, hours: f32, extra: f32) -> f32 {
        let added = |hour| self.shortfall(hour, extra + gpus) - self.shortfall(hour, extra);
        shares_of_hours(hours).enumerate().map(|(hour, share)| share * added(hour)).sum()
    }
}

/// How much of each coming hour a run of `hours` fills.
fn shares_of_hours(hours: f32) -> impl Iterator<Item = f32> {
    (0..HORIZON).map(move |hour| (hours - hour as f32).min(1.0)).take_while(|share| *share > 0.0)
}
