//! The driver of garbage collection. It carries out the tasks of the scheduler's [`Collector`], which makes the
//! decisions.

use std::sync::Arc;

use sunward_domain::{Bytes, FileSet, Policy, RegionName, TeamName, Topology};
use sunward_files::Error;
use sunward_protocol::api::{ApiError, Caller};
use sunward_scheduler::gc::{Collector, Event, ManifestRead, Marks, Task};
use sunward_scheduler::region::{Kept, KeptRequest, Request, Response};
use sunward_scheduler::{Input, Machine};
use tokio::sync::watch;

use super::handle::RegionHandle;
use super::storage::store::RegionStore;
use crate::driver::Clock;
use crate::leadership::Leadership;
use crate::relay::{Relay, calls};

pub(super) struct GcDriver {
    pub region: RegionHandle,
    pub topology: Arc<Topology>,
    pub policies: watch::Receiver<Arc<Policy>>,
    pub store: RegionStore,
    pub relay: Relay,
    pub leadership: Leadership,
}

impl GcDriver {
    pub async fn run(mut self, clock: Clock) {
        let policy = self.policies.borrow_and_update().clone();
        let mut collector = Collector::new(self.region.name().clone(), &self.topology, &policy, clock.now());
        let mut input = Input::Tick;
        loop {
            let mut effects = collector.handle(clock.now(), input);
            input = if let Some(task) = effects.tasks.pop() {
                Input::Event(self.carry_out(task).await)
            } else {
                let next_round = effects.wake_at.expect("a collector with no task waits for its next round");
                tokio::select! {
                    () = tokio::time::sleep((next_round - clock.now()).at_least_zero().to_std()) => Input::Tick,
                    Ok(()) = self.policies.changed() => Input::Policy(self.policies.borrow_and_update().clone()),
                }
            };
        }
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
            Task::Sweep(marks) => {
                self.sweep(&marks).await;
                Event::SweepEnded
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

    async fn sweep(&self, marks: &Marks) {
        match self.store.sweep(marks, &self.leadership).await {
            Ok(0) => {}
            Ok(bytes) => tracing::info!("deleted {} that no job needs", Bytes(bytes).rounded()),
            Err(error) => log_failed_round(error),
        }
    }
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
