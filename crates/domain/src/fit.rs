//! Feasibility checks: where a job could ever run, regardless of what else is running. Admission, the regions
//! and the planner all use these checks, so they cannot disagree.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::reason::Unfit;
use crate::topology::{Cluster, Engine, Region};
use crate::{
    Account, Bytes, Class, Cpus, DatasetName, Duration, GpuModels, Gpus, MountName, Purchase, RegionName,
    Resources, SecretName, Topology, is_default,
};

/// The size of a job: its number of nodes, and the GPUs, CPUs and memory that it takes on each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub nodes: u16,
    pub gpus: Gpus,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cpus: Cpus,
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: Bytes,
}

impl Shape {
    /// The resources that one rank takes.
    pub fn per_rank(self) -> Resources<i64> {
        Resources { gpus: self.gpus.milli(), cpus: self.cpus.milli(), memory: self.memory.0 }
            .map(|amount| amount as i64)
    }

    /// The resources that all ranks take together.
    pub fn total(self) -> Resources<i64> {
        self.per_rank() * i64::from(self.nodes)
    }

    pub fn total_gpus(self) -> Gpus {
        Gpus::from_milli(self.gpus.milli() * u64::from(self.nodes))
    }
}

/// A job's placement constraints. They contain no command or file, so they may be sent to any jurisdiction.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    pub shape: Shape,
    #[serde(rename = "gpu_model")]
    pub gpu_models: Option<GpuModels>,
    pub gpu_memory: Option<Bytes>,
    pub labels: BTreeMap<String, String>,
    /// The regions that may run the job. An empty list allows every region.
    pub regions: Vec<RegionName>,
    pub residency: Option<String>,
    pub datasets: Vec<DatasetName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: Vec<SecretName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_image: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mounts: Vec<MountName>,
    /// The path at which a job without a container wants each of its `mounts`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_places: Vec<String>,
    pub max_latency: Option<Duration>,
    pub stays_home: bool,
    pub may_use_spot: bool,
}

/// How close a job is to missing its deadline. Between two jobs that both have a deadline, only the more
/// urgent may preempt the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Urgency {
    #[serde(rename = "easy")]
    Low,
    /// A waiting job that the planner has advised to preempt, or a running job that one restart would bring to
    /// its last call.
    #[serde(rename = "tight")]
    High,
    /// A waiting job that cannot wait any longer, or a running job that one restart would make late.
    #[serde(rename = "due")]
    Critical,
}

impl Urgency {
    pub const ALL: [Self; 3] = [Self::Low, Self::High, Self::Critical];
}

/// A job's resource request and priority: all that a queue needs to know, in the job's own region or another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SchedulingRequest {
    pub account: Account,
    pub class: Class,
    /// The placement constraints. Their shape has the minimum number of nodes that the job can run on.
    pub needs: Needs,
    /// The most nodes that the job can use. It is above the minimum only for an elastic job.
    pub most_nodes: u16,
    /// The priority that orders the job in the queue, and protects it from preemption once it runs.
    pub priority: u16,
    /// The job may preempt jobs whose priority is below this value. The value is never above the job's own
    /// priority, so preemption cannot form a cycle.
    #[serde(rename = "force")]
    pub preempts_below: u16,
    /// How close the job is to missing its deadline, or `None` if it has no deadline.
    #[serde(rename = "haste")]
    pub urgency: Option<Urgency>,
    /// Whether only one region is able to run the job.
    #[serde(rename = "is_bound")]
    pub is_pinned: bool,
    /// The limit on the victims' total weight, above which the job has a cheaper alternative. With a limit, it
    /// also stops no job of critical urgency. `None` if the job has no alternative.
    #[serde(rename = "most_evicted")]
    pub max_victim_gpus: Option<Gpus>,
    /// The least slack that a victim with a deadline must have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub least_victim_slack: Option<Duration>,
    /// Whether the job cannot be preempted. Such a job may not borrow GPUs that are guaranteed to others.
    #[serde(rename = "is_firm")]
    pub is_non_preemptible: bool,
    /// Whether the job may get a backfill reservation, which keeps GPUs idle until it can start.
    pub may_reserve: bool,
    /// The expected run time.
    pub estimate: Duration,
    /// The longest that the next attempt can run, by the job's time limit.
    pub limit: Duration,
    /// The shortest run that is worth starting. The job is not placed on a node that will be cordoned sooner
    /// than this.
    pub least_run: Duration,
}

impl Needs {
    /// Checks that the job may run in `region`, and may be sent there from `home`.
    pub fn check_region(&self, topology: &Topology, home: &RegionName, region: &Region) -> Result<(), Unfit> {
        let is_home = region.name == *home;
        if self.stays_home && !is_home {
            return Err(Unfit::StaysHome);
        }
        if !self.regions.is_empty() && !self.regions.contains(&region.name) {
            return Err(Unfit::RegionNotAllowed);
        }
        self.check_jurisdiction(&region.jurisdictions, |residency| Unfit::OutsideResidency { residency })?;
        let is_unavailable = |name: &&DatasetName| {
            topology.dataset(name).and_then(|data| data.place_in(&region.name)).is_none()
        };
        if let Some(dataset) = self.datasets.iter().find(is_unavailable) {
            return Err(Unfit::NoDataset { dataset: dataset.clone() });
        }
        let is_absent =
            |name: &&SecretName| topology.secret(name).is_none_or(|secret| !secret.is_in(&region.name));
        if let Some(secret) = self.secrets.iter().find(is_absent) {
            return Err(Unfit::NoSecret { secret: secret.clone() });
        }
        if is_home {
            return Ok(());
        }
        if let Some(most) = self.max_latency {
            let latency = topology.link(home, &region.name).and_then(|link| link.latency);
            if latency.is_none_or(|latency| latency > most) {
                return Err(Unfit::TooFar { latency, most });
            }
        }
        self.check_jurisdiction(&topology.hub.jurisdictions, |residency| Unfit::NoLawfulPath { residency })
    }

