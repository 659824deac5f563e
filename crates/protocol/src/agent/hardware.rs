//! What a node reports about itself: its resources and its health.

use std::fmt;

use schemars::JsonSchema;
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
    /// Whether the provider has announced that it is about to reclaim the node.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_notice: bool,
    /// The most ranks that the node can run at once, or `None` if it states no limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_ranks: Option<u32>,
    /// Why the node takes no new ranks, or `None` while it is healthy. The ranks that it has keep running.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unhealthy: Option<String>,
    /// The limits that the node cannot enforce on a job without a container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unenforced: Vec<Limit>,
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
    /// Whether the fault is an Xid error, which a program can cause.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_quarantine: bool,
}

impl GpuFault {
    /// A fault that stops the work on the GPU.
    pub fn fatal(gpu: u16, why: impl Into<String>) -> Self {
        Self { is_fatal: true, ..Self::for_new_work(gpu, why) }
    }

    /// A fault that lets the work on the GPU continue.
    pub fn for_new_work(gpu: u16, why: impl Into<String>) -> Self {
        Self { gpu, why: why.into(), is_fatal: false, is_quarantine: false }
    }
}

/// A resource of which a job should get no more than it was given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Gpus,
    Memory,
    Cpus,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Gpus => "GPUs",
            Self::Memory => "memory",
            Self::Cpus => "CPUs",
        })
    }
}
