//! The state database of a running region, and the way of each commit through it.
//!
//! ```text
//! commit → the shared log, if there is a standby → the local database → the queues of the second copies
//! ```

use std::io;
use std::sync::{Arc, Mutex};

use sunward_scheduler::region::Record;

use super::commit::{self, changes_of};
use super::local::LocalDatabase;
use super::reserve::Reserve;
use super::shared_log::LogWriter;
use super::unsent::Unsent;
use crate::driver::{self, Disk};
use crate::leadership::Leadership;

/// A durable map from each record's key to the latest record with that key. Any thread may use it, and every
/// method may block.
pub(crate) struct Journal {
    local: LocalDatabase,
    /// The lock is held for a whole commit, so that all places see one order.
    writer: Mutex<Writer>,
    leadership: Leadership,
    copies: Vec<Arc<Unsent>>,
}

struct Writer {
    reserve: Reserve,
    shared: Option<LogWriter>,
}

impl Journal {
    pub fn new(
        local: LocalDatabase,
        reserve: Reserve,
        shared: Option<LogWriter>,
        copies: Vec<Arc<Unsent>>,
    ) -> Self {
        let leadership = shared.as_ref().map(LogWriter::leadership).unwrap_or_default();
        Self { local, writer: Mutex::new(Writer { reserve, shared }), leadership, copies }
    }

    /// The database on this machine, for reading.
    pub fn local(&self) -> &LocalDatabase {
        &self.local
    }

    pub fn leadership(&self) -> Leadership {
        self.leadership.clone()
    }

    /// Applies the records in order and atomically, and returns once they are durable. A failure ends the
    /// process, since the records may then be in one place and not in another.
    pub fn commit(&self, records: Vec<Record>) {
        self.try_commit(records).unwrap_or_else(|error| driver::stop(&error));
    }

    fn try_commit(&self, records: Vec<Record>) -> io::Result<()> {
        let mut changes = changes_of(&records)?;
        let Writer { reserve, shared } = &mut *self.writer.lock().expect("a panic ends the process");
        reserve.make_room(commit::lines(&changes).map(|line| line.len() as u64).sum())?;
        if let Some(log) = shared {
            log.append(&mut changes)?;
        }
        self.local.apply(&changes)?;
        self.copies.iter().for_each(|copy| copy.add(&changes));
        Ok(())
    }
}

impl Disk<Record> for Arc<Journal> {
    fn write(&mut self, records: Vec<Record>) -> io::Result<()> {
        self.try_commit(records)
    }

    fn leadership(&self) -> Leadership {
        Journal::leadership(self)
    }
}
