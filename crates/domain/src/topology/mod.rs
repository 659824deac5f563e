//! The topology: a fleet's regions, their clusters, and the links between them.

mod dataset;
mod hosting;
mod link;
mod network;
mod provider;
mod second_copy;
mod xids;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::path::PathBuf;

use chrono::Timelike;
use chrono_tz::Tz;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::policy::Weekday;
use crate::validation::{Document, Invalid, Version, ensure, nearest};
use crate::{
    Bytes, ClusterName, Command, Cpus, DatasetName, Duration, Gpus, MountName, NodeName, RegionName,
    SecretName, Timestamp,
};

pub use self::dataset::Dataset;
pub use self::hosting::{Accounts, Cloud, Engine, Mount, Secret};
pub use self::link::{Link, Transfer};
pub use self::network::{Hub, OwnNats};
pub use self::provider::{Kubernetes, Provider, Scripts};
pub use self::xids::Xids;

keywords!(
    /// How a cluster's nodes are paid for.
    Purchase, "a kind of purchase", {
        Owned => "owned",
        Reserved => "reserved",
        Spot => "spot",
        OnDemand => "on-demand" | "ondemand",
    }
);

impl Purchase {
    /// Whether nodes are leased one at a time, as they are needed. Owned and reserved nodes cost the same
    /// whether they are busy or idle.
    pub fn is_rented(self) -> bool {
        matches!(self, Self::Spot | Self::OnDemand)
    }
}

/// A fleet's hardware: its regions, their clusters, and the links between them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Topology {
    #[serde(default)]
    pub version: Version,
    #[serde(default)]
    pub hub: Hub,
    pub nats: Option<OwnNats>,
    #[serde(rename = "region")]
    pub regions: Vec<Region>,
    #[serde(default, rename = "link")]
    pub links: Vec<Link>,
    #[serde(default, rename = "dataset")]
    pub datasets: Vec<Dataset>,
    #[serde(default, rename = "secret")]
    pub secrets: Vec<Secret>,
}

/// One site, with its own queue, state database, store and NATS server.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Region {
    pub name: RegionName,
    /// The region's IANA time zone, such as Asia/Tokyo.
    #[schemars(with = "String")]
    #[serde(deserialize_with = "crate::zone::deserialize")]
    pub timezone: Tz,
    /// The region's ISO 3166 country code, such as JP.
    pub country: Option<String>,
    /// The days of the weekend, if they differ from the country's usual ones.
    pub weekend: Option<Vec<Weekday>>,
    /// The jurisdictions that the region is in, such as eu. A job with a `residency` runs only in a region
    /// that lists it.
    #[serde(default)]
    pub jurisdictions: Vec<String>,
    /// A CSV file with the hourly carbon intensity of the region's power grid. The path is relative to this
    /// file.
    pub carbon: Option<PathBuf>,
    /// The host name or IP address at which nodes and users reach the region's NATS server. Default:
    /// loopback.
    pub host: Option<String>,
    /// The host name or IP address of a second machine, which takes over if the first fails. It needs a
    /// `store` that both reach. Default: none.
    pub standby: Option<String>,
    /// Where the region stores jobs' files: s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or
    /// /FOLDER. Default: a folder beside the region's state database.
    pub store: Option<String>,
    /// The Unix accounts that jobs run as. By default, each user's jobs run under a user id of their own that
    /// belongs to no account on the node.
    #[serde(default)]
    pub accounts: Accounts,
    #[serde(default, rename = "cluster")]
    pub clusters: Vec<Cluster>,
}

