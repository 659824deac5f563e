//! Carries out the region machine's tasks.

pub(super) mod notifier;
mod prefetch;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sunward_domain::demand::{ForecastRequest, Notice};
use sunward_domain::{JobId, RegionName, Topology};
use sunward_files::{Conflicts, Results};
use sunward_forecast::Forecaster;
use sunward_scheduler::region::{CommitFiles, Committed, CopyFiles, Event, Fetch, Task};
use tokio::task::JoinHandle;

use self::notifier::Notifier;
use crate::driver::{Clock, Mailbox};
use crate::region::handle::PendingReplies;
use crate::region::storage::store::RegionStore;
use crate::relay::Relay;
use crate::remote_store::RemoteStores;
use crate::retry::retry_forever;

const TELL_PROGRESS_EVERY: Duration = Duration::from_secs(2);

type Copying = (JobId, JoinHandle<()>);

#[derive(Clone)]
pub(crate) struct Worker {
    mailbox: Mailbox<Event>,
    replies: PendingReplies,
    store: RegionStore,
    peers: Rc<RemoteStores>,
    topology: Arc<Topology>,
    region: RegionName,
    clock: Clock,
    state: PathBuf,
    forecasts: mpsc::Sender<ForecastRequest>,
    copies: Rc<RefCell<Vec<Copying>>>,
    notifier: Rc<RefCell<Notifier>>,
}

impl Worker {
    pub fn new(
        mailbox: Mailbox<Event>,
        replies: PendingReplies,
        store: RegionStore,
        (relay, topology, region): (Relay, Arc<Topology>, RegionName),
        clock: Clock,
        state: PathBuf,
        (forecaster, notifier): (Forecaster, Notifier),
    ) -> Self {
        let (forecasts, requests) = mpsc::channel();
        let (machine, peers) = (mailbox.clone(), RemoteStores::new(relay).into());
        std::thread::spawn(move || forecast(forecaster, &requests, &machine));
        Self {
            mailbox,
            replies,
            store,
            peers,
            topology,
            region,
            clock,
            state,
            forecasts,
            copies: Rc::default(),
            notifier: Rc::new(notifier.into()),
        }
    }

    pub fn start(&self, task: Task) {
        match task {
            Task::Reply { token, response } => self.replies.complete(token, response),
            Task::CommitFiles(seal) => _ = actix::spawn(self.clone().seal(seal)),
            Task::Copy(copy) => self.begin_copy(copy),
            Task::DropCopies(job) => {
                self.copies.borrow().iter().filter(|(own, _)| *own == job).for_each(|(_, task)| task.abort())
            }
            Task::Fetch(fetch) => _ = actix::spawn(self.clone().fetch(fetch)),
            Task::Forecast(request) => _ = self.forecasts.send(request),
            Task::Announce(notice) => announce(&notice),
            Task::Notify(notification, webhooks) => self.notifier.borrow_mut().send(&notification, webhooks),
        }
    }

    async fn seal(self, CommitFiles { attempt, kind, team, base, parts }: CommitFiles) {
        let store = self.store.of(&team);
        let conflicts = if kind.refuses_conflicts() { Conflicts::Refuse } else { Conflicts::KeepBoth };
        let result = retry_forever(async || {
            let files = sunward_files::merge(&store, base, &parts, conflicts).await?;
            let results = if kind.is_last {
                sunward_files::results_of(&store, files, kind.has_only_copy).await?
            } else {
                Results::default()
            };
            Ok(Committed { files, results: results.files, has_checkpoint: results.has_checkpoint })
        })
        .await;
        self.mailbox.tell(Event::Committed {
            attempt,
            kind,
            result: result.map_err(|error| error.to_string()),
        });
    }

    async fn fetch(self, fetch: Fetch) {
        let log = self.state.join(format!("prefetch/{}.log", fetch.dataset));
        let result = prefetch::run(&fetch, &log, (fetch.until - self.clock.now()).to_std()).await;
        if let Err(problem) = &result {
            tracing::warn!("the dataset {} was not fetched: {problem} ({})", fetch.dataset, log.display());
        }
        self.mailbox.tell(Event::Fetched { dataset: fetch.dataset, result });
    }

    fn begin_copy(&self, copy: CopyFiles) {
        let mut copies = self.copies.borrow_mut();
        copies.retain(|(_, task)| !task.is_finished());
        copies.push((copy.job.clone(), actix::spawn(self.clone().copy(copy))));
    }

    async fn copy(self, CopyFiles { job, team, from, files, timeout }: CopyFiles) {
        let source = self.peers.of(&from, &team, self.topology.direct_store(&from, &self.region));
        let target = self.store.of(&team);
        let copying = retry_forever(async || {
            sunward_files::copy(&source, &target, files).await?;
            // The first chunks of a very slow copy may have been collected by now.
            sunward_files::verify(&target, files).await
        });
        let watching = async {
            let (mut told, mut told_at) = (0, self.clock.now());
            while self.clock.now() < told_at + timeout {
                tokio::time::sleep(TELL_PROGRESS_EVERY).await;
                if source.bytes_read() > told {
                    (told, told_at) = (source.bytes_read(), self.clock.now());
                    self.mailbox.tell(Event::Copying { job: job.clone(), bytes: told });
                }
            }
        };
        let result = tokio::select! {
            result = copying => result.map_err(|error| error.to_string()),
            () = watching => Err(format!("nothing of them arrived from {from} for {}", timeout.rounded())),
        };
        self.mailbox.tell(Event::Copied { job, files, result });
    }
}

/// Training takes seconds, so it has a thread to itself.
fn forecast(mut forecaster: Forecaster, requests: &mpsc::Receiver<ForecastRequest>, region: &Mailbox<Event>) {
    while let Ok(request) = requests.recv() {
        let waiting = [request].into_iter().chain(requests.try_iter());
        let newest: BTreeMap<_, _> = waiting.map(|request| (request.step, request)).collect();
        newest.values().for_each(|request| region.tell(Event::Forecast(forecaster.forecast(request))));
    }
}

fn announce(notice: &Notice) {
    metrics::counter!("sunward_forecast_notices_total").increment(1);
    match notice {
        Notice::ModelReplaced { .. } => tracing::info!("{notice}"),
        _ => tracing::warn!("{notice}"),
    }
}
