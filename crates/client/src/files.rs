//! The API's chunk requests, presented as a [`Store`] for uploads and downloads.

use bytes::Bytes;
use sunward_domain::{Digest, JobId};
use sunward_files::{Progress, Store};
use sunward_protocol::api::{ApiError, Chunks, ErrorCode, GetChunkRequest, Verb};

use crate::Client;

/// A store that writes to the client's own region, and reads from the holder of `job`.
pub(crate) struct ApiStore<'a, Listener> {
    client: &'a Client,
    job: Option<&'a JobId>,
    progress: Listener,
}

impl<'a, Listener> ApiStore<'a, Listener> {
    pub fn new(client: &'a Client, job: Option<&'a JobId>, progress: Listener) -> Self {
        Self { client, job, progress }
    }
}

fn unavailable(error: impl ToString) -> sunward_files::Error {
    sunward_files::Error::Unavailable(error.to_string())
}

impl<Listener: Fn(Progress)> Store for ApiStore<'_, Listener> {
    async fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, sunward_files::Error> {
        let missing = self.client.call(Verb::MissingChunks, &Chunks { digests: digests.into() }).await;
        missing.map(|Chunks { digests }| digests).map_err(unavailable)
    }

    async fn put(&self, chunk: Bytes) -> Result<(), sunward_files::Error> {
        self.client.send(Verb::PutChunk, chunk).await.map(drop).map_err(|error| match error {
            ApiError { code: ErrorCode::StorageFull, message, .. } => sunward_files::Error::Refused(message),
            error => unavailable(error),
        })
    }

    async fn get(&self, digest: Digest) -> Result<Bytes, sunward_files::Error> {
        let id = self.job.ok_or(sunward_files::Error::Missing(digest))?.clone();
        let request = serde_json::to_vec(&GetChunkRequest { id, digest }).map_err(unavailable)?;
        self.client.send(Verb::GetChunk, request.into()).await.map_err(|error| match error {
            ApiError { code: ErrorCode::NotFound, .. } => sunward_files::Error::Missing(digest),
            error => unavailable(error),
        })
    }

    fn report(&self, progress: Progress) {
        (self.progress)(progress);
    }
}
