//! Counts of this home's unfinished jobs, kept up as they come and go so that no request has to scan them.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Job, JobId, Owner, Policy, TeamName};

#[derive(Default)]
pub(super) struct Census {
    by_team: BTreeMap<TeamName, usize>,
    /// Each user's short jobs.
    short: BTreeMap<Owner, BTreeSet<JobId>>,
    /// Short jobs that were their user's only one when submitted. So nobody can flood the express lane.
    express: BTreeSet<JobId>,
    pub arrays: BTreeMap<JobId, Tasks>,
}

/// The unfinished tasks of one array.
#[derive(Default)]
pub(super) struct Tasks {
    pub throttled: BTreeSet<u32>,
    pub under_way: BTreeSet<u32>,
    /// Each has been told to cancel.
    pub are_called_off: bool,
}

impl Census {
    pub fn unfinished(&self, team: &TeamName) -> usize {
        self.by_team.get(team).copied().unwrap_or(0)
    }

    pub fn is_express(&self, id: &JobId) -> bool {
        self.express.contains(id)
    }

    pub fn enter(&mut self, job: &Job, policy: &Policy) {
        if job.is_array() {
            return;
        }
        *self.by_team.entry(job.owner.team.clone()).or_default() += 1;
        if let Some(index) = job.id.task {
            let tasks = self.arrays.entry(job.id.with_task(None)).or_default();
            if job.progress.is_throttled { &mut tasks.throttled } else { &mut tasks.under_way }.insert(index);
        } else if job.terms.time <= policy.queue.express {
            let short = self.short.entry(job.owner.clone()).or_default();
            self.express.extend(short.is_empty().then(|| job.id.clone()));
            short.insert(job.id.clone());
        }
    }

    pub fn leave(&mut self, job: &Job) {
        if let Some(count) = self.by_team.get_mut(&job.owner.team).filter(|_| !job.is_array()) {
            *count -= 1;
        }
        if let Some((tasks, index)) = self.arrays.get_mut(&job.id.with_task(None)).zip(job.id.task) {
            _ = tasks.throttled.remove(&index) || tasks.under_way.remove(&index);
        }
        self.leave_express(job);
    }

    pub fn leave_express(&mut self, job: &Job) {
        self.short.get_mut(&job.owner).map(|short| short.remove(&job.id));
        self.express.remove(&job.id);
    }
}
