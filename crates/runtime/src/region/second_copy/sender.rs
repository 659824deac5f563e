//! Keeps one keeper's copy of the state database up to date.

use std::convert::Infallible;
use std::io;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sunward_domain::RegionName;
use sunward_protocol::api::ErrorCode;
use sunward_scheduler::region::{Event, Order};
use tokio::time::{Instant, sleep, timeout};

use super::PIECE_BYTES;
use super::block::{CopyKey, Header, Place};
use crate::driver::Mailbox;
use crate::region::storage::commit;
use crate::region::storage::journal::Journal;
use crate::region::storage::lines::LineWriter;
use crate::region::storage::unsent::Unsent;
use crate::region::storage::version::RecordsVersion;
use crate::relay::calls::{ListCopy, WriteCopy};
use crate::relay::{Relay, Rpc};
use crate::wall_clock;

/// The pause after a block, in which further changes gather for the next.
const PAUSE: Duration = Duration::from_millis(200);
/// How often a block is sent although nothing has changed, so that a restore can tell how current the copy is.
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// How long the keeper must fail before that is logged.
const WARN_AFTER: Duration = Duration::from_secs(30);
/// The bytes of JSON from the scan of the database that one block takes.
const SCAN_BYTES_PER_BLOCK: usize = 2 << 20;
/// A file is replaced once it is twice as long as when it first held the whole database, and at least this long.
const MIN_FILE_BYTES: u64 = 16 << 20;

pub(crate) struct Sender {
    pub keeper: RegionName,
    pub key: CopyKey,
    pub first_session: u64,
    pub journal: Arc<Journal>,
    pub unsent: Arc<Unsent>,
    pub relay: Relay,
    pub region: Mailbox<Event>,
}

/// How far the file that is being written has come with the database's records.
#[derive(Clone)]
enum Scan {
    After(Bound<String>),
    /// The file has held them all since it was this long.
    EndedAt(u64),
}

/// Why a file ends.
#[derive(PartialEq)]
enum FileEnd {
    Grown,
    /// The keeper has lost the file, or changes were dropped while it could not be reached.
    Gap,
}

impl Sender {
    pub async fn run(self) -> io::Result<Infallible> {
        let sender = Arc::new(self);
        // The previous process may have stopped before it had sent its last commits.
        let mut end = FileEnd::Gap;
        sender.publish_time(None);
        loop {
            end = sender.write_file(end).await?;
        }
    }

    async fn write_file(self: &Arc<Self>, previous: FileEnd) -> io::Result<FileEnd> {
        let Some(files) = self.call(ListCopy, ()).await else { return Ok(FileEnd::Gap) };
        if files.first().is_some_and(|oldest| *oldest < self.first_session) {
            tracing::warn!(
                "{} has the copy of an earlier region of this name, in copies/ there",
                self.keeper
            );
            self.region.tell(Event::EarlierCopy);
        }
        // The time keeps the number above those of the files on a keeper's other machine.
        let after_all = files.last().map_or(0, |newest| newest + 1).max(wall_clock().millis().unsigned_abs());
        let mut place = Place { file: after_all.max(self.first_session), offset: 0 };
        let mut scan = Scan::After(Bound::Unbounded);
        loop {
            let is_scanning = matches!(scan, Scan::After(_));
            let (sender, follows_complete) = (self.clone(), previous == FileEnd::Grown);
            let making =
                tokio::task::spawn_blocking(move || sender.make_block(place, scan, follows_complete));
            let Some(Block { bytes, header, scan: next }) = making.await?? else { return Ok(FileEnd::Gap) };
            scan = next;
            let replaces_older = is_scanning && matches!(scan, Scan::EndedAt(_));
            if self.send(&mut place, bytes, replaces_older).await.is_none() {
                return Ok(FileEnd::Gap);
            }
            self.publish_time(header.is_complete.then_some(header.written_at));
            if let Scan::EndedAt(length) = scan {
                if place.offset > MIN_FILE_BYTES.max(2 * length) {
                    return Ok(FileEnd::Grown);
                }
                sleep(PAUSE).await;
                _ = timeout(IDLE_INTERVAL - PAUSE, self.unsent.added()).await;
            }
        }
    }

