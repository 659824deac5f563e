//! Runs the node machine's tasks for one rank, and reports their results.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::{Duration, Instant};

use sunward_domain::AttemptId;
use sunward_executor::{AttemptFolder, collect_exit, exec_command};
use sunward_files::{Error, Selection, Unstored, Watcher};
use sunward_protocol::agent::{Exit, RankOrder};
use sunward_protocol::api::{ApiError, ExecReply, ExecStep};
use sunward_scheduler::node::{AttemptEvent, Collected, Event, FinalFiles, Work};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Notify};
use tokio::task::JoinHandle;

use super::Host;
use super::exec::ExecSessions;
use super::files::{RankFiles, RestoreError};
use super::launch::{Prepared, usual_paths};
use super::saves::SaveMonitor;
use super::shipper::Shipper;
use crate::relay::{LogId, Writing};
use crate::retry::retry_forever;

/// How often the rank's folder is checked for a checkpoint request, or for the exit of an adopted job.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const REFUSAL_POLL_INTERVAL: Duration = Duration::from_secs(1);
const LOG_SHIP_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Rank {
    host: Rc<Host>,
    attempt: AttemptId,
    /// The slots of the rank's GPUs.
    gpus: Vec<u16>,
    pub folder: AttemptFolder,
    prepared: Cell<Option<Prepared>>,
    exec_sessions: ExecSessions,
    files: RankFiles,
    /// Whether the attempt resumed from a checkpoint. If so, an empty set of final files is a change, and is
    /// stored.
    has_resumed: bool,
    /// The monitor that detects the job's saves, or `None` while they are not being detected.
    save_monitor: RefCell<Option<SaveMonitor>>,
    /// The signal that stops the task which reports saves.
    unwatch: Notify,
    is_snapshotting: Cell<bool>,
    /// The last line that the agent added to the job's log.
    last_message: RefCell<String>,
    shipper: Mutex<Shipper>,
    /// Why the store refused the last page of the log.
    log_refusal: RefCell<Option<String>>,
    /// Whether the job's pending checkpoint request has been reported to the node machine.
    is_request_reported: Cell<bool>,
    /// Whether the job was signalled while that request was pending. If so, it may have written during the
    /// snapshot.
    was_signalled_during_request: Cell<bool>,
    tasks: RefCell<Vec<JoinHandle<()>>>,
}

impl Rank {
    pub fn new(host: Rc<Host>, order: &RankOrder) -> Self {
        let attempt = order.run.attempt.clone();
        let team = order.run.owner.team.clone();
        let folder = host.folder.attempt(&attempt);
        let store = host.stores.of(&host.region, &team, host.settings.borrow().direct_store.as_deref());
        let shipper = Shipper::new(folder.clone(), LogId { team, attempt: attempt.clone() }, order.rank);
        Self {
            host,
            attempt,
            gpus: order.gpus.clone(),
            files: RankFiles::new(folder.clone(), &order.run, store),
            folder,
            prepared: None.into(),
            exec_sessions: ExecSessions::default(),
            has_resumed: order.run.resume.is_some(),
            save_monitor: RefCell::default(),
            unwatch: Notify::new(),
            is_snapshotting: false.into(),
            last_message: RefCell::default(),
            shipper: shipper.into(),
            log_refusal: RefCell::default(),
            is_request_reported: false.into(),
            was_signalled_during_request: false.into(),
            tasks: RefCell::default(),
        }
    }

