//! Fetches a chunk that this region's store has lost, as with its machine, from another region that has it.

use std::time::Duration;

use bytes::Bytes;
use futures::future::select_ok;
use sunward_domain::{Digest, RegionName, TeamName, Topology, topology};
use sunward_files::{Error, Store};

use super::storage::store::RegionStore;
use crate::relay::{Relay, calls};
use crate::remote_store::unavailable;

/// How long the other regions are waited for. It is shorter than the timeout of the node that has asked.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct RepairingStore {
    store: RegionStore,
    relay: Relay,
    /// The regions from which any chunk that this region needs may lawfully come.
    sources: Vec<RegionName>,
}

impl RepairingStore {
    pub fn new(store: RegionStore, relay: Relay, topology: &Topology, own: &topology::Region) -> Self {
        // A chunk does not say whose it is, and may have to stay in any jurisdiction that both regions are in.
        let is_lawful = |other: &&topology::Region| {
            let is_shared =
                |name: &&String| other.jurisdictions.iter().any(|theirs| theirs.eq_ignore_ascii_case(name));
            other.name != own.name
                && own
                    .jurisdictions
                    .iter()
                    .filter(is_shared)
                    .all(|name| topology.may_send(Some(name), &other.name))
        };
        Self {
            store,
            relay,
            sources: topology.regions.iter().filter(is_lawful).map(|other| other.name.clone()).collect(),
        }
    }

    pub async fn get(&self, team: &TeamName, digest: Digest) -> Result<Bytes, Error> {
        let own = self.store.of(team).for_commit();
        match own.get(digest).await {
            Err(Error::Missing(_)) if !self.sources.is_empty() => {}
            found => return found,
        }
        let ask = |source| {
            Box::pin(async move {
                let call = calls::GetChunk { team: team.clone(), digest };
                sunward_files::verified(self.relay.call(source, call, ()).await.map_err(unavailable)?, digest)
            })
        };
        let asking = tokio::time::timeout(TIMEOUT, select_ok(self.sources.iter().map(ask)));
        let Ok(Ok((chunk, _))) = asking.await else { return Err(Error::Missing(digest)) };
        own.put(chunk.clone()).await.map(|()| chunk)
    }
}