    /// Makes the next block, or returns `None` if changes have been dropped.
    fn make_block(&self, place: Place, scan: Scan, follows_complete: bool) -> io::Result<Option<Block>> {
        // The scan comes first, so that a change which is made during it replaces what it has read.
        let (scanned, next) = match &scan {
            Scan::After(key) => self.scan_after(key.clone())?,
            Scan::EndedAt(_) => (Vec::new(), None),
        };
        let header = Header {
            version: RecordsVersion::CURRENT,
            written_at: wall_clock(),
            is_complete: follows_complete || next.is_none(),
            jurisdictions: self.unsent.jurisdictions.clone(),
            first_session: self.first_session,
        };
        let Some(changes) = self.unsent.take() else { return Ok(None) };
        let mut lines = LineWriter::new(Vec::new());
        lines.line(&serde_json::to_vec(&header)?)?;
        scanned
            .iter()
            .map(Vec::as_slice)
            .chain(commit::lines(&changes))
            .try_for_each(|line| lines.line(line))?;
        let bytes = Bytes::from(self.key.seal(place, lines.finish()?)?);
        let scan = match (scan, next) {
            (_, Some(key)) => Scan::After(Bound::Excluded(key)),
            (Scan::After(_), None) => Scan::EndedAt(place.offset + bytes.len() as u64),
            (ended, None) => ended,
        };
        Ok(Some(Block { bytes, header, scan }))
    }

    /// Reads one block's share of the records that may go to the keeper. It also returns the last key that it
    /// read, unless it has reached the end.
    fn scan_after(&self, key: Bound<String>) -> io::Result<(Vec<Vec<u8>>, Option<String>)> {
        let (mut lines, mut bytes) = (Vec::new(), 0);
        for record in self.journal.local().records((key, Bound::Unbounded), Order::Ascending) {
            let record = record?;
            let line = serde_json::to_vec(&record)?;
            bytes += line.len();
            if record.reach().includes(&self.unsent.jurisdictions) {
                lines.push(line);
            }
            if bytes >= SCAN_BYTES_PER_BLOCK {
                return Ok((lines, Some(record.key())));
            }
        }
        Ok((lines, None))
    }

    /// Appends a block at `place`, and moves that past it. Returns `None` if the keeper has lost the file.
    async fn send(&self, place: &mut Place, mut block: Bytes, replaces_older: bool) -> Option<()> {
        while !block.is_empty() {
            let piece = block.split_to(PIECE_BYTES.min(block.len()));
            let replaces_from = (replaces_older && block.is_empty()).then_some(self.first_session);
            let call = WriteCopy { file: place.file, offset: place.offset, replaces_from };
            place.offset += piece.len() as u64;
            self.call(call, piece).await?;
        }
        Some(())
    }

    /// Repeats a call until the keeper serves it, or answers that it has lost the file.
    async fn call<C: Rpc<Request: Clone> + Clone>(&self, call: C, request: C::Request) -> Option<C::Reply> {
        let mut warn_at = Some(Instant::now() + WARN_AFTER);
        loop {
            self.journal.leadership().held().await;
            match self.relay.call(&self.keeper, call.clone(), request.clone()).await {
                Ok(reply) => return Some(reply),
                Err(error) if error.code() == ErrorCode::Conflict => return None,
                Err(error) if warn_at.take_if(|time| *time < Instant::now()).is_some() => {
                    tracing::warn!(
                        "the second copy in {} is falling behind: {}",
                        self.keeper,
                        crate::with_causes(error)
                    )
                }
                Err(_) => {}
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Exports the time up to which the copy is complete. Without one, it only registers the gauge.
    fn publish_time(&self, complete_until: Option<sunward_domain::Timestamp>) {
        let gauge =
            metrics::gauge!("sunward_second_copy_timestamp_seconds", "keeper" => self.keeper.to_string());
        complete_until.into_iter().for_each(|time| gauge.set(time.millis() as f64 / 1000.0));
    }
}

struct Block {
    bytes: Bytes,
    header: Header,
    /// Where the scan stands after this block.
    scan: Scan,
}
