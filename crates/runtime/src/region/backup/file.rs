//! The format of a backup: gzipped lines of JSON.
//!
//! The first line is a header. Every other line is a record, which replaces any earlier record with its key.

use std::fs::File;
use std::io;
use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sunward_domain::{RegionName, Timestamp};
use sunward_formats::document;
use sunward_scheduler::region::Record;

use crate::region::snapshot::Snapshot;
use crate::region::storage::lines::{LineWriter, read_lines};
use crate::region::storage::local::LocalDatabase;
use crate::region::storage::version::RecordsVersion;

#[derive(Serialize, Deserialize)]
struct Header {
    version: RecordsVersion,
    region: RegionName,
    taken_at: Timestamp,
}

/// Writes a backup of the journal to `path`.
pub(crate) fn write(
    journal: &LocalDatabase,
    region: RegionName,
    taken_at: Timestamp,
    path: &Path,
) -> io::Result<()> {
    let mut file = LineWriter::new(File::create(path)?);
    file.line(&serde_json::to_vec(&Header { version: RecordsVersion::CURRENT, region, taken_at })?)?;
    journal.export(&mut |record| file.line(record))?;
    file.finish().map(drop)
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    /// The file is undamaged, but is from a newer build or of another region.
    #[error("{0}")]
    Incompatible(String),
    #[error("{0}")]
    Damaged(String),
}

/// Checks every line of a backup of `region`.
pub(crate) fn verify(gzipped: Bytes, region: &RegionName) -> Result<Snapshot, ReadError> {
    let damaged = |error: io::Error| ReadError::Damaged(format!("it is not a whole backup: {error}"));
    let mut lines = read_lines(&gzipped[..]);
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
            serde_json::from_slice::<Record>(&line)
                .map_err(|error| ReadError::Damaged(format!("line {number}: {error}")))?;
        }
    }
    let Header { taken_at, .. } = header.map_err(ReadError::Incompatible)?;
    Ok(Snapshot {
        origin: "the backup".into(),
        written_at: taken_at,
        complete_until: Some(taken_at),
        jurisdictions: None,
        parts: vec![gzipped],
    })
}
