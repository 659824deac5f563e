//! The driver of garbage collection. It carries out the tasks of the scheduler's [`Collector`], which makes the
//! decisions.

use std::sync::Arc;
use std::time::Duration;

use sunward_domain::{Bytes, FileSet, Policy, RegionName, TeamName};
use sunward_files::Error;
use sunward_protocol::api::{ApiError, Caller};
use sunward_scheduler::gc::{Collector, Event, ManifestRead, Released, Task};
use sunward_scheduler::region::{Kept, KeptRequest, Request, Response};
use sunward_scheduler::{Input, Machine};
use tokio::sync::{mpsc, watch};

use super::handle::RegionHandle;
use super::storage::journal::Journal;
use super::storage::store::RegionStore;
use super::storage::sweeper::Sweeper;
use crate::driver::Clock;
use crate::relay::{Relay, calls};
use crate::retry::retry_forever;

/// How often the store's disk is measured, and a failing store is tried again.
const MEASURE_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct GcDriver {
    pub region: RegionHandle,
    pub policies: watch::Receiver<Arc<Policy>>,
    pub store: RegionStore,
    pub relay: Relay,
    pub journal: Arc<Journal>,
    pub releases: mpsc::UnboundedReceiver<Released>,
}

/// Keeps the store's meter up to date until the process ends.
pub(super) async fn measure_store(store: RegionStore, policies: watch::Receiver<Arc<Policy>>) {
    loop {
        let policy = policies.borrow().clone();
        store.meter().refresh(policy).await;
        if store.meter().is_failing() {
            store.meter().set_failing(store.probe().await.is_err());
        }
        tokio::time::sleep(MEASURE_INTERVAL).await;
    }
}

impl GcDriver {
    pub async fn run(mut self, mut collector: Collector, clock: Clock) {
        _ = retry_forever(async || self.sweeper().count().await).await;
        let mut input = Input::Tick;
        loop {
            let mut effects = collector.handle(clock.now(), input);
            if !effects.records.is_empty() {
                let journal = self.journal.clone();
                _ = tokio::task::spawn_blocking(move || journal.commit(effects.records)).await;
            }
            input = if let Some(task) = effects.tasks.pop() {
                Input::Event(self.carry_out(task).await)
            } else {
                let wake_at = effects.wake_at.expect("a collector with no task waits for a time");
                tokio::select! {
                    biased;
                    Some(released) = self.releases.recv() => Input::Event(Event::Released(released)),
                    Ok(()) = self.policies.changed() => Input::Policy(self.policies.borrow_and_update().clone()),
                    () = self.store.meter().refused() => Input::Event(Event::StoreFull),
                    () = tokio::time::sleep((wake_at - clock.now()).at_least_zero().to_std()) => Input::Tick,
                }
            };
        }
    }

    fn sweeper(&self) -> Sweeper {
        Sweeper { store: self.store.clone(), leadership: self.journal.leadership() }
    }

    async fn carry_out(&self, task: Task) -> Event {
        match task {
            Task::ListKept(region, request) => match self.list_kept(&region, request).await {
                Ok(page) => Event::Kept(page),
                Err(error) => {
                    log_failed_round(error);
                    Event::RegionUnavailable
                }
            },
            Task::ReadManifest(team, files) => Event::Manifest(self.read_manifest(&team, files).await),
            Task::Sweep(marks) => end_sweep(self.sweeper().sweep(&marks).await),
            Task::Condemn(released) => {
                self.sweeper().condemn(&released).await;
                Event::Condemned
            }
            Task::Delete(released, marks) => {
                end_sweep(self.sweeper().delete_released(&released, &marks).await)
            }
        }
    }

    async fn list_kept(&self, region: &RegionName, request: KeptRequest) -> Result<Kept, ApiError> {
        if region == self.region.name() {
            kept(&self.region, request).await
        } else {
            Ok(self.relay.call(region, calls::ListKept, request).await?)
        }
    }

    async fn read_manifest(&self, team: &TeamName, files: FileSet) -> ManifestRead {
        match sunward_files::chunks_of(&self.store.of(team), files).await {
            Ok(chunks) => ManifestRead::Chunks(chunks),
            Err(Error::Missing(_)) => ManifestRead::Missing,
            Err(error @ Error::Unavailable(_)) => {
                log_failed_round(error);
                ManifestRead::StoreUnavailable
            }
            Err(error) => {
                tracing::warn!(
                    "keeping all chunks of team {team}, because one of its manifests cannot be read: {error}"
                );
                ManifestRead::Unreadable
            }
        }
    }
}

fn end_sweep(deleted: Result<u64, Error>) -> Event {
    match deleted {
        Ok(0) => {}
        Ok(bytes) => tracing::info!("deleted {} that no job needs", Bytes(bytes).rounded()),
        Err(error) => log_failed_round(error),
    }
    Event::SweepEnded
}

fn log_failed_round(error: impl std::fmt::Display) {
    tracing::warn!("the store was not cleared: {error}");
}

/// Asks this region's state machine for one page of what it needs from a region's store.
pub(super) async fn kept(region: &RegionHandle, request: KeptRequest) -> Result<Kept, ApiError> {
    let collector = Caller::Operator("collector".parse().expect("a valid name"));
    match region.ask(&collector, Request::Kept(request)).await? {
        Response::Kept(kept) => Ok(kept),
        other => unreachable!("a request for the kept files was answered with {other:?}"),
    }
}
