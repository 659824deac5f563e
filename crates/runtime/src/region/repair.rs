//! Fetches a chunk that this region's store has lost, as with its machine, from another region that has it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sunward_domain::{RegionName, Topology};
use sunward_files::{Error, Store};

use super::storage::store::RegionStore;
use crate::relay::Relay;
use crate::relay::calls::GetChunk;

/// How long the other regions are waited for. It is shorter than the timeout of the node that has asked.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct RepairingStore {
    pub region: RegionName,
    pub topology: Arc<Topology>,
    pub store: RegionStore,
    pub relay: Relay,
}

impl RepairingStore {
    pub async fn get(&self, call: GetChunk) -> Result<Bytes, Error> {
        let own = self.store.of(&call.team);
        match own.get(call.digest).await {
            Err(Error::Missing(_)) => {}
            found => return found,
        }
        let others =
            self.topology.regions.iter().map(|other| &other.name).filter(|other| **other != self.region);
        let lawful = others.filter(|other| self.topology.may_send(call.residency.as_ref(), other));
        let mut answers: FuturesUnordered<_> =
            lawful.map(|other| self.relay.call(other, call.clone(), ())).collect();
        let first_good = async {
            while let Some(answer) = answers.next().await {
                if let Ok(Ok(chunk)) = answer.map(|chunk| sunward_files::verified(chunk, call.digest)) {
                    return Some(chunk);
                }
            }
            None
        };
        let chunk = tokio::time::timeout(TIMEOUT, first_good)
            .await
            .ok()
            .flatten()
            .ok_or(Error::Missing(call.digest))?;
        // Storing the chunk only saves a later fetch, so a full store does not fail this one.
        _ = own.put(chunk.clone()).await;
        Ok(chunk)
    }
}
