//! The batch of changes that a flush applies to sled, and the file that holds it meanwhile.
//!
//! sled keeps a part of a batch that fails halfway, as on a full disk. The batch is therefore saved first, and
//! the next start applies it again.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::region::storage::commit::{self, Change, Changes};

pub(super) struct Batch {
    /// The database's totals after the changes, as JSON.
    pub totals: Vec<u8>,
    pub changes: Changes,
}

/// The file is empty, or has a little-endian CRC-32 and then the totals and the records as lines of JSON.
pub(super) struct BatchFile(File);

impl BatchFile {
    /// Opens the file, and returns the batch of a flush that may not have finished. A torn file has none,
    /// since sled is not touched until the file is whole.
    pub fn open(path: &Path) -> io::Result<(Self, Option<Batch>)> {
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let whole =
            bytes.split_first_chunk().filter(|(sum, body)| crc32fast::hash(body).to_le_bytes() == **sum);
        let mut lines = whole.into_iter().flat_map(|(_, body)| body.split(|byte| *byte == b'\n'));
        let Some(totals) = lines.next() else { return Ok((Self(file), None)) };
        let changes = lines.map(Change::parse).collect::<io::Result<_>>()?;
        Ok((Self(file), Some(Batch { totals: totals.into(), changes })))
    }

    /// Saves the batch durably.
    pub fn save(&self, batch: &Batch) -> io::Result<()> {
        let lines: Vec<_> = [&batch.totals[..]].into_iter().chain(commit::lines(&batch.changes)).collect();
        let body = lines.join(&b'\n');
        self.clear()?;
        self.0.write_all_at(&[&crc32fast::hash(&body).to_le_bytes()[..], &body].concat(), 0)?;
        self.0.sync_data()
    }

    /// Forgets the batch, which must be durable in sled.
    pub fn clear(&self) -> io::Result<()> {
        self.0.set_len(0)
    }
}
