//! Reads one attempt's logs from the pages in this region's store.

use std::ops::Range;

use sunward_domain::Timestamp;
use sunward_executor::TimeMark;
use sunward_files::Error;

use super::store::{LogPageId, RegionStore};
use crate::node::LOG_PAGE_BYTES;
use crate::relay::calls::ReadLog;
use crate::relay::{LogId, LogPiece, LogRead, LogTail};

/// The most bytes of output in one read, over all ranks.
/// In JSON the text can grow sixfold, and the raw bytes add over one more copy. With the pieces' other fields,
/// the reply then still fits in one NATS message.
const BYTES_PER_READ: usize = 96 << 10;
const PIECES_PER_READ: usize = 1024;

/// Reads each rank's log from its offset. The ranks share the limits on one read equally.
pub(crate) async fn read(store: &RegionStore, query: &ReadLog, offsets: Vec<u64>) -> Result<LogRead, Error> {
    let ranks = offsets.len().max(1);
    let max_bytes = BYTES_PER_READ / ranks;
    let max_pieces = (PIECES_PER_READ / ranks).max(1);
    let mut read = LogRead::default();
    for (offset, rank) in offsets.into_iter().zip(query.first_rank..=u16::MAX) {
        let mut bytes = read_from(store, &query.log, rank, offset, max_bytes + 1).await?;
        let has_more = bytes.len() > max_bytes;
        bytes.truncate(max_bytes);
        if has_more || !query.has_ended {
            bytes.truncate(complete_length(&bytes));
        }
        let span = offset..offset + bytes.len() as u64;
        let marks =
            if query.with_times { time_marks(store, &query.log, rank, span).await? } else { Vec::new() };
        let mut length = 0;
        for (piece, at) in split_at_marks(&bytes, offset, &marks).into_iter().take(max_pieces) {
            length += piece.len();
            read.pieces.push(LogPiece::new(rank, piece, at));
        }
        read.more |= has_more || length < bytes.len();
        read.offsets.push(offset + length as u64);
    }
    if query.has_ended && read.offsets.iter().all(|offset| *offset == 0) {
        read.may_be_lost = store.created_at().await? > Some(query.log.attempt.placed_at);
    }
    Ok(read)
}

/// Reads at least `wanted` bytes of a rank's log from `offset`, or fewer if the log ends before that.
async fn read_from(
    store: &RegionStore,
    log: &LogId,
    rank: u16,
    offset: u64,
    wanted: usize,
) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    loop {
        let position = offset + bytes.len() as u64;
        let page = store.log_page(LogPageId::text(log, rank, position / LOG_PAGE_BYTES)).await?;
        bytes.extend(page.get((position % LOG_PAGE_BYTES) as usize..).unwrap_or_default());
        if bytes.len() >= wanted || (page.len() as u64) < LOG_PAGE_BYTES {
            return Ok(bytes);
        }
    }
}

/// Returns the length of `bytes` without any incomplete UTF-8 character at the end.
fn complete_length(bytes: &[u8]) -> usize {
    let last = bytes.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
    let is_cut = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_cut { last.len() } else { 0 }
}

/// Returns the time marks of every page that overlaps the byte range `span`.
async fn time_marks(
    store: &RegionStore,
    log: &LogId,
    rank: u16,
    span: Range<u64>,
) -> Result<Vec<TimeMark>, Error> {
    let mut marks = Vec::new();
    for page in span.start / LOG_PAGE_BYTES..span.end.div_ceil(LOG_PAGE_BYTES) {
        marks.extend(TimeMark::read_all(&store.log_page(LogPageId::times(log, rank, page)).await?));
    }
    Ok(marks)
}

/// Splits `bytes`, which begin at `offset` in the log, at each time mark, and gives each piece its time.
fn split_at_marks<'a>(
    bytes: &'a [u8],
    offset: u64,
    marks: &[TimeMark],
) -> Vec<(&'a [u8], Option<Timestamp>)> {
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut at = None;
    for mark in marks {
        let end = (mark.offset.saturating_sub(offset) as usize).clamp(start, bytes.len());
        let end = if end < bytes.len() { start + complete_length(&bytes[start..end]) } else { end };
        pieces.push((&bytes[start..end], at));
        start = end;
        at = Some(Timestamp::from_millis(i64::from(mark.second) * 1000));
    }
    pieces.push((&bytes[start..], at));
    pieces.retain(|(piece, _)| !piece.is_empty());
    pieces
}

