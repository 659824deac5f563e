//! Carries out the node machine's work on one rank.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::Duration;

use sunward_domain::api::{ApiError, ExecReply, ExecStep};
use sunward_domain::wire::{Exit, RankOrder};
use sunward_domain::{AttemptId, FileSet};
use sunward_executor::AttemptFolder;
use sunward_files::{Error, FolderStore, Selection};
use sunward_scheduler::node::{Event, News, Work};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::Host;
use super::launch::Prepared;
use super::shipper::Shipper;
use super::visits::Visits;
use crate::relay::LogId;
use crate::remote_store::{RemoteStore, through_outages};

/// How soon a checkpoint request, or the end of an adopted job, is noticed.
const WATCH_EVERY: Duration = Duration::from_millis(50);
const SHIP_EVERY: Duration = Duration::from_millis(200);
/// In a snapshot's folder, beside its chunks.
const SNAPSHOT_ROOT: &str = "root.json";

pub(super) struct Rank {
    host: Rc<Host>,
    attempt: AttemptId,
    pub folder: AttemptFolder,
    prepared: Cell<Option<Prepared>>,
    visits: Visits,
    store: RemoteStore,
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
        let shipper = Shipper {
            file: folder.log(),
            log: LogId { team, attempt: attempt.clone() },
            rank: order.rank,
            shipped: 0,
        };
        Self {
            host,
            attempt,
            folder,
            prepared: None.into(),
            visits: Visits::default(),
            store,
            shipper: shipper.into(),
            has_asked: false.into(),
            is_disturbed: false.into(),
            tasks: RefCell::default(),
        }
    }

    pub fn start(self: Rc<Self>, work: Work) {
        match work {
            Work::Prepare(order) => self.spawn(async move |rank| rank.prepare(&order).await),
            Work::Permit { until } => self.folder.permit((until - self.host.clock.now()).to_std()),
            Work::Launch(order) => match self.launch(&order) {
                Ok(supervisor) => self.follow(Some(supervisor)),
                Err(error) => self.tell(unprepared(&error, false)),
            },
            Work::Adopt(_) => self.follow(None),
            Work::Signal => {
                self.is_disturbed.set(self.folder.has_asked_for_checkpoint());
                self.folder.request_stop();
            }
            Work::Kill => self.folder.request_kill(),
            Work::WantCheckpoint => self.folder.want_checkpoint(),
            Work::Snapshot { serial } => self.spawn(async move |rank| rank.snapshot(serial).await),
            Work::Release => {
                _ = fs::remove_file(self.folder.ready());
                self.has_asked.set(false);
                self.is_disturbed.set(false);
            }
            Work::Upload { serial } => self.spawn(async move |rank| rank.upload(serial).await),
            Work::DropSnapshot { serial } => {
                _ = tokio::spawn(tokio::fs::remove_dir_all(self.folder.snapshot(serial)))
            }
            Work::Collect { with_checkpoint } => {
                self.spawn(async move |rank| rank.collect(with_checkpoint).await)
            }
            Work::Discard => self.spawn(async move |rank| rank.discard().await),
            Work::Remove => self.remove(),
        }
    }

    pub async fn visit(&self, session: String, step: ExecStep) -> Result<ExecReply, ApiError> {
        match step {
            ExecStep::Open { command, terminal } => {
                self.visits.open(session, || self.folder.visit(&self.host.program, command, terminal)).await?
            }
            ExecStep::Write { number, input } => self.visits.get(&session)?.write(number, &input).await?,
            ExecStep::Read { from } => return self.visits.get(&session)?.read(from).await,
            ExecStep::Close => self.visits.close(&session),
        }
        Ok(ExecReply::default())
    }

    /// Runs `work` until it has news, or the rank is removed.
    fn spawn(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) -> News + 'static) {
        let (rank, mut tasks) = (self.clone(), self.tasks.borrow_mut());
        tasks.retain(|task| !task.is_finished());
        tasks.push(actix::spawn(async move { rank.tell(work(&rank).await) }));
    }

    fn tell(&self, news: News) {
        self.host.mailbox.tell(Event::Attempt(self.attempt.clone(), news));
    }

    async fn prepare(&self, order: &RankOrder) -> News {
        if let Err(error) = self.folder.create(nix::unistd::geteuid().is_root()) {
            return unprepared(&error, false);
        }
        for (files, folder, is_checkpoint) in [
            (order.run.spec.inputs(), self.folder.work(), false),
            (order.run.resume, self.folder.files(), true),
        ] {
            let Some(files) = files else { continue };
            if let Err(error) = sunward_files::restore(&self.store, files, None, &folder).await {
                return unprepared(&error, is_checkpoint && !matches!(error, Error::Local { .. }));
            }
        }
        match self.host.prepare(order, &self.folder).await {
            Ok(prepared) => self.prepared.set(Some(prepared)),
            Err(error) => return unprepared(&error, false),
        }
        News::Prepared
    }

    fn launch(&self, order: &RankOrder) -> io::Result<pipe::Receiver> {
        let prepared = self.prepared.take().expect("only a prepared rank is launched");
        pipe::Receiver::from_owned_fd(self.host.start_supervisor(order, &self.folder, prepared)?.into())
    }

    fn follow(self: &Rc<Self>, supervisor: Option<pipe::Receiver>) {
        self.spawn(async move |rank| {
            tokio::select! {
                exit = rank.watch(supervisor) => News::Exited(exit),
                never = rank.keep_shipping() => match never {},
            }
        });
    }

    async fn watch(&self, mut supervisor: Option<pipe::Receiver>) -> Exit {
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
                return tokio::task::spawn_blocking(move || folder.exit()).await.unwrap_or(Exit::Vanished);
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

    async fn snapshot(&self, serial: u32) -> News {
        _ = fs::remove_file(self.folder.wanted());
        let taken = async {
            let folder = self.folder.snapshot(serial);
            let files = sunward_files::snapshot(
                &self.folder.files(),
                Selection::Everything,
                &FolderStore::open(folder.clone())?,
            )
            .await?;
            let path = folder.join(SNAPSHOT_ROOT);
            fs::write(&path, crate::relay::to_json(&files)).map_err(|error| Error::Local { path, error })
        };
        News::Snapshotted {
            serial,
            is_whole: self.or_log("take a checkpoint", taken.await).is_some() && !self.is_disturbed.get(),
        }
    }

    async fn upload(&self, serial: u32) -> News {
        let folder = self.folder.snapshot(serial);
        let root = fs::read(folder.join(SNAPSHOT_ROOT))
            .ok()
            .and_then(|json| serde_json::from_slice::<Option<FileSet>>(&json).ok());
        let uploading = async {
            let Some(files) = root.flatten() else { return Ok(None) };
            sunward_files::copy(&FolderStore::open(folder.clone())?, &self.store, files)
                .await
                .map(|()| Some(files))
        };
        News::Uploaded { serial, files: self.or_log("upload a checkpoint", uploading.await).flatten() }
    }

    async fn collect(&self, with_checkpoint: bool) -> News {
        let (selection, files) = (
            if with_checkpoint { Selection::AnythingSaved } else { Selection::Outputs },
            self.folder.files(),
        );
        let leftovers = sunward_files::snapshot(&files, selection, &self.store).await;
        let leftovers = self.or_log("keep the job's files", leftovers);
        _ = through_outages(async || self.ship_log().await).await;
        News::Collected { is_whole: leftovers.is_some(), leftovers: leftovers.flatten() }
    }

    async fn discard(&self) -> News {
        let folder = self.folder.clone();
        _ = tokio::task::spawn_blocking(move || folder.discard()).await;
        _ = through_outages(async || self.ship_log().await).await;
        News::Collected { leftovers: None, is_whole: false }
    }

    /// The job's own log is where its user will look.
    fn or_log<T>(&self, what: &str, result: Result<T, Error>) -> Option<T> {
        let complain = |error: &Error| {
            tracing::warn!("{}: could not {what}: {error}", self.attempt);
            let log = fs::File::options().append(true).create(true).open(self.folder.log());
            _ = log.and_then(|mut log| writeln!(log, "sunward: could not {what}: {error}"));
        };
        result.inspect_err(complain).ok()
    }

    /// The outcome is settled by now, and a clean-up that fails does not change it.
    fn remove(&self) {
        self.tasks.take().iter().for_each(JoinHandle::abort);
        let (folder, attempt) = (self.folder.clone(), self.attempt.clone());
        tokio::task::spawn_blocking(move || {
            folder.remove().inspect_err(|error| tracing::warn!("{attempt}: cannot clean up: {error}"))
        });
    }
}

fn unprepared(error: &dyn std::fmt::Display, damaged_checkpoint: bool) -> News {
    News::Exited(Exit::Unprepared { message: error.to_string(), damaged_checkpoint })
}
