//! Reads a job's logs in order: attempt by attempt, each from the region that ran it.

use std::ops::Range;

use sunward_domain::{AttemptId, RegionName};
use sunward_protocol::api::{
    ApiError, AttemptStatus, Caller, ErrorCode, JobStatus, LogPage, LogPart, LogsRequest,
};
use sunward_scheduler::region::{Request, Response};

use super::Api;
use crate::region::storage::log_reader;
use crate::region::storage::store_failure;
use crate::relay::{LogId, LogPiece, LogRead, LogTail, PieceDetail, calls};

/// Where a reader is. It is written `3:120,0`: attempt 3, with 120 bytes of one rank read and none of the next.
#[derive(Default)]
struct Cursor {
    attempt: u32,
    offsets: Vec<u64>,
}

impl Cursor {
    fn parse(text: &str) -> Option<Self> {
        let (attempt, offsets) = text.split_once(':')?;
        let offsets = offsets
            .split_terminator(',')
            .map(|offset| offset.parse().ok().filter(|offset| *offset < 1 << 60));
        Some(Self { attempt: attempt.parse().ok()?, offsets: offsets.collect::<Option<_>>()? })
    }

    fn at_start_of(attempt: u32) -> Self {
        Self { attempt, offsets: Vec::new() }
    }

    fn text(&self) -> String {
        let offsets: Vec<_> = self.offsets.iter().map(u64::to_string).collect();
        format!("{}:{}", self.attempt, offsets.join(","))
    }
}

/// The part of a job's output that a request is for.
struct Wanted<'a> {
    request: &'a LogsRequest,
    job: &'a JobStatus,
}

impl<'a> Wanted<'a> {
    fn check(&self) -> Result<(), ApiError> {
        let (id, job) = (&self.request.id, self.job);
        let missing = |what: String| Err(ErrorCode::NotFound.because(what));
        if job.summary.is_array {
            let message = format!("{id} is an array; name one of its tasks, such as {id}.0");
            return Err(ErrorCode::InvalidRequest.because(message));
        }
        if job.files_expired {
            return missing(format!("the logs of {id} are past the policy's `jobs.keep_files`"));
        }
        if let Some(number) = self.request.attempt.filter(|_| self.attempts().next().is_none()) {
            let made = job.attempts.last().map_or(0, |last| last.number);
            return missing(format!("{id} has no attempt {number}; it has made {made}, numbered from 1"));
        }
        let nodes = self.attempts().map(|attempt| attempt.nodes).fold(job.summary.nodes, u16::max);
        match self.request.rank.filter(|rank| *rank >= nodes) {
            Some(rank) => missing(format!("{id} has no rank {rank}; its ranks are 0 to {}", nodes - 1)),
            None => Ok(()),
        }
    }

    fn attempts(&self) -> impl DoubleEndedIterator<Item = &'a AttemptStatus> + use<'a> {
        let only = self.request.attempt;
        self.job.attempts.iter().filter(move |attempt| only.is_none_or(|number| attempt.number == number))
    }

    fn ranks(&self, attempt: &AttemptStatus) -> Range<u16> {
        self.request.rank.map_or(0..attempt.nodes, |rank| rank..rank + 1)
    }

    fn log(&self, attempt: &AttemptStatus) -> LogId {
        let id =
            AttemptId { job: self.request.id.clone(), number: attempt.number, placed_at: attempt.started_at };
        LogId { team: self.job.summary.team.clone(), attempt: id }
    }

    /// Whether no further attempt can add to it.
    fn is_closed(&self) -> bool {
        self.job.summary.terminal || self.request.attempt.is_some()
    }
}

