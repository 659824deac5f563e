//! Uploads and downloads, through the API's chunk requests.

use std::path::Path;

use bytes::Bytes;
use sunward_domain::{Digest, FileSet, JobId};
use sunward_files::{Downloaded, Progress, Store, Upload};
use sunward_protocol::api::{ApiError, Chunks, ErrorCode, GetChunkRequest, Verb};

use crate::{Client, Error};

impl Client {
    /// Uploads a working directory, for a job's `inputs`.
    pub async fn upload(&self, folder: &Path, progress: impl Fn(Progress)) -> Result<Upload, Error> {
        Ok(sunward_files::upload(folder, &ApiStore { client: self, job: None, progress }).await?)
    }

    /// Downloads one top folder of a job's files, and those of `beside` into folders of their own.
    pub async fn download(
        &self,
        job: &JobId,
        files: FileSet,
        top: &'static str,
        beside: &[(&'static str, &str)],
        folder: &Path,
        progress: impl Fn(Progress),
    ) -> Result<Downloaded, Error> {
        let store = ApiStore { client: self, job: Some(job), progress };
        Ok(sunward_files::download(&store, files, top, beside, folder).await?)
    }
}

/// Writes go to the region that the client speaks to; reads come from the holder of `job`.
struct ApiStore<'a, Listener> {
    client: &'a Client,
    job: Option<&'a JobId>,
    progress: Listener,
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
        self.client.send(Verb::PutChunk, chunk).await.map(drop).map_err(unavailable)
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
