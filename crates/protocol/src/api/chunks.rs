//! The requests that carry files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use sunward_domain::{Digest, JobId};

/// The request and the reply of `chunk.missing`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Chunks {
    pub digests: Vec<Digest>,
}

/// Asks for a chunk from the store of the region that holds job `id`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetChunkRequest {
    pub id: JobId,
    pub digest: Digest,
}

/// Set on a reply whose body is a chunk rather than JSON.
pub const CHUNK_HEADER: &str = "Sunward-Chunk";
