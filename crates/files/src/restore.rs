//! Writes a file set's entries to disk.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT};
use rustix::process::{Gid, Uid};
use sunward_domain::Digest;
use tokio::sync::mpsc;

use crate::cursor::Cursor;
use crate::layout::Layout;
use crate::manifest::{Entry, File, Folder};
use crate::scan::Stat;
use crate::snapshot::{StoredFiles, ZERO_CHUNK};
use crate::{CHUNK_BYTES, CHUNKS_IN_FLIGHT, Error, Progress, Store, blocking, names};

/// The granularity of holes in a sparse file.
const BLOCK_BYTES: usize = 4096;

/// A plan of the entries to write, and of where to write them.
pub(crate) struct Restore {
    layout: Layout,
    /// The entries that the layout includes, by their path in the file set.
    entries: BTreeMap<String, Entry>,
    /// For each hard link, the path of the file that it links to.
    hard_links: HashMap<String, String>,
    /// The uid and gid to give every entry.
    pub owner: Option<(u32, u32)>,
    /// The modification time for entries that have none, in nanoseconds since 1970.
    pub default_time: Option<i64>,
}

impl Restore {
    pub fn new(layout: Layout, mut entries: BTreeMap<String, Entry>) -> Self {
        entries.retain(|path, entry| {
            *entry != Entry::Deleted && layout.place(path).is_some_and(|place| !place.is_empty())
        });
        let mut firsts = HashMap::new();
        let mut hard_links = HashMap::new();
        for (path, entry) in &entries {
            if let Entry::File(File { link_group: Some(group), content, .. }) = entry {
                let first = *firsts.entry((group, content)).or_insert(path);
                if first != path {
                    hard_links.insert(path.clone(), first.clone());
                }
            }
        }
        Self { layout, entries, hard_links, owner: None, default_time: None }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Fetches the chunks and writes the entries, and returns the metadata and chunks of the new files. It
    /// never overwrites an existing entry or follows a link.
    pub async fn run(self, store: &impl Store) -> Result<StoredFiles, Error> {
        let plan = Arc::new(self);
        let (chunks, fetched) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let writer =
            Writer { cursor: plan.layout.cursor()?, plan: plan.clone(), fetched, known: StoredFiles::new() };
        let fetching = async move {
            let wanted = || plan.files_to_write().flat_map(chunks_with_data);
            store.report(Progress::Began { bytes: wanted().map(|(_, _, length)| length).sum() });
            let mut arriving = stream::iter(wanted())
                .map(|(_, digest, _)| store.get_verified(digest))
                .buffered(CHUNKS_IN_FLIGHT);
            while let Some(chunk) = arriving.try_next().await? {
                store.report(Progress::Advanced { bytes: chunk.len() as u64 });
                if chunks.send(chunk).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        // Both are awaited, so that nothing is still being written when a failure is returned.
        let (fetched, written) = futures::join!(fetching, blocking(move || writer.write()));
        fetched.and(written)
    }

    fn files_to_write(&self) -> impl Iterator<Item = &File> {
        self.entries.iter().filter_map(|(path, entry)| match entry {
            Entry::File(file) if !self.hard_links.contains_key(path) => Some(file),
            _ => None,
        })
    }

    fn place(&self, path: &str) -> String {
        self.layout.place(path).expect("entries outside the layout were dropped")
    }
}

/// The offset, digest and length of each chunk of `file` that is not a hole.
fn chunks_with_data(file: &File) -> impl Iterator<Item = (u64, Digest, u64)> {
    let chunks = (0..).step_by(CHUNK_BYTES).zip(&file.content.chunks);
    chunks
        .filter(|(_, digest)| !file.is_sparse || **digest != ZERO_CHUNK.0)
        .map(|(offset, digest)| (offset, *digest, (file.content.bytes - offset).min(CHUNK_BYTES as u64)))
}

/// The part of a restore that runs on a blocking thread. It receives chunks in the order of the entries, and
/// writes them.
struct Writer {
    plan: Arc<Restore>,
    cursor: Cursor,
    fetched: mpsc::Receiver<Bytes>,
    known: StoredFiles,
}

impl Writer {
    fn write(mut self) -> Result<StoredFiles, Error> {
        let plan = self.plan.clone();
        for (path, entry) in &plan.entries {
            let place = plan.place(path);
            self.create(path, &place, entry).map_err(plan.layout.failure(&place))?;
        }
        // Set folders' times and modes last, because creating entries changes a folder's time and needs write
        // permission. Folders that their owner cannot enter come at the very end, deepest first.
        let folders = plan.entries.iter().filter_map(|(path, entry)| match entry {
            Entry::Folder(folder) => Some((plan.place(path), *folder)),
            _ => None,
        });
        let (open, closed): (Vec<_>, Vec<_>) = folders.partition(|(_, folder)| folder.mode & 0o100 != 0);
        for (place, folder) in open.into_iter().chain(closed.into_iter().rev()) {
            self.finish_folder(&place, folder).map_err(plan.layout.failure(&place))?;
        }
        Ok(self.known)
    }

    fn create(&mut self, path: &str, place: &str, entry: &Entry) -> io::Result<()> {
        if let Some(first) = self.plan.hard_links.get(path) {
            let (folder, name) = self.cursor.parent(&self.plan.place(first))?;
            let from = folder.try_clone_to_owned()?;
            let (to, new_name) = self.cursor.parent(place)?;
            return Ok(rustix::fs::linkat(from, name, to, new_name, AtFlags::empty())?);
        }
        let (folder, name) = self.cursor.parent(place)?;
        match entry {
            Entry::Folder(_) => rustix::fs::mkdirat(folder, &name, Mode::RWXU)?,
            Entry::Link { target, .. } => rustix::fs::symlinkat(names::decode(target), folder, &name)?,
            Entry::File(file) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let created =
                    fs::File::from(rustix::fs::openat(folder, &name, flags, Mode::RUSR | Mode::WUSR)?);
                fill(&created, file, &mut self.fetched)?;
                rustix::fs::fchmod(created, Mode::from_raw_mode(file.content.mode & 0o777))?;
            }
            Entry::Deleted => {}
        }
        if let Some((uid, gid)) = self.plan.owner {
            let uid = Some(Uid::from_raw(uid));
            let gid = Some(Gid::from_raw(gid));
            rustix::fs::chownat(folder, &name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        if let Some(time) = entry.modified().or(self.plan.default_time) {
            rustix::fs::utimensat(folder, &name, &modified_at(time), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        if let Some(content) = entry.content() {
            let stat = Stat::of(&rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW)?);
            self.known.extend(stat.map(|stat| (path.to_owned(), (stat, content.chunks.clone()))));
        }
        Ok(())
    }

    fn finish_folder(&mut self, place: &str, Folder { mode, modified }: Folder) -> io::Result<()> {
        let (folder, name) = self.cursor.parent(place)?;
        if let Some(time) = modified.or(self.plan.default_time) {
            rustix::fs::utimensat(folder, &name, &modified_at(time), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(rustix::fs::chmodat(folder, &name, Mode::from_raw_mode(mode & 0o3777), AtFlags::empty())?)
    }
}

fn fill(created: &fs::File, file: &File, fetched: &mut mpsc::Receiver<Bytes>) -> io::Result<()> {
    for (offset, ..) in chunks_with_data(file) {
        let chunk = fetched.blocking_recv().ok_or(io::ErrorKind::Interrupted)?;
        let piece_bytes = if file.is_sparse { BLOCK_BYTES } else { CHUNK_BYTES };
        for (offset, piece) in (offset..).step_by(piece_bytes).zip(chunk.chunks(piece_bytes)) {
            if !file.is_sparse || piece != &ZERO_CHUNK.1[..piece.len()] {
                created.write_all_at(piece, offset)?;
            }
        }
    }
    if file.is_sparse { created.set_len(file.content.bytes) } else { Ok(()) }
}

fn modified_at(nanos: i64) -> Timestamps {
    const SECOND: i64 = 1_000_000_000;
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: nanos.div_euclid(SECOND), tv_nsec: nanos.rem_euclid(SECOND) },
    }
}
