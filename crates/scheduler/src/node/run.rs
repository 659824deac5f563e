//! One rank on one node, from its order to its last upload.

use serde::{Deserialize, Serialize};
use sunward_domain::wire::{Exit, Part, RankOrder, RankStatus, StopOrder};
use sunward_domain::{AttemptId, Bytes, Duration, Timestamp};

use super::permit::Permit;
use super::{News, Record, Work};

type Out = crate::Effects<Record, (AttemptId, Work)>;

const MAX_MESSAGE_CHARS: usize = 300;
/// Processes that are still there this long after they were to be killed are stuck, as in a driver.
const STUCK_AFTER: Duration = Duration::minutes(3);

pub(super) struct Context {
    pub now: Timestamp,
    pub cluster_away_at: Timestamp,
    pub checkpoint_every: Duration,
}

/// What must outlive the agent. It is on disk before the processes start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredRun {
    pub order: RankOrder,
    launched_at: Timestamp,
    asked: u32,
    taken: u32,
    /// The newest snapshot that the job was told is safe and that is not uploaded yet.
    unsent: Option<Snapshot>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Snapshot {
    serial: u32,
    elapsed: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Preparing,
    Prepared,
    Running,
    /// The processes are gone; snapshots may still be on their way.
    Exited,
    Collecting,
    Done,
}

pub(super) struct Run {
    stored: StoredRun,
    is_on_disk: bool,
    status: RankStatus,
    phase: Phase,
    permit: Option<Permit>,
    is_withdrawn: bool,
    is_signalled: bool,
    /// It is being killed for having this much of the disk.
    evicted_for: Option<Bytes>,
    /// When its processes are to be killed at the latest.
    killed_at: Option<Timestamp>,
    /// The job has asked for a checkpoint and is standing still.
    job_waits: bool,
    snapshotting: Option<Snapshot>,
    /// Rank 0's part of a gang's checkpoint, kept back until every rank has taken its own.
    held: Option<Snapshot>,
    uploading: Option<Snapshot>,
    /// When the job last saved or was asked to.
    prompted_at: Timestamp,
}

impl Run {
    pub fn begin(order: RankOrder, gpus: u16, now: Timestamp, out: &mut Out) -> Self {
        let stored = StoredRun { order, launched_at: now, asked: 0, taken: 0, unsent: None };
        let mut run = Self::new(stored, Phase::Preparing, now);
        if run.order().run.has_started {
            run.end_unstarted(Exit::Vanished);
        } else if let Some(gpu) = run.order().gpus.iter().find(|gpu| **gpu >= gpus) {
            let message = format!("the node has no GPU {gpu}");
            run.end_unstarted(Exit::Unprepared { message, damaged_checkpoint: false });
        } else {
            run.ask(Work::Prepare(run.order().clone().into()), out);
        }
        run
    }

    pub fn adopt(stored: StoredRun, now: Timestamp, out: &mut Out) -> Self {
        let mut run = Self::new(stored, Phase::Running, now);
        (run.is_on_disk, run.status.started) = (true, true);
        run.ask(Work::Adopt(run.order().clone().into()), out);
        run
    }

    fn new(stored: StoredRun, phase: Phase, now: Timestamp) -> Self {
        let status = RankStatus::new(stored.order.run.attempt.clone(), stored.order.rank);
        Self {
            status: RankStatus { asked: stored.asked, taken: stored.taken, ..status },
            stored,
            is_on_disk: false,
            phase,
            permit: None,
            is_withdrawn: false,
            is_signalled: false,
            evicted_for: None,
            killed_at: None,
            job_waits: false,
            snapshotting: None,
            held: None,
            uploading: None,
            prompted_at: now,
        }
    }

    pub fn id(&self) -> &AttemptId {
        &self.status.attempt
    }

    pub fn order(&self) -> &RankOrder {
        &self.stored.order
    }

    pub fn status(&self) -> &RankStatus {
        &self.status
    }

    pub fn is_adoptable(&self) -> bool {
        self.status.started && !self.is_withdrawn
    }

    /// Thousandths of `gpu` that this run's processes may be using.
    pub fn share_of(&self, gpu: u16) -> u64 {
        let is_using = self.phase == Phase::Running && self.order().gpus.contains(&gpu);
        if is_using { self.order().run.shape.gpus.share() } else { 0 }
    }

    pub fn renew_permit(&mut self, now: Timestamp, session: u64, out: &mut Out) {
        let RankOrder { run, rank, .. } = &self.stored.order;
        let Some(permits) =
            run.permits.as_ref().filter(|_| matches!(self.phase, Phase::Prepared | Phase::Running))
        else {
            return;
        };
        let permit = self.permit.get_or_insert_with(|| Permit::new(session));
        let extension = permit.renew(now, permits, *rank);
        self.status.wants_permit = permit.wanted;
        out.wake_by(permit.next_request(permits.length));
        extension.into_iter().for_each(|until| self.ask(Work::Permit { until }, out));
    }

