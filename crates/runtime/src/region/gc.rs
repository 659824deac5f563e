//! Clears the region's store of what no job needs any more. Every region must say what it needs of it,
//! so nothing is deleted while one of them is away.

use bytes::Bytes;
use sunward_domain::RegionName;
use sunward_files::Error;
use sunward_protocol::api::{ApiError, Caller};
use sunward_scheduler::region::{Kept, KeptRequest, Request, Response};
use tokio::time::{Duration, Instant};

use super::api::{Api, store_failure};
use super::storage::store::Marks;
use crate::relay::{Call, from_json, to_json};

/// For the other regions to connect after a start, and between tries.
const PAUSE: Duration = Duration::from_secs(60);

pub(super) async fn keep_collecting(api: Api) {
    let period = || api.policies.borrow().jobs.keep_unused.to_std();
    loop {
        tokio::time::sleep(period().min(PAUSE)).await;
        match collect(&api).await {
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

async fn collect(api: &Api) -> Result<u64, ApiError> {
    let mut marks = Marks::default();
    // This region first: it forgets a job only once the job's home knows all about it.
    let others = api.topology.regions.iter().map(|region| &region.name).filter(|name| **name != api.region);
    for region in [&api.region].into_iter().chain(others) {
        let mut after = None;
        loop {
            let page = ask(api, region, after).await?;
            page.logs.iter().for_each(|job| marks.keep_logs(job));
            for (team, files) in page.files {
                if !marks.is_new(&team, files) {
                    continue;
                }
                match sunward_files::chunks_of(&api.store.of(&team), files).await {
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
    api.store.sweep(&marks).await.map_err(store_failure)
}

async fn ask(api: &Api, region: &RegionName, after: Option<sunward_domain::JobId>) -> Result<Kept, ApiError> {
    let request = to_json(&KeptRequest { store: api.region.clone(), after });
    from_json(&if *region == api.region {
        api.kept(&request).await?
    } else {
        api.relay.call(region, &Call::Kept, request).await?
    })
}

impl Api {
    pub(super) async fn kept(&self, request: &[u8]) -> Result<Bytes, ApiError> {
        let collector = Caller::Operator("collector".parse().expect("a valid name"));
        match self.ask(&collector, Request::Kept(from_json(request)?)).await? {
            Response::Kept(kept) => Ok(to_json(&kept)),
            other => unreachable!("what is kept was answered with {other:?}"),
        }
    }
}
