//! The target's half of a handoff: hold room, copy the files, then answer the offer once and for all.

use std::collections::BTreeMap;

use sunward_domain::reason::Note;
use sunward_domain::{FileSet, Job, JobId, RegionName, TeamName, Timestamp};
use sunward_protocol::agent::{PeerEntry, PeerKey, Preparation, Prepare, Reply};

use super::placing::{Rent, Search};
use super::queue::Rank;
use super::{CopyFiles, JobRecord, Receipt, Record, Region, Task};

/// A job that another region holds and means to hand to this one.
pub(super) struct Guest {
    from: RegionName,
    prepare: Prepare,
    arrived_at: Timestamp,
    expires_at: Timestamp,
    asked_for: Vec<FileSet>,
    copied: Vec<FileSet>,
    /// How far the copy under way has come.
    bytes_copied: u64,
    refusal: Option<String>,
}

impl Guest {
    /// What must be copied for job `id`, and from where.
    fn files<'a>(&'a self, id: &'a JobId) -> impl Iterator<Item = (FileSet, &'a RegionName)> {
        self.prepare
            .inputs
            .zip(Some(&id.home))
            .into_iter()
            .chain(self.prepare.checkpoint.zip(Some(&self.from)))
    }

    fn has(&self, files: Option<FileSet>) -> bool {
        files.is_none_or(|files| self.copied.contains(&files))
    }
}

impl Region {
    pub(super) fn welcome(&mut self, from: &RegionName, prepare: Prepare) {
        let id = prepare.job.clone();
        if self.holds(&id) {
            // The sender has given the job away since it wrote this.
            return;
        }
        let expires_at = self.now + prepare.timeout;
        match self
            .guests
            .get_mut(&id)
            .filter(|guest| guest.from == *from && guest.prepare.ticket == prepare.ticket)
        {
            Some(guest) => (guest.prepare, guest.expires_at) = (prepare, expires_at),
            None => {
                self.dismiss_guest(&id);
                self.advance_placing(&id);
                let obstacles = prepare.request.needs.obstacles(&self.topology, &id.home, self.spec());
                let guest = Guest {
                    from: from.clone(),
                    refusal: obstacles.first().map(|(place, why)| format!("{place}: {why}")),
                    prepare,
                    arrived_at: self.now,
                    expires_at,
                    asked_for: Vec::new(),
                    copied: Vec::new(),
                    bytes_copied: 0,
                };
                self.guests.insert(id.clone(), guest);
            }
        }
        self.mark(&id);
    }

    pub(super) fn guest_search(&self, id: &JobId) -> Option<Search> {
        let guest = self.guests.get(id).filter(|guest| guest.refusal.is_none() && guest.prepare.hold_room)?;
        // No GPU stands idle while a dataset crosses.
        self.has_datasets(&guest.prepare.request.needs.datasets).then_some(())?;
        Some(Search {
            request: guest.prepare.request.clone(),
            rank: Rank { own_priority: Default::default(), start_by: guest.arrived_at, job: id.clone() },
            is_express: false,
            is_counted: guest.prepare.is_running,
            only: guest.prepare.cluster.as_ref().and_then(|cluster| self.pool_named(cluster)),
            may_take_spot: false,
            rent: Rent::Cheapest,
        })
    }

