//! The ownership sync, which settles who holds each of a home's jobs after a region was declared lost or
//! restored.
//!
//! The home opens a sync. Each region that sees it stops handing over or accepting that home's jobs, waits
//! until its own offers of them are answered, and acknowledges. After that no job of the home can move. So a
//! job that no acknowledging region reports must have been in a lost region, and the home takes it back.

use sunward_domain::reason::FleetNote;
use sunward_domain::{Job, JobId, RegionName, UserName};
use sunward_protocol::agent::{OwnershipSync, PeerEntry, PeerKey};

use crate::machine::next_session;
use crate::region::env::Env;
use crate::region::outbox::Outbox;
use crate::region::rules::sync_acks;
use crate::region::state::{Jobs, Outbound, Ownership, Peers};

pub struct OwnershipController<'a> {
    pub env: &'a Env,
    pub jobs: &'a Jobs,
    pub outbound: &'a Outbound,
    pub out: &'a mut Outbox,
    pub ownership: &'a mut Ownership,
    pub peers: &'a mut Peers,
}

/// A step that this region's own sync has taken.
pub enum SyncStep {
    /// The set of lost regions has changed.
    Updated,
    /// The sync has closed, and no region claims these jobs.
    Closed { unclaimed: Vec<JobId> },
}

impl OwnershipController<'_> {
    pub fn declare_lost(&mut self, by: &UserName, region: RegionName) {
        if region != self.env.name && !self.ownership.is_lost(&region) {
            self.out.emit(self.env, FleetNote::DeclaredLost { by: by.clone(), region: region.clone() });
            self.open(Some(region));
        }
    }

    fn open(&mut self, lost: Option<RegionName>) {
        let number = next_session(self.ownership.own().number, self.env.now);
        self.edit_own(|sync| {
            sync.number = number;
            sync.is_open = true;
            sync.lost.extend(lost);
        });
        self.out.enqueue_all(self.outbound.iter().map(|(id, _)| id));
    }

    pub fn end_recovery(&mut self) {
        self.edit_own(|sync| sync.is_recovering = false);
    }

    fn edit_own(&mut self, edit: impl FnOnce(&mut OwnershipSync)) {
        let mut sync = self.ownership.own().clone();
        edit(&mut sync);
        self.ownership.set(self.out, &self.env.name, sync);
        self.publish_own();
    }

    pub fn publish_own(&mut self) {
        if let Some(sync) = self.ownership.get(&self.env.name) {
            self.peers.publish_to_all(&PeerEntry::OwnershipSync(sync.clone()));
        }
    }

    /// Reads the sync that `home` publishes. If it has changed, stores it and returns the jobs of which
    /// `home` is the home or the holder. Otherwise it returns nothing.
    pub fn read_sync(&mut self, home: &RegionName) -> Vec<JobId> {
        let mut sync = match self.peers.row(home, &PeerKey::OwnershipSync) {
            Some(PeerEntry::OwnershipSync(sync)) => sync.clone(),
            _ if self.peers.link(home).is_synced() => OwnershipSync::default(),
            _ => return Vec::new(),
        };
        let known = self.ownership.of(home);
        // A restored home may have forgotten that it declared a region lost after its backup was taken.
        if sync.is_recovering && sync.is_open {
            sync.lost.extend(known.lost.iter().cloned());
        }
        if sync == *known {
            return Vec::new();
        }
        // A restored region may have lost jobs of this home, so this region opens a sync of its own. It opens
        // another when the recovery ends, in case the restored region did not wait for the jobs that were
        // sent to it.
        let must_sync = sync.incarnation != known.incarnation || sync.is_recovering != known.is_recovering;
        self.peers.resend_reported(home, sync.is_recovering);
        self.ownership.set(self.out, home, sync);
        if must_sync {
            self.open(None);
        }
        self.jobs.ids_where(|job| job.id.home == *home || job.progress.holder == *home)
    }

    /// Takes the next step of this region's own sync. Returns `None` if there is no step to take now.
    pub fn step(&mut self) -> Option<SyncStep> {
        if let Some(region) = self.forgotten_loss() {
            self.open(Some(region));
            return Some(SyncStep::Updated);
        }
        if self.can_close() {
            let unclaimed = self.jobs.ids_where(|job| self.is_unclaimed(job));
            self.edit_own(|sync| sync.is_open = false);
            return Some(SyncStep::Closed { unclaimed });
        }
        let region = self.returned_region()?;
        self.edit_own(|sync| _ = sync.lost.remove(&region));
        self.out.emit(self.env, FleetNote::Rejoined { region });
        Some(SyncStep::Updated)
    }

    /// A region that, according to a peer, this region declared lost after its backup was taken. `None` if
    /// there is none.
    fn forgotten_loss(&self) -> Option<RegionName> {
        let sync = self.ownership.own();
        if !(sync.is_open && sync.is_recovering) {
            return None;
        }
        self.peers.names().find_map(|peer| match self.peers.row(peer, &PeerKey::SyncAck)? {
            PeerEntry::SyncAck { number, lost, .. } if *number == sync.number => {
                lost.difference(&sync.lost).next().cloned()
            }
            _ => None,
        })
    }

    /// The peers that have not been declared lost.
    fn members(&self) -> impl Iterator<Item = &RegionName> {
        self.peers.names().filter(|peer| !self.ownership.is_lost(peer))
    }

    fn has_acknowledged(&self, peer: &RegionName) -> bool {
        sync_acks::of_peer(self.ownership, self.peers, peer).is_some()
    }

    fn can_close(&self) -> bool {
        let awaits_answer = |id: &JobId| {
            id.home == self.env.name && self.members().any(|peer| *peer == self.jobs[id].progress.holder)
        };
        self.ownership.own().is_open
            && self.members().all(|peer| self.has_acknowledged(peer))
            && !self.jobs.offered().any(awaits_answer)
    }

    /// Whether this is an unfinished job of this home that is away, and that no member reports. A recovering
    /// holder cannot report its jobs, so those are not unclaimed: they are sent to it instead.
    fn is_unclaimed(&self, Job { id, progress, .. }: &Job) -> bool {
        let holder = &progress.holder;
        id.home == self.env.name
            && *holder != self.env.name
            && progress.ending.is_none()
            && (self.ownership.is_lost(holder) || !self.ownership.of(holder).is_recovering)
            && self.members().all(|peer| self.peers.row(peer, &PeerKey::Status(id.clone())).is_none())
    }

    /// A lost region that has acknowledged the closed sync. It has dropped its copies of this home's jobs by
    /// then.
    fn returned_region(&self) -> Option<RegionName> {
        let sync = self.ownership.own();
        self.peers
            .names()
            .find(|peer| !sync.is_open && sync.lost.contains(*peer) && self.has_acknowledged(peer))
            .cloned()
    }

    /// Acknowledges the other homes' syncs. Every change to a job must have been published first, because an
    /// acknowledgement vouches that the rows before it are complete. A restored home is not acknowledged while
    /// this region `may_find_jobs` of it on its nodes.
    pub fn acknowledge_peers(&mut self, may_find_jobs: bool) {
        for home in self.peers.names().cloned().collect::<Vec<_>>() {
            let Some(sync) = self.ownership.get(&home) else { continue };
            let awaits_answer = sync.is_open && self.jobs.offered().any(|id| id.home == home);
            if awaits_answer || (sync.is_recovering && may_find_jobs) {
                continue;
            }
            let has_sent_jobs =
                sync.is_recovering && !self.ownership.own().is_open && !self.ownership.is_lost(&home);
            self.peers.publish(
                &home,
                PeerEntry::SyncAck { number: sync.number, has_sent_jobs, lost: sync.lost.clone() },
            );
        }
    }
}

/// Whether the job's home has declared this region or the job's holder lost, so that this copy of the job is
/// void.
pub fn is_superseded(env: &Env, ownership: &Ownership, job: &Job) -> bool {
    let lost = &ownership.of(&job.id.home).lost;
    lost.contains(&env.name) || lost.contains(&job.progress.holder)
}
