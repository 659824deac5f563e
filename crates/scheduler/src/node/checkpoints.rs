//! One rank's snapshots, from the job's request or the region's round to the end of their upload.

use serde::{Deserialize, Serialize};
use sunward_domain::{Duration, FileSet, Timestamp};
use sunward_protocol::agent::{Noticed, Part, RankOrder, RankStatus, Saves};

use super::autosave::Autosave;
use super::{Context, Out, Work};

/// What must outlive the agent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Serials {
    /// The latest that the job has asked for.
    asked: u32,
    /// The latest that has been taken, or has failed.
    taken: u32,
    /// The newest snapshot that is whole and is not uploaded yet.
    unsent: Option<Snapshot>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Snapshot {
    serial: u32,
    /// How long the rank had run when it was begun.
    elapsed: Duration,
    /// `None` if the job asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    noticed: Option<Noticed>,
}

/// The rank that a call is about.
pub(super) struct Rank<'a> {
    pub order: &'a RankOrder,
    /// How long it has run.
    pub elapsed: Duration,
    pub context: &'a Context,
    pub out: &'a mut Out,
}

impl Rank<'_> {
    fn ask(&mut self, work: Work) {
        self.out.tasks.push((self.order.run.attempt.clone(), work));
    }

    fn is_in_a_gang(&self) -> bool {
        self.order.run.shape.nodes > 1
    }

    fn checkpoint_every(&self) -> Duration {
        self.order.run.checkpoint_every.unwrap_or(self.context.checkpoint_every)
    }
}

pub(super) struct Checkpoints {
    serials: Serials,
    /// The job has asked for a checkpoint and is standing still.
    job_waits: bool,
    snapshotting: Option<Snapshot>,
    /// Rank 0's part of a gang's checkpoint, kept back until every rank has taken its own.
    held: Option<Snapshot>,
    uploading: Option<Snapshot>,
    /// The serial of the latest snapshot that is whole.
    whole: u32,
    uploaded: Option<Part>,
    /// When the job last asked for a checkpoint, or was asked to.
    prompted_at: Timestamp,
    /// `None` unless its files are being watched.
    autosave: Option<Autosave>,
    /// They have not been yet, and the job has asked for no commit.
    may_watch: bool,
}

impl Checkpoints {
    pub fn new(serials: Serials, now: Timestamp) -> Self {
        Self {
            serials,
            job_waits: false,
            snapshotting: None,
            held: None,
            uploading: None,
            whole: 0,
            uploaded: None,
            prompted_at: now,
            autosave: None,
            may_watch: serials.asked == 0,
        }
    }

    pub fn serials(&self) -> Serials {
        self.serials
    }

    pub fn is_busy(&self) -> bool {
        self.snapshotting.is_some() || self.uploading.is_some()
    }

    /// For a rank whose processes have just been launched, and so have changed nothing.
    pub fn launch(&mut self, rank: &mut Rank) {
        self.prompted_at = rank.context.now;
        self.watch_if_ordered(Saves::Settled(Default::default()), rank);
    }

    fn watch_if_ordered(&mut self, saves: Saves, rank: &mut Rank) {
        let Some(order) = rank.order.run.autosave.as_ref().filter(|_| self.may_watch) else { return };
        self.may_watch = false;
        self.autosave = Some(Autosave::new(saves, rank.context.now));
        rank.ask(Work::Watch { elapsed: rank.elapsed, settle: order.settle, is_gang: rank.is_in_a_gang() });
    }

    pub fn hear_saves(&mut self, saves: Saves) {
        if let Some(autosave) = &mut self.autosave {
            autosave.saves = saves;
        }
    }

    /// Returns whether its files were being watched.
    pub fn stop_watching(&mut self) -> bool {
        self.may_watch = false;
        self.autosave.take().is_some()
    }

    pub fn hear_request(&mut self, rank: &mut Rank) {
        if rank.order.rank != 0 {
            return rank.ask(Work::Release);
        }
        self.job_waits = true;
        // From here on only requests commit. A round may have been ordered with the next serial already.
        let was_watched = self.stop_watching();
        if was_watched {
            rank.ask(Work::Unwatch);
        }
        let latest = self.snapshotting.map_or(self.serials.taken, |snapshot| snapshot.serial);
        self.serials.asked = self.serials.asked.max(latest) + u32::from(was_watched) + 1;
        if !rank.is_in_a_gang() {
            self.take_requested(self.serials.asked, rank);
        }
    }

    pub fn hear_snapshot(&mut self, serial: u32, is_whole: bool, rank: &mut Rank) {
        let Some(snapshot) = self.snapshotting.take_if(|snapshot| snapshot.serial == serial) else {
            return rank.ask(Work::DropSnapshot { serial });
        };
        self.serials.taken = serial;
        let is_requested = snapshot.noticed.is_none();
        let waits_for_other_ranks = is_requested && rank.is_in_a_gang() && rank.order.rank == 0;
        let has_job_gone_on = waits_for_other_ranks && !(self.job_waits && serial == self.serials.asked);
        if !is_whole || has_job_gone_on {
            self.note_failure(snapshot.elapsed, rank);
            rank.ask(Work::DropSnapshot { serial });
        } else if waits_for_other_ranks {
            self.held = Some(snapshot);
        } else {
            self.whole = serial;
            self.queue_upload(snapshot, rank);
        }
        if is_requested {
            self.prompted_at = rank.context.now;
            if !rank.is_in_a_gang() {
                self.release(rank);
            }
        }
    }