    pub(super) fn advance_guest(&mut self, id: &JobId) {
        let Some(guest) = self.guests.get(id) else { return };
        let (is_planned, expires_at, is_open) =
            (guest.prepare.cluster.is_some(), guest.expires_at, guest.refusal.is_none());
        let is_roomless = self.is_roomless(id);
        if is_open && self.is_time(id, expires_at) {
            self.refuse_guest(
                id,
                if is_roomless { "it had no room" } else { "it was not ready in time" }.into(),
            );
        } else if is_open && is_planned && is_roomless {
            // The planner saw room that has since gone. A person's wish is worth waiting for.
            self.refuse_guest(id, "the room had gone".into());
        }
        self.copy_for_guest(id);
        let request = self.guests[id].prepare.request.clone();
        if let Some(next_try) =
            self.guests[id].refusal.is_none().then(|| self.fetch(&request.needs.datasets)).flatten()
        {
            self.alarms.set(id, next_try);
        }
        let guest = &self.guests[id];
        let Prepare { ticket, inputs, checkpoint, hold_room, .. } = guest.prepare;
        let has_data =
            guest.has(inputs) && guest.has(checkpoint) && self.has_datasets(&request.needs.datasets);
        let is_ready = has_data && (!hold_room || self.has_vacant_claim(id));
        let state = match &guest.refusal {
            Some(message) => Some(Preparation::Refused { message: message.clone() }),
            None if is_ready => Some(Preparation::Ready { checkpoint }),
            None => (guest.bytes_copied > 0).then_some(Preparation::Copying { bytes: guest.bytes_copied }),
        };
        let link = self.peers.get_mut(&guest.from).expect("guests come from peers");
        match state {
            Some(state) => {
                link.set(PeerEntry::Reply { job: id.clone(), reply: Reply::Preparation { ticket, state } })
            }
            None => link.remove(PeerKey::Reply(id.clone())),
        }
    }

    /// Egress costs money, so nothing is copied until room is held or being rented.
    fn copy_for_guest(&mut self, id: &JobId) {
        let has_room =
            self.claim_of(id).is_some() || self.queue.get(id).is_some_and(|want| want.rent.is_some());
        let is_worthwhile =
            |guest: &&mut Guest| guest.refusal.is_none() && (has_room || !guest.prepare.hold_room);
        let Some(guest) = self.guests.get_mut(id).filter(is_worthwhile) else { return };
        let unasked = guest.files(id).filter(|(files, _)| !guest.asked_for.contains(files));
        let unasked: Vec<_> = unasked.map(|(files, from)| (files, from.clone())).collect();
        guest.asked_for.extend(unasked.iter().map(|(files, _)| *files));
        let (account, timeout) = (guest.prepare.request.account.clone(), guest.prepare.timeout);
        for (files, from) in unasked {
            self.charge_egress(
                Some(account.clone()),
                self.topology.transfer(&from, &self.name, files.bytes).cost,
            );
            self.out.tasks.push(Task::Copy(CopyFiles {
                job: id.clone(),
                team: account.team.clone(),
                from,
                files,
                timeout,
            }));
        }
    }

    pub(super) fn files_of_guests(&self) -> impl Iterator<Item = (TeamName, FileSet)> {
        let files =
            self.guests.iter().flat_map(|(id, guest)| guest.files(id).map(move |(files, _)| (guest, files)));
        files.map(|(guest, files)| (guest.prepare.request.account.team.clone(), files))
    }

    pub(super) fn inbound_bytes(&self) -> BTreeMap<RegionName, u64> {
        let mut bytes = BTreeMap::new();
        for (id, guest) in self.guests.iter().filter(|(_, guest)| guest.refusal.is_none()) {
            for (files, from) in guest.files(id).filter(|(files, _)| !guest.copied.contains(files)) {
                *bytes.entry(from.clone()).or_default() += files.bytes;
            }
        }
        bytes
    }

    /// The link may be slower than the topology says. Whether to go on waiting is for the holder to say.
    pub(super) fn hear_copying(&mut self, id: &JobId, bytes: u64) {
        if let Some(guest) = self.guests.get_mut(id) {
            (guest.bytes_copied, guest.expires_at) = (bytes, self.now + guest.prepare.timeout);
            self.mark(id);
        }
    }

    pub(super) fn hear_copied(&mut self, id: &JobId, files: FileSet, result: Result<(), String>) {
        let Some(guest) = self.guests.get_mut(id).filter(|guest| guest.asked_for.contains(&files)) else {
            return;
        };
        match result {
            Ok(()) => guest.copied.push(files),
            Err(message) => self.refuse_guest(id, format!("its files could not be copied: {message}")),
        }
        self.mark(id);
    }

    fn refuse_guest(&mut self, id: &JobId, message: String) {
        if let Some(guest) = self.guests.get_mut(id) {
            guest.refusal.get_or_insert(message);
        }
    }

