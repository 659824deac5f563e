//! One rank's snapshots, from their start to the end of their upload. A *snapshot* is a local copy of the
//! job's files. The region commits a checkpoint once every rank has uploaded its snapshot with the same
//! *serial* number.
//!
//! There are two kinds of snapshot:
//!
//! - A **requested** snapshot is taken when the job asks for a commit. The job waits until it is *released*.
//!   In a gang, rank 0 asks, the region orders every rank to take a snapshot, and rank 0 is released when all
//!   have.
//! - A **detected** snapshot is taken while the job keeps running. The region orders a *round* of them, one
//!   for each rank, when every rank reports that its files have settled. A job's first request turns
//!   detection off.

use serde::{Deserialize, Serialize};
use sunward_domain::{Duration, FileSet, Timestamp};
use sunward_protocol::agent::{Detected, Part, RankOrder, RankStatus, Saves};

use super::autosave::Autosave;
use super::{Env, Out, Work};

/// The part of a rank's checkpoint state that is stored, so that it survives a restart of the node agent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Serials {
    /// The number of the snapshot for the job's latest request for a commit, or 0 if it has made none.
    asked: u32,
    /// The number of the latest snapshot that has ended, whether it was taken intact, failed or was skipped.
    taken: u32,
    /// The newest snapshot that was taken intact and whose upload has not finished.
    unsent: Option<Snapshot>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Snapshot {
    serial: u32,
    /// How long the rank had run when the snapshot began.
    elapsed: Duration,
    /// The detected save that the snapshot holds. `None` for a requested snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    detected: Option<Detected>,
}

/// What [`Checkpoints`] needs to know about its rank, and where it puts its tasks.
pub(super) struct RankContext<'a> {
    pub order: &'a RankOrder,
    /// How long the rank has run.
    pub elapsed: Duration,
    pub env: &'a Env,
    pub out: &'a mut Out,
}

impl RankContext<'_> {
    fn start_task(&mut self, work: Work) {
        self.out.tasks.push((self.order.run.attempt.clone(), work));
    }

    fn is_in_a_gang(&self) -> bool {
        self.order.run.shape.nodes > 1
    }

    fn checkpoint_every(&self) -> Duration {
        self.order.run.checkpoint_every.unwrap_or(self.env.checkpoint_every)
    }
}

pub(super) struct Checkpoints {
    serials: Serials,
    /// Whether the job has requested a commit and has not been released yet.
    is_job_waiting: bool,
    /// The snapshot that is being taken.
    snapshotting: Option<Snapshot>,
    /// Rank 0's requested snapshot in a gang. It is not uploaded until every other rank has taken its own.
    awaiting_gang: Option<Snapshot>,
    /// The snapshot that is being uploaded.
    uploading: Option<Snapshot>,
    /// The number of the latest snapshot that was taken intact. It is lowered if the upload fails, so that
    /// the region orders another.
    last_successful: u32,
    /// The latest snapshot that is in the region's store.
    uploaded: Option<Part>,
    /// When the wait before the next prompt to save began: at the launch, the last prompt, or the end of the
    /// last requested snapshot.
    prompt_timer_start: Timestamp,
    /// The state of save detection. `None` unless the job's files are being watched.
    autosave: Option<Autosave>,
    /// Whether watching may still begin. It begins at most once, and never after the job has requested a
    /// commit.
    may_watch: bool,
}

impl Checkpoints {
    pub fn new(serials: Serials, now: Timestamp) -> Self {
        Self {
            serials,
            is_job_waiting: false,
            snapshotting: None,
            awaiting_gang: None,
            uploading: None,
            last_successful: 0,
            uploaded: None,
            prompt_timer_start: now,
            autosave: None,
            may_watch: serials.asked == 0,
        }
    }

    pub fn serials(&self) -> Serials {
        self.serials
    }

    /// Whether a snapshot or an upload is in progress.
    pub fn is_busy(&self) -> bool {
        self.snapshotting.is_some() || self.uploading.is_some()
    }

    /// Handles the launch of the rank's processes. They have written nothing yet, so the files count as
    /// settled.
    pub fn on_launch(&mut self, rank: &mut RankContext) {
        self.prompt_timer_start = rank.env.now;
        self.watch_if_ordered(Saves::Settled(Default::default()), rank);
    }

    /// Handles a change in the state of the watched files.
    pub fn on_saves(&mut self, saves: Saves) {
        if let Some(autosave) = &mut self.autosave {
            autosave.set_saves(saves);
        }
    }

    /// Turns save detection off for good, and returns whether it was on.
    pub fn stop_watching(&mut self) -> bool {
        self.may_watch = false;
        self.autosave.take().is_some()
    }