    pub fn can_launch(&self, now: Timestamp) -> bool {
        let is_permitted = self.order().run.permits.is_none()
            || self.permit.as_ref().is_some_and(|permit| permit.until > Some(now));
        self.phase == Phase::Prepared && is_permitted && !self.is_withdrawn && self.order().run.stop.is_none()
    }

    pub fn launch(&mut self, now: Timestamp, out: &mut Out) {
        (self.phase, self.status.started) = (Phase::Running, true);
        (self.stored.launched_at, self.prompted_at) = (now, now);
        self.store(out);
        self.ask(Work::Launch(self.order().clone().into()), out);
    }

    pub fn follow(&mut self, order: RankOrder) {
        self.stored.order = order;
    }

    /// The region has stored the result, or has given the attempt up for lost.
    pub fn withdraw(&mut self, out: &mut Out) {
        if !std::mem::replace(&mut self.is_withdrawn, true) && self.phase == Phase::Running {
            self.ask(Work::Kill, out);
        }
    }

    pub fn evict(&mut self, bytes: Bytes, out: &mut Out) {
        if self.phase == Phase::Running && self.evicted_for.replace(bytes).is_none() {
            self.ask(Work::Kill, out);
        }
    }

    pub fn hear(&mut self, now: Timestamp, news: News, out: &mut Out) {
        match (self.phase, news) {
            (Phase::Preparing, News::Prepared) => self.phase = Phase::Prepared,
            (Phase::Preparing, News::Exited(exit)) => self.end_unstarted(exit),
            (Phase::Running, News::Exited(exit)) => {
                let exit = self.evicted_for.map_or(exit, |bytes| Exit::FilledDisk { bytes });
                (self.phase, self.status.exit) = (Phase::Exited, Some(brief(exit)))
            }
            (Phase::Running, News::CheckpointAsked) => self.hear_request(now, out),
            (_, News::Snapshotted { serial, is_whole }) => self.hear_snapshot(now, serial, is_whole, out),
            (_, News::Uploaded { serial, files }) => {
                if let Some(Snapshot { elapsed, .. }) = self.uploading.take_if(|sent| sent.serial == serial) {
                    self.status.part =
                        files.map(|files| Part { serial, files, elapsed }).or(self.status.part);
                    self.stored.unsent.take_if(|unsent| unsent.serial == serial);
                    self.store(out);
                    self.ask(Work::DropSnapshot { serial }, out);
                }
            }
            (Phase::Collecting, News::Collected { leftovers, is_whole }) => {
                if let Some(Exit::Stopped { saved, .. }) = &mut self.status.exit {
                    *saved &= is_whole;
                }
                (self.phase, self.status.collected, self.status.leftovers) = (Phase::Done, true, leftovers);
            }
            _ => {}
        }
    }

    /// Does whatever is due. Returns false once nothing of the run is left.
    pub fn advance(&mut self, context: &Context, out: &mut Out) -> bool {
        if self.is_withdrawn || self.is_signalled || self.evicted_for.is_some() {
            let grace = if self.is_signalled { self.order().run.grace } else { Duration::ZERO };
            self.killed_at.get_or_insert(context.now + grace);
        }
        // The job need not wait for them. Their GPUs must.
        if self.is_stuck(context.now) {
            (self.status.exit, self.status.collected) = (Some(Exit::Vanished), true);
        }
        if self.is_withdrawn {
            return self.phase == Phase::Running || self.remove(out);
        }
        match self.phase {
            Phase::Preparing | Phase::Prepared if self.order().run.stop.is_some() => {
                self.end_unstarted(Exit::NeverStarted);
            }
            Phase::Running => {
                self.signal_if_ordered(out);
                self.join_gang_checkpoint(context, out);
                self.prompt_if_unsaved(context, out);
            }
            _ => {}
        }
        self.upload_newest(out);
        if self.phase == Phase::Exited && self.snapshotting.is_none() && self.uploading.is_none() {
            self.collect(out);
        }
        true
    }

    pub fn is_stuck(&self, now: Timestamp) -> bool {
        self.phase == Phase::Running && self.killed_at.is_some_and(|killed_at| now >= killed_at + STUCK_AFTER)
    }

    fn is_gang(&self) -> bool {
        self.order().run.shape.nodes > 1
    }

    fn hear_request(&mut self, now: Timestamp, out: &mut Out) {
        if self.order().rank != 0 {
            return self.ask(Work::Release, out);
        }
        self.job_waits = true;
        self.stored.asked += 1;
        self.status.asked = self.stored.asked;
        self.store(out);
        if !self.is_gang() {
            self.snapshot(self.stored.asked, now, out);
        }
    }

    fn snapshot(&mut self, serial: u32, now: Timestamp, out: &mut Out) {
        self.snapshotting = Some(Snapshot { serial, elapsed: now - self.stored.launched_at });
        self.ask(Work::Snapshot { serial }, out);
    }

