//! The life cycle of one rank on a node, from the arrival of its order to the upload of its final files.

use serde::{Deserialize, Serialize};
use sunward_domain::{AttemptId, Bytes, Duration, Timestamp};
use sunward_protocol::agent::{Exit, KeptFolder, RankOrder, RankStatus, Saves, StopOrder};

use super::checkpoints::{Checkpoints, RankContext, Serials};
use super::health::Health;
use super::permit::Permit;
use super::{AttemptEvent, Collected, Env, FinalFiles, Out, Record, Work, shortened};

/// The time after which processes that should have been killed count as stuck, for example inside a GPU
/// driver.
const STUCK_AFTER: Duration = Duration::minutes(3);

/// The state of a rank that survives a restart of the node agent. It is stored before the rank's processes
/// start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredRun {
    pub order: RankOrder,
    launched_at: Timestamp,
    #[serde(flatten)]
    serials: Serials,
    /// When to delete the rank's folders. It is set only if the attempt is over and its folders are being
    /// kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) kept_until: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    /// The driver is creating the rank's folders and fetching its files.
    Preparing,
    /// The rank is waiting for its GPUs to be free, and for its permit if it needs one.
    Prepared,
    Running,
    /// The processes have ended, but a snapshot or an upload may still be in progress.
    Exited,
    /// The driver is uploading the log and the final files.
    Collecting,
    /// The driver is cancelling those uploads, because the region no longer waits for the store.
    Abandoning,
    /// The final status is being reported, until the cluster withdraws the order.
    Done,
}

/// One rank of an attempt on this node.
pub(super) struct Run {
    stored: StoredRun,
    is_on_disk: bool,
    status: RankStatus,
    phase: Phase,
    permit: Option<Permit>,
    /// Whether the cluster has withdrawn the rank's order.
    is_withdrawn: bool,
    is_signalled: bool,
    /// The disk space that the rank was using, if it is being killed because it has filled the disk.
    evicted_for: Option<Bytes>,
    /// The time by which the processes should have been killed. `None` until they are signalled or killed.
    kill_deadline: Option<Timestamp>,
    checkpoints: Checkpoints,
    /// The path of the rank's folder, which the driver reports after it has collected the final files.
    folder: Option<String>,
}

impl Run {
    /// Starts to prepare a newly ordered rank, on a node that has `gpus` GPUs. A rank that the order marks as
    /// started has been lost, since this node has no record of it, and is not started again. An
    /// unhealthy node refuses the rank, which was placed before the cluster had heard of the problem.
    pub fn begin(order: RankOrder, gpus: u16, health: &Health, now: Timestamp, out: &mut Out) -> Self {
        let stored = StoredRun { order, launched_at: now, serials: Serials::default(), kept_until: None };
        let mut run = Self::new(stored, Phase::Preparing, now);
        if run.order().run.has_started {
            run.end_unstarted(Exit::Vanished);
        } else if let Some(gpu) = run.order().gpus.iter().find(|gpu| **gpu >= gpus) {
            let message = format!("the node has no GPU {gpu}");
            run.end_unstarted(Exit::Unprepared { message, damaged_checkpoint: false });
        } else if let Some(problem) = health.problem() {
            run.end_unstarted(Exit::Unprepared { message: problem.clone(), damaged_checkpoint: false });
            run.status.node_fault = Some(problem);
        } else {
            run.start_task(Work::Prepare(run.order().clone().into()), out);
        }
        run
    }

