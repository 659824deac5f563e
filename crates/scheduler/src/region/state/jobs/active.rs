//! An index of the unfinished jobs that were submitted to this region, so that no request has to scan them
//! all.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Job, JobId, Owner, Policy, TeamName};

#[derive(Default)]
pub struct ActiveIndex {
    /// The number of jobs of each team. An array counts as its tasks.
    by_team: BTreeMap<TeamName, usize>,
    /// Each user's jobs whose time limit is within the policy's `queue.express`.
    short: BTreeMap<Owner, BTreeSet<JobId>>,
    /// The short jobs that go first within their priority. A job qualifies only if its user had no other
    /// short job when it was submitted, so that one user cannot put many jobs ahead.
    express: BTreeSet<JobId>,
    arrays: BTreeMap<JobId, UnfinishedTasks>,
}

/// The indices of one array's unfinished tasks.
#[derive(Default)]
struct UnfinishedTasks {
    throttled: BTreeSet<u32>,
    released: BTreeSet<u32>,
    are_cancelled: bool,
}

/// What must happen next to the tasks of an array.
pub enum ArrayStep {
    Wait,
    Release(Vec<u32>),
    Cancel(Vec<u32>),
    AllEnded,
}

impl ActiveIndex {
    pub fn unfinished(&self, team: &TeamName) -> usize {
        self.by_team.get(team).copied().unwrap_or(0)
    }

    pub fn is_express(&self, id: &JobId) -> bool {
        self.express.contains(id)
    }

    pub fn add(&mut self, job: &Job, policy: &Policy) {
        if job.is_array() {
            return;
        }
        *self.by_team.entry(job.owner.team.clone()).or_default() += 1;
        if let Some(index) = job.id.task {
            let tasks = self.arrays.entry(job.id.with_task(None)).or_default();
            let set = if job.progress.is_throttled { &mut tasks.throttled } else { &mut tasks.released };
            set.insert(index);
        } else if job.terms.time <= policy.queue.express {
            let short = self.short.entry(job.owner.clone()).or_default();
            if short.is_empty() {
                self.express.insert(job.id.clone());
            }
            short.insert(job.id.clone());
        }
    }

    pub fn remove(&mut self, job: &Job) {
        if job.is_array() {
            return;
        }
        if let Some(count) = self.by_team.get_mut(&job.owner.team) {
            *count -= 1;
        }
        if let Some((tasks, index)) = self.arrays.get_mut(&job.id.with_task(None)).zip(job.id.task) {
            tasks.throttled.remove(&index);
            tasks.released.remove(&index);
        }
        self.remove_from_express(job);
    }

    pub fn remove_from_express(&mut self, job: &Job) {
        if let Some(short) = self.short.get_mut(&job.owner) {
            short.remove(&job.id);
        }
        self.express.remove(&job.id);
    }

    pub fn step_array(&mut self, array: &Job, may_release: bool) -> ArrayStep {
        let tasks = self.arrays.entry(array.id.clone()).or_default();
        if tasks.throttled.is_empty() && tasks.released.is_empty() {
            self.arrays.remove(&array.id);
            return ArrayStep::AllEnded;
        }
        if array.progress.ending.is_some() || array.progress.cancelled {
            if std::mem::replace(&mut tasks.are_cancelled, true) {
                return ArrayStep::Wait;
            }
            return ArrayStep::Cancel(tasks.throttled.iter().chain(&tasks.released).copied().collect());
        }
        if !may_release {
            return ArrayStep::Wait;
        }
        let throttle = array.spec.array.as_ref().and_then(|array| array.throttle);
        let free = throttle.map_or(usize::MAX, |most| most as usize).saturating_sub(tasks.released.len());
        let released: Vec<_> = std::iter::from_fn(|| tasks.throttled.pop_first()).take(free).collect();
        tasks.released.extend(&released);
        ArrayStep::Release(released)
    }

    /// # Panics
    /// If the counts are not those of `active`.
    pub fn check_invariants<'a>(&self, active: impl Iterator<Item = &'a Job>) {
        let mut counts = BTreeMap::<_, usize>::new();
        active.filter(|job| !job.is_array()).for_each(|job| *counts.entry(&job.owner.team).or_default() += 1);
        let indexed =
            self.by_team.iter().filter(|(_, count)| **count > 0).map(|(team, count)| (team, *count));
        assert_eq!(counts, indexed.collect(), "the counts of unfinished jobs are wrong");
    }
}
