//! Whether the disk that jobs write to is full, and which rank has filled it.

use std::collections::BTreeMap;

use sunward_domain::{AttemptId, Bytes};

/// The cap on the reserve. The reserve is the free space to keep, and is otherwise 5% of the disk.
const MAX_RESERVE: u64 = 1 << 30;

/// Something that a disk can run out of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DiskResource {
    Blocks,
    Inodes,
}

impl DiskResource {
    /// The number of bytes that one inode counts as, so that both resources are measured in bytes.
    pub const BYTES_PER_INODE: u64 = 4096;
}

/// How much a disk has of one [`DiskResource`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Space {
    pub total: Bytes,
    pub free: Bytes,
}

/// How near a disk is to being full.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DiskLevel {
    /// At least twice the reserve is free.
    Ample,
    /// At least the reserve is free.
    Low,
    Full,
}

impl Space {
    pub fn reserve(self) -> Bytes {
        Bytes((self.total.0 / 20).min(MAX_RESERVE))
    }

    pub fn level(self) -> DiskLevel {
        match self.reserve().0 {
            reserve if self.free.0 < reserve => DiskLevel::Full,
            reserve if self.free.0 < 2 * reserve => DiskLevel::Low,
            _ => DiskLevel::Ample,
        }
    }
}

/// One measurement of a disk.
#[derive(Debug, Clone)]
pub struct DiskUsage {
    pub space: Space,
    /// What each attempt's rank uses.
    pub ranks: BTreeMap<AttemptId, Bytes>,
}

impl DiskUsage {
    /// The bytes that no rank uses.
    fn unattributed(&self) -> u64 {
        let Space { total, free } = self.space;
        total.0.saturating_sub(free.0).saturating_sub(self.ranks.values().map(|bytes| bytes.0).sum())
    }
}

/// What the measurements of one [`DiskResource`] have shown.
#[derive(Default)]
pub(super) struct DiskHistory {
    /// The latest measurement with ample space. Growth is counted from it, or from an empty disk if there is
    /// none.
    baseline: Option<DiskUsage>,
    /// The reserve, from when the disk is full until it has ample space again. The gap between the two levels
    /// keeps a node from leaving and returning over and over.
    lacks: Option<Bytes>,
}

impl DiskHistory {
    pub fn lacks(&self) -> Option<Bytes> {
        self.lacks
    }

    /// Records a measurement. If a rank has filled the disk, returns its attempt and what it uses.
    pub fn record(&mut self, usage: DiskUsage) -> Option<(AttemptId, Bytes)> {
        match usage.space.level() {
            DiskLevel::Ample => *self = Self { baseline: Some(usage), lacks: None },
            DiskLevel::Low => {}
            DiskLevel::Full => {
                self.lacks.get_or_insert(usage.space.reserve());
                return self.cause(&usage);
            }
        }
        None
    }

    /// The rank that has grown the most since the baseline. It is the cause only if it has grown more than
    /// everything outside the ranks, and if killing it would free the reserve.
    fn cause(&self, usage: &DiskUsage) -> Option<(AttemptId, Bytes)> {
        let baseline = self.baseline.as_ref();
        let growth = |id: &AttemptId, bytes: &Bytes| {
            let before = baseline.and_then(|baseline| baseline.ranks.get(id));
            bytes.0.saturating_sub(before.map_or(0, |bytes| bytes.0))
        };
        let other_growth = usage.unattributed().saturating_sub(baseline.map_or(0, DiskUsage::unattributed));
        let (id, bytes) = usage.ranks.iter().max_by_key(|(id, bytes)| growth(id, bytes))?;
        (growth(id, bytes) > other_growth && *bytes >= usage.space.reserve()).then(|| (id.clone(), *bytes))
    }
}
