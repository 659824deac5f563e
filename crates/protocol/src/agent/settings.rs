//! The settings that a node agent needs from the topology and the policy. A node fetches them from its
//! region, so it needs no copy of either file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use sunward_domain::topology::{Accounts, Cloud, Cluster, Engine, Provider, Region, Xids};
use sunward_domain::{Bytes, Command, Duration, MountName, Policy, Shape};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeSettings {
    pub gpu_model: String,
    pub gpus: u16,
    pub mig: bool,
    pub containers: Engine,
    /// The folders that jobs may mount, each with its path and whether jobs may write to it.
    pub mounts: BTreeMap<MountName, (PathBuf, bool)>,
    pub accounts: Accounts,
    pub spot_notices: Option<Cloud>,
    pub heartbeat: Duration,
    pub checkpoint_every: Duration,
    pub log_limit: Bytes,
    #[serde(default = "default_keep_unstored")]
    pub keep_unstored: Duration,
    /// The location of the region's store, if the node may access it directly.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct_store: Option<String>,
    /// The most nodes that the cluster has.
    #[serde(default)]
    pub nodes: u32,
    /// The cluster's `memory_per_node`.
    #[serde(default)]
    pub memory: Option<Bytes>,
    /// The cluster's variables for jobs.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// If set, jobs inherit the agent's whole environment except for these variables. It is set in a pod, where
    /// that environment comes from an image that was made for the jobs.
    #[serde(default)]
    pub inherit_all_but: Option<Vec<String>>,
    #[serde(default)]
    pub health_check: Option<HealthCheck>,
    #[serde(default)]
    pub xids: Xids,
}

/// An operator's command that must succeed for a node to take new jobs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HealthCheck {
    pub command: Command,
    pub every: Duration,
}

impl NodeSettings {
    pub fn new(region: &Region, cluster: &Cluster, policy: &Policy) -> Self {
        let mounts =
            cluster.mounts.iter().map(|(name, mount)| (name.clone(), (mount.path.clone(), mount.writable)));
        Self {
            gpu_model: cluster.gpu_model.clone(),
            gpus: cluster.gpus_per_node,
            mig: cluster.mig,
            containers: cluster.engine(),
            mounts: mounts.collect(),
            accounts: region.accounts.clone(),
            spot_notices: cluster.spot_notices,
            heartbeat: policy.timing.heartbeat,
            checkpoint_every: policy.jobs.checkpoint_every,
            log_limit: policy.jobs.log_limit,
            keep_unstored: policy.jobs.keep_unstored,
            direct_store: if cluster.direct_store { region.store.clone() } else { None },
            nodes: cluster.nodes,
            memory: cluster.memory_per_node,
            env: cluster.env.clone(),
            inherit_all_but: match &cluster.provider {
                Some(Provider::Kubernetes(pods)) => pods.secret_variables(),
                _ => None,
            },
            health_check: cluster.health_check.clone().map(|command| HealthCheck {
                command,
                every: cluster.health_check_every.unwrap_or(Duration::minutes(5)),
            }),
            xids: cluster.xids.clone(),
        }
    }

    /// The memory limit of one rank, or zero for none. A job that names no memory gets its GPUs' share of the
    /// node's, and one without GPUs gets one GPU's share. `installed` is the machine's memory, if it is known.
    pub fn memory_limit(&self, shape: Shape, installed: Option<Bytes>) -> Bytes {
        let Some(total) = self.memory.or(installed).filter(|_| shape.memory.0 == 0 && self.gpus > 0) else {
            return shape.memory;
        };
        let gpus = if shape.gpus.milli() == 0 { 1.0 } else { shape.gpus.as_f64() };
        Bytes((total.0 as f64 * gpus / f64::from(self.gpus)) as u64)
    }

    /// A policy with the settings that a node's state machine reads. All other settings have their defaults.
    pub fn policy(&self) -> Policy {
        let mut policy = Policy::default();
        policy.timing.heartbeat = self.heartbeat;
        policy.jobs.checkpoint_every = self.checkpoint_every;
        policy.jobs.keep_unstored = self.keep_unstored;
        policy
    }
}

fn default_keep_unstored() -> Duration {
    Policy::default().jobs.keep_unstored
}