    pub fn start(self: Rc<Self>, work: Work) {
        match work {
            Work::Prepare(order) => self.run_and_report(async move |rank| {
                rank.prepare(&order).await.unwrap_or_else(|failure| failure)
            }),
            Work::Permit { until } => self.folder.permit((until - self.host.clock.now()).to_std()),
            Work::Launch(order) => match self.launch(&order) {
                Ok(supervisor) => self.track_until_exit(Some(supervisor)),
                Err(error) => self.run_and_report(async move |_| unprepared(&error, false)),
            },
            Work::Adopt(_) => self.track_until_exit(None),
            Work::Watch { elapsed, settle, is_gang } => {
                // A job that ended unmonitored gets no monitor, because nothing shows whether its files had
                // settled.
                if self.save_monitor().is_none() && self.folder.is_running() {
                    let watcher = Watcher::for_running_job(self.folder.name(), settle, is_gang);
                    self.save_monitor.replace(Some(SaveMonitor::new(self.folder.clone(), watcher)));
                }
                let start = Instant::now().checked_sub(elapsed.to_std()).unwrap_or_else(Instant::now);
                self.run(async move |rank| rank.report_saves(start).await)
            }
            Work::Unwatch => _ = self.stop_monitoring(),
            Work::Signal => {
                self.was_signalled_during_request.set(self.folder.has_asked_for_checkpoint());
                self.run(async |rank| rank.signal().await)
            }
            Work::Kill => self.folder.request_kill(),
            Work::WantCheckpoint => self.folder.want_checkpoint(),
            Work::Snapshot { serial, version } => {
                self.run_and_report(async move |rank| rank.snapshot(serial, version).await)
            }
            Work::Release => {
                _ = fs::remove_file(self.folder.paths().ready());
                self.is_request_reported.set(false);
                self.was_signalled_during_request.set(false);
            }
            Work::Upload { serial } => self.run_and_report(async move |rank| rank.upload(serial).await),
            Work::DropSnapshot { serial } => self.files.drop_snapshot(serial),
            Work::Collect(final_files) => {
                self.run_and_report(async move |rank| rank.collect(final_files).await)
            }
            Work::CheckLog => self.run(async |rank| rank.shipper.lock().await.repeat_last_page()),
            Work::Discard => self.run_and_report(async move |rank| rank.discard().await),
            Work::AbandonUploads => {
                self.abandon();
                self.run_and_report(async move |rank| rank.give_up_storing().await)
            }
            Work::Keep => {
                self.abandon();
                _ = self.folder.vacate();
            }
            Work::Remove => self.abandon(),
        }
    }

    /// Performs one step of a `sunward exec` session.
    pub async fn exec(&self, session: String, step: ExecStep) -> Result<ExecReply, ApiError> {
        match step {
            ExecStep::Open { command, terminal } => {
                self.exec_sessions
                    .open(session, || {
                        exec_command(&self.folder, &self.host.launcher.program, command, terminal)
                    })
                    .await?
            }
            ExecStep::Write { number, input } => {
                self.exec_sessions.get(&session)?.write(number, &input).await?
            }
            ExecStep::Read { from } => return self.exec_sessions.get(&session)?.read(from).await,
            ExecStep::Close => self.exec_sessions.close(&session),
        }
        Ok(ExecReply::default())
    }

