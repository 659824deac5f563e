//! File sets between stores.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use sunward_domain::{Digest, FileSet};

use crate::manifest::Manifest;
use crate::{DIGESTS_PER_QUERY, Error, Store, WINDOW};

/// A window's worth is being read while another is written.
const COPIES_AT_ONCE: usize = 2 * WINDOW;

/// Sends the chunks that `to` lacks. Called again after a failure, it goes on where it left off.
pub async fn copy(from: &impl Store, to: &impl Store, files: FileSet) -> Result<(), Error> {
    let (manifest, own_chunks) = Manifest::load_with_chunks(from, files).await?;
    let send = async |digest| to.put(from.get_verified(digest).await?).await;
    // The root goes last, and makes the set whole.
    let (listing, root) = own_chunks.split_at(own_chunks.len() - 1);
    let chunks = [&distinct_chunks(&manifest), listing].concat();
    for batch in chunks.chunks(DIGESTS_PER_QUERY).chain([root]) {
        stream::iter(to.missing(batch).await?)
            .map(&send)
            .buffer_unordered(COPIES_AT_ONCE)
            .try_collect::<()>()
            .await?;
    }
    Ok(())
}

/// Checks that `store` has a valid manifest for `files`, and every chunk that it names.
pub async fn verify(store: &impl Store, files: FileSet) -> Result<(), Error> {
    let manifest = Manifest::load(store, files).await?;
    for batch in distinct_chunks(&manifest).chunks(DIGESTS_PER_QUERY) {
        if let Some(digest) = store.missing(batch).await?.first() {
            return Err(Error::Missing(*digest));
        }
    }
    Ok(())
}

/// As [`verify`], and also reads each chunk and checks it against its name.
pub async fn verify_contents(store: &impl Store, files: FileSet) -> Result<(), Error> {
    let manifest = Manifest::load(store, files).await?;
    let read = async |digest| store.get_verified(digest).await.map(drop);
    stream::iter(distinct_chunks(&manifest)).map(read).buffer_unordered(WINDOW).try_collect().await
}

/// Every chunk that `files` is made of, its manifest's too.
pub async fn chunks_of(store: &impl Store, files: FileSet) -> Result<Vec<Digest>, Error> {
    let (manifest, own_chunks) = Manifest::load_with_chunks(store, files).await?;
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
