//! Stores each change to a job, and keeps its home and its holder informed of each other.
//!
//! The holder reports a job's progress to its home, and the home forwards a cancel to the holder.

use sunward_domain::reason::Note;
use sunward_domain::{Job, JobId, Progress, RegionName, Terms};
use sunward_protocol::agent::{PeerEntry, PeerKey};

use super::checkpoints;
use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::state::{Jobs, Outbound, Ownership, Peers};

pub struct FederationController<'a> {
    pub env: &'a Env,
    pub outbound: &'a Outbound,
    pub ownership: &'a Ownership,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub peers: &'a mut Peers,
}

impl FederationController<'_> {
    /// Stores every job that has changed, and publishes what the peers must know of it.
    pub fn store_changes(&mut self) {
        for id in self.jobs.take_dirty() {
            self.publish(&id);
            self.jobs.store(self.out, id);
        }
    }

    /// Sets each peer's rows about a job to match its record, and removes those that no longer apply.
    pub fn publish(&mut self, id: &JobId) {
        let record = self.jobs.record(id);
        // A job that has never been handed over concerns no peer.
        if record.is_some_and(|record| record.job.progress.epoch == 0) {
            return;
        }
        let offered = record.filter(|record| record.is_offered).map(|record| &record.job);
        let settled = record.filter(|record| !record.is_offered).map(|record| &record.job);
        let preparing_with = self.outbound.get(id).map(|moving| moving.to());
        for (peer, link) in self.peers.links_mut() {
            let is_held_by_peer = |job: &&Job| job.progress.holder == *peer;
            let mut set = |key: PeerKey, row: Option<PeerEntry>| match row {
                Some(row) => link.set(row),
                None => link.remove(key),
            };
            let offer = offered.filter(is_held_by_peer).map(|job| PeerEntry::Offer(job.clone().into()));
            // The request to prepare has the same key as the offer, and must stay until that replaces it.
            if offer.is_some() || preparing_with != Some(peer) {
                set(PeerKey::Handoff(id.clone()), offer);
            }
            let reported = settled.filter(|job| job.progress.holder == self.env.name && id.home == *peer);
            let status = |job: &Job| PeerEntry::Status {
                job: id.clone(),
                terms: job.terms,
                progress: job.progress.clone().into(),
            };
            set(PeerKey::Status(id.clone()), reported.map(status));
            let unfinished_there =
                settled.filter(is_held_by_peer).filter(|job| job.progress.ending.is_none());
            let is_cancelled = unfinished_there.is_some_and(|job| job.progress.cancelled);
            set(PeerKey::Cancel(id.clone()), is_cancelled.then(|| PeerEntry::Cancel { job: id.clone() }));
            if !self.ownership.is_empty() {
                // A restored peer is sent each job of which one of the two is the home, and the other the
                // holder.
                let shared = match &id.home {
                    _ if !self.ownership.of(peer).is_recovering => None,
                    home if *home == self.env.name => unfinished_there,
                    home if home == peer => settled,
                    _ => None,
                };
                set(
                    PeerKey::JobResync(id.clone()),
                    shared.map(|job| PeerEntry::JobResync(job.clone().into())),
                );
            }
        }
    }

    /// Becomes the holder of a job whose offer this region accepts.
    pub fn take_over(&mut self, from: &RegionName, job: Job) {
        let id = job.id.clone();
        let is_cancelled =
            self.peers.home_cancels(&id) || self.jobs.get(&id).is_some_and(|known| known.progress.cancelled);
        let checkpoints_before = job.progress.stored_checkpoints();
        self.jobs.take_over(job);
        self.publish(&id);
        self.out.enqueue(&id);
        self.jobs.note(
            self.env,
            self.out,
            &id,
            Note::Arrived { from: from.clone(), to: self.env.name.clone() },
        );
        let progress = self.jobs.edit(self.env, &id);
        progress.cancelled |= is_cancelled;
        progress.settled_at = self.env.now;
        progress.arrived_at = Some(self.env.now);
        // The previous checkpoint was not copied here. It stays as a fallback only if the latest is a
        // detected save, which the job may turn out to be unable to read.
        if progress.previous_in.is_none()
            || progress.checkpoint.is_none_or(|latest| latest.detected_bytes.is_none())
        {
            progress.previous_checkpoint = None;
            progress.previous_in = None;
        }
        checkpoints::release_superseded(self.out, &self.jobs[&id], checkpoints_before);
    }

    /// Handles a holder's report of a job of this home. Returns true if it reports that the job has ended. A
    /// report that is stale or cannot be trusted is ignored, and gives false.
    pub fn on_status(&mut self, from: &RegionName, id: &JobId, terms: Terms, progress: Progress) -> bool {
        // A recovering region ignores these reports, since its peers send it the whole jobs.
        let is_trusted = id.home == self.env.name
            && progress.holder == *from
            && !self.ownership.is_lost(from)
            && !self.ownership.is_recovering();
        let Some(known) = self.jobs.get(id) else { return false };
        let has_just_ended = known.progress.ending.is_none() && progress.ending.is_some();
        if !(is_trusted && self.jobs.merge_report(id, terms, progress)) {
            return false;
        }
        self.out.enqueue(id);
        has_just_ended
    }

    /// Forgets the finished jobs of `home` whose results it has acknowledged. A recovering home acknowledges
    /// reports that it ignores, so those do not count.
    pub fn forget_reported(&mut self, home: &RegionName) {
        if self.ownership.of(home).is_recovering {
            return;
        }
        let link = self.peers.link(home);
        let is_reported =
            |id: &&JobId| id.home == *home && link.is_delivered(&PeerKey::Status((*id).clone()));
        for id in self.jobs.unreported().filter(is_reported).cloned().collect::<Vec<_>>() {
            self.peers.remember_reported(self.jobs[&id].clone());
            self.jobs.forget(&id);
        }
    }
}