    fn hear_snapshot(&mut self, now: Timestamp, serial: u32, is_whole: bool, out: &mut Out) {
        let Some(snapshot) = self.snapshotting.take_if(|snapshot| snapshot.serial == serial) else { return };
        (self.stored.taken, self.status.taken, self.prompted_at) = (serial, serial, now);
        let is_awaited = self.job_waits && serial == self.stored.asked;
        match (is_whole, self.is_gang(), self.order().rank) {
            (true, true, 0) if is_awaited => self.held = Some(snapshot),
            (true, false, _) | (true, true, 1..) => self.queue_upload(snapshot, out),
            // The job went on meanwhile, or the disk failed.
            _ => self.ask(Work::DropSnapshot { serial }, out),
        }
        self.store(out);
        if !self.is_gang() {
            self.release(out);
        }
    }

    fn join_gang_checkpoint(&mut self, context: &Context, out: &mut Out) {
        if !self.is_gang() {
            return;
        }
        let (take, release) = (self.order().run.take, self.order().run.release);
        if take > self.stored.taken && self.snapshotting.is_none() {
            self.snapshot(take, context.now, out);
        }
        if !self.job_waits {
            return;
        }
        if release >= self.stored.asked {
            if let Some(snapshot) = self.held.take() {
                self.queue_upload(snapshot, out);
                self.store(out);
            }
            self.release(out);
        } else if context.now >= context.cluster_away_at {
            // An outage must not block the job.
            self.give_up_checkpoint(out);
        } else {
            out.wake_by(context.cluster_away_at);
        }
    }

    fn release(&mut self, out: &mut Out) {
        self.job_waits = false;
        self.ask(Work::Release, out);
    }

    /// Only the newest snapshot waits, so a long outage does not fill the disk.
    fn queue_upload(&mut self, snapshot: Snapshot, out: &mut Out) {
        if let Some(older) =
            self.stored.unsent.replace(snapshot).filter(|older| Some(*older) != self.uploading)
        {
            self.ask(Work::DropSnapshot { serial: older.serial }, out);
        }
    }

    fn upload_newest(&mut self, out: &mut Out) {
        if let (None, Some(snapshot)) = (self.uploading, self.stored.unsent) {
            self.uploading = Some(snapshot);
            self.ask(Work::Upload { serial: snapshot.serial }, out);
        }
    }

    /// A signal handler may rewrite the files that a snapshot is reading. So a lone rank finishes its
    /// snapshot first, and a gang, whose other ranks cannot be held back, gives that checkpoint up.
    fn signal_if_ordered(&mut self, out: &mut Out) {
        if self.order().run.stop.is_none() || self.is_signalled || (self.job_waits && !self.is_gang()) {
            return;
        }
        if self.job_waits {
            self.give_up_checkpoint(out);
        }
        self.is_signalled = true;
        self.store(out);
        self.ask(Work::Signal, out);
    }

    /// Without rank 0's part, a gang's checkpoint never commits.
    fn give_up_checkpoint(&mut self, out: &mut Out) {
        if let Some(Snapshot { serial, .. }) = self.held.take() {
            self.ask(Work::DropSnapshot { serial }, out);
        }
        self.release(out);
    }

    fn prompt_if_unsaved(&mut self, context: &Context, out: &mut Out) {
        let every = self.order().run.checkpoint_every.unwrap_or(context.checkpoint_every);
        if context.now >= self.prompted_at + every {
            self.prompted_at = context.now;
            self.ask(Work::WantCheckpoint, out);
        }
        out.wake_by(self.prompted_at + every);
    }

    /// Only a save that the region ordered counts as one.
    fn collect(&mut self, out: &mut Out) {
        self.phase = Phase::Collecting;
        let is_ordered = self.order().run.stop == Some(StopOrder::Save);
        if let Some(Exit::Stopped { saved, .. }) = &mut self.status.exit {
            *saved &= is_ordered;
        }
        let with_checkpoint = matches!(self.status.exit, Some(Exit::Stopped { saved: true, .. }));
        self.ask(
            if self.evicted_for.is_some() { Work::Discard } else { Work::Collect { with_checkpoint } },
            out,
        );
    }

    fn end_unstarted(&mut self, exit: Exit) {
        (self.phase, self.status.exit, self.status.collected) = (Phase::Done, Some(brief(exit)), true);
    }

    fn remove(&self, out: &mut Out) -> bool {
        if self.is_on_disk {
            out.records.push(Record::Forget(self.id().clone()));
        }
        self.ask(Work::Remove, out);
        false
    }

    fn store(&mut self, out: &mut Out) {
        self.is_on_disk = true;
        out.records.push(Record::Run(self.stored.clone().into()));
    }

    fn ask(&self, work: Work, out: &mut Out) {
        out.tasks.push((self.id().clone(), work));
    }
}

/// Messages end up in the job's record, which must stay small.
fn brief(exit: Exit) -> Exit {
    match exit {
        Exit::Unprepared { message, damaged_checkpoint } => Exit::Unprepared {
            message: message.chars().take(MAX_MESSAGE_CHARS).collect(),
            damaged_checkpoint,
        },
        other => other,
    }
}
