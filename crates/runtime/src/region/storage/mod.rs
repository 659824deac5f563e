//! The region's durable data: the state database, and the object store of chunks and logs.

pub(super) mod journal;
pub(super) mod log_reader;
pub(super) mod store;
