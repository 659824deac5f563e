//! The messages between agents (the planner, regions, clusters and nodes), version 1.
//!
//! Messages describe state, not commands. A region sends *orders* (the desired state) to its clusters, and a
//! cluster sends orders to its nodes. *Facts* (the observed state) travel in the other direction. Orders,
//! facts and the entries that regions exchange are rows of mirrored tables (see [`Frame`]), so a lost or
//! repeated message is harmless.

mod frame;
mod hardware;
mod orders;
mod peer;
mod plan;
mod ranks;
mod role;
mod saves;
mod settings;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use frame::{Entry, Frame};
pub use hardware::{GpuFault, Hardware, Limit};
pub use orders::{
    Admission, AttemptOrder, Candidate, Claim, ClusterFact, ClusterOrder, Cordon, FactKey, Market, NodeFact,
    NodeKey, NodeState, OrderKey, Permits, PreemptionInfo, Proposal, RankOrder, Ranking, RunOrder, StopOrder,
    Verdict, Within,
};
pub use peer::{OwnershipSync, PeerEntry, PeerKey, Preparation, Prepare, Reply, Spend, Spending, Usage};
pub use plan::{
    Advice, ClusterReport, JobFigures, JobVersion, Load, Plan, PreemptionLimits, Report, Victims,
};
pub use ranks::{Exit, KeptFolder, Part, RankStatus};
pub use role::Role;
pub use saves::{Autosave, Detected, Round, Save, Saves, Settled};
pub use settings::{HealthCheck, NodeSettings};

use sunward_domain::{ClusterName, NodeName, RegionName};

pub const PREFIX: &str = "sunward.agents.v1";

/// The identity of an agent, as the sender or receiver of a message.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    /// The planner.
    Global,
    Region(RegionName),
    Cluster(RegionName, ClusterName),
    Node(RegionName, NodeName),
}

impl Address {
    /// Parses the three subject tokens that `Display` writes.
    pub fn from_tokens(site: &str, kind: &str, name: &str) -> Option<Self> {
        let address = match kind {
            "global" if site == "global" => Self::Global,
            "region" => Self::Region(site.parse().ok()?),
            "cluster" => Self::Cluster(site.parse().ok()?, name.parse().ok()?),
            "node" => Self::Node(site.parse().ok()?, name.parse().ok()?),
            _ => Self::Node(
                site.parse().ok()?,
                format!("{}-{name}", kind.strip_prefix("node-")?).parse().ok()?,
            ),
        };
        // Accept only the canonical spelling. Otherwise a login could publish under a name that is not its
        // own.
        (address.to_string() == format!("{site}.{kind}.{name}")).then_some(address)
    }
}

/// Writes three subject tokens: the site, the kind of agent and its name. A node's number is a separate
/// token, so that one wildcard permission can cover a cluster's leased nodes and no others.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Global => write!(f, "global.global.global"),
            Self::Region(region) => write!(f, "{region}.region.{region}"),
            Self::Cluster(region, cluster) => write!(f, "{region}.cluster.{cluster}"),
            Self::Node(region, node) => match node.stem_and_number() {
                Some((stem, number)) => write!(f, "{region}.node-{stem}.{number}"),
                None => write!(f, "{region}.node.{node}"),
            },
        }
    }
}

/// Any message from one agent to another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// A region's orders for one of its clusters.
    ClusterOrders(Frame<ClusterOrder>),
    /// A cluster's facts for its region.
    ClusterFacts(Frame<ClusterFact>),
    /// A cluster's orders for one of its nodes.
    NodeOrders(Frame<RankOrder>),
    /// A node's facts for its cluster.
    NodeFacts(Frame<NodeFact>),
    /// One region's entries for another region.
    Peer(Frame<PeerEntry>),
    /// A region's report to the planner.
    Report(Box<Report>),
    /// The planner's advice to a region.
    Plan(Box<Plan>),
    /// A message that a cluster machine sends to its own address, to check that NATS is delivering messages.
    Echo,
}

impl Message {
    pub fn only_acknowledges(&self) -> bool {
        match self {
            Self::ClusterOrders(frame) => frame.only_acknowledges(),
            Self::ClusterFacts(frame) => frame.only_acknowledges(),
            Self::NodeOrders(frame) => frame.only_acknowledges(),
            Self::NodeFacts(frame) => frame.only_acknowledges(),
            Self::Peer(frame) => frame.only_acknowledges(),
            Self::Report(_) | Self::Plan(_) | Self::Echo => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_has_one_address() {
        let read = |kind, name| Address::from_tokens("tokyo", kind, name).map(|address| address.to_string());

        assert_eq!(read("node-tokyo-spot", "17").unwrap(), "tokyo.node-tokyo-spot.17");
        assert_eq!(read("node", "alpha").unwrap(), "tokyo.node.alpha");
        assert_eq!(
            [read("node-tokyo", "a-0"), read("node", "gpu-1"), read("node", "Alpha")],
            [None, None, None]
        );
    }
}
