//! Carries out the node machine's work on one rank.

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
use sunward_scheduler::node::{Collected, Event, FinalFiles, News, Work};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Notify};
use tokio::task::JoinHandle;

use super::Host;
use super::files::{RankFiles, Unrestored};
use super::launch::{Prepared, usual_paths};
use super::shipper::Shipper;
use super::visits::Visits;
use super::watching::Watching;
use crate::relay::LogId;
use crate::retry::retry_forever;

/// How soon a checkpoint request, or the end of an adopted job, is noticed.
const WATCH_EVERY: Duration = Duration::from_millis(50);
const SHIP_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Rank {
    host: Rc<Host>,
    attempt: AttemptId,
    pub folder: AttemptFolder,
    prepared: Cell<Option<Prepared>>,
    visits: Visits,
    files: RankFiles,
    /// It resumed from a checkpoint, so to have no files is a change.
    has_resumed: bool,
    /// `None` unless its saves are to be noticed.
    watching: RefCell<Option<Watching>>,
    /// Ends the reports of its saves.
    unwatch: Notify,
    is_copying: Cell<bool>,
    last_said: RefCell<String>,
    shipper: Mutex<Shipper>,
    /// The request now on disk has been reported.
    has_asked: Cell<bool>,
    /// The job was signalled while that request stood, so it may not have kept still.
    is_disturbed: Cell<bool>,
    tasks: RefCell<Vec<JoinHandle<()>>>,
}

impl Rank {
    pub fn new(host: Rc<Host>, order: &RankOrder) -> Self {
        let (attempt, team) = (order.run.attempt.clone(), order.run.owner.team.clone());
        let folder = host.folder.attempt(&attempt);
        let store = host.stores.of(&host.region, &team, host.settings.borrow().direct_store.as_deref());
        let shipper = Shipper::new(folder.clone(), LogId { team, attempt: attempt.clone() }, order.rank);
        Self {
            host,
            attempt,
            files: RankFiles::new(folder.clone(), &order.run, store),
            folder,
            prepared: None.into(),
            visits: Visits::default(),
            has_resumed: order.run.resume.is_some(),
            watching: RefCell::default(),
            unwatch: Notify::new(),
            is_copying: false.into(),
            last_said: RefCell::default(),
            shipper: shipper.into(),
            has_asked: false.into(),
            is_disturbed: false.into(),
            tasks: RefCell::default(),
        }
    }

    pub fn start(self: Rc<Self>, work: Work) {
        match work {
            Work::Prepare(order) => {
                self.spawn(async move |rank| rank.prepare(&order).await.unwrap_or_else(|failure| failure))
            }
            Work::Permit { until } => self.folder.permit((until - self.host.clock.now()).to_std()),
            Work::Launch(order) => match self.launch(&order) {
                Ok(supervisor) => self.follow(Some(supervisor)),
                Err(error) => self.tell(unprepared(&error, false)),
            },
            Work::Adopt(_) => self.follow(None),
            Work::Watch { elapsed, settle, is_gang } => {
                // Nothing says how long the files of a job that ended unwatched had been left alone by then.
                if self.watching().is_none() && self.folder.is_running() {
                    let watcher = Watcher::for_running_job(self.folder.name(), settle, is_gang);
                    self.watching.replace(Some(Watching::new(self.folder.clone(), watcher)));
                }
                let start = Instant::now().checked_sub(elapsed.to_std()).unwrap_or_else(Instant::now);
                self.run(async move |rank| rank.report_saves(start).await)
            }
            Work::Unwatch => _ = self.stop_watching(),
            Work::Signal => {
                self.is_disturbed.set(self.folder.has_asked_for_checkpoint());
                self.run(async |rank| rank.signal().await)
            }
            Work::Kill => self.folder.request_kill(),
            Work::WantCheckpoint => self.folder.want_checkpoint(),
            Work::Snapshot { serial, version } => {
                self.spawn(async move |rank| rank.snapshot(serial, version).await)
            }
            Work::Release => {
                _ = fs::remove_file(self.folder.paths().ready());
                self.has_asked.set(false);
                self.is_disturbed.set(false);
            }
            Work::Upload { serial } => self.spawn(async move |rank| rank.upload(serial).await),
            Work::DropSnapshot { serial } => self.files.drop_snapshot(serial),
            Work::Collect(final_files) => self.spawn(async move |rank| rank.collect(final_files).await),
            Work::Discard => self.spawn(async move |rank| rank.discard().await),
            Work::Keep => {
                self.abandon();
                _ = self.folder.vacate();
            }
            Work::Remove => self.abandon(),
        }
    }

