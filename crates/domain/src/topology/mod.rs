//! The fleet: regions, their clusters, and the links between them.

mod dataset;
mod hosting;
mod link;
mod network;
mod provider;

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
    Bytes, ClusterName, Cpus, DatasetName, Duration, Gpus, MountName, NodeName, RegionName, SecretName,
    Timestamp,
};

pub use self::dataset::Dataset;
pub use self::hosting::{Accounts, Cloud, Engine, Mount, Secret};
pub use self::link::{Link, Transfer};
pub use self::network::{Hub, OwnNats};
pub use self::provider::{Kubernetes, Provider, Scripts};

keywords!(Purchase, "a kind of purchase", {
    Owned => "owned",
    Reserved => "reserved",
    Spot => "spot",
    OnDemand => "on-demand" | "ondemand",
});

impl Purchase {
    /// Rented nodes are leased one by one. The others are paid for whether used or not.
    pub fn is_rented(self) -> bool {
        matches!(self, Self::Spot | Self::OnDemand)
    }
}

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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Region {
    pub name: RegionName,
    /// An IANA time zone, such as Asia/Tokyo.
    #[schemars(with = "String")]
    #[serde(deserialize_with = "crate::zone::deserialize")]
    pub timezone: Tz,
    /// An ISO 3166 code, such as JP.
    pub country: Option<String>,
    /// The days off, where they are not the country's usual ones.
    pub weekend: Option<Vec<Weekday>>,
    #[serde(default)]
    pub jurisdictions: Vec<String>,
    /// A CSV file of its grid's hourly carbon intensity, relative to this file.
    pub carbon: Option<PathBuf>,
    /// The name or address at which its nodes and users reach its NATS server. Default: loopback.
    pub host: Option<String>,
    /// s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or /FOLDER. Default: a folder beside its record.
    pub store: Option<String>,
    /// The accounts that jobs run as. Default: one for each user that no machine knows.
    #[serde(default)]
    pub accounts: Accounts,
    #[serde(default, rename = "cluster")]
    pub clusters: Vec<Cluster>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// Unique in the fleet.
    pub name: ClusterName,
    pub purchase: Purchase,
    pub gpu_model: String,
    pub gpus_per_node: u16,
    /// When absent, CPUs do not limit placement.
    pub cpus_per_node: Option<Cpus>,
    /// When absent, memory does not limit placement.
    pub memory_per_node: Option<Bytes>,
    /// Of each device. Without it, no job that asks for GPU memory runs here.
    pub gpu_memory: Option<Bytes>,
    /// Each device is a MIG slice. Only jobs that ask for this model, or for GPU memory, get one.
    #[serde(default)]
    pub mig: bool,
    /// What jobs may ask for by `labels`.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// For emulated nodes. A real node is told its rack when it starts.
    pub nodes_per_rack: Option<NonZeroU32>,
    /// For a rented cluster, the most that may be leased at once.
    pub nodes: u32,
    /// Required for a rented cluster.
    pub usd_per_gpu_hour: Option<f64>,
    /// How long a leased node takes to become usable. Default: 3m.
    pub boot: Option<Duration>,
    /// The hours in which a rented cluster costs less.
    pub off_peak: Option<OffPeak>,
    /// With its share of the node and the cooling. Default: 1000.
    pub watts_per_gpu: Option<f64>,
    /// For a cluster that is not rented. Default: CLUSTER-0, CLUSTER-1 and so on.
    pub node_names: Option<Vec<NodeName>>,
    /// For a rented cluster. Default: local.
    pub provider: Option<Provider>,
    /// The cloud whose metadata service its nodes watch for word of a reclaim. Default: none.
    pub spot_notices: Option<Cloud>,
    /// Default: auto, or none on Kubernetes.
    pub containers: Option<Engine>,
    /// The only folders of its nodes that containers can have.
    #[serde(default)]
    pub mounts: BTreeMap<MountName, Mount>,
    /// Its nodes read and write the region's `store` themselves, instead of through NATS.
    #[serde(default)]
    pub direct_store: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OffPeak {
    /// An hour on the region's clocks, from 0 to 23.
    pub from: u8,
    pub until: u8,
    /// The share of the price that is taken off.
    pub discount: f64,
}

impl Region {
    pub fn hour_at(&self, time: Timestamp) -> usize {
        time.utc().with_timezone(&self.timezone).hour() as usize
    }

    pub fn paid_gpus(&self) -> Gpus {
        let paid = self.clusters.iter().filter(|cluster| cluster.is_shared_out());
        paid.map(|cluster| Gpus::whole(u64::from(cluster.nodes) * u64::from(cluster.gpus_per_node))).sum()
    }
}

impl Cluster {
    /// Whether shares and guarantees are of its GPUs. MIG slices are no substitute for whole ones.
    pub fn is_shared_out(&self) -> bool {
        !self.purchase.is_rented() && !self.mig
    }

    /// Leases are not among them.
    pub fn fixed_nodes(&self) -> Vec<NodeName> {
        let count = if self.purchase.is_rented() { 0 } else { self.nodes.into() };
        self.node_names.clone().unwrap_or_else(|| (0..count).map(|index| self.name.node(index)).collect())
    }

    pub fn is_leased_locally(&self) -> bool {
        self.purchase.is_rented() && matches!(self.provider, None | Some(Provider::Local {}))
    }

    pub fn engine(&self) -> Engine {
        let is_a_pod = matches!(self.provider, Some(Provider::Kubernetes(_)));
        self.containers.unwrap_or(if is_a_pod { Engine::None } else { Engine::Auto })
    }

    pub fn rack_of(&self, node_index: u32) -> Option<String> {
        self.nodes_per_rack.map(|size| format!("rack-{}", node_index / size))
    }

    pub fn boot(&self) -> Duration {
        if self.purchase.is_rented() { self.boot.unwrap_or(Duration::minutes(3)) } else { Duration::ZERO }
    }

    /// The share of its price that is charged in this hour of the region's day.
    pub fn tariff(&self, hour: usize) -> f64 {
        let since = |start: u8, hour: usize| (hour + 24 - usize::from(start)) % 24;
        let applies = |off: &OffPeak| since(off.from, hour) < since(off.from, off.until.into());
        self.off_peak.filter(applies).map_or(1.0, |off| 1.0 - off.discount)
    }

    /// Tonnes of CO₂ from one GPU-hour, on a grid that emits so many grams for a kilowatt-hour.
    pub fn tonnes(&self, grams_per_kwh: f64) -> f64 {
        self.watts_per_gpu.unwrap_or(1000.0) / 1e3 * grams_per_kwh / 1e6
    }

    /// What one more GPU-hour costs: nothing where the nodes are already paid for.
    pub fn list_rent(&self) -> f64 {
        self.usd_per_gpu_hour.filter(|_| self.purchase.is_rented()).unwrap_or(0.0)
    }
}

impl Topology {
    pub fn region(&self, name: &RegionName) -> Option<&Region> {
        self.regions.iter().find(|region| region.name == *name)
    }

    /// As `region`, with a message for the person who mistyped it.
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
        ensure((1..=48).contains(&self.regions.len()), "region", "must be given from 1 to 48 times")?;
        ensure(self.links.len() <= 48 * 48, "link", "is given more often than there are pairs of regions")?;
        let mut names = BTreeSet::new();
        for Region { name, .. } in &self.regions {
            ensure(names.insert(name), &format!("region {name}"), "is given twice; rename one")?;
            let is_free = !["hub", "hub-2", "hub-3", "global"].contains(&name.as_str());
            ensure(is_free, &format!("region {name}"), "has a name that Sunward uses itself; rename it")?;
        }
        let mut names = BTreeSet::new();
        for (_, cluster) in self.clusters() {
            let field = |name: &str| format!("cluster {}: {name}", cluster.name);
            ensure(
                names.insert(&cluster.name),
                &field("name"),
                "is used twice; names are unique in the fleet",
            )?;
            ensure(cluster.gpus_per_node <= 64, &field("gpus_per_node"), "must be at most 64")?;
            ensure(cluster.nodes <= 100_000, &field("nodes"), "must be at most 100000")?;
            let is_priced = cluster.usd_per_gpu_hour.map_or(!cluster.purchase.is_rented(), is_price);
            ensure(
                is_priced,
                &field("usd_per_gpu_hour"),
                "must be zero or more, and is required when rented",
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
        ensure(self.datasets.len() <= 1000, "dataset", "may be given at most 1000 times")?;
        let mut variables = BTreeSet::new();
        for dataset in &self.datasets {
            let is_new = variables.insert(dataset.name.variable());
            ensure(is_new, &format!("dataset {}", dataset.name), "is given twice; rename one")?;
            dataset.check(self)?;
        }
        ensure(self.secrets.len() <= 1000, "secret", "may be given at most 1000 times")?;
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
