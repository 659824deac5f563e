//! Who holds each of a home's jobs, once a region has been lost or restored.
//!
//! The home opens a roll call. Each region that hears of it stops handing over and taking that home's jobs,
//! sees its offers of them answered, and says that it is present. From then on its jobs stay put, so one
//! that nobody present claims was with those who are not, and the home takes it back.

use std::collections::BTreeSet;

use sunward_domain::reason::{FleetNote, Note};
use sunward_domain::{Job, JobId, RegionName};
use sunward_protocol::agent::{OwnershipSync, PeerEntry, PeerKey};
use sunward_protocol::api::{ApiError, Caller, ErrorCode};

use super::events::Happening;
use super::{Record, Region};
use crate::machine::next_session;

static NO_ROLL: OwnershipSync =
    OwnershipSync { number: 0, is_open: false, lost: BTreeSet::new(), incarnation: 0, is_recovering: false };

impl Region {
    pub(super) fn roll(&self, home: &RegionName) -> &OwnershipSync {
        self.syncs.get(home).unwrap_or(&NO_ROLL)
    }

    pub(super) fn is_lost(&self, region: &RegionName) -> bool {
        self.roll(&self.name).lost.contains(region)
    }

    /// Why the job may not pass between this region and `other` now.
    pub(super) fn bar_to_handoff(&self, id: &JobId, other: &RegionName) -> Option<String> {
        let OwnershipSync { is_open, lost, .. } = self.roll(&id.home);
        match [other, &self.name].into_iter().find(|region| lost.contains(*region)) {
            Some(region) => Some(format!("{region} has been declared lost")),
            None => is_open.then(|| format!("{} is finding out who holds its jobs", id.home)),
        }
    }

    pub(super) fn declare_lost(&mut self, caller: &Caller, region: RegionName) -> Result<(), ApiError> {
        caller.check_operator()?;
        self.topology.known_region(&region).map_err(|problem| ErrorCode::NotFound.because(problem))?;
        if region != self.name && !self.is_lost(&region) {
            self.record(FleetNote::DeclaredLost { by: caller.user().clone(), region: region.clone() });
            self.open_roll(Some(region));
        }
        Ok(())
    }

    fn open_roll(&mut self, lost: Option<RegionName>) {
        let now = self.now;
        self.change_roll(|roll| {
            (roll.number, roll.is_open) = (next_session(roll.number, now), true);
            roll.lost.extend(lost);
        });
        self.marked.extend(self.moves.keys().cloned());
    }

    pub(super) fn change_roll(&mut self, change: impl FnOnce(&mut OwnershipSync)) {
        let roll = self.syncs.entry(self.name.clone()).or_default();
        change(roll);
        self.out.records.push(Record::OwnershipSync(self.name.clone(), roll.clone()));
        self.state_roll();
    }

    pub(super) fn state_roll(&mut self) {
        if let Some(roll) = self.syncs.get(&self.name) {
            self.peers.values_mut().for_each(|link| link.set(PeerEntry::OwnershipSync(roll.clone())));
        }
    }

    /// It is stored, so that a restart does not let a job through.
    pub(super) fn hear_roll(&mut self, home: &RegionName) {
        let mut roll = match self.peers[home].mirrored(&PeerKey::OwnershipSync) {
            Some(PeerEntry::OwnershipSync(roll)) => roll.clone(),
            _ if self.peers[home].is_synced() => OwnershipSync::default(),
            _ => return,
        };
        let known = self.roll(home);
        // It may have written a region off since its backup.
        roll.lost.extend(known.lost.iter().filter(|_| roll.is_recovering && roll.is_open).cloned());
        if roll == *known {
            return;
        }
        // Once more when it has recovered, in case it did not wait for the reminders.
        let is_restored = (roll.incarnation, roll.is_recovering) != (known.incarnation, known.is_recovering);
        self.out.records.push(Record::OwnershipSync(home.clone(), roll.clone()));
        self.syncs.insert(home.clone(), roll.clone());
        if is_restored {
            self.open_roll(None);
        }
        for id in self.jobs_where(|job| job.id.home == *home || job.progress.holder == *home) {
            let is_void =
                roll.lost.contains(&self.name) || roll.lost.contains(&self.job(&id).progress.holder);
            if id.home == *home && is_void {
                self.give_up(&id);
            }
            self.tell_peers(&id);
            self.mark(&id);
        }
    }

