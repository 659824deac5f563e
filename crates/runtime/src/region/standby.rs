//! A region with two machines. Each starts by following the [shared log](super::storage::shared_log), and leads
//! once that has been silent for long enough.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use async_nats::connection::State;
use sunward_domain::RegionName;
use sunward_scheduler::region::{Record, Stored};
use tokio::runtime::Handle;

use super::earlier_self::newest_backup;
use super::storage::journal::Journal;
use super::storage::local::{LocalDatabase, Replacement};
use super::storage::shared_log::{LogWriter, SharedLog};
use super::storage::store::RegionStore;
use crate::leadership::TERM;
use crate::monitoring::set_standing_by;
use crate::{Error, wall_clock};

/// How often a leader writes an entry although nothing has changed.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the log must be silent before a follower takes over. By then the old leader has stopped acting.
const SILENCE: Duration = TERM.saturating_add(Duration::from_secs(2));
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often a follower that cannot follow yet looks for a backup to start from.
const BACKUP_POLL_INTERVAL: Duration = Duration::from_secs(3);

/// An open state database, and what it holds.
pub(super) type Database = (LocalDatabase, Stored);

/// A process that does not lead yet. Its methods block.
pub(super) struct Follower {
    pub region: RegionName,
    pub state: PathBuf,
    pub store: RegionStore,
    pub nats: async_nats::Client,
    /// The agent's runtime, on which the store and the NATS client run.
    pub runtime: Handle,
}

impl Follower {
    /// Begins the log of a region that has just been given a standby.
    pub fn begin_log(&self, log: SharedLog, (local, stored): &Database) -> Result<LogWriter, Error> {
        if stored.log_position.is_some() {
            return Err(Error::Config(format!(
                "the shared log of {} is gone from its store, so this machine may be behind the other; stop both, and run `sunward record restore --force` here",
                self.region
            )));
        }
        // Counting from the time keeps the positions of an earlier log from coming again.
        let first = wall_clock().millis().unsigned_abs() * 1000;
        let writer =
            log.lead_from(first).map_err(Error::Store)?.map_err(|_| Error::InUse(self.state.clone()))?;
        local.commit(vec![Record::LogPosition(first)]).map_err(Error::at(&self.state))?;
        Ok(writer)
    }

    /// Applies the log to the database until this process has taken over.
    pub fn follow(&self, mut log: SharedLog, mut database: Database) -> Result<(Database, LogWriter), Error> {
        tracing::info!("standing by for region {}", self.region);
        let mut position = None;
        let mut heard_at = Instant::now();
        loop {
            let Some(applied) = position else {
                set_standing_by(false);
                database = self.catch_up_from_backup(&log, database)?;
                set_standing_by(true);
                tracing::info!("following the shared log of region {}", self.region);
                (position, heard_at) = (database.1.log_position, Instant::now());
                continue;
            };
            let records = log.read_after(applied).map_err(Error::Store)?;
            if !records.is_empty() {
                heard_at = Instant::now();
                let (local, stored) = &mut database;
                local.commit(records.clone()).map_err(Error::at(&self.state))?;
                records.into_iter().for_each(|record| stored.apply(record));
                position = stored.log_position;
                metrics::gauge!("sunward_standby_timestamp_seconds")
                    .set(wall_clock().millis() as f64 / 1000.0);
            } else if heard_at.elapsed() < SILENCE || self.nats.connection_state() != State::Connected {
                sleep(POLL_INTERVAL);
            } else if !log.has(applied) {
                position = None;
            } else {
                match log.lead_from(applied + 1).map_err(Error::Store)? {
                    Ok(writer) if writer.has_predecessor() => {
                        set_standing_by(false);
                        return Ok((database, writer));
                    }
                    Ok(_) => return Err(Error::Config("the shared log has moved on; start again".into())),
                    Err(same_log) => log = same_log,
                }
            }
        }
    }

    /// Returns a database whose position is in the log. If this one's is not, it waits for a backup whose is.
    fn catch_up_from_backup(&self, log: &SharedLog, database: Database) -> Result<Database, Error> {
        let own_position = database.1.log_position;
        if own_position.is_some_and(|position| log.has(position)) {
            return Ok(database);
        }
        if own_position.is_none() && database.1.counters.session != 0 {
            return Err(Error::Config(format!(
                "{} has never been part of the shared log in the region's store; move the first aside to follow the log, or stop both machines and delete the store's log/ to begin a new one",
                LocalDatabase::folder(&self.state).display()
            )));
        }
        drop(database);
        let position_in =
            |record| if let Ok(Record::LogPosition(position)) = record { Some(position) } else { None };
        let backup = loop {
            let newest = self.runtime.block_on(newest_backup(&self.store, &self.region))?;
            match newest.filter(|backup| {
                backup.records().filter_map(position_in).last().is_some_and(|at| log.has(at))
            }) {
                Some(backup) => break backup,
                None => tracing::warn!(
                    "waiting for a backup to follow the shared log from; the region's first machine makes one when it starts with a `standby`"
                ),
            }
            sleep(BACKUP_POLL_INTERVAL);
        };
        let mut replacement = Replacement::begin(&self.state, &self.region)?;
        backup.records().try_for_each(|record| replacement.add(record?)).map_err(Error::at(&self.state))?;
        replacement.finish(None)?;
        LocalDatabase::open(&self.state, &self.region)
    }
}

/// Starts the thread that keeps the leader's term from lapsing while nothing is committed. A leader that cannot
/// reach NATS serves nobody, so it lets the standby take over.
pub(super) fn keep_leading(journal: Arc<Journal>, nats: async_nats::Client) {
    std::thread::spawn(move || {
        loop {
            sleep(RENEWAL_INTERVAL.saturating_sub(journal.leadership().age()).max(RENEWAL_INTERVAL / 10));
            if journal.leadership().age() >= RENEWAL_INTERVAL && nats.connection_state() == State::Connected {
                journal.commit(Vec::new());
            }
        }
    });
}
