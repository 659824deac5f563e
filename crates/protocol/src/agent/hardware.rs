//! What a node reports about itself: its resources and its health.

use serde::{Deserialize, Serialize};
use sunward_domain::{Bytes, Cpus, is_default};

/// A node's description of its resources and their health.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub gpus: u16,
    /// The node's CPUs, if they differ from the cluster's `cpus_per_node`.
    pub cpus: Option<Cpus>,
    /// The node's memory, if it differs from the cluster's `memory_per_node`.
    pub memory: Option<Bytes>,
    /// The node's rack or network fabric. Nodes in the same rack have the fastest links between them.
    pub rack: Option<String>,
    /// The address at which the other nodes of a gang reach this node.
    pub address: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub faults: Vec<GpuFault>,
    /// Whether the cloud provider has announced that it is about to reclaim the node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_notice: bool,
    /// The most ranks that the node can run at once, or `None` if it states no limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_ranks: Option<u32>,
    /// Why the node takes no new ranks, or `None` while it is healthy. The ranks that it has keep running.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unhealthy: Option<String>,
}

impl Hardware {
    pub(super) fn size_bound(&self) -> usize {
        1024 + 512 * self.faults.len() + self.unhealthy.as_ref().map_or(0, |why| 6 * why.len())
    }
}

/// A fault that keeps a GPU from getting new work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuFault {
    pub gpu: u16,
    pub why: String,
    /// Whether the work that is already on the GPU must be stopped too.
    pub is_fatal: bool,
}
