//! Users' uploads and downloads, which move one chunk at a time.

use bytes::Bytes;
use sunward_domain::{Digest, FileSet, RegionName, TeamName};
use sunward_files::{CHUNK_BYTES, DIGESTS_PER_QUERY, Store};
use sunward_protocol::api::{ApiError, Chunks, ErrorCode, StoreStatus};
use tokio::sync::Semaphore;

use crate::region::storage::store::RegionStore;
use crate::region::storage::store_failure;
use crate::relay::{Relay, calls};

/// The most uploads that are verified at the same time. Each holds a whole manifest in memory.
const MAX_CONCURRENT_VERIFICATIONS: usize = 2;

pub(super) struct ChunkService {
    region: RegionName,
    store: RegionStore,
    relay: Relay,
    verifications: Semaphore,
}

impl ChunkService {
    pub fn new(region: RegionName, store: RegionStore, relay: Relay) -> Self {
        Self { region, store, relay, verifications: Semaphore::new(MAX_CONCURRENT_VERIFICATIONS) }
    }

    pub fn status(&self) -> StoreStatus {
        self.store.meter().status()
    }

    /// Returns the listed chunks that the team has yet to upload.
    pub async fn missing(&self, team: &TeamName, Chunks { digests }: Chunks) -> Result<Chunks, ApiError> {
        if digests.len() > DIGESTS_PER_QUERY {
            let message = format!("`digests` may hold at most {DIGESTS_PER_QUERY}");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        Ok(Chunks { digests: self.store.of(team).missing(&digests).await.map_err(store_failure)? })
    }

    pub async fn put(&self, team: &TeamName, chunk: Bytes) -> Result<(), ApiError> {
        if chunk.len() > CHUNK_BYTES {
            let message = format!("a chunk may be at most {CHUNK_BYTES} bytes");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        self.store.of(team).put(chunk).await.map_err(store_failure)
    }

    /// Reads a chunk from the store of `region`, which may be this region or another.
    pub async fn get(&self, region: &RegionName, team: TeamName, digest: Digest) -> Result<Bytes, ApiError> {
        if *region == self.region {
            self.store.of(&team).get(digest).await.map_err(store_failure)
        } else {
            Ok(self.relay.call(region, calls::GetChunk { team, digest, residency: None }, ()).await?)
        }
    }

    /// Checks that every chunk of a job's working directory has been uploaded.
    pub async fn verify_inputs(&self, team: &TeamName, inputs: FileSet) -> Result<(), ApiError> {
        let _permit = self.verifications.acquire().await;
        sunward_files::verify(&self.store.of(team), inputs).await.map_err(|error| match error {
            sunward_files::Error::Unavailable(_) => store_failure(error),
            _ => ErrorCode::InvalidRequest.because(format!("`inputs`: {error}; upload the folder again")),
        })
    }
}
