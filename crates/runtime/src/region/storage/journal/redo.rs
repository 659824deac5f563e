//! The latest commits, in a file of a fixed size that is written over and over.
//!
//! A commit here is one write and one sync. In sled it is three of each, on other threads.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Emptying it into sled holds up the next commit, for longer the larger it is.
const BYTES: usize = 256 << 10;

/// Each entry is its checksum, its length, the commit's number and then the records, one to a line.
pub(super) struct Redo {
    file: File,
    end: usize,
}

impl Redo {
    /// Also returns the lines of each commit that follows `last_commit`. It starts closed, as a process that was
    /// killed may have left sled unsynced.
    pub fn open(path: &Path, last_commit: u64) -> io::Result<(Self, Vec<String>)> {
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        if bytes.len() < BYTES {
            // Blocks that have been written once are synced without the file's metadata.
            file.write_all_at(&vec![0; BYTES - bytes.len()], bytes.len() as u64)?;
            file.sync_all()?;
        }
        let mut rest = &bytes[..];
        let commits = (last_commit + 1..).map_while(|commit| take_entry(&mut rest, commit)).collect();
        Ok((Self { file, end: BYTES }, commits))
    }

    /// Returns false if there is no room, and otherwise once it is durable.
    pub fn append<'a>(&mut self, commit: u64, records: impl Iterator<Item = &'a [u8]>) -> io::Result<bool> {
        let mut body = commit.to_le_bytes().to_vec();
        for record in records {
            body.extend_from_slice(record);
            body.push(b'\n');
        }
        if self.end + 2 * size_of::<u32>() + body.len() > BYTES {
            return Ok(false);
        }
        let (checksum, length) = (crc32fast::hash(&body), body.len() as u32);
        let entry = [&checksum.to_le_bytes()[..], &length.to_le_bytes(), &body].concat();
        self.file.write_all_at(&entry, self.end as u64)?;
        self.file.sync_data()?;
        self.end += entry.len();
        Ok(true)
    }

    /// It takes no more until it is emptied.
    pub fn close(&mut self) {
        self.end = BYTES;
    }

    /// Call it once all that it holds is durable elsewhere. Old entries are known by their numbers.
    pub fn empty(&mut self) {
        self.end = 0;
    }
}

/// `None` if what comes next is torn, or is left from an earlier time round.
fn take_entry(bytes: &mut &[u8], commit: u64) -> Option<String> {
    let (checksum, rest) = bytes.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    let lines = body.strip_prefix(&commit.to_le_bytes())?;
    (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then(|| String::from_utf8(lines.into()).ok())?
}