    /// Runs `work` in the background, until it finishes or the rank is removed.
    fn run(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) + 'static) {
        let (rank, mut tasks) = (self.clone(), self.tasks.borrow_mut());
        tasks.retain(|task| !task.is_finished());
        tasks.push(actix::spawn(async move { work(&rank).await }));
    }

    /// Runs `work` as [`Self::run`] does, and reports its result to the node machine.
    fn run_and_report(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) -> AttemptEvent + 'static) {
        self.run(async move |rank| {
            let event = work(rank).await;
            if let AttemptEvent::Exited(exit) = &event {
                rank.host.report_health(exit, &rank.gpus).await;
            }
            rank.report(event)
        });
    }

    fn report(&self, event: AttemptEvent) {
        self.host.mailbox.tell(Event::Attempt(self.attempt.clone(), event));
    }

    async fn prepare(&self, order: &RankOrder) -> Result<AttemptEvent, AttemptEvent> {
        let run = &order.run;
        let created = self
            .host
            .launcher
            .make_folder(run, &self.folder)
            .await
            .map_err(|error| unprepared(&error, false))?;
        if run.spec.resumable && created.paths != usual_paths(run) {
            let paths = usual_paths(run);
            self.log_to_job(&format!(
                "this node cannot put the job's folders in {}, so an absolute path that it saves will not be valid after a restart",
                paths.root().display()
            ));
        }
        let restored = self.files.restore(run, order.rank, created.user.as_ref()).await;
        restored.map_err(|RestoreError { error, is_checkpoint_damaged }| {
            unprepared(&error, is_checkpoint_damaged)
        })?;
        let prepared =
            self.host.launcher.prepare(order, &self.folder, created, |line| self.log_to_job(line)).await;
        let prepared = prepared.map_err(|error| unprepared(&error, false))?;
        let image = prepared.image.as_deref().map(Into::into);
        self.prepared.set(Some(prepared));
        if let Some(autosave) = &run.autosave {
            let folder = self.folder.clone();
            let settle = autosave.settle;
            let is_gang = run.shape.nodes > 1;
            let watcher =
                tokio::task::spawn_blocking(move || Watcher::before_start(folder.name(), settle, is_gang));
            let watcher = watcher
                .await
                .expect("a panic ends the process")
                .map_err(|error| unprepared(&error, false))?;
            self.save_monitor.replace(Some(SaveMonitor::new(self.folder.clone(), watcher)));
        }
        Ok(AttemptEvent::Prepared { image })
    }

    fn launch(&self, order: &RankOrder) -> io::Result<pipe::Receiver> {
        let prepared = self.prepared.take().expect("only a prepared rank is launched");
        pipe::Receiver::from_owned_fd(
            self.host.launcher.start_supervisor(order, &self.folder, prepared)?.into(),
        )
    }

    /// Ships the job's log until the job exits, and then reports the exit. `supervisor` is a pipe that closes
    /// when the supervisor exits. An adopted job has none.
    fn track_until_exit(self: &Rc<Self>, supervisor: Option<pipe::Receiver>) {
        self.run(async |rank| rank.report_refusals().await);
        self.run_and_report(async move |rank| {
            let exit = tokio::select! {
                exit = rank.wait_for_exit(supervisor) => exit,
                never = rank.keep_shipping() => match never {},
            };
            if let Some(save_monitor) = rank.stop_monitoring() {
                rank.report(save_monitor.final_poll(&exit).await);
            }
            AttemptEvent::Exited(exit)
        });
    }

    fn save_monitor(&self) -> Option<SaveMonitor> {
        self.save_monitor.borrow().clone()
    }

    fn stop_monitoring(&self) -> Option<SaveMonitor> {
        self.unwatch.notify_one();
        self.save_monitor.take()
    }

    async fn report_saves(&self, start: Instant) {
        let Some(save_monitor) = self.save_monitor() else { return };
        let tell = |saves| self.report(AttemptEvent::Saves(saves));
        tokio::select! {
            never = save_monitor.report(start, || self.is_snapshotting.get(), tell, |message| self.log_to_job(message)) => match never {},
            () = self.unwatch.notified() => {}
        }
    }

    async fn signal(&self) {
        if let Some(save_monitor) = self.save_monitor() {
            save_monitor.note_signal().await;
        }
        self.folder.request_stop();
    }

    async fn wait_for_exit(&self, mut supervisor: Option<pipe::Receiver>) -> Exit {
        loop {
            if let Some(pipe) = &mut supervisor {
                if tokio::time::timeout(POLL_INTERVAL, pipe.read_u8()).await.is_ok() {
                    supervisor = None;
                }
            } else {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            if supervisor.is_none() && !self.folder.is_running() {
                let folder = self.folder.clone();
                return tokio::task::spawn_blocking(move || collect_exit(&folder))
                    .await
                    .unwrap_or(Exit::Vanished);
            }
            if self.folder.has_asked_for_checkpoint() && !self.is_request_reported.replace(true) {
                self.report(AttemptEvent::CheckpointAsked);
            }
        }
    }

    async fn keep_shipping(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(LOG_SHIP_INTERVAL).await;
            _ = self.ship_log(Writing::MayWait).await;
        }
    }

    async fn ship_log(&self, writing: Writing) -> Result<(), Error> {
        let shipped = self.shipper.lock().await.catch_up(&self.host.relay, &self.host.region, writing).await;
        self.log_refusal.replace(if let Err(Error::Refused(why)) = &shipped {
            Some(why.clone())
        } else {
            None
        });
        shipped
    }

    fn store_refusal(&self) -> Option<String> {
        self.files.store().refusal().or_else(|| self.log_refusal.borrow().clone())
    }

    async fn report_refusals(&self) {
        let mut reported = None;
        loop {
            tokio::time::sleep(REFUSAL_POLL_INTERVAL).await;
            let refusal = self.store_refusal();
            if std::mem::replace(&mut reported, refusal.clone()) != refusal {
                self.report(AttemptEvent::StoreRefusal(refusal));
            }
        }
    }

    async fn give_up_storing(&self) -> AttemptEvent {
        self.files.store().release_sent().await;
        let folder = self.folder.name().display().to_string();
        AttemptEvent::Collected(Collected { folder, unstored: self.store_refusal(), ..Collected::default() })
    }

    /// Takes a snapshot. With a `version`, the job keeps running, and the snapshot is valid only if its files
    /// are still at that version afterwards. Without one, the job asked for the checkpoint and is waiting.
    async fn snapshot(&self, serial: u32, version: Option<u64>) -> AttemptEvent {
        let save_monitor = self.save_monitor();
        _ = fs::remove_file(self.folder.paths().wanted());
        self.is_snapshotting.set(true);
        let taken = self.files.snapshot(serial, version.is_some()).await;
        let is_consistent = match (version, save_monitor) {
            (None, _) => !self.was_signalled_during_request.get(),
            (Some(version), Some(save_monitor)) => save_monitor.is_settled_at(version).await,
            (Some(_), None) => false,
        };
        self.is_snapshotting.set(false);
        if !is_consistent {
            self.files.keep_as_draft(serial);
            return AttemptEvent::Snapshotted { serial, is_whole: false };
        }
        let unstored = self.or_log("take a checkpoint", taken);
        if let Some(what) = unstored.as_deref().and_then(describe) {
            self.log_to_job(&format!("the checkpoint lacks {what}"));
        }
        AttemptEvent::Snapshotted { serial, is_whole: unstored.is_some() }
    }

    async fn upload(&self, serial: u32) -> AttemptEvent {
        AttemptEvent::Uploaded {
            serial,
            files: self.or_log("upload a checkpoint", self.files.upload(serial).await),
        }
    }

    async fn collect(&self, final_files: FinalFiles) -> AttemptEvent {
        let report_ignored = |paths: &[String]| {
            self.log_to_job(&format!("not kept, as .sunwardignore names them: {}", paths.join(", ")))
        };
        // The log goes first, since the files may have to wait for room in the store.
        _ = self.ship_log(Writing::MayWait).await;
        let snapshot = match final_files {
            FinalFiles::Nothing => Ok(None),
            FinalFiles::Results => {
                self.files.collect(Selection::Results, self.has_resumed, report_ignored).await
            }
            FinalFiles::Everything => {
                self.files.collect(Selection::Everything, self.has_resumed, report_ignored).await
            }
        };
        let mut collected =
            Collected { folder: self.folder.name().display().to_string(), ..Collected::default() };
        match snapshot {
            Ok(None) => collected.is_whole = true,
            Ok(Some(snapshot)) => {
                collected.final_files = Some(snapshot.files);
                collected.is_whole = snapshot.missing_from_checkpoint().is_none();
                collected.unstored = describe(&snapshot.unstored);
            }
            Err(error) => collected.unstored = Some(error.to_string()),
        }
        if let Some(what) = &collected.unstored {
            self.log_to_job(&format!("could not store {what}"));
        }
        _ = retry_forever(async || self.ship_log(Writing::Now).await).await;
        AttemptEvent::Collected(collected)
    }

    async fn discard(&self) -> AttemptEvent {
        let folder = self.folder.clone();
        _ = tokio::task::spawn_blocking(move || folder.discard()).await;
        _ = retry_forever(async || self.ship_log(Writing::Now).await).await;
        AttemptEvent::Collected(Collected::default())
    }

    /// Adds a line to the job's own log, where its user will look, and to the agent's. An immediate repeat is
    /// dropped.
    fn log_to_job(&self, message: &str) {
        if self.last_message.replace(message.to_owned()) == message {
            return;
        }
        tracing::warn!("{}: {}", self.attempt, message.escape_debug());
        let log = fs::File::options().append(true).create(true).open(self.folder.log());
        _ = log.and_then(|mut log| log.write_all(format!("sunward: {message}\n").as_bytes()));
    }

    /// Logs an error as a failure to do `what`, and discards it.
    fn or_log<T>(&self, what: &str, result: Result<T, Error>) -> Option<T> {
        result.inspect_err(|error| self.log_to_job(&format!("could not {what}: {error}"))).ok()
    }

    fn abandon(&self) {
        self.tasks.take().iter().for_each(JoinHandle::abort);
    }
}

/// Names the first of the files that could not be stored, and counts the rest.
fn describe(unstored: &[Unstored]) -> Option<String> {
    match unstored {
        [] => None,
        [only] => Some(only.to_string()),
        [first, rest @ ..] => Some(format!("{first} (and {} more)", rest.len())),
    }
}

fn unprepared(error: &dyn std::fmt::Display, damaged_checkpoint: bool) -> AttemptEvent {
    AttemptEvent::Exited(Exit::Unprepared { message: error.to_string(), damaged_checkpoint })
}
