//! The folder that `sunward init` writes for each agent: its login, the topology and the policy.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sunward_domain::document::{self, Version};
use sunward_domain::{Policy, RegionName, Topology, topology};

use crate::{Error, policy_file};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentFile {
    #[serde(default)]
    pub version: Version,
    pub url: String,
    pub user: String,
    pub password: String,
    /// Absent for the global actor.
    pub region: Option<RegionName>,
}

pub struct Site {
    pub folder: PathBuf,
    pub agent: AgentFile,
    pub topology: Arc<Topology>,
    /// As it was when the agent started.
    pub policy: Arc<Policy>,
    pub(crate) policy_text: String,
}

impl Site {
    pub const AGENT: &str = "agent.json";
    pub const TOPOLOGY: &str = "topology.toml";
    pub const POLICY: &str = "policy.toml";
    /// In the folder of a region whose topology names a `carbon` file.
    pub const CARBON: &str = "carbon.csv";
    /// Inside a region's folder: the folder for its nodes.
    pub const NODE: &str = "node";

    /// `state` is the agent's own folder, if it has one.
    pub fn load(folder: &Path, state: Option<&Path>) -> Result<Self, Error> {
        let topology = document::load(&folder.join(Self::TOPOLOGY), document::from_toml)?;
        let (policy, policy_text) =
            policy_file::read_or_last_good(&folder.join(Self::POLICY), state, &topology)?;
        Ok(Self {
            folder: std::path::absolute(folder).map_err(Error::at(folder))?,
            agent: document::load(&folder.join(Self::AGENT), |text| document::from_json(text.as_bytes()))?,
            topology: Arc::new(topology),
            policy: Arc::new(policy),
            policy_text,
        })
    }

    pub fn region(&self) -> Result<&topology::Region, Error> {
        let wrong = |problem: &str| Error::Config(format!("{}: {problem}", self.folder.display()));
        let name = self
            .agent
            .region
            .as_ref()
            .ok_or_else(|| wrong("this is the global actor's folder; use a region's"))?;
        self.topology.known_region(name).map_err(|problem| wrong(&problem))
    }
}
