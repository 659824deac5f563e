//! Backups of the state database, and the archive of finished jobs. Both are kept in the region's store.

pub(super) mod file;
mod service;
mod store;

pub(super) use self::service::BackupService;
pub(super) use self::store::{BackupStore, Collection};
