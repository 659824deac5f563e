//! Reads a job's logs in order: attempt by attempt, each from the region that ran it or from the job's home.

use std::fmt;
use std::ops::Range;

use sunward_domain::{AttemptId, RegionName};
use sunward_protocol::api::{
    ApiError, AttemptStatus, Caller, ErrorCode, JobStatus, LogPage, LogPart, LogsRequest,
};

use crate::region::handle::RegionHandle;
use crate::region::storage::store::RegionStore;
use crate::region::storage::{log_reader, store_failure};
use crate::relay::{LogId, LogPiece, LogRead, LogTail, PieceDetail, Relay, calls};

/// The bound on a byte offset in a cursor, so that arithmetic on an offset cannot overflow.
const OFFSET_LIMIT: u64 = 1 << 60;

pub(super) struct LogService {
    region: RegionHandle,
    store: RegionStore,
    relay: Relay,
}

impl LogService {
    pub fn new(region: RegionHandle, store: RegionStore, relay: Relay) -> Self {
        Self { region, store, relay }
    }

    /// Returns the next page of a job's logs. `status` looks the job up, and fails unless the caller may see it.
    pub async fn read(
        &self,
        caller: &Caller,
        request: &LogsRequest,
        status: impl Future<Output = Result<JobStatus, ApiError>>,
    ) -> Result<LogPage, ApiError> {
        let cursor = request.cursor.as_deref().map(LogCursor::parse).transpose()?;
        // The status is read before the log. If it shows that an attempt has ended, all the output is stored.
        let job = status.await?;
        let selection = Selection { request, job: &job };
        selection.check()?;
        let cursor = match (cursor, request.tail) {
            (Some(cursor), _) => cursor,
            (None, Some(lines)) => self.find_tail(caller, &selection, lines).await?,
            (None, None) => LogCursor::at_start_of(1),
        };
        let Some(attempt) = selection.attempts().find(|attempt| attempt.number >= cursor.attempt) else {
            let cursor = LogCursor::at_start_of(cursor.attempt).to_string();
            return Ok(LogPage { parts: Vec::new(), cursor, more: false, done: selection.is_closed() });
        };
        let (region, rank) = (&attempt.region, selection.ranks(attempt).start);
        let read = match self.read_attempt(&selection, attempt, cursor.offsets).await {
            Err(_) if attempt.outcome.is_some() && self.is_lost(caller, region).await => {
                notice(rank, format!("this attempt's output is in {region}, which has been declared lost"))
            }
            Ok(read) if read.may_be_lost => {
                notice(rank, format!("any output of this attempt was lost with the store of {region}"))
            }
            read => read?,
        };
        Ok(selection.page(attempt, read))
    }

    /// Returns the cursor of the job's last `lines` lines, which may span several attempts.
    async fn find_tail(
        &self,
        caller: &Caller,
        selection: &Selection<'_>,
        mut lines: u32,
    ) -> Result<LogCursor, ApiError> {
        for attempt in selection.attempts().rev() {
            let find_in = async |place: &RegionName| -> Result<LogTail, ApiError> {
                let (log, ranks) = (selection.log(attempt), selection.ranks(attempt));
                if place == self.region.name() {
                    log_reader::find_tail(&self.store, &log, ranks, lines).await.map_err(store_failure)
                } else if self.is_lost(caller, place).await {
                    Ok(LogTail::default())
                } else {
                    Ok(self.relay.call(place, calls::FindLogTail { log, ranks, lines }, ()).await?)
                }
            };
            let is_empty = |tail: &LogTail| tail.lines == 0 && tail.offsets.iter().all(|offset| *offset == 0);
            let tail = selection.read_either_copy(attempt, find_in, is_empty, true).await?;
            lines = lines.saturating_sub(tail.lines);
            if lines == 0 {
                return Ok(LogCursor { attempt: attempt.number, offsets: tail.offsets });
            }
        }
        Ok(LogCursor::at_start_of(1))
    }

    async fn read_attempt(
        &self,
        selection: &Selection<'_>,
        attempt: &AttemptStatus,
        mut offsets: Vec<u64>,
    ) -> Result<LogRead, ApiError> {
        let ranks = selection.ranks(attempt);
        offsets.resize(ranks.len(), 0);
        let read_in = async |place: &RegionName| {
            let query = calls::ReadLog {
                log: selection.log(attempt),
                has_ended: attempt.outcome.is_some(),
                first_rank: ranks.start,
                with_times: selection.request.timestamps,
            };
            if place == self.region.name() {
                log_reader::read(&self.store, &query, offsets.clone()).await.map_err(store_failure)
            } else {
                Ok(self.relay.call(place, query, offsets.clone()).await?)
            }
        };
        let is_from_start = offsets.iter().all(|offset| *offset == 0);
        selection.read_either_copy(attempt, read_in, |read| read.pieces.is_empty(), is_from_start).await
    }

    async fn is_lost(&self, caller: &Caller, region: &RegionName) -> bool {
        self.region.status(caller).await.is_ok_and(|status| status.lost.contains(region))
    }
}

/// A line that takes the place of an attempt's output.
fn notice(rank: u16, text: String) -> LogRead {
    LogRead { pieces: vec![LogPiece(rank, format!("sunward: {text}\n"), None)], ..LogRead::default() }
}

