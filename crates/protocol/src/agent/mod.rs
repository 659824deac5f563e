//! Messages between agents, version 1. They say what is wanted or what is so, never what to do next.

mod frame;
mod peer;
mod plan;
mod role;
mod saves;
mod settings;
mod site;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use frame::{Entry, Frame};
pub use peer::{OwnershipSync, PeerEntry, PeerKey, Preparation, Prepare, Reply, Spend, Spending, Usage};
pub use plan::{Advice, ClusterReport, JobFigures, JobVersion, Plan, Report};
pub use role::Role;
pub use saves::{Autosave, Noticed, Round, Save, Saves, Settled};
pub use settings::NodeSettings;
pub use site::{
    Admission, AttemptOrder, Candidate, Claim, ClusterFact, ClusterOrder, Cordon, Exit, FactKey, GpuFault,
    Hardware, KeptFolder, Market, NodeFact, NodeKey, NodeState, OrderKey, Part, Permits, PreemptionInfo,
    Proposal, RankOrder, RankStatus, Ranking, RunOrder, StopOrder, Verdict, Within,
};

use sunward_domain::{ClusterName, NodeName, RegionName};

pub const PREFIX: &str = "sunward.agents.v1";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    Global,
    Region(RegionName),
    Cluster(RegionName, ClusterName),
    Node(RegionName, NodeName),
}

impl Address {
    pub fn from_tokens(site: &str, kind: &str, name: &str) -> Option<Self> {
        Some(match kind {
            "global" if site == "global" => Self::Global,
            "region" => Self::Region(site.parse().ok()?),
            "cluster" => Self::Cluster(site.parse().ok()?, name.parse().ok()?),
            "node" => Self::Node(site.parse().ok()?, name.parse().ok()?),
            _ => Self::Node(
                site.parse().ok()?,
                format!("{}-{name}", kind.strip_prefix("node-")?).parse().ok()?,
            ),
        })
        // One spelling only, or a login could speak under a name that is not its own.
        .filter(|address| address.to_string() == format!("{site}.{kind}.{name}"))
    }
}

/// Three subject tokens: the site, the kind of actor and its name. A node's number is a token by itself,
/// so that one permission can cover the leases of one cluster and no other node.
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// Region to cluster.
    ClusterOrders(Frame<ClusterOrder>),
    /// Cluster to region.
    ClusterFacts(Frame<ClusterFact>),
    /// Cluster to node.
    NodeOrders(Frame<RankOrder>),
    /// Node to cluster.
    NodeFacts(Frame<NodeFact>),
    /// Region to region.
    Peer(Frame<PeerEntry>),
    /// Region to global.
    Report(Box<Report>),
    /// Global to region.
    Plan(Box<Plan>),
    /// A cluster to itself, to learn whether NATS is carrying messages.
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
