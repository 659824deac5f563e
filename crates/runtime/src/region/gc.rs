//! Clears the region's store of what no job needs any more. Every region must say what it needs of it,
//! so nothing is deleted while one of them is away.

use std::sync::Arc;

use sunward_domain::{Policy, RegionName, Topology};
use sunward_files::Error;
use sunward_protocol::api::{ApiError, Caller};
use sunward_scheduler::region::{Kept, KeptRequest, Request, Response};
use tokio::sync::watch;
use tokio::time::{Duration, Instant};

use super::handle::RegionHandle;
use super::storage::store::{Marks, RegionStore};
use super::storage::store_failure;
use crate::relay::{Relay, calls};

/// For the other regions to connect after a start, and between tries.
const PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Collector {
    pub region: RegionHandle,
    pub topology: Arc<Topology>,
    pub policies: watch::Receiver<Arc<Policy>>,
    pub store: RegionStore,
    pub relay: Relay,
}

pub(super) async fn keep_collecting(collector: Collector) {
    let period = || collector.policies.borrow().jobs.keep_unused.to_std();
    loop {
        tokio::time::sleep(period().min(PAUSE)).await;
        match collect(&collector).await {
            Ok(0) => {}
            Ok(bytes) => {
                tracing::info!("deleted {} that no job needs", sunward_domain::Bytes(bytes).rounded())
            }
            Err(error) => tracing::warn!("the store was not cleared: {error}"),
        }
        // What one round condemns the next deletes, so this is how long an upload is safe.
        let ended = Instant::now();
        while ended.elapsed() < period() {
            tokio::time::sleep(period().min(PAUSE)).await;
        }
    }
}

async fn collect(collector: &Collector) -> Result<u64, ApiError> {
    let mut marks = Marks::default();
    // This region first: it forgets a job only once the job's home knows all about it.
    let others = collector
        .topology
        .regions
        .iter()
        .map(|region| &region.name)
        .filter(|name| *name != collector.region.name());
    for region in [collector.region.name()].into_iter().chain(others) {
        let mut after = None;
        loop {
            let page = ask(collector, region, after).await?;
            page.logs.iter().for_each(|job| marks.keep_logs(job));
            for (team, files) in page.files {
                if !marks.is_new(&team, files) {
                    continue;
                }
                match sunward_files::chunks_of(&collector.store.of(&team), files).await {
                    Ok(chunks) => chunks.into_iter().for_each(|digest| marks.keep_chunk(&team, digest)),
                    // It lies in another region's store.
                    Err(Error::Missing(_)) => {}
                    Err(error @ Error::Unavailable(_)) => return Err(store_failure(error)),
                    Err(error) => {
                        tracing::warn!(
                            "keeping all chunks of team {team}, as a list of its files cannot be read: {error}"
                        );
                        marks.keep_team(&team);
                    }
                }
            }
            after = page.after;
            if after.is_none() {
                break;
            }
        }
    }
    collector.store.sweep(&marks).await.map_err(store_failure)
}

async fn ask(
    collector: &Collector,
    region: &RegionName,
    after: Option<sunward_domain::JobId>,
) -> Result<Kept, ApiError> {
    let request = KeptRequest { store: collector.region.name().clone(), after };
    if region == collector.region.name() {
        kept(&collector.region, request).await
    } else {
        Ok(collector.relay.call(region, calls::ListKept, request).await?)
    }
}

/// Asks this region's state machine for one page of what it needs from a region's store.
pub(super) async fn kept(region: &RegionHandle, request: KeptRequest) -> Result<Kept, ApiError> {
    let collector = Caller::Operator("collector".parse().expect("a valid name"));
    match region.ask(&collector, Request::Kept(request)).await? {
        Response::Kept(kept) => Ok(kept),
        other => unreachable!("what is kept was answered with {other:?}"),
    }
}