/// Finds where the last `lines` lines of each rank's log begin.
pub(crate) async fn find_tail(
    store: &RegionStore,
    log: &LogId,
    ranks: Range<u16>,
    lines: u32,
) -> Result<LogTail, Error> {
    let tails = futures::future::try_join_all(ranks.map(|rank| tail_of(store, log, rank, lines))).await?;
    let (offsets, found): (_, Vec<_>) = tails.into_iter().unzip();
    Ok(LogTail { offsets, lines: found.into_iter().max().unwrap_or(0) })
}

/// Returns the offset of the rank's last `wanted` lines, and their number, which is lower if the log is shorter.
async fn tail_of(store: &RegionStore, log: &LogId, rank: u16, wanted: u32) -> Result<(u64, u32), Error> {
    // The number of lines after the current byte, or `None` before the log's last byte has been seen.
    let mut found = None;
    for number in (0..count_pages(store, log, rank).await?).rev() {
        let page = store.log_page(LogPageId::text(log, rank, number)).await?;
        for (index, byte) in page.iter().enumerate().rev() {
            // The log's last byte ends a line, even if it is not a newline.
            if found.is_none() || *byte == b'\n' {
                let lines = found.map_or(0, |lines| lines + 1);
                found = Some(lines);
                if lines == wanted {
                    return Ok((number * LOG_PAGE_BYTES + index as u64 + 1, lines));
                }
            }
        }
    }
    Ok((0, found.map_or(0, |lines| lines + 1)))
}

/// Counts the pages of a rank's log, by an exponential and then a binary search for the first missing page.
/// A node stores pages in order, so there are no gaps.
async fn count_pages(store: &RegionStore, log: &LogId, rank: u16) -> Result<u64, Error> {
    let has = async |count: u64| store.has_log_page(LogPageId::text(log, rank, count - 1)).await;
    let mut at_least = 0;
    let mut too_many = 1;
    while has(too_many).await? {
        at_least = too_many;
        too_many *= 2;
    }
    while at_least + 1 < too_many {
        let middle = at_least.midpoint(too_many);
        if has(middle).await? { at_least = middle } else { too_many = middle }
    }
    Ok(at_least)
}

#[cfg(test)]
mod tests {
    use sunward_domain::AttemptId;

    use super::*;

    async fn stored(text: &str) -> (tempfile::TempDir, RegionStore, LogId) {
        let folder = tempfile::tempdir().unwrap();
        let store = RegionStore::at(&crate::objects::StoreLocation::Folder(folder.path().into())).unwrap();
        let log = LogId {
            team: "t".parse().unwrap(),
            attempt: AttemptId { job: "r-1".parse().unwrap(), number: 1, placed_at: Default::default() },
        };
        for (page, number) in text.as_bytes().chunks(LOG_PAGE_BYTES as usize).zip(0..) {
            store.put_log_page(LogPageId::text(&log, 0, number), page.to_vec().into()).await.unwrap();
        }
        (folder, store, log)
    }

    #[tokio::test]
    async fn no_character_is_split_between_pages_or_reads() {
        let text = "日本語".repeat(50_000);
        let (_folder, store, log) = stored(&text).await;
        let query = ReadLog { log, has_ended: true, first_rank: 0, with_times: false };

        let mut whole = String::new();
        let mut page = LogRead { offsets: vec![0], more: true, ..LogRead::default() };
        while page.more {
            page = read(&store, &query, page.offsets).await.unwrap();
            whole.push_str(&page.pieces[0].1);
        }

        assert!(whole == text);
    }

    #[tokio::test]
    async fn the_last_lines_are_found_across_pages_with_or_without_a_final_newline() {
        for ending in ["", "\n"] {
            let text = (1..=60_000).map(|line| line.to_string()).collect::<Vec<_>>().join("\n") + ending;
            let (_folder, store, log) = stored(&text).await;
            for (wanted, first, found) in [
                (0, None, 0),
                (1, Some("60000"), 1),
                (30_000, Some("30001"), 30_000),
                (70_000, Some("1"), 60_000),
            ] {
                let tail = find_tail(&store, &log, 0..1, wanted).await.unwrap();

                assert_eq!((text[tail.offsets[0] as usize..].lines().next(), tail.lines), (first, found));
            }
        }
    }
}
