//! The kinds of agent.

use serde::{Deserialize, Serialize};
use sunward_domain::{ClusterName, NodeName, RegionName};

/// The agent that a NATS login belongs to.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Role {
    Global,
    Region {
        region: RegionName,
    },
    /// A node agent. All the leased nodes of a cluster share one NATS user, which has no `name`.
    Node {
        region: RegionName,
        cluster: ClusterName,
        name: Option<NodeName>,
    },
}

impl Role {
    /// The `sunward` subcommand that runs this agent.
    pub fn command(&self) -> &'static str {
        match self {
            Self::Global => "global",
            Self::Region { .. } => "region",
            Self::Node { .. } => "node",
        }
    }
}
