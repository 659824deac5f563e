//! The records that a region does not start with, and of which it has millions: finished jobs, their keys, and the
//! audit log.
//!
//! They are in redb, because sled's memory and disk use grow with the data that it holds, whatever its cache size.

use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::path::Path;

use bytes::Bytes;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use sunward_scheduler::region::Order;

use super::{Keys, Page};
use crate::region::storage::commit::Change;

const FILE: &str = "history";
const CACHE_BYTES: usize = 2 << 20;
/// Each record's checksum and JSON, by its key. redb checks its own checksums only in a repair.
const RECORDS: TableDefinition<&str, (u32, &[u8])> = TableDefinition::new("records");
/// The number of the last commit that changed the records.
const LAST_COMMIT: TableDefinition<(), u64> = TableDefinition::new("last commit");

pub(super) struct History(Database);

fn to_io(error: redb::Error) -> io::Error {
    match error {
        redb::Error::Io(error) => error,
        other => io::Error::new(ErrorKind::InvalidData, other.to_string()),
    }
}

impl History {
    /// Opens or creates the file, and checks that it has every change up to the commit with this number.
    pub fn open(folder: &Path, last_commit: u64) -> io::Result<Self> {
        let open = || {
            let database = Database::builder().set_cache_size(CACHE_BYTES).create(folder.join(FILE))?;
            let mut transaction = database.begin_write()?;
            transaction.set_quick_repair(true);
            transaction.open_table(RECORDS)?;
            let found = transaction.open_table(LAST_COMMIT)?.get(())?.map_or(0, |number| number.value());
            transaction.commit()?;
            Ok((database, found))
        };
        let (database, found) = open().map_err(to_io)?;
        if found < last_commit {
            return Err(io::Error::new(ErrorKind::InvalidData, "some finished jobs are missing"));
        }
        Ok(Self(database))
    }

    /// Applies the changes of the commit with this number, atomically and durably.
    pub fn write(&self, commit: u64, changes: &[(&String, &Change)]) -> io::Result<()> {
        let write = || {
            let mut transaction = self.0.begin_write()?;
            // Without this, each start after a kill would read the whole file.
            transaction.set_quick_repair(true);
            let mut records = transaction.open_table(RECORDS)?;
            for (key, Change { json, is_removal, .. }) in changes {
                if *is_removal {
                    records.remove(key.as_str())?;
                } else {
                    records.insert(key.as_str(), (crc32fast::hash(json), &json[..]))?;
                }
            }
            drop(records);
            transaction.open_table(LAST_COMMIT)?.insert((), commit)?;
            Ok(transaction.commit()?)
        };
        if changes.is_empty() { Ok(()) } else { write().map_err(to_io) }
    }

    /// The first `most` records within `keys`.
    pub fn page(&self, (from, to): &Keys, order: Order, most: usize) -> io::Result<Page> {
        let read = || {
            let records = self.0.begin_read()?.open_table(RECORDS)?;
            let keys: (Bound<&str>, Bound<&str>) =
                (from.as_ref().map(String::as_str), to.as_ref().map(String::as_str));
            let mut page = Vec::new();
            for entry in order.of(records.range(keys)?).take(most) {
                let (key, value) = entry?;
                let (checksum, json) = value.value();
                if crc32fast::hash(json) != checksum {
                    return Err(redb::Error::Corrupted(format!("the record {} has changed", key.value())));
                }
                page.push((key.value().to_owned(), Bytes::copy_from_slice(json)));
            }
            Ok(page)
        };
        read().map_err(to_io)
    }
}
