//! Reads the files of a listing, and writes their chunks to a store.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Seek};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sunward_domain::Digest;
use tokio::sync::mpsc;

use crate::cursor::{Cursor, has_disappeared};
use crate::layout::Layout;
use crate::manifest::{Content, Entry, File, Folder};
use crate::scan::{Kind, Listing, Stat, Unstored};
use crate::{
    CHECKPOINT, CHUNK_BYTES, CHUNKS_IN_FLIGHT, DIGESTS_PER_QUERY, Error, Progress, Store, blocking, digest,
    names,
};

/// The digest and bytes of a full chunk of zeros, which represents a hole in a sparse file.
pub(crate) static ZERO_CHUNK: LazyLock<(Digest, Bytes)> = LazyLock::new(|| {
    let zeros = Bytes::from(vec![0; CHUNK_BYTES]);
    (digest(&zeros), zeros)
});

/// The files whose chunks are already stored, by path, each with its metadata at the time it was read. A file
/// whose metadata is unchanged is not read again.
pub(crate) type StoredFiles = HashMap<String, (Stat, Vec<Digest>)>;

/// The stored chunks of the file at `path`, if its metadata still equals `stat`.
pub(crate) fn known_chunks<'a>(known: &'a StoredFiles, path: &str, stat: &Stat) -> Option<&'a Vec<Digest>> {
    known.get(path).filter(|(then, _)| then == stat).map(|(_, chunks)| chunks)
}

pub(crate) fn bytes_to_read(listing: &Listing, known: &StoredFiles) -> u64 {
    let unknown = listing.entries.iter().filter(|(path, stat)| known_chunks(known, path, stat).is_none());
    unknown.map(|(_, stat)| stat.bytes).fold(0, u64::saturating_add)
}

/// Stores the content of every listed file that is not `known`. Returns the manifest entries, and the files
/// that could not be read.
pub(crate) async fn store_entries(
    layout: &Layout,
    listing: Arc<Listing>,
    known: Arc<StoredFiles>,
    store: &impl Store,
) -> Result<(BTreeMap<String, Entry>, Vec<Unstored>), Error> {
    store.report(Progress::Began { bytes: bytes_to_read(&listing, &known) });
    let (batches, mut ready) = mpsc::channel(1);
    let reader = Reader {
        cursor: layout.cursor()?,
        layout: layout.clone(),
        known,
        link_groups: HashMap::new(),
        batch: Batch::default(),
        batches,
    };
    let reading = async { Ok(blocking(move || reader.read(&listing)).await) };
    let storing = async move {
        while let Some(batch) = ready.recv().await {
            batch.store(store).await?;
        }
        Ok(())
    };
    futures::try_join!(reading, storing).map(|(read, ())| read)
}

/// The part of a snapshot that runs on a blocking thread. It reads and hashes files, and fills the next batch
/// while the previous one is being stored.
struct Reader {
    layout: Layout,
    cursor: Cursor,
    known: Arc<StoredFiles>,
    /// The entry of each hard-linked file that has been read, by inode, for its other links to reuse.
    link_groups: HashMap<u64, File>,
    batch: Batch,
    batches: mpsc::Sender<Batch>,
}

impl Reader {
    fn read(mut self, listing: &Listing) -> (BTreeMap<String, Entry>, Vec<Unstored>) {
        let mut entries = BTreeMap::new();
        let mut unstored = listing.unstored.clone();
        for (path, stat) in &listing.entries {
            match self.entry(path, stat) {
                Ok(entry) => _ = entries.insert(path.clone(), entry),
                // A file that has disappeared is an error only in the checkpoint folder. A job pauses for its
                // checkpoint, but its helper processes may still be rotating their output files.
                Err(error) if has_disappeared(&error) && names::below(CHECKPOINT, path).is_none() => {}
                Err(_) if self.batches.is_closed() => break,
                Err(error) => unstored.push(Unstored { path: path.clone(), why: error.to_string() }),
            }
        }
        _ = self.batches.blocking_send(self.batch);
        (entries, unstored)
    }

    fn entry(&mut self, path: &str, stat: &Stat) -> io::Result<Entry> {
        let place = self.layout.place(path).expect("it was listed");
        let modified = Some(stat.modified);
        match stat.kind {
            Kind::Folder => Ok(Entry::Folder(Folder { mode: stat.mode, modified })),
            Kind::Link => {
                let (folder, name) = self.cursor.parent(&place)?;
                let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
                Ok(Entry::Link { target: names::encode(target.as_bytes()), modified })
            }
            Kind::File => self.file(path, &place, stat).map(Entry::File),
        }
    }

