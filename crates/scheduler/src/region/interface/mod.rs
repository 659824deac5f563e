//! The types that pass between the region and its driver.

mod records;
mod requests;
mod tasks;

pub use self::records::{
    AuditPosition, Counters, JobRecord, LeaseRecord, Reach, Receipt, Record, SpendHistory, Stored,
};
pub use self::requests::{AttemptLocation, Kept, KeptRequest, Request, Response};
pub(super) use self::tasks::SaveKind;
pub use self::tasks::{CommitFiles, CommitKind, Committed, CopyFiles, Event, Fetch, Task};
