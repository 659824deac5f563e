//! Carries out the node machine's work on one rank.

use std::cell::{Cell, RefCell};
use std::fs;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::Duration;

use sunward_domain::document::Version;
use sunward_domain::wire::{Exit, RankOrder};
use sunward_domain::{AttemptId, FileSet};
use sunward_executor::{AttemptFolder, Launch};
use sunward_files::{CHECKPOINT, Error, FolderStore, OUTPUT, Selection};
use sunward_scheduler::node::{News, Work};
use tokio::process::Child;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::Host;
use super::shipper::Shipper;
use crate::relay::{LogId, RemoteStore, through_outages};

/// How soon a checkpoint request, or the end of an adopted job, is noticed.
const WATCH_EVERY: Duration = Duration::from_millis(50);
const SHIP_EVERY: Duration = Duration::from_millis(200);
/// In a snapshot's folder, beside its chunks.
const SNAPSHOT_ROOT: &str = "root.json";

pub(super) struct Rank {
    host: Rc<Host>,
    attempt: AttemptId,
    folder: AttemptFolder,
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
        let (attempt, team) = (order.run.attempt.clone(), order.run.team.clone());
        let folder = host.folder.attempt(&attempt);
        let store = host.relay.store(&host.region, &team);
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
            Work::Launch(order) => match self.launch(&order) {
                Ok(supervisor) => self.follow(Some(supervisor)),
                Err(error) => self.tell(unprepared(&error, false)),
            },
            Work::Adopt(_) => self.follow(None),
            Work::Signal => {
                self.is_disturbed.set(self.folder.ready().exists());
                self.folder.request_stop();
            }
            Work::Kill => self.folder.request_kill(),
            Work::WantCheckpoint => _ = fs::File::create(self.folder.wanted()),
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
            Work::Remove => self.remove(),
        }
    }

    /// Runs `work` until it has news, or the rank is removed.
    fn spawn(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) -> News + 'static) {
        let (rank, mut tasks) = (self.clone(), self.tasks.borrow_mut());
        tasks.retain(|task| !task.is_finished());
        tasks.push(actix::spawn(async move { rank.tell(work(&rank).await) }));
    }

    fn tell(&self, news: News) {
        self.host.mailbox.tell((self.attempt.clone(), news));
    }

    async fn prepare(&self, order: &RankOrder) -> News {
        for (files, folder, is_checkpoint) in [
            (order.run.spec.inputs, self.folder.work(), false),
            (order.run.resume, self.folder.files(), true),
        ] {
            let Some(files) = files else { continue };
            let restoring = through_outages(async || {
                _ = tokio::fs::remove_dir_all(&folder).await;
                sunward_files::restore(&self.store, files, None, &folder).await
            });
            if let Err(error) = restoring.await {
                return unprepared(&error, is_checkpoint && !matches!(error, Error::Local { .. }));
            }
        }
        let folders =
            [self.folder.work(), self.folder.files().join(CHECKPOINT), self.folder.files().join(OUTPUT)];
        folders
            .iter()
            .try_for_each(fs::create_dir_all)
            .map_or_else(|error| unprepared(&error, false), |()| News::Prepared)
    }

    fn launch(&self, order: &RankOrder) -> io::Result<Child> {
        let (checkpoint, output) = (self.folder.files().join(CHECKPOINT), self.folder.files().join(OUTPUT));
        let launch = Launch {
            version: Version,
            command: order.run.spec.command.0.clone(),
            env: sunward_executor::environment(
                order,
                &self.host.region,
                &self.host.devices,
                &self.folder,
                &checkpoint,
                &output,
            ),
            signal: order.run.spec.signal,
            grace: order.run.grace,
            log_limit: self.host.policies.borrow().jobs.log_limit.0,
        };
        tokio::process::Command::from(self.folder.supervisor(&self.host.program, &launch)?).spawn()
    }

    fn follow(self: &Rc<Self>, supervisor: Option<Child>) {
        self.spawn(async move |rank| {
            tokio::select! {
                exit = rank.watch(supervisor) => News::Exited(exit),
                never = rank.keep_shipping() => match never {},
            }
        });
    }

    async fn watch(&self, mut supervisor: Option<Child>) -> Exit {
        loop {
            if let Some(child) = &mut supervisor {
                if tokio::time::timeout(WATCH_EVERY, child.wait()).await.is_ok() {
                    supervisor = None;
                }
            } else {
                tokio::time::sleep(WATCH_EVERY).await;
            }
            if let Some(exit) = supervisor.is_none().then(|| self.folder.exit()).flatten() {
                return exit;
            }
            if self.folder.ready().exists() && !self.has_asked.replace(true) {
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
        let uploading = through_outages(async || {
            let Some(files) = root.flatten() else { return Ok(None) };
            sunward_files::copy(&FolderStore::open(folder.clone())?, &self.store, files)
                .await
                .map(|()| Some(files))
        });
        News::Uploaded { serial, files: self.or_log("upload a checkpoint", uploading.await).flatten() }
    }

    async fn collect(&self, with_checkpoint: bool) -> News {
        let (selection, files) = (
            if with_checkpoint { Selection::AnythingSaved } else { Selection::Outputs },
            self.folder.files(),
        );
        let leftovers =
            through_outages(async || sunward_files::snapshot(&files, selection, &self.store).await).await;
        let leftovers = self.or_log("keep the job's files", leftovers);
        _ = through_outages(async || self.ship_log().await).await;
        News::Collected { is_whole: leftovers.is_some(), leftovers: leftovers.flatten() }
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
