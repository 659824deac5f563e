//! Resolves a job's `after` dependencies. If one is on a job of another home, it asks that home to report its
//! end.

use sunward_domain::{Dependency, JobId, JobState, RegionName, TeamName};
use sunward_protocol::agent::{PeerEntry, PeerKey};

use super::endings::JobEnd;
use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::state::{Dependencies, Jobs, Ownership, Peers};

/// What is known of a job that another depends on.
enum Upstream {
    Unfinished,
    Ended(JobState),
    /// The team has no such job.
    Unknown,
}

pub struct DependencyController<'a> {
    pub env: &'a Env,
    pub ownership: &'a Ownership,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub dependencies: &'a mut Dependencies,
    pub peers: &'a mut Peers,
}

impl DependencyController<'_> {
    /// Removes a dependency from job `id` if it is decided, and otherwise watches it. Returns the job's end
    /// if the dependency can never be met.
    pub fn resolve(&mut self, id: &JobId, after: &Dependency) -> Option<JobEnd> {
        let team = self.jobs[id].owner.team.clone();
        let failure = match self.upstream(&after.job, &team) {
            _ if self.jobs[id].progress.ending.is_some() => None,
            Upstream::Unfinished => {
                self.dependencies.add_dependent(&after.job, id);
                self.peers.publish(&after.job.home, PeerEntry::Watch { job: after.job.clone(), team });
                return None;
            }
            Upstream::Ended(state) if after.is_met_by(state) => None,
            Upstream::Ended(state) => {
                Some(format!("it needed the {} of {}, which ended as {state}", after.on, after.job))
            }
            Upstream::Unknown => Some(format!("it depends on {}, and there is no such job", after.job)),
        };
        let progress = self.jobs.edit(self.env, id);
        progress.awaits.retain(|other| other != after);
        progress.settled_at = self.env.now;
        self.unwatch(&after.job, id, team);
        let reason = failure?;
        // The job's other dependencies need no watching any more.
        self.out.enqueue(id);
        Some(JobEnd::without_running(JobState::Cancelled, reason))
    }

    fn upstream(&self, job: &JobId, team: &TeamName) -> Upstream {
        if self.env.is_peer(&job.home) {
            return match self.peers.row(&job.home, &PeerKey::Ended(job.clone(), team.clone())) {
                Some(PeerEntry::Ended { state, .. }) => state.map_or(Upstream::Unknown, Upstream::Ended),
                _ => Upstream::Unfinished,
            };
        }
        self.jobs
            .end_state(job, team)
            .map_or(Upstream::Unknown, |state| state.map_or(Upstream::Unfinished, Upstream::Ended))
    }

    fn unwatch(&mut self, job: &JobId, dependent: &JobId, team: TeamName) {
        self.dependencies.remove_dependent(job, dependent);
        let is_teammate = |other: &JobId| self.jobs.get(other).is_some_and(|other| other.owner.team == team);
        if !self.dependencies.dependents_of(job).any(is_teammate) {
            self.peers.withdraw(&job.home, PeerKey::Watch(job.clone(), team));
        }
    }

    /// Wakes the jobs that wait for `job`, and reports its end to the regions that do. A recovering region
    /// reports nothing, because a job that it does not know may yet be found on a node.
    pub fn notify_waiters(&mut self, job: &JobId) {
        if self.ownership.is_recovering() {
            return;
        }
        self.out.enqueue_all(self.dependencies.dependents_of(job));
        for (peer, team) in self.dependencies.watchers_of(job) {
            let state = match self.upstream(job, team) {
                Upstream::Unfinished => continue,
                Upstream::Ended(state) => Some(state),
                Upstream::Unknown => None,
            };
            self.peers.publish(peer, PeerEntry::Ended { job: job.clone(), team: team.clone(), state });
        }
    }

    /// Answers every region that waits for a job of this one.
    pub fn notify_all_watchers(&mut self) {
        let watched: Vec<_> = self.dependencies.watched().cloned().collect();
        watched.iter().for_each(|job| self.notify_waiters(job));
    }

    pub fn add_watcher(&mut self, peer: &RegionName, job: &JobId, team: TeamName) {
        self.dependencies.add_watcher(job, peer, team);
        self.notify_waiters(job);
    }

    pub fn remove_watcher(&mut self, peer: &RegionName, job: JobId, team: TeamName) {
        self.dependencies.remove_watcher(&job, peer, &team);
        self.peers.withdraw(peer, PeerKey::Ended(job, team));
    }
}
