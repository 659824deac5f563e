//! A job away from home: its holder reports to the home, and the home forwards a cancel.

use sunward_domain::{Job, JobId, Progress, RegionName, Terms};
use sunward_protocol::agent::{PeerEntry, PeerKey};

use super::{Record, Region};

impl Region {
    /// States, to each peer, what it must know of this job as it is now stored.
    pub(super) fn tell_peers(&mut self, id: &JobId) {
        let record = self.jobs.get(id);
        if record.is_some_and(|record| record.job.progress.epoch == 0) {
            return;
        }
        match record.is_some_and(|record| record.is_offered) {
            true => self.offered.insert(id.clone()),
            false => self.offered.remove(id),
        };
        let is_preparing_with = self.moves.get(id).map(|moving| &moving.to);
        for (peer, link) in &mut self.peers {
            let is_holder = |progress: &Progress| progress.holder == *peer;
            match record.filter(|record| record.is_offered && is_holder(&record.job.progress)) {
                Some(record) => link.set(PeerEntry::Offer(record.job.clone().into())),
                None if is_preparing_with == Some(peer) => {}
                None => link.remove(PeerKey::Handoff(id.clone())),
            }
            let job = record.filter(|record| !record.is_offered).map(|record| &record.job);
            let progress = job.map(|job| &job.progress);
            match job.filter(|job| job.progress.holder == self.name && id.home == *peer) {
                Some(Job { terms, progress, .. }) => link.set(PeerEntry::Status {
                    job: id.clone(),
                    terms: *terms,
                    progress: progress.clone().into(),
                }),
                None => link.remove(PeerKey::Status(id.clone())),
            }
            match progress
                .filter(|progress| is_holder(progress) && progress.cancelled && progress.ending.is_none())
            {
                Some(_) => link.set(PeerEntry::Cancel { job: id.clone() }),
                None => link.remove(PeerKey::Cancel(id.clone())),
            }
            if self.syncs.is_empty() {
                continue;
            }
            let concerns_both = |job: &&Job| match id.home == self.name {
                true => is_holder(&job.progress) && job.progress.ending.is_none(),
                false => id.home == *peer,
            };
            match job
                .filter(concerns_both)
                .filter(|_| self.syncs.get(peer).is_some_and(|roll| roll.is_recovering))
            {
                Some(job) => link.set(PeerEntry::JobResync(job.clone().into())),
                None => link.remove(PeerKey::JobResync(id.clone())),
            }
        }
    }

    pub(super) fn hear_status(&mut self, from: &RegionName, id: &JobId, terms: Terms, progress: Progress) {
        // While it recovers, reminders say the same and more.
        let counts =
            id.home == self.name && progress.holder == *from && !self.is_lost(from) && !self.is_recovering();
        let Some(record) = self.jobs.get_mut(id).filter(|_| counts) else {
            return;
        };
        let known = &record.job.progress;
        if (progress.epoch, progress.revision) <= (known.epoch, known.revision) {
            return;
        }
        let has_just_ended = known.ending.is_none() && progress.ending.is_some();
        record.job.progress = Progress { cancelled: known.cancelled || progress.cancelled, ..progress };
        (record.job.terms, record.is_offered) = (terms, false);
        self.changed.insert(id.clone());
        self.mark(id);
        if has_just_ended {
            self.note_ending(id);
        }
    }

    pub(super) fn cancel(&mut self, id: &JobId) {
        let is_open = |progress: &Progress| progress.ending.is_none() && !progress.cancelled;
        if self.jobs.get(id).is_some_and(|record| is_open(&record.job.progress)) {
            self.change(id).cancelled = true;
            self.mark(id);
        }
    }

    pub(super) fn home_cancels(&self, id: &JobId) -> bool {
        self.peers.get(&id.home).is_some_and(|home| home.mirrored(&PeerKey::Cancel(id.clone())).is_some())
    }

    pub(super) fn forget_if_done(&mut self, id: &JobId) {
        let Some(ending) = self.jobs.get(id).and_then(|record| record.job.progress.ending.as_ref()) else {
            return;
        };
        if id.home != self.name {
            self.reporting.insert(id.clone());
        } else if id.task.is_none() && self.is_time(id, ending.at + self.policy.jobs.keep_finished) {
            let tasks = self.tasks_of(id).map(|task| task.id.clone());
            let statuses: Vec<_> = tasks.chain([id.clone()]).map(|id| self.status(&id)).collect();
            for status in statuses {
                self.forget(&status.summary.id);
                self.out.records.push(Record::Archived(status.into()));
            }
        }
    }

    pub(super) fn forget(&mut self, id: &JobId) {
        if let Some(record) = self.jobs.remove(id) {
            self.keys.remove(&record);
            self.reporting.remove(id);
            self.changed.insert(id.clone());
        }
    }
}
