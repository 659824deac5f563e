//! A group of records that is stored atomically, in the form in which it is written.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use sunward_scheduler::region::{Reach, Record};

/// The latest change to each key.
pub(crate) type Changes = BTreeMap<String, Change>;

#[derive(Clone)]
pub(crate) struct Change {
    /// The record, as one line of JSON.
    pub json: Bytes,
    pub is_removal: bool,
    pub reach: Reach,
}

impl Change {
    fn new(record: &Record, json: Bytes) -> Self {
        Self { json, is_removal: record.is_removal(), reach: record.reach() }
    }

    /// Reads a change and its key from a stored line. The bytes are kept, since a number may not be written the
    /// same way twice, and a checksum covers them.
    pub fn parse(json: &[u8]) -> io::Result<(String, Self)> {
        let record: Record = serde_json::from_slice(json)?;
        Ok((record.key(), Self::new(&record, Bytes::copy_from_slice(json))))
    }
}

/// Serializes the last record with each key.
pub(crate) fn changes_of(records: &[Record]) -> io::Result<Changes> {
    let latest: BTreeMap<_, _> = records.iter().map(|record| (record.key(), record)).collect();
    let change = |(key, record)| Ok((key, Change::new(record, serde_json::to_vec(record)?.into())));
    latest.into_iter().map(change).collect()
}

pub(crate) fn lines(changes: &Changes) -> impl Iterator<Item = &[u8]> {
    changes.values().map(|change| &change.json[..])
}
