//! Who waits for which job to end. A job's home resolves its dependencies, wherever those jobs run.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{JobId, RegionName, TeamName};

#[derive(Default)]
pub struct Dependencies {
    /// For each job that is waited for, the jobs of this region that wait for it.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    /// For each job of this home, the other regions that wait for it, each with the team that does.
    watchers: BTreeMap<JobId, BTreeSet<(RegionName, TeamName)>>,
}

impl Dependencies {
    pub fn dependents_of(&self, job: &JobId) -> impl Iterator<Item = &JobId> {
        self.dependents.get(job).into_iter().flatten()
    }

    pub fn add_dependent(&mut self, job: &JobId, dependent: &JobId) {
        self.dependents.entry(job.clone()).or_default().insert(dependent.clone());
    }

    pub fn remove_dependent(&mut self, job: &JobId, dependent: &JobId) {
        remove(&mut self.dependents, job, dependent);
    }

    /// The jobs that other regions wait for.
    pub fn watched(&self) -> impl Iterator<Item = &JobId> {
        self.watchers.keys()
    }

    pub fn watchers_of(&self, job: &JobId) -> impl Iterator<Item = &(RegionName, TeamName)> {
        self.watchers.get(job).into_iter().flatten()
    }

    pub fn add_watcher(&mut self, job: &JobId, peer: &RegionName, team: TeamName) {
        self.watchers.entry(job.clone()).or_default().insert((peer.clone(), team));
    }

    pub fn remove_watcher(&mut self, job: &JobId, peer: &RegionName, team: &TeamName) {
        remove(&mut self.watchers, job, &(peer.clone(), team.clone()));
    }
}

fn remove<T: Ord>(sets: &mut BTreeMap<JobId, BTreeSet<T>>, job: &JobId, member: &T) {
    if sets.get_mut(job).is_some_and(|set| set.remove(member) && set.is_empty()) {
        sets.remove(job);
    }
}