/// A position in a job's logs: an attempt, and the number of bytes that have been read from each rank.
/// `3:120,0` means attempt 3, with 120 bytes read from the first selected rank and none from the second.
struct LogCursor {
    attempt: u32,
    offsets: Vec<u64>,
}

impl LogCursor {
    fn parse(text: &str) -> Result<Self, ApiError> {
        let parse_offset = |offset: &str| offset.parse().ok().filter(|offset| *offset < OFFSET_LIMIT);
        let cursor = text.split_once(':').and_then(|(attempt, offsets)| {
            let offsets = offsets.split_terminator(',').map(parse_offset).collect::<Option<_>>()?;
            Some(Self { attempt: attempt.parse().ok()?, offsets })
        });
        cursor.ok_or_else(ApiError::bad_cursor)
    }

    fn at_start_of(attempt: u32) -> Self {
        Self { attempt, offsets: Vec::new() }
    }
}

impl fmt::Display for LogCursor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let offsets: Vec<_> = self.offsets.iter().map(u64::to_string).collect();
        write!(formatter, "{}:{}", self.attempt, offsets.join(","))
    }
}

/// The attempts and ranks of a job whose output a request asks for.
struct Selection<'a> {
    request: &'a LogsRequest,
    job: &'a JobStatus,
}

impl<'a> Selection<'a> {
    /// Checks that the job has logs, and that the requested attempt and rank exist.
    fn check(&self) -> Result<(), ApiError> {
        let id = &self.request.id;
        let not_found = |message: String| Err(ErrorCode::NotFound.because(message));
        if self.job.summary.is_array {
            let message = format!("{id} is an array; name one of its tasks, such as {id}.0");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        if self.job.files_expired {
            return not_found(format!(
                "the logs of {id} have been purged, or have expired under the policy's `jobs.keep_files`"
            ));
        }
        if let Some(number) = self.request.attempt
            && self.attempts().next().is_none()
        {
            let made = self.job.attempts.last().map_or(0, |last| last.number);
            return not_found(format!("{id} has no attempt {number}; it has made {made}, numbered from 1"));
        }
        let nodes = self.attempts().map(|attempt| attempt.nodes).fold(self.job.summary.nodes, u16::max);
        if let Some(rank) = self.request.rank
            && rank >= nodes
        {
            return not_found(format!("{id} has no rank {rank}; its ranks are 0 to {}", nodes - 1));
        }
        Ok(())
    }

    fn attempts(&self) -> impl DoubleEndedIterator<Item = &'a AttemptStatus> + use<'a> {
        let only = self.request.attempt;
        self.job.attempts.iter().filter(move |attempt| only.is_none_or(|number| attempt.number == number))
    }

    fn ranks(&self, attempt: &AttemptStatus) -> Range<u16> {
        self.request.rank.map_or(0..attempt.nodes, |rank| rank..rank + 1)
    }

    /// Reads the attempt's log in the job's home, if it has been copied there, and otherwise where it was written.
    /// An empty answer from the home is checked there too, since the home may have lost its store. If that check
    /// fails, a read `is_from_start` fails too, so that a lost log is not taken for an empty one.
    async fn read_either_copy<T>(
        &self,
        attempt: &AttemptStatus,
        read_in: impl AsyncFn(&RegionName) -> Result<T, ApiError>,
        is_empty: impl Fn(&T) -> bool,
        is_from_start: bool,
    ) -> Result<T, ApiError> {
        let home = &self.job.summary.id.home;
        if !self.job.results_at_home || *home == attempt.region {
            return read_in(&attempt.region).await;
        }
        match read_in(home).await {
            Ok(copy) if is_empty(&copy) => read_in(&attempt.region)
                .await
                .or_else(|error| if is_from_start { Err(error) } else { Ok(copy) }),
            read => read,
        }
    }

    fn log(&self, attempt: &AttemptStatus) -> LogId {
        let id =
            AttemptId { job: self.request.id.clone(), number: attempt.number, placed_at: attempt.started_at };
        LogId { team: self.job.summary.team.clone(), attempt: id }
    }

    /// Returns true if no future attempt can belong to the selection.
    fn is_closed(&self) -> bool {
        self.job.summary.terminal || self.request.attempt.is_some()
    }

    /// Builds the reply from one read. The cursor moves to the next attempt once this one is read to its end.
    fn page(&self, attempt: &AttemptStatus, read: LogRead) -> LogPage {
        let to_part = |LogPiece(rank, text, detail)| {
            let PieceDetail { bytes, at } = detail.unwrap_or_default();
            LogPart { attempt: attempt.number, region: attempt.region.clone(), rank, text, bytes, at }
        };
        let parts = read.pieces.into_iter().map(to_part).collect();
        if read.more || attempt.outcome.is_none() {
            let cursor = LogCursor { attempt: attempt.number, offsets: read.offsets }.to_string();
            return LogPage { parts, cursor, more: read.more, done: false };
        }
        let more = self.attempts().any(|later| later.number > attempt.number);
        let cursor = LogCursor::at_start_of(attempt.number + 1).to_string();
        LogPage { parts, cursor, more, done: self.is_closed() && !more }
    }
}
