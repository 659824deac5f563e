//! Copies a rank's log to the region's store as it grows, so that the log outlives the node.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use sunward_domain::RegionName;
use sunward_executor::{AttemptFolder, TimeMark};
use sunward_files::Error;

use crate::relay::calls::LogPageStored;
use crate::relay::{LogId, Relay, Writing, calls};
use crate::remote_store::unavailable;

/// The size of the pages in which a log is stored. Only the last page ever changes.
pub(crate) const LOG_PAGE_BYTES: u64 = 64 << 10;

pub(super) struct Shipper {
    folder: AttemptFolder,
    log: LogId,
    rank: u16,
    /// The number of bytes of the log that the region has received.
    shipped: u64,
    /// Whether the region may have the last page only in its memory.
    may_be_unwritten: bool,
    /// The log's timestamps, starting with the one that applies at the start of the current page.
    marks: Vec<TimeMark>,
    /// The number of bytes that have been read from the file of timestamps.
    marks_read: u64,
    /// The last page whose timestamps were sent, and how many were sent.
    marks_sent: Option<(u64, usize)>,
}

impl Shipper {
    pub fn new(folder: AttemptFolder, log: LogId, rank: u16) -> Self {
        Self {
            folder,
            log,
            rank,
            shipped: 0,
            may_be_unwritten: false,
            marks: Vec::new(),
            marks_read: 0,
            marks_sent: None,
        }
    }

    /// Makes the next call send the last page again. The reply shows whether the store has lost the others.
    pub fn repeat_last_page(&mut self) {
        self.shipped = self.shipped.saturating_sub(1);
        self.marks_sent = None;
    }

    /// Sends everything that the log has gained since the last call.
    pub async fn catch_up(
        &mut self,
        relay: &Relay,
        region: &RegionName,
        writing: Writing,
    ) -> Result<(), Error> {
        if writing == Writing::Now && std::mem::take(&mut self.may_be_unwritten) {
            self.repeat_last_page();
        }
        // A log that the job has deleted counts as empty.
        let file = self.folder.log();
        let length = std::fs::metadata(&file).map_or(0, |metadata| metadata.len());
        let mut has_started_over = false;
        while self.shipped < length {
            let page = self.shipped / LOG_PAGE_BYTES;
            let from = page * LOG_PAGE_BYTES;
            let to = length.min(from + LOG_PAGE_BYTES);
            let mut text = vec![0; (to - from) as usize];
            let read = File::open(&file).and_then(|file| file.read_exact_at(&mut text, from));
            read.map_err(|error| Error::Local { path: file.clone(), error })?;
            // The timestamps are sent first, so that a reader never finds text without them.
            let marks = self.marks_of(from, to);
            if !marks.is_empty() && self.marks_sent != Some((page, marks.len())) {
                let call = calls::PutLogTimes { log: self.log.clone(), rank: self.rank, page };
                let bytes: Vec<_> = marks.iter().flat_map(|mark| mark.to_bytes()).collect();
                relay.call(region, call, bytes.into()).await.map_err(unavailable)?;
                self.marks_sent = Some((page, marks.len()));
            }
            let call = calls::PutLogPage { log: self.log.clone(), rank: self.rank, page, writing };
            let stored = relay.call(region, call, text.into()).await.map_err(unavailable)?;
            self.shipped = to;
            self.may_be_unwritten = stored != LogPageStored::Written;
            if stored == LogPageStored::FollowsGap && !std::mem::replace(&mut has_started_over, true) {
                *self = Self::new(self.folder.clone(), self.log.clone(), self.rank);
            }
        }
        Ok(())
    }

    /// Returns the timestamps that cover the log's bytes from `from` to `to`, and discards earlier ones.
    fn marks_of(&mut self, from: u64, to: u64) -> Vec<TimeMark> {
        let mut bytes = Vec::new();
        _ = File::open(self.folder.log_times()).and_then(|mut file| {
            file.seek(SeekFrom::Start(self.marks_read)).and_then(|_| file.read_to_end(&mut bytes))
        });
        self.marks.extend(TimeMark::read_all(&bytes));
        self.marks_read += (bytes.len() - bytes.len() % TimeMark::BYTES) as u64;
        let at_start = self.marks.partition_point(|mark| mark.offset <= from).saturating_sub(1);
        self.marks.drain(..at_start);
        self.marks.iter().copied().take_while(|mark| mark.offset < to).collect()
    }
}