    pub async fn visit(&self, session: String, step: ExecStep) -> Result<ExecReply, ApiError> {
        match step {
            ExecStep::Open { command, terminal } => {
                self.visits
                    .open(session, || {
                        exec_command(&self.folder, &self.host.launcher.program, command, terminal)
                    })
                    .await?
            }
            ExecStep::Write { number, input } => self.visits.get(&session)?.write(number, &input).await?,
            ExecStep::Read { from } => return self.visits.get(&session)?.read(from).await,
            ExecStep::Close => self.visits.close(&session),
        }
        Ok(ExecReply::default())
    }

    /// Runs `work` until it ends, or the rank is removed.
    fn run(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) + 'static) {
        let (rank, mut tasks) = (self.clone(), self.tasks.borrow_mut());
        tasks.retain(|task| !task.is_finished());
        tasks.push(actix::spawn(async move { work(&rank).await }));
    }

    /// The same for work that ends with news.
    fn spawn(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) -> News + 'static) {
        self.run(async move |rank| rank.tell(work(rank).await));
    }

    fn tell(&self, news: News) {
        self.host.mailbox.tell(Event::Attempt(self.attempt.clone(), news));
    }

    async fn prepare(&self, order: &RankOrder) -> Result<News, News> {
        let run = &order.run;
        let made = self
            .host
            .launcher
            .make_folder(run, &self.folder)
            .await
            .map_err(|error| unprepared(&error, false))?;
        if run.spec.resumable && made.paths != usual_paths(run) {
            let paths = usual_paths(run);
            self.say(&format!(
                "this node cannot put the job's folders in {}, so an absolute path that it saves will not hold after a restart",
                paths.root().display()
            ));
        }
        let restored = self.files.restore(run, order.rank, made.user.as_ref()).await;
        restored.map_err(|Unrestored { error, is_checkpoint_damaged }| {
            unprepared(&error, is_checkpoint_damaged)
        })?;
        let prepared = self.host.launcher.prepare(order, &self.folder, made).await;
        self.prepared.set(Some(prepared.map_err(|error| unprepared(&error, false))?));
        if let Some(autosave) = &run.autosave {
            let (folder, settle, is_gang) = (self.folder.clone(), autosave.settle, run.shape.nodes > 1);
            let watcher =
                tokio::task::spawn_blocking(move || Watcher::before_start(folder.name(), settle, is_gang));
            let watcher = watcher
                .await
                .expect("a panic ends the process")
                .map_err(|error| unprepared(&error, false))?;
            self.watching.replace(Some(Watching::new(self.folder.clone(), watcher)));
        }
        Ok(News::Prepared)
    }

    fn launch(&self, order: &RankOrder) -> io::Result<pipe::Receiver> {
        let prepared = self.prepared.take().expect("only a prepared rank is launched");
        pipe::Receiver::from_owned_fd(
            self.host.launcher.start_supervisor(order, &self.folder, prepared)?.into(),
        )
    }

    fn follow(self: &Rc<Self>, supervisor: Option<pipe::Receiver>) {
        self.spawn(async move |rank| {
            let exit = tokio::select! {
                exit = rank.wait_for_exit(supervisor) => exit,
                never = rank.keep_shipping() => match never {},
            };
            if let Some(watching) = rank.stop_watching() {
                rank.tell(watching.last_look(&exit).await);
            }
            News::Exited(exit)
        });
    }

    fn watching(&self) -> Option<Watching> {
        self.watching.borrow().clone()
    }

    fn stop_watching(&self) -> Option<Watching> {
        self.unwatch.notify_one();
        self.watching.take()
    }

    async fn report_saves(&self, start: Instant) {
        let Some(watching) = self.watching() else { return };
        let tell = |saves| self.tell(News::Saves(saves));
        tokio::select! {
            never = watching.report(start, || self.is_copying.get(), tell, |message| self.say(message)) => match never {},
            () = self.unwatch.notified() => {}
        }
    }

    async fn signal(&self) {
        if let Some(watching) = self.watching() {
            watching.note_signal().await;
        }
        self.folder.request_stop();
    }

    async fn wait_for_exit(&self, mut supervisor: Option<pipe::Receiver>) -> Exit {
        loop {
            if let Some(pipe) = &mut supervisor {
                if tokio::time::timeout(WATCH_EVERY, pipe.read_u8()).await.is_ok() {
                    supervisor = None;
                }
            } else {
                tokio::time::sleep(WATCH_EVERY).await;
            }
            if supervisor.is_none() && !self.folder.is_running() {
                let folder = self.folder.clone();
                return tokio::task::spawn_blocking(move || collect_exit(&folder))
                    .await
                    .unwrap_or(Exit::Vanished);
            }
            if self.folder.has_asked_for_checkpoint() && !self.has_asked.replace(true) {
                self.tell(News::CheckpointAsked);
            }
        }
    }

    async fn keep_shipping(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(SHIP_EVERY).await;
            _ = self.ship_log().await;
        }
    }

    async fn ship_log(&self) -> Result<(), Error> {
        self.shipper.lock().await.catch_up(&self.host.relay, &self.host.region).await
    }

    /// With a `version` the job runs on, and the snapshot counts only if its files have not changed meanwhile.
    async fn snapshot(&self, serial: u32, version: Option<u64>) -> News {
        let watching = self.watching();
        _ = fs::remove_file(self.folder.paths().wanted());
        self.is_copying.set(true);
        let taken = self.files.snapshot(serial, version.is_some()).await;
        let has_kept_still = match (version, watching) {
            (None, _) => !self.is_disturbed.get(),
            (Some(version), Some(watching)) => watching.is_still_at(version).await,
            (Some(_), None) => false,
        };
        self.is_copying.set(false);
        if !has_kept_still {
            self.files.keep_as_draft(serial);
            return News::Snapshotted { serial, is_whole: false };
        }
        let unstored = self.or_log("take a checkpoint", taken);
        unstored
            .as_deref()
            .and_then(describe)
            .inspect(|what| self.say(&format!("the checkpoint lacks {what}")));
        News::Snapshotted { serial, is_whole: unstored.is_some() }
    }

    async fn upload(&self, serial: u32) -> News {
        News::Uploaded { serial, files: self.or_log("upload a checkpoint", self.files.upload(serial).await) }
    }

    async fn collect(&self, final_files: FinalFiles) -> News {
        let say_ignored = |paths: &[String]| {
            self.say(&format!("not kept, as .sunwardignore names them: {}", paths.join(", ")))
        };
        let snapshot = match final_files {
            FinalFiles::Nothing => Ok(None),
            FinalFiles::Results => {
                self.files.collect(Selection::Results, self.has_resumed, say_ignored).await
            }
            FinalFiles::Everything => {
                self.files.collect(Selection::Everything, self.has_resumed, say_ignored).await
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
        collected.unstored.iter().for_each(|what| self.say(&format!("could not store {what}")));
        _ = retry_forever(async || self.ship_log().await).await;
        News::Collected(collected)
    }

    async fn discard(&self) -> News {
        let folder = self.folder.clone();
        _ = tokio::task::spawn_blocking(move || folder.discard()).await;
        _ = retry_forever(async || self.ship_log().await).await;
        News::Collected(Collected::default())
    }

    /// Adds a line to the job's own log, which is where its user will look. A line is not repeated.
    fn say(&self, message: &str) {
        if self.last_said.replace(message.to_owned()) == message {
            return;
        }
        tracing::warn!("{}: {}", self.attempt, message.escape_debug());
        let log = fs::File::options().append(true).create(true).open(self.folder.log());
        _ = log.and_then(|mut log| log.write_all(format!("sunward: {message}\n").as_bytes()));
    }

    fn or_log<T>(&self, what: &str, result: Result<T, Error>) -> Option<T> {
        result.inspect_err(|error| self.say(&format!("could not {what}: {error}"))).ok()
    }

    fn abandon(&self) {
        self.tasks.take().iter().for_each(JoinHandle::abort);
    }
}

/// Names the first of the files, and counts the rest.
fn describe(unstored: &[Unstored]) -> Option<String> {
    match unstored {
        [] => None,
        [only] => Some(only.to_string()),
        [first, rest @ ..] => Some(format!("{first} (and {} more)", rest.len())),
    }
}

fn unprepared(error: &dyn std::fmt::Display, damaged_checkpoint: bool) -> News {
    News::Exited(Exit::Unprepared { message: error.to_string(), damaged_checkpoint })
}
