//! The format of a backup, version 1: gzipped lines of JSON.
//!
//! The first line is a header. Every other line is a record, which replaces any earlier record with its key.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use sunward_domain::validation::Version;
use sunward_domain::{RegionName, Timestamp};
use sunward_formats::document;
use sunward_scheduler::region::Record;

use crate::region::storage::journal::Journal;

/// The most bytes that are read as one line, which is well above the size of the longest record.
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    version: Version,
    region: RegionName,
    taken_at: Timestamp,
}

/// A writer of a gzipped file of lines.
pub(crate) struct LineWriter(BufWriter<GzEncoder<File>>);

impl LineWriter {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self(BufWriter::new(GzEncoder::new(File::create(path)?, Compression::fast()))))
    }

    pub fn line(&mut self, json: &[u8]) -> io::Result<()> {
        self.0.write_all(json).and_then(|()| self.0.write_all(b"\n"))
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.finish().map(drop)
    }
}

/// Reads the lines of a gzipped file.
/// gzip's checksum comes last, so the file is known to be undamaged only once the iterator ends without an error.
pub(crate) fn read_lines(gzipped: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut text = BufReader::new(MultiGzDecoder::new(gzipped));
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        read.map(|bytes| (bytes > 0).then_some(line)).transpose()
    })
}

/// Writes a backup of the journal to `path`.
pub(crate) fn write(
    journal: &dyn Journal,
    region: RegionName,
    taken_at: Timestamp,
    path: &Path,
) -> io::Result<()> {
    let mut file = LineWriter::create(path)?;
    file.line(&serde_json::to_vec(&Header { version: Version, region, taken_at })?)?;
    journal.export(&mut |record| file.line(record))?;
    file.finish()
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    /// The file is undamaged, but is from a newer build or of another region.
    #[error("{0}")]
    Incompatible(String),
    #[error("{0}")]
    Damaged(String),
}

/// Passes each record of a backup of `region` to `take`, and returns the time of the backup.
pub(crate) fn read(
    gzipped: impl Read,
    region: &RegionName,
    mut take: impl FnMut(Record),
) -> Result<Timestamp, ReadError> {
    let damaged = |error: io::Error| ReadError::Damaged(format!("it is not a whole backup: {error}"));
    let mut lines = read_lines(gzipped);
    let first = lines.next().unwrap_or(Err(io::Error::other("it is empty"))).map_err(damaged)?;
    let header = match document::from_json::<Header>(&first) {
        Ok(header) if header.region == *region => Ok(header),
        Ok(header) => Err(format!("it is a backup of {}, not of {region}", header.region)),
        Err(problem) => Err(format!("line 1: {problem}")),
    };
    // The file is read to its end even after a bad header, which may turn out to be damage.
    for (line, number) in lines.zip(2..) {
        let line = line.map_err(damaged)?;
        if header.is_ok() {
            take(
                serde_json::from_slice(&line)
                    .map_err(|error| ReadError::Damaged(format!("line {number}: {error}")))?,
            );
        }
    }
    header.map(|header| header.taken_at).map_err(ReadError::Incompatible)
}
