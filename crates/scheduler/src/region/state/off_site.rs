//! The copies of jobs' files to a second region that are under way, or have just failed.

use std::collections::BTreeMap;

use sunward_domain::{Account, Checkpoint, FileSet, JobId, TeamName, Timestamp};

use crate::region::interface::{Copied, OffSiteCopy};

#[derive(Default)]
pub struct OffSiteCopies {
    under_way: BTreeMap<JobId, CopyUnderWay>,
    backoffs: BTreeMap<JobId, Backoff>,
}

/// How often a job's copy has failed in a row, and when it may next be tried.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    pub failures: usize,
    pub until: Timestamp,
}

pub struct CopyUnderWay {
    pub task: OffSiteCopy,
    /// Who pays for the egress, even if the job has left by then.
    pub account: Account,
    pub purpose: CopyPurpose,
}

pub enum CopyPurpose {
    Inputs,
    Checkpoint(Checkpoint),
    Results,
}

impl OffSiteCopies {
    pub fn is_under_way(&self, id: &JobId) -> bool {
        self.under_way.contains_key(id)
    }

    pub fn begin(&mut self, copy: CopyUnderWay) {
        self.under_way.insert(copy.task.job.clone(), copy);
    }

    pub fn end(&mut self, id: &JobId) -> Option<CopyUnderWay> {
        self.under_way.remove(id)
    }

    pub fn postpone(&mut self, id: &JobId, until: Timestamp) {
        let failures = self.backoff(id).failures + 1;
        self.backoffs.insert(id.clone(), Backoff { failures, until });
    }

    pub fn backoff(&self, id: &JobId) -> Backoff {
        self.backoffs.get(id).copied().unwrap_or_default()
    }

    pub fn forget_failure(&mut self, id: &JobId) {
        self.backoffs.remove(id);
    }

    /// The checkpoints that are being copied. A newer one may replace them meanwhile, and neither end may delete them.
    pub fn files(&self) -> impl Iterator<Item = (TeamName, FileSet)> {
        let checkpoints =
            self.under_way.values().filter(|copy| matches!(copy.purpose, CopyPurpose::Checkpoint(_)));
        checkpoints.filter_map(|CopyUnderWay { task, .. }| match task.parts.first()?.what {
            Copied::Files(files) => Some((task.team.clone(), files)),
            Copied::Logs(..) => None,
        })
    }
}
