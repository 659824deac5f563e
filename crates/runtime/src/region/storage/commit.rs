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

/// Serializes the last record with each key.
pub(crate) fn changes_of(records: &[Record]) -> io::Result<Changes> {
    let latest: BTreeMap<_, _> = records.iter().map(|record| (record.key(), record)).collect();
    let change = |(key, record): (String, &Record)| {
        let json = serde_json::to_vec(record)?.into();
        Ok((key, Change { json, is_removal: record.is_removal(), reach: record.reach() }))
    };
    latest.into_iter().map(change).collect()
}

pub(crate) fn lines(changes: &Changes) -> impl Iterator<Item = &[u8]> {
    changes.values().map(|change| &change.json[..])
}