    fn file(&mut self, path: &str, place: &str, stat: &Stat) -> io::Result<File> {
        if stat.has_hard_links
            && let Some(first) = self.link_groups.get(&stat.inode)
        {
            self.batch.bytes += stat.bytes;
            return Ok(first.clone());
        }
        let (bytes, chunks) = match known_chunks(&self.known, path, stat) {
            Some(chunks) => (stat.bytes, chunks.clone()),
            None if stat.bytes == 0 => (0, Vec::new()),
            None => self.chunks(place, stat)?,
        };
        let file = File {
            content: Content { mode: stat.mode, bytes, chunks },
            modified: Some(stat.modified),
            is_sparse: stat.is_sparse,
            link_group: stat.has_hard_links.then(|| format!("{:.16}", digest(path.as_bytes()).to_string())),
        };
        if stat.has_hard_links {
            self.link_groups.insert(stat.inode, file.clone());
        }
        Ok(file)
    }

    /// Reads a file into batches, and returns the number of bytes read and the chunks' digests. It stops at
    /// the listed size, so that it also finishes on a file that keeps growing.
    fn chunks(&mut self, place: &str, stat: &Stat) -> io::Result<(u64, Vec<Digest>)> {
        let mut file = self.cursor.file(place)?;
        let mut offset = 0;
        let mut chunks = Vec::new();
        while offset < stat.bytes {
            let wanted = (stat.bytes - offset).min(CHUNK_BYTES as u64);
            let (name, chunk) = if stat.is_sparse && wanted == CHUNK_BYTES as u64 && is_hole(&file, offset) {
                ZERO_CHUNK.clone()
            } else {
                let mut chunk = Vec::with_capacity(wanted as usize);
                file.seek(io::SeekFrom::Start(offset))?;
                (&file).take(wanted).read_to_end(&mut chunk)?;
                (digest(&chunk), chunk.into())
            };
            let read = chunk.len() as u64;
            if read > 0 {
                offset += read;
                chunks.push(name);
                self.add(name, chunk)?;
            }
            if read < wanted {
                break;
            }
        }
        Ok((offset, chunks))
    }

    fn add(&mut self, name: Digest, chunk: Bytes) -> io::Result<()> {
        let length = chunk.len();
        self.batch.bytes += length as u64;
        if self.batch.chunks.insert(name, chunk).is_none() {
            self.batch.held += length;
        }
        if self.batch.held >= CHUNKS_IN_FLIGHT * CHUNK_BYTES || self.batch.chunks.len() == DIGESTS_PER_QUERY {
            self.batches
                .blocking_send(std::mem::take(&mut self.batch))
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }
}

/// Whether the whole chunk at `offset` is a hole. This moves the file's read position.
fn is_hole(file: &std::fs::File, offset: u64) -> bool {
    match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
        Ok(next_data) => next_data >= offset + CHUNK_BYTES as u64,
        Err(error) => error == rustix::io::Errno::NXIO,
    }
}

/// Chunks that have been read but not yet stored. One query to the store covers the whole batch, which saves
/// round trips.
#[derive(Default)]
struct Batch {
    chunks: BTreeMap<Digest, Bytes>,
    /// The total size of `chunks`, in bytes.
    held: usize,
    /// The bytes of file content that the batch covers, for progress reports. A repeated chunk counts each
    /// time.
    bytes: u64,
}

impl Batch {
    async fn store(mut self, store: &impl Store) -> Result<(), Error> {
        let names: Vec<_> = self.chunks.keys().copied().collect();
        let missing = if names.is_empty() { names } else { store.missing(&names).await? };
        let missing: Vec<_> = missing.iter().filter_map(|name| self.chunks.remove(name)).collect();
        let advance = |bytes: u64| store.report(Progress::Advanced { bytes });
        advance(self.bytes - missing.iter().map(|chunk| chunk.len() as u64).sum::<u64>());
        let put = async |chunk: Bytes| store.put(chunk.clone()).await.map(|()| advance(chunk.len() as u64));
        stream::iter(missing).map(&put).buffer_unordered(CHUNKS_IN_FLIGHT).try_collect().await
    }
}
