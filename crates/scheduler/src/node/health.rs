//! Whether a node may take new ranks, and whether a rank's failure is the node's fault.

use std::collections::BTreeMap;

use sunward_domain::{AttemptId, Bytes, Duration, Timestamp};
use sunward_protocol::agent::GpuFault;

use super::disk::{DiskHistory, DiskLevel, DiskResource, DiskUsage};
use super::shortened;

/// How long after a disk was full a rank's failure is still put down to it. A program takes time to exit
/// after a write has failed, and the space may have been freed by then.
const FULL_DISK_AFTERMATH: Duration = Duration::seconds(10);

/// What a self-test has found wrong. A self-test uses nothing of any job, so no job can make it fail.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SelfTestResult {
    /// Why the node can start no job.
    pub node: Option<String>,
    /// Why a job cannot use CUDA, for each GPU on which it cannot.
    pub gpus: BTreeMap<u16, String>,
}

#[derive(Default)]
pub(super) struct Health {
    blocks: DiskHistory,
    inodes: DiskHistory,
    /// When the disk was last measured to be full. The driver repeats that measurement while it stays so.
    last_full_at: Option<Timestamp>,
    self_test: SelfTestResult,
}

impl Health {
    /// Records a measurement of the disk. If a rank has filled it, returns its attempt and what it uses.
    pub fn on_disk_usage(
        &mut self,
        now: Timestamp,
        resource: DiskResource,
        usage: DiskUsage,
    ) -> Option<(AttemptId, Bytes)> {
        if usage.space.level() == DiskLevel::Full {
            self.last_full_at = Some(now);
        }
        match resource {
            DiskResource::Blocks => self.blocks.record(usage),
            DiskResource::Inodes => self.inodes.record(usage),
        }
    }

    pub fn on_self_test(&mut self, result: SelfTestResult) {
        self.self_test = result;
    }

    /// The faults of the GPUs that have failed the self-test.
    pub fn gpu_faults(&self) -> impl Iterator<Item = GpuFault> {
        self.self_test.gpus.iter().map(|(gpu, why)| GpuFault::for_new_work(*gpu, shortened(why)))
    }

    /// Why the node takes no new ranks, or `None` if it takes them.
    pub fn problem(&self) -> Option<String> {
        let blocks = self.blocks.lacks().map(|reserve| {
            format!(
                "its disk is full, and it takes jobs again when {} is free",
                Bytes(2 * reserve.0).rounded()
            )
        });
        let inodes = self.inodes.lacks().map(|reserve| {
            let needed = 2 * reserve.0 / DiskResource::BYTES_PER_INODE;
            format!("its disk is out of inodes, and it takes jobs again when {needed} are free")
        });
        blocks.or(inodes).or_else(|| self.self_test_problem())
    }

    /// The fault of the node that explains why a rank that began on `gpus` at `began_at` has just failed, if any.
    pub fn fault_since(&self, gpus: &[u16], began_at: Timestamp, now: Timestamp) -> Option<String> {
        let was_full = self.last_full_at.is_some_and(|at| at >= began_at && now - at <= FULL_DISK_AFTERMATH);
        let of_a_gpu = || {
            let fault = self.gpu_faults().find(|fault| gpus.contains(&fault.gpu))?;
            Some(format!("GPU {}: {}", fault.gpu, fault.why))
        };
        was_full.then(|| "its disk was full".into()).or_else(|| self.self_test_problem()).or_else(of_a_gpu)
    }

    fn self_test_problem(&self) -> Option<String> {
        self.self_test.node.as_deref().map(shortened)
    }
}
