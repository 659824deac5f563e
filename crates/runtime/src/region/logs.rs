//! Reads a job's logs in order: attempt by attempt, each from the region that ran it.

use serde::{Deserialize, Serialize};
use sunward_domain::api::{ApiError, AttemptStatus, Caller, ErrorCode, LogPage, LogPart, LogsRequest};
use sunward_domain::{AttemptId, RegionName};
use sunward_scheduler::region::{Request, Response};

use super::api::{Api, store_failure};
use super::store::RegionStore;
use crate::node::LOG_PAGE_BYTES;
use crate::relay::{Call, LogId, from_json, to_json};

/// Six times this, which is what JSON can make of it, still fits a NATS message.
const BYTES_PER_READ: usize = 128 << 10;

/// The next stretch of each rank's log.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct LogRead {
    texts: Vec<(u16, String)>,
    offsets: Vec<u64>,
    more: bool,
}

impl Api {
    pub(super) async fn logs(
        &self,
        caller: &Caller,
        LogsRequest { id, cursor }: LogsRequest,
    ) -> Result<LogPage, ApiError> {
        let (number, mut offsets) = parse_cursor(cursor.as_deref().unwrap_or("1:"))?;
        // Read before the log, so that an attempt seen to have ended has all its output stored.
        let job = self.status(caller, id.clone()).await?;
        if job.summary.is_array {
            return Err(ErrorCode::InvalidRequest
                .because(format!("{id} is an array; name one of its tasks, such as {id}.0")));
        }
        if job.files_expired {
            return Err(ErrorCode::NotFound
                .because(format!("the logs of {id} are past the policy's `jobs.keep_files`")));
        }
        let Some(attempt) = job.attempts.iter().find(|attempt| attempt.number >= number) else {
            return Ok(LogPage {
                parts: Vec::new(),
                cursor: format!("{number}:"),
                more: false,
                done: job.summary.terminal,
            });
        };
        offsets.resize(attempt.nodes.into(), 0);
        let log = LogId {
            team: job.summary.team.clone(),
            attempt: AttemptId { job: id, number: attempt.number, placed_at: attempt.started_at },
        };
        let read = match self.read_attempt(log, attempt, offsets).await {
            Err(_) if attempt.outcome.is_some() && self.is_lost(caller, &attempt.region).await => {
                let text = format!(
                    "sunward: this attempt's output is in {}, which has been declared lost\n",
                    attempt.region
                );
                LogRead { texts: vec![(0, text)], ..LogRead::default() }
            }
            read => read?,
        };
        let part =
            |(rank, text)| LogPart { attempt: attempt.number, region: attempt.region.clone(), rank, text };
        let parts = read.texts.into_iter().map(part).collect();
        if read.more || attempt.outcome.is_none() {
            let offsets: Vec<_> = read.offsets.iter().map(u64::to_string).collect();
            return Ok(LogPage {
                parts,
                cursor: format!("{}:{}", attempt.number, offsets.join(",")),
                more: read.more,
                done: false,
            });
        }
        let more = job.attempts.last().is_some_and(|last| last.number > attempt.number);
        Ok(LogPage {
            parts,
            cursor: format!("{}:", attempt.number + 1),
            more,
            done: job.summary.terminal && !more,
        })
    }

    async fn is_lost(&self, caller: &Caller, region: &RegionName) -> bool {
        matches!(self.ask(caller, Request::Overview).await, Ok(Response::Overview(own)) if own.lost.contains(region))
    }

    async fn read_attempt(
        &self,
        log: LogId,
        attempt: &AttemptStatus,
        offsets: Vec<u64>,
    ) -> Result<LogRead, ApiError> {
        let has_ended = attempt.outcome.is_some();
        match attempt.region == self.region {
            true => read_log(&self.store, &log, offsets, has_ended).await,
            false => from_json(
                &self
                    .relay
                    .call(&attempt.region, &Call::ReadLog { log, has_ended }, to_json(&offsets))
                    .await?,
            ),
        }
    }
}

/// `3:120,0` is attempt 3, with 120 bytes of rank 0 read and none of rank 1.
fn parse_cursor(cursor: &str) -> Result<(u32, Vec<u64>), ApiError> {
    let parsed = cursor.split_once(':').and_then(|(number, offsets)| {
        let offsets = offsets
            .split_terminator(',')
            .map(|offset| offset.parse().ok().filter(|offset| *offset < 1 << 60));
        Some((number.parse().ok()?, offsets.collect::<Option<_>>()?))
    });
    parsed.ok_or_else(ApiError::bad_cursor)
}

pub(super) async fn read_log(
    store: &RegionStore,
    log: &LogId,
    offsets: Vec<u64>,
    has_ended: bool,
) -> Result<LogRead, ApiError> {
    let share = BYTES_PER_READ / offsets.len().max(1);
    let mut read = LogRead::default();
    for (offset, rank) in offsets.into_iter().zip(0..=u16::MAX) {
        let mut bytes = read_from(store, log, rank, offset, share + 1).await?;
        let has_more = bytes.len() > share;
        bytes.truncate(share);
        if has_more || !has_ended {
            bytes.truncate(whole_characters(&bytes));
        }
        read.more |= has_more;
        read.offsets.push(offset + bytes.len() as u64);
        read.texts.extend((!bytes.is_empty()).then(|| (rank, String::from_utf8_lossy(&bytes).into_owned())));
    }
    Ok(read)
}

/// At least `wanted` bytes, unless the log ends sooner.
async fn read_from(
    store: &RegionStore,
    log: &LogId,
    rank: u16,
    offset: u64,
    wanted: usize,
) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    loop {
        let position = offset + bytes.len() as u64;
        let page = store.log_page(log, rank, position / LOG_PAGE_BYTES).await.map_err(store_failure)?;
        bytes.extend(page.get((position % LOG_PAGE_BYTES) as usize..).unwrap_or_default());
        if bytes.len() >= wanted || (page.len() as u64) < LOG_PAGE_BYTES {
            return Ok(bytes);
        }
    }
}

/// The length without a last character of which only the start has come.
fn whole_characters(bytes: &[u8]) -> usize {
    let last = bytes.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
    let is_cut = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_cut { last.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn no_character_is_split_between_pages_or_reads() {
        let folder = tempfile::tempdir().unwrap();
        let store = RegionStore::at(&crate::objects::Place::Folder(folder.path().into())).unwrap();
        let log = LogId {
            team: "t".parse().unwrap(),
            attempt: AttemptId { job: "r-1".parse().unwrap(), number: 1, placed_at: Default::default() },
        };
        let text = "日本語".repeat(50_000);
        for (page, number) in text.as_bytes().chunks(LOG_PAGE_BYTES as usize).zip(0..) {
            store.put_log_page(&log, 0, number, page.to_vec().into()).await.unwrap();
        }

        let (mut whole, mut read) =
            (String::new(), LogRead { offsets: vec![0], more: true, texts: Vec::new() });
        while read.more {
            read = read_log(&store, &log, read.offsets, true).await.unwrap();
            whole.push_str(&read.texts[0].1);
        }

        assert!(whole == text);
    }
}