    /// Its nodes kill what they no longer have an order for.
    fn give_up(&mut self, id: &JobId) {
        let job = self.job(id);
        let pool = job.progress.live().and_then(|attempt| self.pool_named(&attempt.cluster));
        if self.holds(id) {
            let note =
                Note::Superseded { state: job.progress.state(), attempts: job.progress.attempts_made() };
            self.record(Happening::Job(id.clone(), job.owner.team.clone(), note));
        }
        pool.into_iter().for_each(|pool| self.vacate(pool, id));
        self.running.remove(id);
        self.setbacks.remove(id);
        self.drop_move(id);
        self.forget(id);
    }

    /// Whether `peer` has answered this region's latest roll call, and if so whether it has reminded it too.
    pub(super) fn answer_of(&self, peer: &RegionName) -> Option<bool> {
        let link = Some(&self.peers[peer]).filter(|link| link.is_whole())?;
        match link.mirrored(&PeerKey::SyncAck)? {
            PeerEntry::SyncAck { number, has_reminded, .. } if *number == self.roll(&self.name).number => {
                Some(*has_reminded)
            }
            _ => None,
        }
    }

    pub(super) fn unheard_peers(&self) -> impl Iterator<Item = &RegionName> {
        let roll = self.roll(&self.name);
        self.peers.keys().filter(|peer| !self.is_lost(peer)).filter(move |peer| match self.answer_of(peer) {
            None => roll.is_open || roll.is_recovering,
            Some(has_reminded) => roll.is_recovering && !has_reminded,
        })
    }

    /// Call it when every change has been stated. Returns whether there are more.
    pub(super) fn review_rolls(&mut self) -> bool {
        if self.syncs.is_empty() {
            return false;
        }
        if self.recall_losses() || self.close_roll() || self.welcome_back() || self.finish_recovery() {
            return true;
        }
        for home in self.peers.keys().cloned().collect::<Vec<_>>() {
            let Some(roll) = self.syncs.get(&home) else { continue };
            let has_reminded = roll.is_recovering && !self.roll(&self.name).is_open && !self.is_lost(&home);
            if !(roll.is_open && self.offered.iter().any(|id| id.home == home)) {
                let present =
                    PeerEntry::SyncAck { number: roll.number, has_reminded, lost: roll.lost.clone() };
                self.peers.get_mut(&home).expect("just listed").set(present);
            }
        }
        false
    }

    fn recall_losses(&mut self) -> bool {
        let roll = self.roll(&self.name);
        let mut answers =
            self.peers.values().filter(|_| roll.is_open).filter_map(|link| link.mirrored(&PeerKey::SyncAck));
        let forgotten = answers.find_map(|answer| match answer {
            PeerEntry::SyncAck { number, lost, .. } if *number == roll.number && roll.is_recovering => {
                lost.difference(&roll.lost).next().cloned()
            }
            _ => None,
        });
        forgotten.map(|region| self.open_roll(Some(region))).is_some()
    }

    fn close_roll(&mut self) -> bool {
        let present = || self.peers.iter().filter(|(peer, _)| !self.is_lost(peer));
        let is_in_doubt = |id: &JobId| {
            id.home == self.name && present().any(|(peer, _)| *peer == self.job(id).progress.holder)
        };
        if !self.roll(&self.name).is_open
            || present().any(|(peer, _)| self.answer_of(peer).is_none())
            || self.offered.iter().any(is_in_doubt)
        {
            return false;
        }
        let astray = self.jobs_where(|job| {
            let (id, holder) = (&job.id, &job.progress.holder);
            let is_away = id.home == self.name && *holder != self.name && job.progress.ending.is_none();
            // A region that is recovering cannot claim its jobs. It is reminded of them instead.
            is_away
                && (self.is_lost(holder) || !self.roll(holder).is_recovering)
                && present().all(|(_, link)| link.mirrored(&PeerKey::Status(id.clone())).is_none())
        });
        self.change_roll(|roll| roll.is_open = false);
        astray.iter().for_each(|id| self.take_back(id));
        true
    }

    fn jobs_where(&self, holds: impl Fn(&Job) -> bool) -> Vec<JobId> {
        self.jobs.iter().filter(|(_, record)| holds(&record.job)).map(|(id, _)| id.clone()).collect()
    }

    /// A lost region that answers has given up all that it had of this home's.
    fn welcome_back(&mut self) -> bool {
        let roll = self.roll(&self.name);
        let is_back =
            |peer: &&RegionName| !roll.is_open && roll.lost.contains(*peer) && self.answer_of(peer).is_some();
        let Some(region) = self.peers.keys().find(is_back).cloned() else { return false };
        self.change_roll(|roll| _ = roll.lost.remove(&region));
        self.record(FleetNote::Rejoined { region });
        true
    }
}
