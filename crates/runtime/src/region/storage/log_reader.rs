//! Reads one attempt's logs from the pages in this region's store.

use std::ops::Range;

use sunward_domain::Timestamp;
use sunward_executor::TimeMark;
use sunward_files::Error;

use super::store::{LogPageId, RegionStore};
use crate::node::LOG_PAGE_BYTES;
use crate::relay::calls::ReadLog;
use crate::relay::{LogId, LogPiece, LogRead, LogTail};

/// JSON can make six times this of the text, and more than once again of the bytes. With the pieces' other fields
/// that still fits a NATS message.
const BYTES_PER_READ: usize = 96 << 10;
const PIECES_PER_READ: usize = 1024;

pub(crate) async fn read(store: &RegionStore, query: &ReadLog, offsets: Vec<u64>) -> Result<LogRead, Error> {
    let ranks = offsets.len().max(1);
    let (share, most_pieces) = (BYTES_PER_READ / ranks, (PIECES_PER_READ / ranks).max(1));
    let mut read = LogRead::default();
    for (offset, rank) in offsets.into_iter().zip(query.first_rank..=u16::MAX) {
        let mut bytes = read_from(store, &query.log, rank, offset, share + 1).await?;
        let has_more = bytes.len() > share;
        bytes.truncate(share);
        if has_more || !query.has_ended {
            bytes.truncate(whole_characters(&bytes));
        }
        let span = offset..offset + bytes.len() as u64;
        let marks =
            if query.with_times { marks_of(store, &query.log, rank, span).await? } else { Vec::new() };
        let mut length = 0;
        for (piece, at) in cut_at_marks(&bytes, offset, &marks).into_iter().take(most_pieces) {
            length += piece.len();
            read.pieces.push(LogPiece::new(rank, piece, at));
        }
        read.more |= has_more || length < bytes.len();
        read.offsets.push(offset + length as u64);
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

/// The length without a last character of which only the start has come.
fn whole_characters(bytes: &[u8]) -> usize {
    let last = bytes.utf8_chunks().last().map(|chunk| chunk.invalid()).unwrap_or_default();
    let is_cut = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_cut { last.len() } else { 0 }
}

async fn marks_of(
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

/// Cuts `bytes`, which begin at `offset` of the log, where their time changes.
fn cut_at_marks<'a>(bytes: &'a [u8], offset: u64, marks: &[TimeMark]) -> Vec<(&'a [u8], Option<Timestamp>)> {
    let (mut pieces, mut start, mut at) = (Vec::new(), 0, None);
    for mark in marks {
        let end = (mark.offset.saturating_sub(offset) as usize).clamp(start, bytes.len());
        let end = if end < bytes.len() { start + whole_characters(&bytes[start..end]) } else { end };
        pieces.push((&bytes[start..end], at));
        (start, at) = (end, Some(Timestamp::from_millis(i64::from(mark.second) * 1000)));
    }
    pieces.push((&bytes[start..], at));
    pieces.retain(|(piece, _)| !piece.is_empty());
    pieces
}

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

/// The offset of the rank's last `wanted` lines, and how many there are.
async fn tail_of(store: &RegionStore, log: &LogId, rank: u16, wanted: u32) -> Result<(u64, u32), Error> {
    let mut found = None;
    for number in (0..count_pages(store, log, rank).await?).rev() {
        let page = store.log_page(LogPageId::text(log, rank, number)).await?;
        for (index, byte) in page.iter().enumerate().rev() {
            // The log's last byte ends a line, whatever it is.
            if found.is_none() || *byte == b'\n' {
                let lines = *found.insert(found.map_or(0, |lines| lines + 1));
                if lines == wanted {
                    return Ok((number * LOG_PAGE_BYTES + index as u64 + 1, lines));
                }
            }
        }
    }
    Ok((0, found.map_or(0, |lines| lines + 1)))
}

/// Pages are stored in order, so a search for the first that is missing finds their number.
async fn count_pages(store: &RegionStore, log: &LogId, rank: u16) -> Result<u64, Error> {
    let has = async |count: u64| store.has_log_page(LogPageId::text(log, rank, count - 1)).await;
    let (mut least, mut too_many) = (0, 1);
    while has(too_many).await? {
        (least, too_many) = (too_many, too_many * 2);
    }
    while least + 1 < too_many {
        let middle = least.midpoint(too_many);
        if has(middle).await? { least = middle } else { too_many = middle }
    }
    Ok(least)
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

        let (mut whole, mut page) =
            (String::new(), LogRead { offsets: vec![0], more: true, pieces: Vec::new() });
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
