//! Copies file sets between stores, and verifies them.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use sunward_domain::{Digest, FileSet};

use crate::format::{load_manifest, load_manifest_with_chunks};
use crate::manifest::Manifest;
use crate::{CHUNKS_IN_FLIGHT, DIGESTS_PER_QUERY, Error, Store};

/// The number of chunks that a copy has in flight: one group being read while another is written.
const COPIES_IN_FLIGHT: usize = 2 * CHUNKS_IN_FLIGHT;

/// Copies the chunks of `files` that `to` lacks. Calling it again after a failure resumes the copy.
pub async fn copy(from: &impl Store, to: &impl Store, files: FileSet) -> Result<(), Error> {
    let (manifest, own_chunks) = load_manifest_with_chunks(from, files).await?;
    let send = async |digest| to.put(from.get_verified(digest).await?).await;
    // The root chunk is sent last, because its presence marks the file set as complete.
    let (listing, root) = own_chunks.split_at(own_chunks.len() - 1);
    let chunks = [&distinct_chunks(&manifest), listing].concat();
    for batch in chunks.chunks(DIGESTS_PER_QUERY).chain([root]) {
        stream::iter(to.missing(batch).await?)
            .map(&send)
            .buffer_unordered(COPIES_IN_FLIGHT)
            .try_collect::<()>()
            .await?;
    }
    Ok(())
}

/// Checks that `store` has a valid manifest for `files`, and every chunk that the manifest lists.
pub async fn verify(store: &impl Store, files: FileSet) -> Result<(), Error> {
    let manifest = load_manifest(store, files).await?;
    for batch in distinct_chunks(&manifest).chunks(DIGESTS_PER_QUERY) {
        if let Some(digest) = store.missing(batch).await?.first() {
            return Err(Error::Missing(*digest));
        }
    }
    Ok(())
}

/// Like [`verify`], but also reads every chunk and checks its hash.
pub async fn verify_contents(store: &impl Store, files: FileSet) -> Result<(), Error> {
    let manifest = load_manifest(store, files).await?;
    let read = async |digest| store.get_verified(digest).await.map(drop);
    stream::iter(distinct_chunks(&manifest)).map(read).buffer_unordered(CHUNKS_IN_FLIGHT).try_collect().await
}

/// The digests of all chunks of `files`, including those of its manifest.
pub async fn chunks_of(store: &impl Store, files: FileSet) -> Result<Vec<Digest>, Error> {
    let (manifest, own_chunks) = load_manifest_with_chunks(store, files).await?;
    Ok([distinct_chunks(&manifest), own_chunks].concat())
}

fn distinct_chunks(manifest: &Manifest) -> Vec<Digest> {
    manifest
        .contents()
        .flat_map(|content| content.chunks.iter().copied())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}
