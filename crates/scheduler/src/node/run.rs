//! One rank on one node, from its order to its last upload.

use serde::{Deserialize, Serialize};
use sunward_domain::{AttemptId, Bytes, Duration, Timestamp};
use sunward_protocol::agent::{Exit, KeptFolder, RankOrder, RankStatus, Saves, StopOrder};

use super::checkpoints::{Checkpoints, Rank, Serials};
use super::permit::Permit;
use super::{Collected, Context, FinalFiles, News, Out, Record, Work};

const MAX_MESSAGE_CHARS: usize = 300;
/// Processes that are still there this long after they were to be killed are stuck, as in a driver.
const STUCK_AFTER: Duration = Duration::minutes(3);

/// What must outlive the agent. It is on disk before the processes start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredRun {
    pub order: RankOrder,
    launched_at: Timestamp,
    #[serde(flatten)]
    serials: Serials,
    /// The attempt is over, and its folder stays until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) kept_until: Option<Timestamp>,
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
    checkpoints: Checkpoints,
    /// Where its files are, once they have been collected.
    folder: Option<String>,
}

impl Run {
    pub fn begin(order: RankOrder, gpus: u16, now: Timestamp, out: &mut Out) -> Self {
        let stored = StoredRun { order, launched_at: now, serials: Serials::default(), kept_until: None };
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
        Self {
            status: RankStatus::new(stored.order.run.attempt.clone(), stored.order.rank),
            checkpoints: Checkpoints::new(stored.serials, now),
            stored,
            is_on_disk: false,
            phase,
            permit: None,
            is_withdrawn: false,
            is_signalled: false,
            evicted_for: None,
            killed_at: None,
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

    pub fn launch(&mut self, context: &Context, out: &mut Out) {
        (self.phase, self.status.started) = (Phase::Running, true);
        self.stored.launched_at = context.now;
        self.store(out);
        self.ask(Work::Launch(self.order().clone().into()), out);
        self.with_checkpoints(context, out, Checkpoints::launch);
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
        match (self.phase, news) {
            (Phase::Preparing, News::Prepared) => self.phase = Phase::Prepared,
            (Phase::Preparing, News::Exited(exit)) => self.end_unstarted(exit),
            (Phase::Running, News::Exited(exit)) => {
                let exit = self.evicted_for.map_or(exit, |bytes| Exit::FilledDisk { bytes });
                // What was said of the files while it ran is not how it has left them.
                if self.checkpoints.stop_watching() {
                    self.status.saves = Some(Saves::Changing);
                }
                (self.phase, self.status.exit) = (Phase::Exited, Some(brief(exit)))
            }
            (Phase::Running, News::CheckpointAsked) => {
                self.with_checkpoints(context, out, Checkpoints::hear_request)
            }
            (Phase::Running, News::Saves(saves)) => self.checkpoints.hear_saves(saves),
            (Phase::Running, News::LastSaves { saves, has_saved_on_signal }) => {
                self.checkpoints.stop_watching();
                self.status.saves = Some(saves);
                self.status.ignored_signal = !has_saved_on_signal;
            }
            (_, News::Snapshotted { serial, is_whole }) => {
                self.with_checkpoints(context, out, |checkpoints, rank| {
                    checkpoints.hear_snapshot(serial, is_whole, rank)
                })
            }
            (_, News::Uploaded { serial, files }) => {
                self.with_checkpoints(context, out, |checkpoints, rank| {
                    checkpoints.hear_upload(serial, files, rank)
                })
            }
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
                self.signal_if_ordered(context, out);
                self.with_checkpoints(context, out, Checkpoints::advance);
            }
            Phase::Done => self.keep_if_unstored(context),
            _ => {}
        }
        self.with_checkpoints(context, out, Checkpoints::upload_newest);
        if self.phase == Phase::Exited && !self.checkpoints.is_busy() {
            self.collect(out);
        }
        true
    }

    pub fn is_stuck(&self, now: Timestamp) -> bool {
        self.phase == Phase::Running && self.killed_at.is_some_and(|killed_at| now >= killed_at + STUCK_AFTER)
    }

    /// Calls `step`, and then reports and stores what it has changed.
    fn with_checkpoints<T>(
        &mut self,
        context: &Context,
        out: &mut Out,
        step: impl FnOnce(&mut Checkpoints, &mut Rank) -> T,
    ) -> T {
        let mut rank =
            Rank { order: &self.stored.order, elapsed: context.now - self.stored.launched_at, context, out };
        let result = step(&mut self.checkpoints, &mut rank);
        self.checkpoints.report(&mut self.status, &mut rank);
        if self.stored.serials != self.checkpoints.serials() {
            self.stored.serials = self.checkpoints.serials();
            self.store(out);
        }
        result
    }

    fn hear_collected(&mut self, Collected { final_files, is_whole, unstored, folder }: Collected) {
        if !is_whole {
            self.disown_save();
        }
        self.phase = Phase::Done;
        self.folder = Some(folder);
        self.status.collected = true;
        self.status.final_files = final_files;
        self.status.has_checkpoint_folder &= is_whole;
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

    fn signal_if_ordered(&mut self, context: &Context, out: &mut Out) {
        let is_due = self.order().run.stop.is_some() && !self.is_signalled;
        if is_due && self.with_checkpoints(context, out, Checkpoints::make_way_for_signal) {
            self.is_signalled = true;
            self.store(out);
            self.ask(Work::Signal, out);
        }
    }

    fn collect(&mut self, out: &mut Out) {
        self.phase = Phase::Collecting;
        // A clean exit vouches for a save only if the region sent the signal, and no save was seen to be cut short.
        let is_cut_short = self.order().run.autosave.is_some()
            && matches!(self.status.saves, Some(Saves::Unfinished { is_partial: true, .. }));
        let stop = self.order().run.stop;
        if let Some(Exit::Stopped { saved, .. }) = &mut self.status.exit {
            *saved &= stop.is_some() && !is_cut_short;
        }
        let final_files = match (&self.status.exit, &self.status.saves) {
            (Some(Exit::Finished { code: 0, .. } | Exit::Stopped { saved: true, .. }), _)
            | (_, Some(Saves::Settled(_))) => FinalFiles::Everything,
            (Some(Exit::Stopped { .. }), _) if stop == Some(StopOrder::Save) => FinalFiles::Nothing,
            // With no checkpoint to stand for it, even an unfinished save is better kept than dropped.
            _ if self.order().run.resume.is_none() && self.status.part.is_none() => FinalFiles::Everything,
            _ => FinalFiles::Results,
        };
        self.status.has_checkpoint_folder = final_files == FinalFiles::Everything;
        self.ask(if self.evicted_for.is_some() { Work::Discard } else { Work::Collect(final_files) }, out);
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
