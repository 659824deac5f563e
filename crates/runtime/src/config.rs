//! The folder that `sunward init` writes for each agent: its login, the topology and the policy.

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

/// All that a node is given. A region and the global actor also have the topology and the policy.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentFile {
    #[serde(default)]
    pub version: Version,
    /// Tags what a provider makes, so that two fleets in one account leave each other's nodes alone.
    pub fleet: String,
    pub role: Role,
    pub nats: Login,
}

impl AgentFile {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        Ok(document::load(&folder.join(AgentConfig::AGENT), |text| document::from_json(text.as_bytes()))?)
    }

    pub(crate) fn misplaced(&self, folder: &Path) -> Error {
        let command = self.role.command();
        Error::Config(format!(
            "{} is a folder for `sunward {command}`; give --site another",
            folder.display()
        ))
    }
}

#[derive(Clone)]
pub struct AgentConfig {
    pub folder: PathBuf,
    pub agent: AgentFile,
    pub topology: Arc<Topology>,
    /// As it was when the agent started.
    pub policy: Arc<Policy>,
    policy_text: String,
}

impl AgentConfig {
    pub const AGENT: &str = "agent.json";
    pub const TOPOLOGY: &str = "topology.toml";
    pub const POLICY: &str = "policy.toml";
    /// In the folder of a region whose topology names a `carbon` file.
    pub const CARBON: &str = "carbon.csv";
    /// In a region's folder: a folder for each of its nodes, and one for each cluster that it rents.
    pub const NODES: &str = "nodes";
    /// In a region's folder: a file for each secret.
    pub const SECRETS: &str = "secrets";

    /// `state` is the agent's own folder, if it has one.
    pub fn load(folder: &Path, state: Option<&Path>) -> Result<Self, Error> {
        let agent = AgentFile::read(folder)?;
        if matches!(agent.role, Role::Node { .. }) {
            return Err(agent.misplaced(folder));
        }
        let topology = document::load(&folder.join(Self::TOPOLOGY), document::from_toml)?;
        let (policy, policy_text) =
            policy_file::read_or_last_good(&folder.join(Self::POLICY), state, &topology)?;
        Ok(Self {
            folder: std::path::absolute(folder).map_err(Error::at(folder))?,
            agent,
            topology: Arc::new(topology),
            policy: Arc::new(policy),
            policy_text,
        })
    }

    /// Watches the policy file for edits. `state` is the agent's state folder, if it has one.
    pub(crate) fn follow_policy(&self, state: Option<&Path>) -> watch::Receiver<Arc<Policy>> {
        let file = PolicyFile::new(self.folder.join(Self::POLICY), &self.policy_text);
        policy_file::follow(file, self.policy.clone(), self.topology.clone(), state)
    }

    /// Emulated regions keep their files beside their records, and touch no store that the topology names.
    pub(crate) fn as_run(&self, is_emulated: bool) -> Self {
        let mut site = self.clone();
        if is_emulated {
            Arc::make_mut(&mut site.topology).regions.iter_mut().for_each(|region| region.store = None);
        }
        site
    }

    /// The folder with which a rented cluster's nodes are started.
    pub(crate) fn leased_node_config(&self, cluster: &ClusterName) -> PathBuf {
        self.folder.join(Self::NODES).join(cluster.as_str())
    }

    pub fn region(&self) -> Result<&topology::Region, Error> {
        let Role::Region { region } = &self.agent.role else {
            return Err(self.agent.misplaced(&self.folder));
        };
        let wrong = |problem| Error::Config(format!("{}: {problem}", self.folder.display()));
        self.topology.known_region(region).map_err(wrong)
    }
}

/// Read each time that a job starts, so a new value needs no restart.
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
