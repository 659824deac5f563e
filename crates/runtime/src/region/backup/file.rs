//! A backup, version 1: gzipped lines of JSON. The first says whose it is. Each of the others is a record,
//! which replaces any earlier one of the same thing.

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

/// Well above the longest record.
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Heading {
    version: Version,
    region: RegionName,
    taken_at: Timestamp,
}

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

/// gzip's own checksum shows a file that is cut short or changed, so only the end without an error proves it whole.
pub(crate) fn read_lines(gzipped: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut text = BufReader::new(MultiGzDecoder::new(gzipped));
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        read.map(|bytes| (bytes > 0).then_some(line)).transpose()
    })
}

pub(crate) fn write(
    journal: &Journal,
    region: RegionName,
    taken_at: Timestamp,
    path: &Path,
) -> io::Result<()> {
    let mut file = LineWriter::create(path)?;
    file.line(&serde_json::to_vec(&Heading { version: Version, region, taken_at })?)?;
    journal.export(|record| file.line(record))?;
    file.finish()
}

pub(crate) enum Unread {
    /// It is from a newer build, or of another region.
    NotOurs(String),
    Damaged(String),
}

/// Returns when it was taken.
pub(crate) fn read(
    gzipped: impl Read,
    region: &RegionName,
    mut take: impl FnMut(Record),
) -> Result<Timestamp, Unread> {
    let damaged = |error: io::Error| Unread::Damaged(format!("it is not a whole backup: {error}"));
    let mut lines = read_lines(gzipped);
    let first = lines.next().unwrap_or(Err(io::Error::other("it is empty"))).map_err(damaged)?;
    let heading = match document::from_json::<Heading>(&first) {
        Ok(heading) if heading.region == *region => Ok(heading),
        Ok(heading) => Err(format!("it is a backup of {}, not of {region}", heading.region)),
        Err(problem) => Err(format!("line 1: {problem}")),
    };
    for (line, number) in lines.zip(2..) {
        let line = line.map_err(damaged)?;
        if heading.is_ok() {
            take(
                serde_json::from_slice(&line)
                    .map_err(|error| Unread::Damaged(format!("line {number}: {error}")))?,
            );
        }
    }
    heading.map(|heading| heading.taken_at).map_err(Unread::NotOurs)
}
