//! The configuration folder that `sunward init` writes for each agent, and that `--site` names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sunward_domain::validation::Version;
use sunward_domain::{ClusterName, Policy, SecretName, Topology, topology};
use sunward_formats::document;
use sunward_protocol::agent::Role;
use sunward_protocol::api::Login;
use tokio::sync::watch;

use crate::Error;
use crate::policy_file::{self, PolicyFile};

/// The content of `agent.json`: an agent's role and login. A node agent has no other configuration file.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentFile {
    #[serde(default)]
    pub version: Version,
    /// The fleet's id. Providers tag nodes with it, so that two fleets in one account never touch each
    /// other's nodes.
    pub fleet: String,
    pub role: Role,
    pub nats: Login,
    /// Whether this is the folder of a region's second machine.
    #[serde(default, skip_serializing_if = "sunward_domain::is_default")]
    pub is_standby: bool,
    /// A leased node's key, which is valid only for its lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_key: Option<String>,
}

impl AgentFile {
    pub(crate) fn is_leased(&self) -> bool {
        self.lease_key.is_some() || matches!(self.role, Role::Node { name: None, .. })
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a login is plain data")
    }

    pub fn read(folder: &Path) -> Result<Self, Error> {
        Ok(document::load(&folder.join(AgentConfig::AGENT), |text| document::from_json(text.as_bytes()))?)
    }

    /// The error for a folder that was given to the wrong kind of agent.
    pub(crate) fn wrong_role(&self, folder: &Path) -> Error {
        let command = self.role.command();
        Error::Config(format!(
            "{} is a folder for `sunward {command}`; give --site another",
            folder.display()
        ))
    }
}

/// The configuration of a region or of the planner: its login, the topology and the policy.
#[derive(Clone)]
pub struct AgentConfig {
    pub folder: PathBuf,
    pub agent: AgentFile,
    pub topology: Arc<Topology>,
    /// The policy at the time that the agent started.
    pub policy: Arc<Policy>,
    policy_text: String,
    topology_text: String,
    /// The folder of the nodes' login, for each cluster that is kept although the topology no longer has it.
    removed_clusters: BTreeMap<ClusterName, PathBuf>,
}

impl AgentConfig {
    pub const AGENT: &str = "agent.json";
    pub const TOPOLOGY: &str = "topology.toml";
    pub const POLICY: &str = "policy.toml";
    /// The carbon intensity file. A region's folder has one if the topology sets `carbon` for that region.
    pub const CARBON: &str = "carbon.csv";
    /// The file in a region's folder that holds the key of its second copy.
    pub const COPY_KEY: &str = "copy.key";
    /// The subfolder of a region's folder that holds a configuration for each paid-for node and each rented
    /// cluster.
    pub const NODES: &str = "nodes";
    /// The subfolder of a region's folder that holds one file for each secret.
    pub const SECRETS: &str = "secrets";

    /// Loads the configuration in `folder`. `state` is the agent's state folder, if it has one, which holds
    /// the last good policy.
    pub fn load(folder: &Path, state: Option<&Path>) -> Result<Self, Error> {
        let agent = AgentFile::read(folder)?;
        if matches!(agent.role, Role::Node { .. }) {
            return Err(agent.wrong_role(folder));
        }
        let (topology, topology_text): (Topology, _) =
            document::load(&folder.join(Self::TOPOLOGY), |text| {
                Ok((document::from_toml(text)?, text.into()))
            })?;
        let (policy, policy_text) =
            policy_file::read_or_last_good(&folder.join(Self::POLICY), state, &topology)?;
        Ok(Self {
            folder: std::path::absolute(folder).map_err(Error::at(folder))?,
            agent,
            topology: Arc::new(topology),
            policy: Arc::new(policy),
            policy_text,
            topology_text,
            removed_clusters: BTreeMap::new(),
        })
    }

    /// Watches the policy file for edits. `state` is the agent's state folder, if it has one.
    pub(crate) fn follow_policy(&self, state: Option<&Path>) -> watch::Receiver<Arc<Policy>> {
        let file = PolicyFile::new(self.folder.join(Self::POLICY), &self.policy_text);
        policy_file::follow(file, self.policy.clone(), self.topology.clone(), state)
    }

    /// The configuration to run with. An emulated region ignores the stores and standbys in the topology, and
    /// keeps its files in its state folder.
    pub(crate) fn as_run(&self, is_emulated: bool) -> Self {
        let mut config = self.clone();
        if is_emulated {
            for region in &mut Arc::make_mut(&mut config.topology).regions {
                (region.store, region.standby) = (None, None);
            }
        }
        config
    }

    /// The folder with the NATS user that a rented cluster's nodes share.
    pub(crate) fn leased_node_config(&self, cluster: &ClusterName) -> PathBuf {
        let usual = || self.folder.join(Self::NODES).join(cluster.as_str());
        self.removed_clusters.get(cluster).cloned().unwrap_or_else(usual)
    }

    pub(crate) fn topology_text(&self) -> &str {
        &self.topology_text
    }

    /// Gives the region a rented cluster that its topology no longer has, with a limit of no nodes. `login` is
    /// the folder that the cluster's nodes started with.
    pub(crate) fn keep_removed_cluster(&mut self, cluster: topology::Cluster, login: PathBuf) {
        let Role::Region { region } = &self.agent.role else { return };
        let regions = &mut Arc::make_mut(&mut self.topology).regions;
        if let Some(spec) = regions.iter_mut().find(|spec| spec.name == *region) {
            self.removed_clusters.insert(cluster.name.clone(), login);
            spec.clusters.push(topology::Cluster { nodes: 0, ..cluster });
        }
    }

    pub fn region(&self) -> Result<&topology::Region, Error> {
        let Role::Region { region } = &self.agent.role else {
            return Err(self.agent.wrong_role(&self.folder));
        };
        let wrong = |problem| Error::Config(format!("{}: {problem}", self.folder.display()));
        self.topology.known_region(region).map_err(wrong)
    }
}

/// Reads a secret's value. The file is read whenever a job starts, so a new value needs no restart.
pub(crate) fn read_secret(site: &Path, name: &SecretName) -> Result<String, String> {
    const MAX_BYTES: usize = 32 << 10;
    let path = site.join(AgentConfig::SECRETS).join(name.as_str());
    let text = document::read_text(&path, 1 << 20)
        .map_err(|error| format!("its file cannot be read: {}", error.problem))?;
    match text.trim_end_matches('\n') {
        "" => Err("its file is empty".into()),
        value if value.len() > MAX_BYTES || value.contains('\0') => {
            Err("its file is not text of up to 32 KiB".into())
        }
        value => Ok(value.into()),
    }
}
