//! The redo log: the latest commits, in a file of a fixed size that is reused from its start after each flush.
//!
//! A commit to this file costs one write and one sync. In sled it costs three of each, on other threads.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The size of the file. A flush to sled delays the next commit, and a larger file makes that delay longer.
const BYTES: usize = 256 << 10;

/// An open redo log.
///
/// An entry is a CRC-32 of its body, the body's length as a `u32`, and the body. The body is the commit's
/// number as a `u64`, followed by the records as lines of JSON. All integers are little-endian.
pub(super) struct RedoLog {
    file: File,
    /// The offset at which the next entry is written.
    end: usize,
}

impl RedoLog {
    /// Opens the log, and returns the lines of each commit after number `last_commit`.
    ///
    /// The log starts closed. A killed process may have left sled unsynced, so the entries must not be
    /// overwritten before the next flush.
    pub fn open(path: &Path, last_commit: u64) -> io::Result<(Self, Vec<String>)> {
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        if bytes.len() < BYTES {
            // Filling the file with zeros allocates its blocks, so that later syncs write no metadata.
            file.write_all_at(&vec![0; BYTES - bytes.len()], bytes.len() as u64)?;
            file.sync_all()?;
        }
        let mut rest = &bytes[..];
        let commits = (last_commit + 1..).map_while(|commit| take_entry(&mut rest, commit)).collect();
        Ok((Self { file, end: BYTES }, commits))
    }

    /// Appends a commit, and returns true once it is durable. Returns false if the log is full or closed.
    pub fn append<'a>(&mut self, commit: u64, records: impl Iterator<Item = &'a [u8]>) -> io::Result<bool> {
        let mut body = commit.to_le_bytes().to_vec();
        for record in records {
            body.extend_from_slice(record);
            body.push(b'\n');
        }
        if self.end + 2 * size_of::<u32>() + body.len() > BYTES {
            return Ok(false);
        }
        let checksum = crc32fast::hash(&body);
        let length = body.len() as u32;
        let entry = [&checksum.to_le_bytes()[..], &length.to_le_bytes(), &body].concat();
        self.file.write_all_at(&entry, self.end as u64)?;
        self.file.sync_data()?;
        self.end += entry.len();
        Ok(true)
    }

    /// Makes the log refuse commits until [`Self::reset`].
    pub fn close(&mut self) {
        self.end = BYTES;
    }

    /// Starts again at the beginning of the file. Every entry must be durable in sled by then.
    /// Old entries are not erased, because their commit numbers show that they are stale.
    pub fn reset(&mut self) {
        self.end = 0;
    }
}

/// Takes the next entry from `bytes`, and returns its lines.
/// Returns `None` if the entry is torn, or is a stale entry with a number other than `commit`.
fn take_entry(bytes: &mut &[u8], commit: u64) -> Option<String> {
    let (checksum, rest) = bytes.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    let lines = body.strip_prefix(&commit.to_le_bytes())?;
    if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
        return None;
    }
    String::from_utf8(lines.into()).ok()
}
