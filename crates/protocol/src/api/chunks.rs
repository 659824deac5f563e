//! The requests that upload and download files. Files are split into chunks, each identified by its digest.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use sunward_domain::{Digest, JobId};

/// The request and the reply of `chunk.missing`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Chunks {
    pub digests: Vec<Digest>,
}

/// A request for a chunk from the store of the region that holds job `id`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetChunkRequest {
    pub id: JobId,
    pub digest: Digest,
}

/// The NATS header that marks a reply whose body is a raw chunk rather than JSON.
pub const CHUNK_HEADER: &str = "Sunward-Chunk";