/// A group of identical nodes within a region.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// The cluster's name, which must be unique in the fleet.
    pub name: ClusterName,
    pub purchase: Purchase,
    pub gpu_model: String,
    pub gpus_per_node: u16,
    /// The number of CPUs of each node. If it is absent, CPUs do not limit placement.
    pub cpus_per_node: Option<Cpus>,
    /// The memory of each node. If it is absent, memory does not limit placement.
    pub memory_per_node: Option<Bytes>,
    /// The memory of each GPU. If it is absent, no job that asks for GPU memory runs here.
    pub gpu_memory: Option<Bytes>,
    /// If true, each device is a MIG slice. A job gets a slice only if it asks for this GPU model or for an
    /// amount of GPU memory.
    #[serde(default)]
    pub mig: bool,
    /// Labels that jobs can require with their own `labels`.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The number of emulated nodes in each rack. A real node is given its rack when it starts.
    pub nodes_per_rack: Option<NonZeroU32>,
    /// The number of nodes. For a rented cluster, the most that may be leased at the same time.
    pub nodes: u32,
    /// The price of one GPU-hour, in US dollars. A rented cluster must have one.
    pub usd_per_gpu_hour: Option<f64>,
    /// How long a leased node takes to become usable. Default: 3m.
    pub boot: Option<Duration>,
    /// The hours of the day in which a rented cluster has a discount.
    pub off_peak: Option<OffPeak>,
    /// The power that one GPU draws, in watts, including its share of the node and the cooling. Default:
    /// 1000.
    pub watts_per_gpu: Option<f64>,
    /// The names of the nodes of an owned or reserved cluster. Default: CLUSTER-0, CLUSTER-1 and so on.
    pub node_names: Option<Vec<NodeName>>,
    /// What creates and deletes the nodes of a rented cluster. Default: local.
    pub provider: Option<Provider>,
    /// The cloud whose metadata service the nodes poll for spot reclaim notices. Default: none.
    pub spot_notices: Option<Cloud>,
    /// The container engine that the nodes use. Default: auto, or none on Kubernetes.
    pub containers: Option<Engine>,
    /// The folders on the nodes that jobs may mount. No other folder can be mounted.
    #[serde(default)]
    pub mounts: BTreeMap<MountName, Mount>,
    /// Environment variables for every job that runs here, such as NCCL's settings. A job's own `env` overrides
    /// them.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// A command that each node runs as its agent's user. While it fails, the node takes no new jobs.
    pub health_check: Option<Command>,
    /// The time between two runs of `health_check`. Default: 5m.
    pub health_check_every: Option<Duration>,
    /// Exceptions to NVIDIA's catalogue of the Xid errors that quarantine a GPU.
    #[serde(default)]
    pub xids: Xids,
    /// If true, the nodes read and write the region's `store` directly, instead of through NATS.
    #[serde(default)]
    pub direct_store: bool,
}

/// A daily period in which a rented cluster costs less.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OffPeak {
    /// The hour at which the discount starts, from 0 to 23, in the region's time zone.
    pub from: u8,
    /// The hour at which the discount ends. The period may span midnight.
    pub until: u8,
    /// The fraction of the price that is taken off, from 0 to 1.
    pub discount: f64,
}

impl Region {
    /// The name of the folder that `sunward init` writes for the region's standby.
    pub fn standby_site(&self) -> String {
        format!("{}-standby", self.name)
    }

    /// The hour of the day at `time`, in the region's time zone.
    pub fn hour_at(&self, time: Timestamp) -> usize {
        time.utc().with_timezone(&self.timezone).hour() as usize
    }

    /// The number of the region's GPUs that count toward fair shares and guarantees.
    pub fn paid_gpus(&self) -> Gpus {
        let paid = self.clusters.iter().filter(|cluster| cluster.is_fair_shared());
        paid.map(|cluster| Gpus::whole(u64::from(cluster.nodes) * u64::from(cluster.gpus_per_node))).sum()
    }
}

impl Cluster {
    /// Whether the cluster's GPUs count toward fair shares and guarantees. Rented GPUs do not, and neither do
    /// MIG slices, which cannot replace whole GPUs.
    pub fn is_fair_shared(&self) -> bool {
        !self.purchase.is_rented() && !self.mig
    }

    /// The names of the cluster's permanent nodes. A rented cluster has none.
    pub fn fixed_nodes(&self) -> Vec<NodeName> {
        let count = if self.purchase.is_rented() { 0 } else { self.nodes.into() };
        self.node_names.clone().unwrap_or_else(|| (0..count).map(|index| self.name.node(index)).collect())
    }

    /// Whether the cluster is rented from the local provider, which emulates nodes on the region's machine.
    pub fn is_leased_locally(&self) -> bool {
        self.purchase.is_rented() && matches!(self.provider, None | Some(Provider::Local { .. }))
    }

    pub fn has_pods(&self) -> bool {
        matches!(self.provider, Some(Provider::Kubernetes(_)))
    }

    pub fn engine(&self) -> Engine {
        self.containers.unwrap_or(if self.has_pods() { Engine::None } else { Engine::Auto })
    }

    pub fn rack_of(&self, node_index: u32) -> Option<String> {
        self.nodes_per_rack.map(|size| format!("rack-{}", node_index / size))
    }

    pub fn boot(&self) -> Duration {
        if self.purchase.is_rented() { self.boot.unwrap_or(Duration::minutes(3)) } else { Duration::ZERO }
    }

    /// The fraction of the list price that is charged in this `hour` of the region's day.
    pub fn tariff(&self, hour: usize) -> f64 {
        let since = |start: u8, hour: usize| (hour + 24 - usize::from(start)) % 24;
        let applies = |off: &OffPeak| since(off.from, hour) < since(off.from, off.until.into());
        self.off_peak.filter(applies).map_or(1.0, |off| 1.0 - off.discount)
    }

    /// The tonnes of CO₂ that one GPU-hour emits, on a grid with a carbon intensity of `grams_per_kwh`.
    pub fn tonnes(&self, grams_per_kwh: f64) -> f64 {
        self.watts_per_gpu.unwrap_or(1000.0) / 1e3 * grams_per_kwh / 1e6
    }

