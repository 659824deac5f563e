//! One rank on one node, from its order to its last upload.

use serde::{Deserialize, Serialize};
use sunward_domain::wire::{Exit, KeptFolder, Noticed, Part, RankOrder, RankStatus, Saves, StopOrder};
use sunward_domain::{AttemptId, Bytes, Duration, FileSet, Timestamp};

use super::autosave::Autosave;
use super::permit::Permit;
use super::{Collected, Leftovers, News, Record, Work};

type Out = crate::Effects<Record, (AttemptId, Work)>;

const MAX_MESSAGE_CHARS: usize = 300;
/// Processes that are still there this long after they were to be killed are stuck, as in a driver.
const STUCK_AFTER: Duration = Duration::minutes(3);

pub(super) struct Context {
    pub now: Timestamp,
    pub cluster_away_at: Timestamp,
    pub checkpoint_every: Duration,
    pub keep_unstored: Duration,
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
    /// The attempt is over, and its folder stays until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) kept_until: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Snapshot {
    serial: u32,
    elapsed: Duration,
    /// `None` if the job asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    noticed: Option<Noticed>,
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
    /// `None` unless its files are watched.
    autosave: Option<Autosave>,
    /// Where its files are, once they have been collected.
    folder: Option<String>,
}

impl Run {
    pub fn begin(order: RankOrder, gpus: u16, now: Timestamp, out: &mut Out) -> Self {
        let stored =
            StoredRun { order, launched_at: now, asked: 0, taken: 0, unsent: None, kept_until: None };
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
        run.watch_files(Saves::Changing, now, out);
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
            autosave: None,
            folder: None,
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

    pub fn kept_until(&self) -> Option<Timestamp> {
        self.stored.kept_until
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
        self.watch_files(Saves::Settled(Default::default()), now, out);
    }

    fn watch_files(&mut self, saves: Saves, now: Timestamp, out: &mut Out) {
        if self.order().run.autosave.is_some() {
            self.autosave = Some(Autosave::new(saves, now));
            self.ask(Work::Watch { elapsed: now - self.stored.launched_at }, out);
        }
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

    pub fn hear(&mut self, context: &Context, news: News, out: &mut Out) {
        let now = context.now;
        match (self.phase, news) {
            (Phase::Preparing, News::Prepared) => self.phase = Phase::Prepared,
            (Phase::Preparing, News::Exited(exit)) => self.end_unstarted(exit),
            (Phase::Running, News::Exited(exit)) => {
                let exit = self.evicted_for.map_or(exit, |bytes| Exit::FilledDisk { bytes });
                // What was said of the files while it ran is not how it has left them.
                if self.autosave.take().is_some() {
                    self.status.saves = Some(Saves::Changing);
                }
                (self.phase, self.status.exit) = (Phase::Exited, Some(brief(exit)))
            }
            (Phase::Running, News::CheckpointAsked) => self.hear_request(now, out),
            (Phase::Running, News::Saves(saves)) => {
                if let Some(autosave) = &mut self.autosave {
                    autosave.saves = saves;
                }
            }
            (Phase::Running, News::LastSaves { saves, has_saved_on_signal }) if self.autosave.is_some() => {
                self.autosave = None;
                self.status.saves = Some(saves);
                self.status.ignored_signal = !has_saved_on_signal;
            }
            (_, News::Snapshotted { serial, is_whole }) => self.hear_snapshot(now, serial, is_whole, out),
            (_, News::Uploaded { serial, files }) => self.hear_upload(context, serial, files, out),
            (Phase::Collecting, News::Collected(collected)) => self.hear_collected(collected),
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
                self.take_settled_files(context.now, out);
                self.prompt_if_unsaved(context, out);
            }
            Phase::Done => self.keep_if_unstored(context),
            _ => {}
        }
        self.upload_newest(out);
        self.report_saves(context.now, out);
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
        // From here on only requests commit. A round may have been ordered with the next serial already.
        let skipped = u32::from(self.autosave.take().is_some());
        self.status.saves = None;
        let latest = self.snapshotting.map_or(self.stored.taken, |snapshot| snapshot.serial);
        self.stored.asked = self.stored.asked.max(latest) + skipped + 1;
        self.status.asked = self.stored.asked;
        self.store(out);
        if !self.is_gang() {
            self.snapshot(self.stored.asked, now, out);
        }
    }

    fn snapshot(&mut self, serial: u32, now: Timestamp, out: &mut Out) {
        self.snapshotting = Some(Snapshot { serial, elapsed: now - self.stored.launched_at, noticed: None });
        self.ask(Work::Snapshot { serial, version: None }, out);
    }

    /// Takes this rank's part of the region's round, if its files are still as it reported them.
    fn take_settled_files(&mut self, now: Timestamp, out: &mut Out) {
        let RankOrder { run, rank, .. } = &self.stored.order;
        let Some(round) = run.autosave.as_ref().and_then(|autosave| autosave.round.as_ref()) else { return };
        if round.serial <= self.stored.taken || self.snapshotting.is_some() {
            return;
        }
        let (serial, stamp) = (round.serial, round.stamp());
        let version = round.versions.get(usize::from(*rank));
        match self
            .autosave
            .as_ref()
            .zip(version)
            .and_then(|(autosave, version)| autosave.settled_at(*version))
        {
            Some(settled) => {
                let noticed = Some(Noticed { stamp, last: settled.last });
                self.snapshotting =
                    Some(Snapshot { serial, elapsed: now - self.stored.launched_at, noticed });
                self.autosave.iter_mut().for_each(|autosave| autosave.note_taken(settled.version));
                self.ask(Work::Snapshot { serial, version: Some(settled.version) }, out);
            }
            None => (self.stored.taken, self.status.taken) = (serial, serial),
        }
    }

    fn report_saves(&mut self, now: Timestamp, out: &mut Out) {
        if let Some((autosave, order)) = self.autosave.as_ref().zip(self.stored.order.run.autosave.as_ref()) {
            let is_uploading = self.snapshotting.is_some() || self.uploading.is_some();
            let (saves, changes_at) = autosave.report(now, is_uploading, order.is_urgent);
            self.status.saves = Some(saves);
            out.wake_by(changes_at);
        }
    }

    fn hear_snapshot(&mut self, now: Timestamp, serial: u32, is_whole: bool, out: &mut Out) {
        let Some(snapshot) = self.snapshotting.take_if(|snapshot| snapshot.serial == serial) else {
            return self.ask(Work::DropSnapshot { serial }, out);
        };
        (self.stored.taken, self.status.taken) = (serial, serial);
        let is_requested = snapshot.noticed.is_none();
        let waits_for_other_ranks = is_requested && self.is_gang() && self.order().rank == 0;
        // Otherwise the job went on meanwhile, or the disk failed.
        let is_usable =
            is_whole && (!waits_for_other_ranks || (self.job_waits && serial == self.stored.asked));
        if !is_usable {
            let cost = now - self.stored.launched_at - snapshot.elapsed;
            self.autosave.iter_mut().for_each(|autosave| autosave.pause_after_failure(now, cost));
            self.ask(Work::DropSnapshot { serial }, out);
        } else if waits_for_other_ranks {
            self.held = Some(snapshot);
        } else {
            self.status.whole = serial;
            self.queue_upload(snapshot, out);
        }
        self.store(out);
        if is_requested {
            self.prompted_at = now;
            if !self.is_gang() {
                self.release(out);
            }
        }
    }

    fn hear_upload(&mut self, context: &Context, serial: u32, files: Option<FileSet>, out: &mut Out) {
        let Some(Snapshot { elapsed, noticed, .. }) = self.uploading.take_if(|sent| sent.serial == serial)
        else {
            return;
        };
        self.status.part = files.map(|files| Part { serial, files, elapsed, noticed }).or(self.status.part);
        self.stored.unsent.take_if(|unsent| unsent.serial == serial);
        let (age, longest) = (context.now - self.stored.launched_at, self.checkpoint_every(context));
        if let Some(autosave) = &mut self.autosave {
            autosave.pause_after_commit(context.now, age - elapsed, age, longest);
        }
        self.store(out);
        self.ask(Work::DropSnapshot { serial }, out);
    }

    fn hear_collected(&mut self, Collected { leftovers, is_whole, unstored, folder }: Collected) {
        if !is_whole {
            self.disown_save();
        }
        self.phase = Phase::Done;
        self.folder = Some(folder);
        self.status.collected = true;
        self.status.leftovers = leftovers;
        self.status.unstored = unstored.map(|what| shortened(&what));
    }

    /// Says that what the job has left is no checkpoint.
    fn disown_save(&mut self) {
        if let Some(Exit::Stopped { saved, .. }) = &mut self.status.exit {
            *saved = false;
        }
        if let Some(saves @ Saves::Settled(_)) = &mut self.status.saves {
            *saves = Saves::Changing;
        }
    }

    fn keep_if_unstored(&mut self, context: &Context) {
        let is_needed = self.status.unstored.is_some() || self.order().run.keep_files;
        if let Some(path) = self.folder.take_if(|_| is_needed) {
            let until = context.now + context.keep_unstored;
            self.status.kept = Some(KeptFolder { path: shortened(&path), until }.into());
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

    fn checkpoint_every(&self, context: &Context) -> Duration {
        self.order().run.checkpoint_every.unwrap_or(context.checkpoint_every)
    }

    fn prompt_if_unsaved(&mut self, context: &Context, out: &mut Out) {
        let every = self.checkpoint_every(context);
        if context.now >= self.prompted_at + every {
            self.prompted_at = context.now;
            self.ask(Work::WantCheckpoint, out);
        }
        out.wake_by(self.prompted_at + every);
    }

    fn collect(&mut self, out: &mut Out) {
        self.phase = Phase::Collecting;
        // A clean exit vouches for a save only if the region sent the signal, and no save was seen to be cut short.
        let is_cut_short = matches!(self.status.saves, Some(Saves::Unfinished { is_partial: true, .. }));
        let stop = self.order().run.stop;
        if let Some(Exit::Stopped { saved, .. }) = &mut self.status.exit {
            *saved &= stop.is_some() && !is_cut_short;
        }
        let leftovers = match (&self.status.exit, &self.status.saves) {
            (Some(Exit::Finished { code: 0, .. } | Exit::Stopped { saved: true, .. }), _)
            | (_, Some(Saves::Settled(_))) => Leftovers::Everything,
            (Some(Exit::Stopped { .. }), _) if stop == Some(StopOrder::Save) => Leftovers::Nothing,
            // With no checkpoint to stand for it, even an unfinished save is better kept than dropped.
            _ if self.order().run.resume.is_none() && self.status.part.is_none() => Leftovers::Everything,
            _ => Leftovers::Results,
        };
        self.ask(if self.evicted_for.is_some() { Work::Discard } else { Work::Collect(leftovers) }, out);
    }

    fn end_unstarted(&mut self, exit: Exit) {
        (self.phase, self.status.exit, self.status.collected) = (Phase::Done, Some(brief(exit)), true);
    }

    fn remove(&mut self, out: &mut Out) -> bool {
        if let Some(kept) = &self.status.kept {
            self.stored.kept_until = Some(kept.until);
            self.store(out);
            self.ask(Work::Keep, out);
            return false;
        }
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
fn shortened(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_CHARS).collect()
}

fn brief(exit: Exit) -> Exit {
    match exit {
        Exit::Unprepared { message, damaged_checkpoint } => {
            Exit::Unprepared { message: shortened(&message), damaged_checkpoint }
        }
        other => other,
    }
}