    /// Takes over a rank that was launched before the node agent restarted.
    pub fn adopt(stored: StoredRun, now: Timestamp, out: &mut Out) -> Self {
        let mut run = Self::new(stored, Phase::Running, now);
        run.is_on_disk = true;
        run.status.started = true;
        run.start_task(Work::Adopt(run.order().clone().into()), out);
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
            kill_deadline: None,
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

    /// Whether a region that has lost its record of this rank could take the rank over.
    pub fn is_adoptable(&self) -> bool {
        self.status.started && !self.is_withdrawn
    }

    /// The thousandths of `gpu` that this rank's processes may be using.
    pub fn share_of(&self, gpu: u16) -> u64 {
        let is_using = self.phase == Phase::Running && self.order().gpus.contains(&gpu);
        if is_using { self.order().run.shape.gpus.share() } else { 0 }
    }

    pub fn renew_permit(&mut self, now: Timestamp, session: u64, out: &mut Out) {
        let RankOrder { run, rank, .. } = &self.stored.order;
        let Some(permits) = &run.permits else { return };
        if !matches!(self.phase, Phase::Prepared | Phase::Running) {
            return;
        }
        let permit = self.permit.get_or_insert_with(|| Permit::new(session));
        let new_expiry = permit.renew(now, permits, *rank);
        self.status.wants_permit = permit.latest_request();
        out.wake_by(permit.next_request_at(permits.length));
        if let Some(until) = new_expiry {
            self.start_task(Work::Permit { until }, out);
        }
    }

    pub fn can_launch(&self, now: Timestamp) -> bool {
        let is_permitted = self.order().run.permits.is_none()
            || self.permit.as_ref().is_some_and(|permit| permit.is_valid_at(now));
        self.phase == Phase::Prepared && is_permitted && !self.is_withdrawn && self.order().run.stop.is_none()
    }

    pub fn launch(&mut self, env: &Env, out: &mut Out) {
        self.phase = Phase::Running;
        self.status.started = true;
        self.stored.launched_at = env.now;
        self.store(out);
        self.start_task(Work::Launch(self.order().clone().into()), out);
        self.with_checkpoints(env, out, Checkpoints::on_launch);
    }

    pub fn update_order(&mut self, order: RankOrder) {
        self.stored.order = order;
    }

    /// Handles the withdrawal of the rank's order, and kills the rank if it is running. The region withdraws
    /// an order when it has stored the attempt's result, or has declared the attempt lost.
    pub fn withdraw(&mut self, out: &mut Out) {
        if !self.is_withdrawn && self.phase == Phase::Running {
            self.start_task(Work::Kill, out);
        }
        self.is_withdrawn = true;
    }

    /// Fails the rank because it has filled the disk, of which it uses `bytes`. A rank that has already ended
    /// is left alone, since its folder is deleted once its files are stored.
    pub fn evict(&mut self, bytes: Bytes, out: &mut Out) {
        match self.phase {
            Phase::Preparing | Phase::Prepared => self.end_unstarted(Exit::FilledDisk { bytes }),
            Phase::Running if self.evicted_for.replace(bytes).is_none() => self.start_task(Work::Kill, out),
            _ => {}
        }
    }

    pub fn on_event(&mut self, env: &Env, health: &Health, event: AttemptEvent, out: &mut Out) {
        if let (Phase::Preparing | Phase::Running, AttemptEvent::Exited(exit)) = (self.phase, &event)
            && exit.is_failure()
            && self.evicted_for.is_none()
        {
            self.status.node_fault = health.fault_since(&self.order().gpus, self.stored.launched_at, env.now);
        }
        match (self.phase, event) {
            (Phase::Preparing, AttemptEvent::Prepared { image }) => {
                self.phase = Phase::Prepared;
                self.status.image = image;
            }
            (Phase::Preparing, AttemptEvent::Exited(exit)) => self.end_unstarted(exit),
            (Phase::Running, AttemptEvent::Exited(exit)) => {
                let exit = self.evicted_for.map_or(exit, |bytes| Exit::FilledDisk { bytes });
                // The driver sent no final state of the files, and an earlier report of settled files may be
                // out of date.
                if self.checkpoints.stop_watching() {
                    self.status.saves = Some(Saves::Changing);
                }
                self.phase = Phase::Exited;
                self.status.exit = Some(with_short_message(exit));
            }
            (Phase::Running, AttemptEvent::CheckpointAsked) => {
                self.with_checkpoints(env, out, Checkpoints::on_request)
            }
            (Phase::Running, AttemptEvent::Saves(saves)) => self.checkpoints.on_saves(saves),
            (Phase::Running, AttemptEvent::LastSaves { saves, has_saved_on_signal }) => {
                self.checkpoints.stop_watching();
                self.status.saves = Some(saves);
                self.status.ignored_signal = !has_saved_on_signal;
            }
            (_, AttemptEvent::Snapshotted { serial, is_whole }) => {
                self.with_checkpoints(env, out, |checkpoints, rank| {
                    checkpoints.on_snapshot(serial, is_whole, rank)
                })
            }
            (_, AttemptEvent::Uploaded { serial, files }) => {
                self.with_checkpoints(env, out, |checkpoints, rank| {
                    checkpoints.on_upload(serial, files, rank)
                })
            }
            (Phase::Running | Phase::Exited | Phase::Collecting, AttemptEvent::StoreRefusal(why)) => {
                self.status.store_refusal = why.as_deref().map(shortened)
            }
            (Phase::Collecting | Phase::Abandoning, AttemptEvent::Collected(collected)) => {
                self.on_collected(collected)
            }
            _ => {}
        }
    }

    /// Starts whatever is due. Returns false when the run is over and the node should forget it.
    pub fn advance(&mut self, env: &Env, out: &mut Out) -> bool {
        if self.is_withdrawn || self.is_signalled || self.evicted_for.is_some() {
            let grace = if self.is_signalled { self.order().run.grace } else { Duration::ZERO };
            self.kill_deadline.get_or_insert(env.now + grace);
        }
        // A stuck rank is reported as ended, so that its job can continue elsewhere. Its GPUs stay out of
        // use.
        if self.is_stuck(env.now) {
            self.status.exit = Some(Exit::Vanished);
            self.status.collected = true;
        }
        if self.is_withdrawn {
            if self.phase == Phase::Running {
                return true;
            }
            self.clean_up(out);
            return false;
        }
        match self.phase {
            Phase::Preparing | Phase::Prepared if self.order().run.stop.is_some() => {
                self.end_unstarted(Exit::NeverStarted);
            }
            Phase::Running => {
                self.signal_if_ordered(env, out);
                self.with_checkpoints(env, out, Checkpoints::advance);
            }
            Phase::Exited | Phase::Collecting if self.order().run.keep_files => {
                self.phase = Phase::Abandoning;
                self.start_task(Work::AbandonUploads, out);
            }
            Phase::Done => self.keep_if_unstored(env),
            _ => {}
        }
        self.with_checkpoints(env, out, Checkpoints::upload_newest);
        if self.phase == Phase::Exited && !self.checkpoints.is_busy() {
            self.collect(env, out);
        }
        true
    }

    /// Whether the rank's processes are still running long after they should have been killed.
    pub fn is_stuck(&self, now: Timestamp) -> bool {
        self.phase == Phase::Running
            && self.kill_deadline.is_some_and(|deadline| now >= deadline + STUCK_AFTER)
    }

    /// Calls `step` on the checkpoint state. Then it updates the rank's status, and stores the snapshot
    /// numbers ([`Serials`]) if they changed.
    fn with_checkpoints<T>(
        &mut self,
        env: &Env,
        out: &mut Out,
        step: impl FnOnce(&mut Checkpoints, &mut RankContext) -> T,
    ) -> T {
        let mut rank =
            RankContext { order: &self.stored.order, elapsed: env.now - self.stored.launched_at, env, out };
        let result = step(&mut self.checkpoints, &mut rank);
        self.checkpoints.report(&mut self.status, &mut rank);
        if self.stored.serials != self.checkpoints.serials() {
            self.stored.serials = self.checkpoints.serials();
            self.store(out);
        }
        result
    }

    fn on_collected(&mut self, Collected { final_files, is_whole, unstored, folder }: Collected) {
        if !is_whole {
            self.invalidate_final_save();
        }
        self.phase = Phase::Done;
        self.folder = Some(folder);
        self.status.store_refusal = None;
        self.status.collected = true;
        self.status.final_files = final_files;
        self.status.has_checkpoint_folder &= is_whole;
        self.status.unstored = unstored.map(|what| shortened(&what));
    }

    /// Changes the status so that the region does not commit the rank's final files as a checkpoint.
    fn invalidate_final_save(&mut self) {
        if let Some(Exit::Stopped { saved, .. }) = &mut self.status.exit {
            *saved = false;
        }
        if let Some(saves @ Saves::Settled(_)) = &mut self.status.saves {
            *saves = Saves::Changing;
        }
    }

    /// Decides to keep the rank's folders for a time, if some of its files could not be stored or committed.
    fn keep_if_unstored(&mut self, env: &Env) {
        let is_needed = self.status.unstored.is_some() || self.order().run.keep_files;
        if is_needed && let Some(path) = self.folder.take() {
            let until = env.now + env.keep_unstored;
            self.status.kept = Some(KeptFolder { path: shortened(&path), until }.into());
        }
    }

    fn signal_if_ordered(&mut self, env: &Env, out: &mut Out) {
        let is_due = self.order().run.stop.is_some() && !self.is_signalled;
        if is_due && self.with_checkpoints(env, out, Checkpoints::prepare_for_signal) {
            self.is_signalled = true;
            self.store(out);
            self.start_task(Work::Signal, out);
        }
    }

    /// Chooses which of the rank's final files to store, and starts their upload.
    fn collect(&mut self, env: &Env, out: &mut Out) {
        self.phase = Phase::Collecting;
        // A clean exit counts as a save only if the region ordered the stop or is about to, and no partly written
        // save was detected. A provider may signal the job itself, at the same time as it gives its notice.
        let is_cut_short = self.order().run.autosave.is_some()
            && matches!(self.status.saves, Some(Saves::Unfinished { is_partial: true, .. }));
        let stop = self.order().run.stop.or(env.has_notice.then_some(StopOrder::Save));
        if let Some(Exit::Stopped { saved, .. }) = &mut self.status.exit {
            *saved &= stop.is_some() && !is_cut_short;
        }
        let final_files = match (&self.status.exit, &self.status.saves) {
            (Some(Exit::Finished { code: 0, .. } | Exit::Stopped { saved: true, .. }), _)
            | (_, Some(Saves::Settled(_))) => FinalFiles::Everything,
            (Some(Exit::Stopped { .. }), _) if stop == Some(StopOrder::Save) => FinalFiles::Nothing,
            // The job has no checkpoint to fall back on, so even an unfinished save is worth keeping.
            _ if self.order().run.resume.is_none() && self.status.part.is_none() => FinalFiles::Everything,
            _ => FinalFiles::Results,
        };
        self.status.has_checkpoint_folder = final_files == FinalFiles::Everything;
        self.start_task(
            if self.evicted_for.is_some() { Work::Discard } else { Work::Collect(final_files) },
            out,
        );
    }

    fn end_unstarted(&mut self, exit: Exit) {
        self.phase = Phase::Done;
        self.status.exit = Some(with_short_message(exit));
        self.status.collected = true;
    }

    /// Deletes the rank's folders and its record, unless the folders are to be kept for a time.
    fn clean_up(&mut self, out: &mut Out) {
        if let Some(kept) = &self.status.kept {
            self.stored.kept_until = Some(kept.until);
            self.store(out);
            self.start_task(Work::Keep, out);
            return;
        }
        if self.is_on_disk {
            out.records.push(Record::Forget(self.id().clone()));
        }
        self.start_task(Work::Remove, out);
    }

    fn store(&mut self, out: &mut Out) {
        self.is_on_disk = true;
        out.records.push(Record::Run(self.stored.clone().into()));
    }

    fn start_task(&self, work: Work, out: &mut Out) {
        out.tasks.push((self.id().clone(), work));
    }
}

fn with_short_message(exit: Exit) -> Exit {
    match exit {
        Exit::Unprepared { message, damaged_checkpoint } => {
            Exit::Unprepared { message: shortened(&message), damaged_checkpoint }
        }
        other => other,
    }
}