    /// Handles the job's request for a commit. Only rank 0 may make one, so any other rank is released
    /// immediately.
    pub fn on_request(&mut self, rank: &mut RankContext) {
        if rank.order.rank != 0 {
            rank.start_task(Work::Release);
            return;
        }
        self.is_job_waiting = true;
        let latest = self.snapshotting.map_or(self.serials.taken, |snapshot| snapshot.serial);
        self.serials.asked = self.serials.asked.max(latest) + 1;
        if self.stop_watching() {
            rank.start_task(Work::Unwatch);
            // The region may already have ordered a detected snapshot with the next number, so the request
            // skips that number.
            self.serials.asked += 1;
        }
        if !rank.is_in_a_gang() {
            self.begin_requested_snapshot(self.serials.asked, rank);
        }
    }

    /// Handles the end of a snapshot. A snapshot that a newer one has replaced in the meantime is dropped.
    pub fn on_snapshot(&mut self, serial: u32, succeeded: bool, rank: &mut RankContext) {
        let Some(snapshot) = self.snapshotting.take_if(|snapshot| snapshot.serial == serial) else {
            rank.start_task(Work::DropSnapshot { serial });
            return;
        };
        self.serials.taken = serial;
        let is_requested = snapshot.detected.is_none();
        let waits_for_gang = is_requested && rank.is_in_a_gang() && rank.order.rank == 0;
        // If rank 0 was released early, the job may have changed its files during the snapshot.
        let was_released_early = waits_for_gang && !(self.is_job_waiting && serial == self.serials.asked);
        if !succeeded || was_released_early {
            self.pause_after_failure(snapshot, rank);
            rank.start_task(Work::DropSnapshot { serial });
        } else if waits_for_gang {
            self.awaiting_gang = Some(snapshot);
        } else {
            self.last_successful = serial;
            self.queue_upload(snapshot, rank);
        }
        if is_requested {
            self.prompt_timer_start = rank.env.now;
            if !rank.is_in_a_gang() {
                self.release(rank);
            }
        }
    }

    /// Handles the end of an upload. `files` is `None` if the upload failed.
    pub fn on_upload(&mut self, serial: u32, files: Option<FileSet>, rank: &mut RankContext) {
        let Some(snapshot) = self.uploading.take_if(|snapshot| snapshot.serial == serial) else { return };
        self.serials.unsent.take_if(|unsent| unsent.serial == serial);
        if let Some(files) = files {
            self.uploaded =
                Some(Part { serial, files, elapsed: snapshot.elapsed, detected: snapshot.detected });
            if let Some(autosave) = &mut self.autosave {
                let cost = rank.elapsed - snapshot.elapsed;
                autosave.pause_after_commit(rank.env.now, cost, rank.elapsed, rank.checkpoint_every());
            }
        } else {
            // Reporting the snapshot as failed makes the region order every rank to take another.
            self.last_successful = self.last_successful.min(serial - 1);
            self.pause_after_failure(snapshot, rank);
        }
        rank.start_task(Work::DropSnapshot { serial });
    }

    /// Prepares for the stop signal, and returns whether it may be sent now.
    ///
    /// A signal handler may rewrite the files that a requested snapshot is reading. A single-node job is
    /// therefore signalled only after that snapshot. A gang abandons the request instead, because the signal
    /// to its other ranks cannot be delayed.
    pub fn prepare_for_signal(&mut self, rank: &mut RankContext) -> bool {
        if self.is_job_waiting && rank.is_in_a_gang() {
            self.abandon_request(rank);
        }
        !self.is_job_waiting
    }

    /// Starts whatever is due for a running rank.
    pub fn advance(&mut self, rank: &mut RankContext) {
        // After a restart of the node agent, the state of the files is unknown until the driver reports it.
        self.watch_if_ordered(Saves::Changing, rank);
        self.advance_gang_request(rank);
        self.join_round(rank);
        self.prompt_if_due(rank);
    }

    /// Starts to upload the newest snapshot, unless an upload is in progress.
    pub fn upload_newest(&mut self, rank: &mut RankContext) {
        if self.uploading.is_none()
            && let Some(snapshot) = self.serials.unsent
        {
            self.uploading = Some(snapshot);
            rank.start_task(Work::Upload { serial: snapshot.serial });
        }
    }

    /// Fills in the checkpoint fields of the rank's status.
    pub fn report(&self, status: &mut RankStatus, rank: &mut RankContext) {
        status.asked = self.serials.asked;
        status.taken = self.serials.taken;
        status.whole = self.last_successful;
        status.part = self.uploaded;
        if let Some(autosave) = &self.autosave
            && let Some(order) = &rank.order.run.autosave
        {
            let (saves, changes_at) = autosave.report(rank.env.now, self.is_busy(), order.is_stop_imminent);
            status.saves = Some(saves);
            rank.out.wake_by(changes_at);
        } else if self.serials.asked > 0 {
            status.saves = None;
        }
    }

