//! Copies a rank's log to the region's store as it grows, so that it outlives the node.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use sunward_domain::RegionName;
use sunward_files::Error;

use crate::relay::{Call, LogId, Relay};
use crate::remote_store::unavailable;

/// A log is stored in pages of this size, of which only the last ever changes.
pub(crate) const LOG_PAGE_BYTES: u64 = 64 << 10;

pub(super) struct Shipper {
    pub file: PathBuf,
    pub log: LogId,
    pub rank: u16,
    pub shipped: u64,
}

impl Shipper {
    pub async fn catch_up(&mut self, relay: &Relay, region: &RegionName) -> Result<(), Error> {
        // A job that has deleted its log has no more of it.
        let length = std::fs::metadata(&self.file).map_or(0, |metadata| metadata.len());
        while self.shipped < length {
            let page = self.shipped / LOG_PAGE_BYTES;
            let (from, to) = (page * LOG_PAGE_BYTES, length.min((page + 1) * LOG_PAGE_BYTES));
            let mut text = vec![0; (to - from) as usize];
            let read = File::open(&self.file).and_then(|file| file.read_exact_at(&mut text, from));
            read.map_err(|error| Error::Local { path: self.file.clone(), error })?;
            let call = Call::PutLogPage { log: self.log.clone(), rank: self.rank, page };
            relay.call(region, &call, text.into()).await.map_err(unavailable)?;
            self.shipped = to;
        }
        Ok(())
    }
}
