//! Keeps looking at a resumable job's files, and tells the node machine when they have settled.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use sunward_executor::{AttemptFolder, Writers};
use sunward_files::Watcher;
use sunward_protocol::agent::{Exit, Saves};
use sunward_scheduler::node::News;

/// While the files keep changing. A job may save several times a second.
const LOOK_EVERY: Duration = Duration::from_millis(25);
const LOOK_EVERY_WHEN_IDLE: Duration = Duration::from_millis(250);
/// The pause after a look is at least this many times what it took, so a large tree costs 5% of a core.
const PAUSE_PER_COST: u32 = 20;

#[derive(Clone)]
pub(super) struct Watching {
    folder: AttemptFolder,
    watcher: Arc<Mutex<Watcher>>,
    writers: Arc<OnceLock<Option<Writers>>>,
}

impl Watching {
    pub fn new(folder: AttemptFolder, watcher: Watcher) -> Self {
        Self { folder, watcher: Arc::new(watcher.into()), writers: Arc::default() }
    }

    /// Runs `work` on a thread for blocking calls, once any look that is under way has ended.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Watcher, &Self) -> T + Send + 'static,
    ) -> T {
        let own = self.clone();
        let locked = move || work(&mut own.watcher.lock().expect("a panic ends the process"), &own);
        tokio::task::spawn_blocking(locked).await.expect("a panic ends the process")
    }

    fn open_files(&self) -> Option<HashSet<(u64, u64)>> {
        self.writers.get_or_init(|| Writers::of(&self.folder).ok()).as_ref()?.open_files()
    }

    /// Files that cannot be listed have not settled.
    fn look(&self, watcher: &mut Watcher) -> Saves {
        watcher.poll(|| self.open_files()).unwrap_or(Saves::Changing)
    }

    /// `is_copying` says whether a snapshot is under way, which growing logs must not spoil.
    pub async fn report(
        &self,
        start: Instant,
        is_copying: impl Fn() -> bool,
        tell: impl Fn(Saves),
        warn: impl Fn(&str),
    ) -> Infallible {
        self.with(move |watcher, _| watcher.set_start(start)).await;
        let (mut told, mut pause) = (None, LOOK_EVERY);
        loop {
            tokio::time::sleep(pause).await;
            let counts_logs = !is_copying();
            let look = move |watcher: &mut Watcher, own: &Self| {
                let began = Instant::now();
                if counts_logs {
                    watcher.count_logs();
                }
                let saves = own.look(watcher);
                let least = if watcher.is_busy() { LOOK_EVERY } else { LOOK_EVERY_WHEN_IDLE };
                (saves, watcher.stalled_by(), least.max(began.elapsed() * PAUSE_PER_COST))
            };
            let (saves, stalled_by);
            (saves, stalled_by, pause) = self.with(look).await;
            if let Some(path) = stalled_by {
                warn(&format!(
                    "no checkpoint is being taken, as {path} has not settled; if it is no part of a save, name it in \
                     .sunwardignore or end its name with .log"
                ));
            }
            if told.as_ref() != Some(&saves) {
                tell(told.insert(saves).clone());
            }
        }
    }

    /// Looks once more, and says whether the job still runs and its files are still settled at `version`. Those of a
    /// job that has died are left to the last look.
    pub async fn is_still_at(&self, version: u64) -> bool {
        self.with(move |watcher, own| {
            own.look(watcher).settled().is_some_and(|settled| settled.version == version)
                && own.open_files().is_some()
        })
        .await
    }

    pub async fn note_signal(&self) {
        self.with(|watcher, own| {
            own.look(watcher);
            watcher.note_signal();
        })
        .await;
    }

    pub async fn last_look(&self, exit: &Exit) -> News {
        let has_exited =
            matches!(exit, Exit::Finished { by_signal: false, .. } | Exit::Stopped { saved: true, .. });
        let look = move |watcher: &mut Watcher, _: &Self| News::LastSaves {
            saves: watcher.final_poll(has_exited).unwrap_or(Saves::Changing),
            has_saved_on_signal: watcher.has_saved_on_signal(),
        };
        self.with(look).await
    }
}