    /// Starts save detection if the order asks for it. `saves` is the initial state of the files.
    fn watch_if_ordered(&mut self, saves: Saves, rank: &mut RankContext) {
        if self.may_watch
            && let Some(order) = &rank.order.run.autosave
        {
            self.may_watch = false;
            self.autosave = Some(Autosave::new(saves, rank.env.now));
            rank.start_task(Work::Watch {
                elapsed: rank.elapsed,
                settle: order.settle,
                is_gang: rank.is_in_a_gang(),
            });
        }
    }

    fn pause_after_failure(&mut self, snapshot: Snapshot, rank: &RankContext) {
        if let Some(autosave) = &mut self.autosave {
            autosave.pause_after_failure(
                rank.env.now,
                rank.elapsed - snapshot.elapsed,
                rank.checkpoint_every(),
            );
        }
    }

    fn begin_requested_snapshot(&mut self, serial: u32, rank: &mut RankContext) {
        self.snapshotting = Some(Snapshot { serial, elapsed: rank.elapsed, detected: None });
        rank.start_task(Work::Snapshot { serial, version: None });
    }

    /// In a gang, takes the snapshot that the region orders for rank 0's request. On rank 0, it also releases
    /// the job once the region reports that every rank has taken its snapshot.
    fn advance_gang_request(&mut self, rank: &mut RankContext) {
        if !rank.is_in_a_gang() {
            return;
        }
        let run = &rank.order.run;
        if run.take > self.serials.taken && self.snapshotting.is_none() {
            self.begin_requested_snapshot(run.take, rank);
        }
        if !self.is_job_waiting {
            return;
        }
        if run.release >= self.serials.asked {
            if let Some(snapshot) = self.awaiting_gang.take() {
                self.queue_upload(snapshot, rank);
            }
            self.release(rank);
        } else if rank.env.now >= rank.env.cluster_unreachable_at {
            // An outage of the region must not block the job.
            self.abandon_request(rank);
        } else {
            rank.out.wake_by(rank.env.cluster_unreachable_at);
        }
    }

    /// Takes this rank's snapshot if the region has ordered a new detected snapshot from every rank. If the
    /// files have changed since the rank reported them as settled, the snapshot is skipped, and its number is
    /// still reported as taken.
    fn join_round(&mut self, rank: &mut RankContext) {
        let Some(round) = rank.order.run.autosave.as_ref().and_then(|autosave| autosave.round.as_ref())
        else {
            return;
        };
        let serial = round.serial;
        if serial <= self.serials.taken || self.snapshotting.is_some() {
            return;
        }
        if let Some(autosave) = &mut self.autosave
            && let Some(version) = round.versions.get(usize::from(rank.order.rank))
            && let Some(settled) = autosave.begin_snapshot(*version)
        {
            let detected = Some(Detected { stamp: round.stamp(), last: settled.last });
            self.snapshotting = Some(Snapshot { serial, elapsed: rank.elapsed, detected });
            rank.start_task(Work::Snapshot { serial, version: Some(settled.version) });
        } else {
            self.serials.taken = serial;
        }
    }

    /// Prompts the job to save if it has run for `checkpoint_every` without requesting a commit or being
    /// prompted. A detected save does not restart this timer.
    fn prompt_if_due(&mut self, rank: &mut RankContext) {
        let interval = rank.checkpoint_every();
        if rank.env.now >= self.prompt_timer_start + interval {
            self.prompt_timer_start = rank.env.now;
            rank.start_task(Work::WantCheckpoint);
        }
        rank.out.wake_by(self.prompt_timer_start + interval);
    }

    fn release(&mut self, rank: &mut RankContext) {
        self.is_job_waiting = false;
        rank.start_task(Work::Release);
    }

    /// Releases rank 0 of a gang and drops its snapshot. The other ranks' snapshots may be inconsistent after
    /// an early release, but without rank 0's part the region never commits them.
    fn abandon_request(&mut self, rank: &mut RankContext) {
        if let Some(Snapshot { serial, .. }) = self.awaiting_gang.take() {
            rank.start_task(Work::DropSnapshot { serial });
        }
        self.release(rank);
    }

    /// Makes `snapshot` the next to be uploaded, and drops any older snapshot whose upload has not begun.
    /// Only one snapshot is ever queued, so a long outage does not fill the disk.
    fn queue_upload(&mut self, snapshot: Snapshot, rank: &mut RankContext) {
        if let Some(older) = self.serials.unsent.replace(snapshot)
            && Some(older) != self.uploading
        {
            rank.start_task(Work::DropSnapshot { serial: older.serial });
        }
    }
}