    /// Whether at most one region passes `check_region`, so that the job cannot move.
    pub fn is_pinned(&self, topology: &Topology, home: &RegionName) -> bool {
        topology
            .regions
            .iter()
            .filter(|region| self.check_region(topology, home, region).is_ok())
            .nth(1)
            .is_none()
    }

    /// Checks that the job's residency, if it has one, is among the `offered` jurisdictions.
    pub fn check_jurisdiction(&self, offered: &[String], refusal: fn(String) -> Unfit) -> Result<(), Unfit> {
        match &self.residency {
            Some(residency) if !offered.iter().any(|name| name.eq_ignore_ascii_case(residency)) => {
                Err(refusal(residency.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Checks that `cluster` could run the job if the cluster were empty.
    pub fn check_cluster(&self, cluster: &Cluster) -> Result<(), Unfit> {
        let Shape { nodes, gpus, cpus, memory } = self.shape;
        if let Some(models) = self.gpu_models.as_ref().filter(|models| !models.includes(&cluster.gpu_model)) {
            let asked = models.names().collect::<Vec<_>>().join(" or ");
            return Err(Unfit::OtherGpuModel { asked, has: cluster.gpu_model.clone() });
        }
        self.check_devices(cluster)?;
        if self.has_image && cluster.engine() == Engine::None {
            return Err(Unfit::NoContainers);
        }
        self.check_mounts(cluster)?;
        let has_label = |name: &String, value: &String| {
            cluster.labels.get(name).is_some_and(|has| has.eq_ignore_ascii_case(value))
        };
        if let Some((name, value)) = self.labels.iter().find(|(name, value)| !has_label(name, value)) {
            return Err(Unfit::MissingLabel { label: format!("{name}={value}") });
        }
        if gpus.devices() > usize::from(cluster.gpus_per_node) {
            return Err(Unfit::TooFewGpus { asked: gpus, has: cluster.gpus_per_node });
        }
        if let Some(has) = cluster.cpus_per_node.filter(|has| *has < cpus) {
            return Err(Unfit::TooFewCpus { asked: cpus, has });
        }
        if let Some(has) = cluster.memory_per_node.filter(|has| *has < memory) {
            return Err(Unfit::TooLittleMemory { asked: memory, has });
        }
        if u32::from(nodes) > cluster.nodes {
            return Err(Unfit::TooFewNodes { asked: nodes, has: cluster.nodes });
        }
        if cluster.purchase == Purchase::Spot && !self.may_use_spot {
            return Err(Unfit::NotOnSpot);
        }
        Ok(())
    }

    fn check_mounts(&self, cluster: &Cluster) -> Result<(), Unfit> {
        if let Some(mount) = self.mounts.iter().find(|name| !cluster.mounts.contains_key(name)) {
            return Err(Unfit::NoMount {
                mount: mount.clone(),
                has: cluster.mounts.keys().take(8).cloned().collect(),
            });
        }
        // An agent in a pod cannot mount.
        let is_elsewhere =
            |(name, place): &(&MountName, &String)| cluster.mounts[*name].path != Path::new(place);
        match self.mounts.iter().zip(&self.mount_places).find(is_elsewhere).filter(|_| cluster.has_pods()) {
            Some((mount, _)) => Err(Unfit::FixedMount {
                mount: mount.clone(),
                path: cluster.mounts[mount].path.display().to_string(),
            }),
            None => Ok(()),
        }
    }

    fn check_devices(&self, cluster: &Cluster) -> Result<(), Unfit> {
        // A process can use only one MIG slice, and a job gets a slice only if it names a GPU model or an
        // amount of GPU memory.
        let takes_a_slice =
            self.shape.gpus == Gpus::whole(1) && (self.gpu_models.is_some() || self.gpu_memory.is_some());
        if cluster.mig && !takes_a_slice {
            return Err(Unfit::MigSlices { model: cluster.gpu_model.clone() });
        }
        let has = Bytes(cluster.gpu_memory.map_or(0, |memory| memory.0 * self.shape.gpus.share() / 1000));
        match self.gpu_memory {
            Some(asked) if asked > has => Err(Unfit::TooLittleGpuMemory { asked, has }),
            _ => Ok(()),
        }
    }

    /// The reasons why `region` can never run the job, each with the name of the region or cluster that it
    /// applies to. The list is empty if any cluster there can run the job.
    pub fn obstacles(&self, topology: &Topology, home: &RegionName, region: &Region) -> Vec<(String, Unfit)> {
        if let Err(unfit) = self.check_region(topology, home, region) {
            return vec![(region.name.to_string(), unfit)];
        }
        if region.clusters.is_empty() {
            return vec![(region.name.to_string(), Unfit::NoClusters)];
        }
        let refusal =
            |cluster: &Cluster| Some((cluster.name.to_string(), self.check_cluster(cluster).err()?));
        region.clusters.iter().map(refusal).collect::<Option<_>>().unwrap_or_default()
    }
}
