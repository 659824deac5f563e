//! From a folder to a file set.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::Utf8Chunk;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sunward_domain::{Digest, FileSet};
use tokio::io::AsyncReadExt;

use crate::confined::Held;
use crate::manifest::{Content, Entry, Manifest};
use crate::{CHUNK_BYTES, DIGESTS_PER_QUERY, Error, OUTPUT, Progress, Store, WINDOW, digest};

const IGNORE_FILE: &str = ".sunwardignore";
/// Version control, and the folder in which a local fleet keeps its credentials.
const NEVER_UPLOADED: [&str; 2] = [".git", ".sunward"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Selection {
    /// A user's working directory, less what `.sunwardignore` names. Times are left out, so the same
    /// content is always the same file set.
    Workdir,
    /// A job's checkpoint and output folders, even if empty.
    Everything,
    /// The same, or nothing if they are empty.
    AnythingSaved,
    /// A job's output folder, or nothing if it is empty.
    Outputs,
}

/// Stores what `folder` holds.
pub async fn snapshot(
    folder: &Path,
    selection: Selection,
    store: &impl Store,
) -> Result<Option<FileSet>, Error> {
    let root = folder.to_owned();
    let listing = tokio::task::spawn_blocking(move || {
        list(&root, selection).map(|paths| (size_of_files(&paths), paths))
    });
    let (bytes, paths) = listing.await.map_err(|error| Error::at(folder)(error.into()))??;
    store.report(Progress::Began { bytes });
    let (mut manifest, mut batch) = (Manifest::default(), Batch::default());
    for path in paths {
        match read_entry(folder, &path, selection, &mut batch, store).await {
            Ok(entry) => manifest.0.extend(entry.map(|entry| Ok((name(&path, folder)?, entry))).transpose()?),
            Err(Error::Local { error, .. })
                if error.kind() == io::ErrorKind::NotFound && is_output(&path, folder) => {}
            Err(error) => return Err(error),
        }
    }
    if matches!(selection, Selection::AnythingSaved | Selection::Outputs)
        && manifest.0.iter().all(|(path, entry)| *entry == Entry::Folder && !path.contains('/'))
    {
        return Ok(None);
    }
    batch.flush(store).await?;
    manifest.save(store).await.map(Some)
}

fn relative<'a>(path: &'a Path, folder: &Path) -> &'a Path {
    path.strip_prefix(folder).unwrap_or(path)
}

/// A job stands still for its checkpoint, but its helpers may go on rotating their outputs.
fn is_output(path: &Path, folder: &Path) -> bool {
    relative(path, folder).starts_with(OUTPUT)
}

fn list(folder: &Path, selection: Selection) -> Result<Vec<PathBuf>, Error> {
    std::fs::read_dir(folder).map_err(Error::at(folder))?;
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.standard_filters(false);
    match selection {
        Selection::Workdir => {
            walk.add_custom_ignore_filename(IGNORE_FILE);
            walk.filter_entry(|entry| NEVER_UPLOADED.iter().all(|name| entry.file_name() != *name))
        }
        Selection::Outputs => walk.filter_entry(|entry| entry.depth() > 1 || entry.file_name() == OUTPUT),
        Selection::Everything | Selection::AnythingSaved => &mut walk,
    };
    let entries = walk.build().skip(1).map(|entry| entry.map(ignore::DirEntry::into_path));
    let has_gone =
        |error: &ignore::Error| error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
    entries
        .filter(|entry| !entry.as_ref().is_err_and(has_gone))
        .collect::<Result<_, _>>()
        .map_err(|error| Error::at(folder)(io::Error::other(error)))
}

fn size_of_files(paths: &[PathBuf]) -> u64 {
    let files = paths.iter().filter_map(|path| path.symlink_metadata().ok()).filter(|found| found.is_file());
    files.map(|file| file.len()).fold(0, u64::saturating_add)
}

/// A checkpoint must come back exactly. An output is better kept under a near name than lost.
fn name(path: &Path, folder: &Path) -> Result<String, Error> {
    let relative = relative(path, folder);
    let spell = |part: Utf8Chunk| format!("{}{}", part.valid(), part.invalid().escape_ascii());
    let near = || relative.as_os_str().as_encoded_bytes().utf8_chunks().map(spell).collect();
    text(relative).or_else(|error| is_output(path, folder).then(near).ok_or(error))
}

fn text(path: &Path) -> Result<String, Error> {
    let not_text = || Error::at(path)(io::Error::other("the name is not UTF-8; rename it"));
    path.to_str().map(str::to_owned).ok_or_else(not_text)
}

/// `None` for sockets, pipes and devices, which mean nothing on another machine.
async fn read_entry(
    folder: &Path,
    path: &Path,
    selection: Selection,
    batch: &mut Batch,
    store: &impl Store,
) -> Result<Option<Entry>, Error> {
    let held = Held::beneath(folder, relative(path, folder)).map_err(Error::at(path))?;
    let metadata = held.metadata().map_err(Error::at(path))?;
    if metadata.is_symlink() {
        return Ok(Some(Entry::Link { target: text(&held.target().map_err(Error::at(path))?)? }));
    }
    if !metadata.is_file() {
        return Ok(metadata.is_dir().then_some(Entry::Folder));
    }
    // No further than its size now, or a file that keeps growing would never end.
    let mut file = tokio::fs::File::from_std(held.open().map_err(Error::at(path))?).take(metadata.len());
    let mut content = Content { mode: metadata.permissions().mode() & 0o777, bytes: 0, chunks: Vec::new() };
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES.min(file.limit() as usize));
        let read =
            (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).await.map_err(Error::at(path))?;
        if read > 0 {
            content.bytes += read as u64;
            content.chunks.push(batch.add(chunk.into(), store).await?);
        }
        if read < CHUNK_BYTES {
            let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            let modified_ms =
                modified.filter(|_| selection != Selection::Workdir).map(|age| age.as_millis() as u64);
            return Ok(Some(Entry::File { content, modified_ms }));
        }
    }
}

/// Chunks read and not yet stored. Asking about many at once saves round trips.
#[derive(Default)]
struct Batch {
    chunks: BTreeMap<Digest, Bytes>,
    bytes: usize,
}

impl Batch {
    async fn add(&mut self, chunk: Bytes, store: &impl Store) -> Result<Digest, Error> {
        let name = digest(&chunk);
        self.bytes += chunk.len();
        self.chunks.insert(name, chunk);
        if self.bytes >= 2 * WINDOW * CHUNK_BYTES || self.chunks.len() == DIGESTS_PER_QUERY {
            self.flush(store).await?;
        }
        Ok(name)
    }

    async fn flush(&mut self, store: &impl Store) -> Result<(), Error> {
        let Self { mut chunks, bytes } = std::mem::take(self);
        let missing = store.missing(&chunks.keys().copied().collect::<Vec<_>>()).await?;
        let missing: Vec<_> = missing.iter().filter_map(|name| chunks.remove(name)).collect();
        let advance = |bytes: usize| store.report(Progress::Advanced { bytes: bytes as u64 });
        advance(bytes - missing.iter().map(Bytes::len).sum::<usize>());
        let put = async |chunk: Bytes| store.put(chunk.clone()).await.map(|()| advance(chunk.len()));
        stream::iter(missing).map(&put).buffer_unordered(WINDOW).try_collect().await
    }
}
