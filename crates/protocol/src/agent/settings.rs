//! The settings that a node agent needs from the topology and the policy. A node fetches them from its
//! region, so it needs no copy of either file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use sunward_domain::topology::{Accounts, Cloud, Cluster, Engine, Region};
use sunward_domain::{Bytes, Duration, MountName, Policy};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeSettings {
    pub gpu_model: String,
    pub gpus: u16,
    pub mig: bool,
    pub containers: Engine,
    /// The folders that containers may mount, each with its path and whether jobs may write to it.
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
        }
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
