//! Reads listed files into a store.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Seek};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sunward_domain::Digest;
use tokio::sync::mpsc;

use crate::cursor::{Cursor, has_gone};
use crate::layout::Layout;
use crate::manifest::{Content, Entry, File, Folder};
use crate::scan::{Kind, Listing, Stat, Unstored};
use crate::{
    CHECKPOINT, CHUNK_BYTES, DIGESTS_PER_QUERY, Error, Progress, Store, WINDOW, blocking, digest, names,
};

pub(crate) static ZERO_CHUNK: LazyLock<(Digest, Bytes)> = LazyLock::new(|| {
    let zeros = Bytes::from(vec![0; CHUNK_BYTES]);
    (digest(&zeros), zeros)
});

/// Files whose chunks the region's store has, by path, each with the metadata that it had then.
/// One whose metadata is still the same is not read again.
pub(crate) type Known = HashMap<String, (Stat, Vec<Digest>)>;

/// The chunks of the file at `path`, if it is unchanged.
pub(crate) fn known_chunks<'a>(known: &'a Known, path: &str, stat: &Stat) -> Option<&'a Vec<Digest>> {
    known.get(path).filter(|(then, _)| then == stat).map(|(_, chunks)| chunks)
}

pub(crate) fn bytes_to_read(listing: &Listing, known: &Known) -> u64 {
    let unknown = listing.entries.iter().filter(|(path, stat)| known_chunks(known, path, stat).is_none());
    unknown.map(|(_, stat)| stat.bytes).fold(0, u64::saturating_add)
}

/// Stores the content of every listed file that is not `known`. Returns the entries, and what could not be read.
pub(crate) async fn store_entries(
    layout: &Layout,
    listing: Arc<Listing>,
    known: Arc<Known>,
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

/// The blocking half: reads and hashes, and hands over one batch while it fills the next.
struct Reader {
    layout: Layout,
    cursor: Cursor,
    known: Arc<Known>,
    /// The first entry that was read of each file with hard links, by its inode.
    link_groups: HashMap<u64, File>,
    batch: Batch,
    batches: mpsc::Sender<Batch>,
}

impl Reader {
    fn read(mut self, listing: &Listing) -> (BTreeMap<String, Entry>, Vec<Unstored>) {
        let (mut entries, mut unstored) = (BTreeMap::new(), listing.unstored.clone());
        for (path, stat) in &listing.entries {
            match self.entry(path, stat) {
                Ok(entry) => _ = entries.insert(path.clone(), entry),
                // A job stands still for its checkpoint, but its helpers may go on rotating their outputs.
                Err(error) if has_gone(&error) && names::below(CHECKPOINT, path).is_none() => {}
                Err(_) if self.batches.is_closed() => break,
                Err(error) => unstored.push(Unstored { path: path.clone(), why: error.to_string() }),
            }
        }
        _ = self.batches.blocking_send(self.batch);
        (entries, unstored)
    }

    fn entry(&mut self, path: &str, stat: &Stat) -> io::Result<Entry> {
        let (place, modified) = (self.layout.place(path).expect("it was listed"), Some(stat.modified));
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
        if let Some(first) = self.link_groups.get(&stat.inode).filter(|_| stat.has_hard_links) {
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

    /// Reads no further than the size that was listed, or a file that keeps growing would never end.
    fn chunks(&mut self, place: &str, stat: &Stat) -> io::Result<(u64, Vec<Digest>)> {
        let (mut file, mut offset, mut chunks) = (self.cursor.file(place)?, 0, Vec::new());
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
        if self.batch.held >= WINDOW * CHUNK_BYTES || self.batch.chunks.len() == DIGESTS_PER_QUERY {
            self.batches
                .blocking_send(std::mem::take(&mut self.batch))
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }
}

/// Whether the chunk at `offset` holds no data. It moves the file's position.
fn is_hole(file: &std::fs::File, offset: u64) -> bool {
    match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
        Ok(next_data) => next_data >= offset + CHUNK_BYTES as u64,
        Err(error) => error == rustix::io::Errno::NXIO,
    }
}

/// Chunks that are read and not yet stored. Asking about many at once saves round trips.
#[derive(Default)]
struct Batch {
    chunks: BTreeMap<Digest, Bytes>,
    /// The size of those chunks.
    held: usize,
    /// The size of the content that they stand for, in which a chunk may repeat.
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
        stream::iter(missing).map(&put).buffer_unordered(WINDOW).try_collect().await
    }
}
