//! The region's durable data: the state database, and the object store of chunks and logs.

pub(super) mod commit;
pub(super) mod finished;
pub(super) mod journal;
pub(super) mod lines;
pub(super) mod local;
pub(super) mod log_pages;
pub(super) mod log_reader;
pub(super) mod meter;
pub(super) mod reserve;
pub(super) mod shared_log;
pub(super) mod store;
pub(super) mod sweeper;
pub(super) mod unsent;
pub(super) mod version;

use sunward_protocol::api::{ApiError, ErrorCode};

/// Converts an error of the object store to the error that an API caller sees.
pub(super) fn store_failure(error: sunward_files::Error) -> ApiError {
    match error {
        sunward_files::Error::Missing(_) => ErrorCode::NotFound.because(error),
        sunward_files::Error::Refused(_) => ErrorCode::StorageFull.because(error),
        _ => ErrorCode::Unavailable.because(error),
    }
}
