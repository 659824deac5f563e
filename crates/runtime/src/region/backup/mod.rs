//! Backups of the state database, and the archive of finished jobs.

pub(super) mod file;
pub(super) mod service;
pub(super) mod store;