    pub fn hear_upload(&mut self, serial: u32, files: Option<FileSet>, rank: &mut Rank) {
        let Some(Snapshot { elapsed, noticed, .. }) = self.uploading.take_if(|sent| sent.serial == serial)
        else {
            return;
        };
        self.uploaded = files.map(|files| Part { serial, files, elapsed, noticed }).or(self.uploaded);
        self.serials.unsent.take_if(|unsent| unsent.serial == serial);
        if files.is_none() {
            // The region then orders another round.
            self.whole = self.whole.min(serial - 1);
            self.note_failure(elapsed, rank);
        } else if let Some(autosave) = &mut self.autosave {
            autosave.pause_after_commit(
                rank.context.now,
                rank.elapsed - elapsed,
                rank.elapsed,
                rank.checkpoint_every(),
            );
        }
        rank.ask(Work::DropSnapshot { serial });
    }

    /// Returns whether the job may be signalled now. A signal handler may rewrite the files that a requested snapshot is
    /// reading. So a lone rank finishes that first, and a gang, whose other ranks cannot be held back, gives it up.
    pub fn make_way_for_signal(&mut self, rank: &mut Rank) -> bool {
        if self.job_waits && rank.is_in_a_gang() {
            self.give_up_request(rank);
        }
        !self.job_waits
    }

    /// Does whatever is due while the job runs.
    pub fn advance(&mut self, rank: &mut Rank) {
        self.watch_if_ordered(Saves::Changing, rank);
        self.join_gang_request(rank);
        self.join_round(rank);
        self.prompt_if_unsaved(rank);
    }

    pub fn upload_newest(&mut self, rank: &mut Rank) {
        if let (None, Some(snapshot)) = (self.uploading, self.serials.unsent) {
            self.uploading = Some(snapshot);
            rank.ask(Work::Upload { serial: snapshot.serial });
        }
    }

    /// Writes its part of the rank's status.
    pub fn report(&self, status: &mut RankStatus, rank: &mut Rank) {
        (status.asked, status.taken) = (self.serials.asked, self.serials.taken);
        (status.whole, status.part) = (self.whole, self.uploaded);
        if let Some((autosave, order)) = self.autosave.as_ref().zip(rank.order.run.autosave.as_ref()) {
            let (saves, changes_at) = autosave.report(rank.context.now, self.is_busy(), order.is_urgent);
            status.saves = Some(saves);
            rank.out.wake_by(changes_at);
        } else if self.serials.asked > 0 {
            status.saves = None;
        }
    }

    /// For a snapshot that was begun when the rank had run for `began`.
    fn note_failure(&mut self, began: Duration, rank: &Rank) {
        if let Some(autosave) = &mut self.autosave {
            autosave.pause_after_failure(rank.context.now, rank.elapsed - began, rank.checkpoint_every());
        }
    }

    fn take_requested(&mut self, serial: u32, rank: &mut Rank) {
        self.snapshotting = Some(Snapshot { serial, elapsed: rank.elapsed, noticed: None });
        rank.ask(Work::Snapshot { serial, version: None });
    }

    fn join_gang_request(&mut self, rank: &mut Rank) {
        if !rank.is_in_a_gang() {
            return;
        }
        let (take, release) = (rank.order.run.take, rank.order.run.release);
        if take > self.serials.taken && self.snapshotting.is_none() {
            self.take_requested(take, rank);
        }
        if !self.job_waits {
            return;
        }
        if release >= self.serials.asked {
            if let Some(snapshot) = self.held.take() {
                self.queue_upload(snapshot, rank);
            }
            self.release(rank);
        } else if rank.context.now >= rank.context.cluster_away_at {
            // An outage must not block the job.
            self.give_up_request(rank);
        } else {
            rank.out.wake_by(rank.context.cluster_away_at);
        }
    }

    /// Takes this rank's part of the region's round, if its files are still as it reported them.
    fn join_round(&mut self, rank: &mut Rank) {
        let Some(round) = rank.order.run.autosave.as_ref().and_then(|autosave| autosave.round.as_ref())
        else {
            return;
        };
        if round.serial <= self.serials.taken || self.snapshotting.is_some() {
            return;
        }
        let (serial, version) = (round.serial, round.versions.get(usize::from(rank.order.rank)));
        match self.autosave.as_mut().zip(version).and_then(|(autosave, version)| autosave.take(*version)) {
            Some(settled) => {
                let noticed = Some(Noticed { stamp: round.stamp(), last: settled.last });
                self.snapshotting = Some(Snapshot { serial, elapsed: rank.elapsed, noticed });
                rank.ask(Work::Snapshot { serial, version: Some(settled.version) });
            }
            None => self.serials.taken = serial,
        }
    }

    fn prompt_if_unsaved(&mut self, rank: &mut Rank) {
        let every = rank.checkpoint_every();
        if rank.context.now >= self.prompted_at + every {
            self.prompted_at = rank.context.now;
            rank.ask(Work::WantCheckpoint);
        }
        rank.out.wake_by(self.prompted_at + every);
    }

    fn release(&mut self, rank: &mut Rank) {
        self.job_waits = false;
        rank.ask(Work::Release);
    }

    /// Without rank 0's part, a gang's checkpoint never commits.
    fn give_up_request(&mut self, rank: &mut Rank) {
        if let Some(Snapshot { serial, .. }) = self.held.take() {
            rank.ask(Work::DropSnapshot { serial });
        }
        self.release(rank);
    }

    /// Only the newest snapshot waits, so a long outage does not fill the disk.
    fn queue_upload(&mut self, snapshot: Snapshot, rank: &mut Rank) {
        if let Some(older) =
            self.serials.unsent.replace(snapshot).filter(|older| Some(*older) != self.uploading)
        {
            rank.ask(Work::DropSnapshot { serial: older.serial });
        }
    }
}