impl Api {
    pub(crate) async fn logs(&self, caller: &Caller, request: LogsRequest) -> Result<LogPage, ApiError> {
        let cursor =
            request.cursor.as_deref().map(|text| Cursor::parse(text).ok_or_else(ApiError::bad_cursor));
        let cursor = cursor.transpose()?;
        // Read before the log, so that an attempt seen to have ended has all its output stored.
        let job = self.status(caller, request.id.clone()).await?;
        let wanted = Wanted { request: &request, job: &job };
        wanted.check()?;
        let mut cursor = match (cursor, request.tail) {
            (Some(cursor), _) => cursor,
            (None, Some(lines)) => self.find_tail(caller, &wanted, lines).await?,
            (None, None) => Cursor::at_start_of(1),
        };
        let Some(attempt) = wanted.attempts().find(|attempt| attempt.number >= cursor.attempt) else {
            let cursor = Cursor::at_start_of(cursor.attempt).text();
            return Ok(LogPage { parts: Vec::new(), cursor, more: false, done: wanted.is_closed() });
        };
        cursor.offsets.resize(wanted.ranks(attempt).len(), 0);
        let read = match self.read_attempt(&wanted, attempt, cursor.offsets).await {
            Err(_) if attempt.outcome.is_some() && self.is_lost(caller, &attempt.region).await => {
                let text = format!(
                    "sunward: this attempt's output is in {}, which has been declared lost\n",
                    attempt.region
                );
                LogRead {
                    pieces: vec![LogPiece(wanted.ranks(attempt).start, text, None)],
                    ..LogRead::default()
                }
            }
            read => read?,
        };
        let part = |LogPiece(rank, text, detail)| {
            let PieceDetail { bytes, at } = detail.unwrap_or_default();
            LogPart { attempt: attempt.number, region: attempt.region.clone(), rank, text, bytes, at }
        };
        let parts = read.pieces.into_iter().map(part).collect();
        if read.more || attempt.outcome.is_none() {
            let cursor = Cursor { attempt: attempt.number, offsets: read.offsets }.text();
            return Ok(LogPage { parts, cursor, more: read.more, done: false });
        }
        let more = wanted.attempts().any(|later| later.number > attempt.number);
        let cursor = Cursor::at_start_of(attempt.number + 1).text();
        Ok(LogPage { parts, cursor, more, done: wanted.is_closed() && !more })
    }

    /// Goes back through the attempts until it has found that many lines.
    async fn find_tail(
        &self,
        caller: &Caller,
        wanted: &Wanted<'_>,
        mut lines: u32,
    ) -> Result<Cursor, ApiError> {
        for attempt in wanted.attempts().rev() {
            let (log, ranks) = (wanted.log(attempt), wanted.ranks(attempt));
            let tail = if attempt.region == self.region {
                log_reader::find_tail(&self.store, &log, ranks, lines).await.map_err(store_failure)?
            } else if self.is_lost(caller, &attempt.region).await {
                LogTail::default()
            } else {
                self.relay.call(&attempt.region, calls::FindLogTail { log, ranks, lines }, ()).await?
            };
            lines = lines.saturating_sub(tail.lines);
            if lines == 0 {
                return Ok(Cursor { attempt: attempt.number, offsets: tail.offsets });
            }
        }
        Ok(Cursor::at_start_of(1))
    }

    async fn is_lost(&self, caller: &Caller, region: &RegionName) -> bool {
        matches!(self.ask(caller, Request::Overview).await, Ok(Response::Overview(own)) if own.lost.contains(region))
    }

    async fn read_attempt(
        &self,
        wanted: &Wanted<'_>,
        attempt: &AttemptStatus,
        offsets: Vec<u64>,
    ) -> Result<LogRead, ApiError> {
        let query = calls::ReadLog {
            log: wanted.log(attempt),
            has_ended: attempt.outcome.is_some(),
            first_rank: wanted.ranks(attempt).start,
            with_times: wanted.request.timestamps,
        };
        if attempt.region == self.region {
            return log_reader::read(&self.store, &query, offsets).await.map_err(store_failure);
        }
        Ok(self.relay.call(&attempt.region, query, offsets).await?)
    }
}
