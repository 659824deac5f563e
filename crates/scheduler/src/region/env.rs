//! The region's configuration and the current time. Every other part only reads them.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use sunward_domain::demand::DemandClock;
use sunward_domain::{
    ClusterName, Duration, GpuModels, Job, Needs, Policy, RegionName, Resources, Timestamp, Topology,
    topology,
};

/// The position of a cluster among its region's clusters in the topology.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterId(usize);

/// One value for each of the region's clusters.
pub struct PerCluster<T>(Vec<T>);

impl<T> PerCluster<T> {
    pub fn new(env: &Env, make: impl FnMut(&topology::Cluster) -> T) -> Self {
        Self(env.spec().clusters.iter().map(make).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (ClusterId, &T)> {
        self.0.iter().enumerate().map(|(index, value)| (ClusterId(index), value))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut()
    }
}

impl<T> Index<ClusterId> for PerCluster<T> {
    type Output = T;

    fn index(&self, cluster: ClusterId) -> &T {
        &self.0[cluster.0]
    }
}

impl<T> IndexMut<ClusterId> for PerCluster<T> {
    fn index_mut(&mut self, cluster: ClusterId) -> &mut T {
        &mut self.0[cluster.0]
    }
}

pub struct Env {
    pub name: RegionName,
    pub topology: Arc<Topology>,
    pub policy: Arc<Policy>,
    /// The time of the input that is being handled.
    pub now: Timestamp,
    /// Converts time into the planner's hours. It follows the policy that the region started with.
    pub clock: DemandClock,
    /// The thousandths of a GPU that one unit of each resource counts as in fair share.
    pub gpu_equivalents: Resources<f64>,
    /// The region's position in `topology.regions`.
    index: usize,
}

impl Env {
    /// # Panics
    /// If `topology` has no region `name`.
    pub fn new(name: RegionName, topology: Arc<Topology>, policy: Arc<Policy>, now: Timestamp) -> Self {
        let index = topology.regions.iter().position(|region| region.name == name);
        let index = index.expect("the region is in its topology");
        let gpu_equivalents = Resources {
            gpus: 1.0,
            cpus: gpus_per_unit(&topology, |cluster| Some(cluster.cpus_per_node?.milli())),
            memory: gpus_per_unit(&topology, |cluster| Some(cluster.memory_per_node?.0)),
        };
        Self {
            name,
            topology,
            clock: DemandClock { hour: policy.planner.hour },
            policy,
            now,
            gpu_equivalents,
            index,
        }
    }

    /// This region's entry in the topology.
    pub fn spec(&self) -> &topology::Region {
        &self.topology.regions[self.index]
    }

    /// Whether `region` is another region of the fleet.
    pub fn is_peer(&self, region: &RegionName) -> bool {
        *region != self.name && self.topology.region(region).is_some()
    }

    pub fn cluster(&self, cluster: ClusterId) -> &topology::Cluster {
        &self.spec().clusters[cluster.0]
    }

    pub fn clusters(&self) -> impl Iterator<Item = ClusterId> + use<> {
        (0..self.spec().clusters.len()).map(ClusterId)
    }

    pub fn cluster_named(&self, name: &ClusterName) -> Option<ClusterId> {
        self.clusters().find(|cluster| self.cluster(*cluster).name == *name)
    }

    /// Whether the cluster's nodes are leased from a provider. Owned and reserved clusters are not rented:
    /// they cost the same whether they are used or not.
    pub fn is_rented(&self, cluster: ClusterId) -> bool {
        self.cluster(cluster).purchase.is_rented()
    }

    /// The clusters whose hardware could run a job with these needs.
    pub fn clusters_for(&self, needs: &Needs) -> impl Iterator<Item = ClusterId> {
        self.clusters().filter(|cluster| needs.check_cluster(self.cluster(*cluster)).is_ok())
    }

    /// The longest time that a new node takes to boot, among the clusters that could run the job.
    pub fn longest_boot(&self, needs: &Needs) -> Duration {
        self.clusters_for(needs).map(|cluster| self.cluster(cluster).boot()).max().unwrap_or_default()
    }

    /// The region's GPU models, in capitals, each with the fraction of the jobs that accept any model that it
    /// is expected to run. That is its share of the paid-for GPUs, or if there are none, of all GPUs.
    pub fn gpu_models(&self) -> BTreeMap<String, f32> {
        let clusters = &self.spec().clusters;
        let has_paid = self.spec().paid_gpus().milli() > 0;
        let gpus = |cluster: &topology::Cluster| {
            let counts = !(cluster.mig || (has_paid && cluster.purchase.is_rented()));
            if counts { cluster.nodes as f32 * f32::from(cluster.gpus_per_node) } else { 0.0 }
        };
        let all = clusters.iter().map(gpus).sum::<f32>().max(1.0);
        let mut shares = BTreeMap::new();
        for cluster in clusters {
            *shares.entry(cluster.gpu_model.to_ascii_uppercase()).or_default() += gpus(cluster) / all;
        }
        shares
    }

    /// Divides a job among the `models` that it accepts, by their shares in [`Self::gpu_models`], or equally if
    /// they have none. Returns each model in capitals, with its fraction. A job that accepts any stays whole.
    pub fn divide_among(&self, models: Option<&GpuModels>) -> Vec<(Option<String>, f32)> {
        let Some(models) = models else { return vec![(None, 1.0)] };
        let mut shares = self.gpu_models();
        shares.retain(|model, _| models.includes(model));
        if shares.is_empty() {
            shares = models.names().map(|model| (model.to_ascii_uppercase(), 0.0)).collect();
        }
        let (total, count) = (shares.values().sum::<f32>(), shares.len() as f32);
        let fraction = |share: f32| if total > 0.0 { share / total } else { 1.0 / count };
        shares.into_iter().map(|(model, share)| (Some(model), fraction(share))).collect()
    }

    /// The cluster of the job's live attempt, if that is one of this region's.
    pub fn cluster_running(&self, job: &Job) -> Option<ClusterId> {
        self.cluster_named(&job.progress.live()?.cluster)
    }

    /// Whether the job's class restarts it whenever it ends.
    pub fn is_service(&self, job: &Job) -> bool {
        self.policy.class(job.spec.class).restarts
    }
}

/// The thousandths of a GPU that come with one unit of a resource, averaged over the clusters that count
/// towards fair share and state their amount of that resource.
fn gpus_per_unit(topology: &Topology, per_node: fn(&topology::Cluster) -> Option<u64>) -> f64 {
    let mut gpus = 0.0;
    let mut units = 0.0;
    for (_, cluster) in topology.clusters().filter(|(_, cluster)| cluster.is_fair_shared()) {
        if let Some(amount) = per_node(cluster) {
            gpus += f64::from(cluster.gpus_per_node) * 1000.0 * f64::from(cluster.nodes);
            units += amount as f64 * f64::from(cluster.nodes);
        }
    }
    if units > 0.0 { gpus / units } else { 0.0 }
}