    pub(super) fn dismiss_guest_of(&mut self, from: &RegionName, id: &JobId) {
        if self.guests.get(id).is_some_and(|guest| guest.from == *from) {
            self.dismiss_guest(id);
        }
    }

    pub(super) fn dismiss_guest(&mut self, id: &JobId) {
        let Some(guest) = self.guests.remove(id) else { return };
        self.peers.get_mut(&guest.from).expect("guests come from peers").remove(PeerKey::Reply(id.clone()));
        self.out
            .tasks
            .extend((guest.copied.len() < guest.asked_for.len()).then(|| Task::DropCopies(id.clone())));
        self.mark(id);
    }

    pub(super) fn answer_offer(&mut self, from: &RegionName, job: Job) {
        let (id, epoch) = (job.id.clone(), job.progress.epoch);
        if self.receipts.get(&(from.clone(), id.clone())).is_some_and(|receipt| receipt.epoch == epoch) {
            return;
        }
        let checkpoint = job.progress.checkpoint.map(|checkpoint| checkpoint.files);
        let is_prepared = self.guests.get(&id).is_some_and(|guest| {
            guest.from == *from
                && guest.refusal.is_none()
                && guest.has(guest.prepare.inputs)
                && guest.has(checkpoint)
        });
        let is_newer = self.jobs.get(&id).is_none_or(|known| known.job.progress.epoch < epoch);
        let is_lawful = job.progress.sync_number == self.roll(&id.home).number
            && self.bar_to_handoff(&id, from).is_none();
        // The region that was restored may have said yes, and passed the job on. The home will find out.
        let accepted = self.is_recovering()
            || (is_prepared && is_newer && is_lawful && job.progress.holder == self.name);
        self.dismiss_guest_of(from, &id);
        match (self.is_recovering(), accepted) {
            (true, _) => self.hear_reminder(from, job),
            (false, true) => self.take_over(from, job),
            (false, false) => {}
        }
        let receipt = Receipt { from: from.clone(), job: id, epoch, accepted };
        self.out.records.push(Record::Receipt(receipt.clone()));
        self.state_receipt(receipt);
    }

    fn take_over(&mut self, from: &RegionName, job: Job) {
        let id = job.id.clone();
        let known = self.jobs.remove(&id);

        let is_cancelled =
            self.home_cancels(&id) || known.as_ref().is_some_and(|known| known.job.progress.cancelled);
        self.insert_job(JobRecord::new(job, known.and_then(|known| known.key)));
        self.note(&id, Note::Arrived { from: from.clone(), to: self.name.clone() });
        let now = self.now;
        let progress = self.change(&id);
        progress.cancelled |= is_cancelled;
        progress.settled_at = now;
        // The checkpoint before stays where it is. It is worth a copy only if the job may fail to read this one.
        if progress.previous_in.is_none()
            || progress.checkpoint.is_none_or(|last| last.noticed_bytes.is_none())
        {
            progress.previous_checkpoint = None;
            progress.previous_in = None;
        }
    }

    pub(super) fn state_receipt(&mut self, receipt: Receipt) {
        if let Some(link) = self.peers.get_mut(&receipt.from) {
            let reply = Reply::Answer { epoch: receipt.epoch, accepted: receipt.accepted };
            link.set(PeerEntry::Reply { job: receipt.job.clone(), reply });
        }
        self.receipts.insert((receipt.from.clone(), receipt.job.clone()), receipt);
    }

    /// A sender withdraws its offer only after storing our answer, so it can never ask again.
    pub(super) fn drop_receipts(&mut self, peer: &RegionName) {
        let Some(link) = self.peers.get_mut(peer).filter(|link| link.is_synced()) else { return };
        self.receipts.retain(|(from, id), receipt| {
            let offer = link.mirrored(&PeerKey::Handoff(id.clone()));
            let stays = from != peer
                || matches!(offer, Some(PeerEntry::Offer(job)) if job.progress.epoch == receipt.epoch);
            if !stays {
                link.remove(PeerKey::Reply(id.clone()));
                self.out.records.push(Record::ForgetReceipt(from.clone(), id.clone()));
            }
            stays
        });
    }
}
