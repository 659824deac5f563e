//! From a file set to a folder.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use sunward_domain::FileSet;
use tokio::io::AsyncWriteExt;

use crate::manifest::{Content, Entry, Manifest};
use crate::{Error, Progress, Store, WINDOW};

/// Writes `files`, or only what its top folder `within` holds, into `folder`. Nothing that exists is
/// ever overwritten or followed. Returns how many entries it wrote.
pub async fn restore(
    store: &impl Store,
    files: FileSet,
    within: Option<&str>,
    folder: &Path,
) -> Result<usize, Error> {
    let (manifest, _) = Manifest::load(store, files).await?;
    let prefix = within.map(|top| format!("{top}/")).unwrap_or_default();
    let entries: Vec<_> =
        manifest.0.iter().filter_map(|(path, entry)| Some((path.strip_prefix(&prefix)?, entry))).collect();
    let contents = || entries.iter().filter_map(|(_, entry)| entry.content());
    store.report(Progress::Began { bytes: contents().map(|content| content.bytes).sum() });
    let mut chunks = stream::iter(contents().flat_map(|content| &content.chunks))
        .map(|digest| store.get_verified(*digest))
        .buffered(WINDOW)
        .inspect_ok(|chunk| store.report(Progress::Advanced { bytes: chunk.len() as u64 }));
    tokio::fs::create_dir_all(folder).await.map_err(Error::at(folder))?;
    for (path, entry) in &entries {
        let path = folder.join(path);
        match entry {
            Entry::Folder => tokio::fs::create_dir(&path).await.map_err(Error::at(&path))?,
            Entry::Link { target } => tokio::fs::symlink(target, &path).await.map_err(Error::at(&path))?,
            Entry::File { content, modified_ms } => {
                write_file(&path, content, *modified_ms, &mut chunks).await?
            }
        }
    }
    Ok(entries.len())
}

async fn write_file(
    path: &Path,
    content: &Content,
    modified_ms: Option<u64>,
    chunks: &mut (impl Stream<Item = Result<Bytes, Error>> + Unpin),
) -> Result<(), Error> {
    let mut file = tokio::fs::File::create_new(path).await.map_err(Error::at(path))?;
    let mut own = chunks.take(content.chunks.len());
    while let Some(chunk) = own.try_next().await? {
        file.write_all(&chunk).await.map_err(Error::at(path))?;
    }
    file.flush().await.map_err(Error::at(path))?;
    let file = file.into_std().await;
    file.set_permissions(Permissions::from_mode(content.mode & 0o777)).map_err(Error::at(path))?;
    // Programs often take the newest file for the latest checkpoint.
    let modified = modified_ms.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
    modified.map_or(Ok(()), |time| file.set_modified(time).map_err(Error::at(path)))
}
