//! What keeps a job out of the queue: a hold, a start time, its array's throttle or a dependency.
//! A job's home resolves its dependencies, wherever they run.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::WhyPending;
use sunward_domain::{Dependency, Job, JobId, JobState, RegionName, TeamName};
use sunward_protocol::agent::{PeerEntry, PeerKey};

use super::{Region, restarts};

#[derive(Default)]
pub(super) struct Dependencies {
    /// For each job that is waited for: the jobs here that wait.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    /// For each job of this home: the other homes that wait for it, and for which team.
    watchers: BTreeMap<JobId, BTreeSet<(RegionName, TeamName)>>,
}

/// What is known of a job that another depends on.
enum Fate {
    Open,
    Ended(JobState),
    Unknown,
}

impl Region {
    pub(super) fn gate(&self, job: &Job) -> Option<WhyPending> {
        let progress = &job.progress;
        if progress.state() != JobState::Pending {
            return None;
        }
        let salvage = progress.left_behind.last().filter(|_| progress.is_recovering_checkpoint);
        (progress.is_held.then_some(WhyPending::Held))
            .or_else(|| {
                salvage.map(|(from, checkpoint)| WhyPending::RecoveringCheckpoint {
                    from: from.clone(),
                    kept: checkpoint.kept,
                })
            })
            .or_else(|| progress.awaits.first().map(|after| WhyPending::Dependency { after: after.clone() }))
            .or_else(|| {
                let time = progress.not_before.filter(|time| *time > self.now)?;
                Some(match restarts::crashes(progress, self.now) {
                    Some(crashes) => WhyPending::Restarting { crashes, time },
                    None => WhyPending::NotBefore { time },
                })
            })
            .or_else(|| progress.is_throttled.then_some(WhyPending::Throttled))
    }

    pub(super) fn advance_gates(&mut self, id: &JobId) {
        let job = self.job(id);
        if job.progress.state() == JobState::Pending && job.progress.cancelled && !job.is_array() {
            self.end_job(id, JobState::Cancelled, None, "cancelled while it waited".into());
        }
        for after in self.job(id).progress.awaits.clone() {
            self.advance_dependency(id, after);
        }
        if let Some(time) = self.job(id).progress.not_before {
            self.is_time(id, time);
        }
    }

    fn advance_dependency(&mut self, id: &JobId, after: Dependency) {
        let team = self.job(id).owner.team.clone();
        let complaint = match self.fate_of(&after.job, &team) {
            _ if self.job(id).progress.ending.is_some() => None,
            Fate::Open => return self.watch(&after.job, id, team),
            Fate::Ended(state) if after.is_met_by(state) => None,
            Fate::Ended(state) => {
                Some(format!("it needed the {} of {}, which ended as {state}", after.on, after.job))
            }
            Fate::Unknown => Some(format!("it depends on {}, and there is no such job", after.job)),
        };
        let now = self.now;
        let progress = self.change(id);
        progress.awaits.retain(|other| *other != after);
        progress.settled_at = now;
        self.unwatch(&after.job, id, team);
        if let Some(reason) = complaint {
            self.end_job(id, JobState::Cancelled, None, reason);
            self.mark(id);
        }
    }

    fn fate_of(&self, job: &JobId, team: &TeamName) -> Fate {
        let Some(home) = self.peers.get(&job.home) else {
            let known = self.jobs.get(job).map(|record| &record.job).filter(|job| job.owner.team == *team);
            return known.map_or(Fate::Unknown, |job| {
                job.progress.ending.as_ref().map_or(Fate::Open, |ending| Fate::Ended(ending.state))
            });
        };
        match home.mirrored(&PeerKey::Ended(job.clone(), team.clone())) {
            Some(PeerEntry::Ended { state, .. }) => state.map_or(Fate::Unknown, Fate::Ended),
            _ => Fate::Open,
        }
    }

    fn watch(&mut self, job: &JobId, dependent: &JobId, team: TeamName) {
        self.dependencies.dependents.entry(job.clone()).or_default().insert(dependent.clone());
        if let Some(home) = self.peers.get_mut(&job.home) {
            home.set(PeerEntry::Watch { job: job.clone(), team });
        }
    }

    fn unwatch(&mut self, job: &JobId, dependent: &JobId, team: TeamName) {
        let Some(dependents) = self.dependencies.dependents.get_mut(job) else { return };
        dependents.remove(dependent);
        let is_teammate =
            |other: &JobId| self.jobs.get(other).is_some_and(|record| record.job.owner.team == team);
        if let Some(home) = self.peers.get_mut(&job.home).filter(|_| !dependents.iter().any(is_teammate)) {
            home.remove(PeerKey::Watch(job.clone(), team));
        }
        if dependents.is_empty() {
            self.dependencies.dependents.remove(job);
        }
    }

    /// Lets everyone who waits for `job` know how it stands.
    pub(super) fn wake_dependents(&mut self, job: &JobId) {
        // It may yet turn up on a node.
        if self.is_recovering() {
            return;
        }
        self.marked.extend(self.dependencies.dependents.get(job).into_iter().flatten().cloned());
        for (peer, team) in self.dependencies.watchers.get(job).cloned().unwrap_or_default() {
            let state = match self.fate_of(job, &team) {
                Fate::Open => continue,
                Fate::Ended(state) => Some(state),
                Fate::Unknown => None,
            };
            self.peers.get_mut(&peer).expect("watchers are peers").set(PeerEntry::Ended {
                job: job.clone(),
                team,
                state,
            });
        }
    }

    pub(super) fn answer_watchers(&mut self) {
        let watched: Vec<_> = self.dependencies.watchers.keys().cloned().collect();
        watched.iter().for_each(|job| self.wake_dependents(job));
    }

    pub(super) fn add_watcher(&mut self, peer: &RegionName, job: JobId, team: TeamName) {
        self.dependencies.watchers.entry(job.clone()).or_default().insert((peer.clone(), team));
        self.wake_dependents(&job);
    }

    pub(super) fn remove_watcher(&mut self, peer: &RegionName, job: JobId, team: TeamName) {
        let watchers = &mut self.dependencies.watchers;
        if watchers
            .get_mut(&job)
            .is_some_and(|watchers| watchers.remove(&(peer.clone(), team.clone())) && watchers.is_empty())
        {
            watchers.remove(&job);
        }
        self.peers.get_mut(peer).expect("watchers are peers").remove(PeerKey::Ended(job, team));
    }
}