    /// The list price of one more GPU-hour, in US dollars. It is zero if the nodes are already paid for.
    pub fn list_rent(&self) -> f64 {
        if self.purchase.is_rented() { self.usd_per_gpu_hour.unwrap_or(0.0) } else { 0.0 }
    }
}

impl Topology {
    pub fn region(&self, name: &RegionName) -> Option<&Region> {
        self.regions.iter().find(|region| region.name == *name)
    }

    /// Looks up a region. If there is none of that name, the error suggests the most similar name.
    pub fn known_region(&self, name: &RegionName) -> Result<&Region, String> {
        self.region(name).ok_or_else(|| {
            let near = nearest(name.as_str(), self.regions.iter().map(|region| region.name.as_str()));
            format!("there is no region {name}; the nearest name is {}", near.unwrap_or_default())
        })
    }

    pub fn clusters(&self) -> impl Iterator<Item = (&Region, &Cluster)> {
        self.regions.iter().flat_map(|region| region.clusters.iter().map(move |cluster| (region, cluster)))
    }

    pub fn cluster(&self, name: &ClusterName) -> Option<(&Region, &Cluster)> {
        self.clusters().find(|(_, cluster)| cluster.name == *name)
    }

    pub fn dataset(&self, name: &DatasetName) -> Option<&Dataset> {
        self.datasets.iter().find(|dataset| dataset.name == *name)
    }

    pub fn secret(&self, name: &SecretName) -> Option<&Secret> {
        self.secrets.iter().find(|secret| secret.name == *name)
    }

    pub(crate) fn check_region_name(&self, name: &RegionName, field: &str) -> Result<(), Invalid> {
        let wrong = |problem| Invalid { field: field.into(), problem: format!("is wrong: {problem}") };
        self.known_region(name).map(drop).map_err(wrong)
    }
}

fn is_price(usd: f64) -> bool {
    usd.is_finite() && usd >= 0.0
}

impl Document for Topology {
    fn check(&self) -> Result<(), Invalid> {
        ensure((1..=48).contains(&self.regions.len()), "region", "must list from 1 to 48 regions")?;
        ensure(self.links.len() <= 48 * 48, "link", "lists more links than there are pairs of regions")?;
        let mut names = BTreeSet::new();
        for Region { name, .. } in &self.regions {
            ensure(names.insert(name), &format!("region {name}"), "is given twice; rename one")?;
            let is_free = !["hub", "hub-2", "hub-3", "global"].contains(&name.as_str());
            ensure(is_free, &format!("region {name}"), "has a name that Sunward reserves; rename it")?;
        }
        let mut names = BTreeSet::new();
        for (_, cluster) in self.clusters() {
            let field = |name: &str| format!("cluster {}: {name}", cluster.name);
            ensure(
                names.insert(&cluster.name),
                &field("name"),
                "is used twice; give each cluster in the fleet its own name",
            )?;
            ensure(cluster.gpus_per_node <= 64, &field("gpus_per_node"), "must be at most 64")?;
            ensure(cluster.nodes <= 100_000, &field("nodes"), "must be at most 100000")?;
            let is_priced = cluster.usd_per_gpu_hour.map_or(!cluster.purchase.is_rented(), is_price);
            ensure(
                is_priced,
                &field("usd_per_gpu_hour"),
                "must be zero or more, and is required for a rented cluster",
            )?;
            let is_a_span = |off: OffPeak| off.from < 24 && off.until <= 24 && off.from != off.until % 24;
            ensure(
                cluster.off_peak.is_none_or(|off| {
                    cluster.purchase.is_rented() && is_a_span(off) && (0.0..=1.0).contains(&off.discount)
                }),
                &field("off_peak"),
                "needs a rented cluster, two different hours of the day and a `discount` from 0 to 1",
            )?;
            let is_a_power = cluster.watts_per_gpu.is_none_or(|watts| (1.0..=1e5).contains(&watts));
            ensure(is_a_power, &field("watts_per_gpu"), "must be from 1 to 100000")?;
        }
        ensure(self.datasets.len() <= 1000, "dataset", "may list at most 1000 datasets")?;
        let mut variables = BTreeSet::new();
        for dataset in &self.datasets {
            let is_new = variables.insert(dataset.name.variable());
            ensure(is_new, &format!("dataset {}", dataset.name), "is given twice; rename one")?;
            dataset.check(self)?;
        }
        ensure(self.secrets.len() <= 1000, "secret", "may list at most 1000 secrets")?;
        let mut names = BTreeSet::new();
        for secret in &self.secrets {
            ensure(
                names.insert(&secret.name),
                &format!("secret {}", secret.name),
                "is given twice; merge the two",
            )?;
            secret.check(self)?;
        }
        network::check(self)?;
        self.regions.iter().try_for_each(Region::check_hosting)?;
        self.links.iter().try_for_each(|link| self.check_link(link))
    }
}
