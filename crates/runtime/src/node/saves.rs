//! Detects a resumable job's saves. It polls the job's files, and reports to the node machine when they
//! settle.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use sunward_executor::{AttemptFolder, Writers};
use sunward_files::Watcher;
use sunward_protocol::agent::{Exit, Saves};
use sunward_scheduler::node::AttemptEvent;

/// The pause between polls while the files are changing. A job may save several times a second.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(25);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The minimum ratio of a pause to the duration of the poll before it. A large tree thus costs at most 5% of
/// a core.
const PAUSE_TO_POLL_RATIO: u32 = 20;

#[derive(Clone)]
pub(super) struct SaveMonitor {
    folder: AttemptFolder,
    watcher: Arc<Mutex<Watcher>>,
    writers: Arc<OnceLock<Option<Writers>>>,
}

impl SaveMonitor {
    pub fn new(folder: AttemptFolder, watcher: Watcher) -> Self {
        Self { folder, watcher: Arc::new(watcher.into()), writers: Arc::default() }
    }

    /// Runs `work` on a blocking thread, after any poll that is in progress.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Watcher, &Self) -> T + Send + 'static,
    ) -> T {
        let monitor = self.clone();
        let locked = move || work(&mut monitor.watcher.lock().expect("a panic ends the process"), &monitor);
        tokio::task::spawn_blocking(locked).await.expect("a panic ends the process")
    }

    fn open_files(&self) -> Option<HashSet<(u64, u64)>> {
        self.writers.get_or_init(|| Writers::of(&self.folder).ok()).as_ref()?.open_files()
    }

    /// Polls the files once. If they cannot be listed, they count as still changing.
    fn poll(&self, watcher: &mut Watcher) -> Saves {
        watcher.poll(|| self.open_files()).unwrap_or(Saves::Changing)
    }

    /// Polls forever, and passes each change of state to `tell`.
    ///
    /// While `is_snapshotting` returns true, the growth of log files is not counted as a change, because it
    /// would invalidate the snapshot.
    pub async fn report(
        &self,
        start: Instant,
        is_snapshotting: impl Fn() -> bool,
        tell: impl Fn(Saves),
        warn: impl Fn(&str),
    ) -> Infallible {
        self.with(move |watcher, _| watcher.set_start(start)).await;
        let mut last_reported = None;
        let mut pause = BUSY_POLL_INTERVAL;
        loop {
            tokio::time::sleep(pause).await;
            let counts_logs = !is_snapshotting();
            let poll = move |watcher: &mut Watcher, monitor: &Self| {
                let began = Instant::now();
                if counts_logs {
                    watcher.count_logs();
                }
                let saves = monitor.poll(watcher);
                let min_pause = if watcher.is_busy() { BUSY_POLL_INTERVAL } else { IDLE_POLL_INTERVAL };
                (saves, watcher.stalled_by(), min_pause.max(began.elapsed() * PAUSE_TO_POLL_RATIO))
            };
            let (saves, stalled_by, next_pause) = self.with(poll).await;
            pause = next_pause;
            if let Some(path) = stalled_by {
                warn(&format!(
                    "no checkpoint is being taken, because {path} has not settled. If that file is not part of a save, \
                     either end its name with .log, so that it is stored without waiting for it to settle, or list \
                     it in .sunwardignore, in which case it is not kept in checkpoints or results"
                ));
            }
            if last_reported.as_ref() != Some(&saves) {
                tell(last_reported.insert(saves).clone());
            }
        }
    }

    /// Polls once more, and returns whether the job is still running and its files are still settled at
    /// `version`.
    ///
    /// The files of a job that has died are left to [`Self::final_poll`].
    pub async fn is_settled_at(&self, version: u64) -> bool {
        self.with(move |watcher, monitor| {
            monitor.poll(watcher).settled().is_some_and(|settled| settled.version == version)
                && monitor.open_files().is_some()
        })
        .await
    }

    /// Records the state of the files just before the job is signalled, so that a save after the signal can
    /// be detected.
    pub async fn note_signal(&self) {
        self.with(|watcher, monitor| {
            monitor.poll(watcher);
            watcher.note_signal();
        })
        .await;
    }

    /// Reports the state in which a job that has ended left its files.
    pub async fn final_poll(&self, exit: &Exit) -> AttemptEvent {
        let has_exited =
            matches!(exit, Exit::Finished { by_signal: false, .. } | Exit::Stopped { saved: true, .. });
        let poll = move |watcher: &mut Watcher, _: &Self| AttemptEvent::LastSaves {
            saves: watcher.final_poll(has_exited).unwrap_or(Saves::Changing),
            has_saved_on_signal: watcher.has_saved_on_signal(),
        };
        self.with(poll).await
    }
}
