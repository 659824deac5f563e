//! The types that pass between the region and its driver.

mod finished;
mod records;
mod requests;
mod stored;
mod tasks;

pub use self::finished::{FinishedJobs, JobRange, Order};
pub use self::records::{
    AuditPosition, Counters, FirstStart, JobRecord, LeaseRecord, Reach, Receipt, Record, SpendHistory,
};
pub use self::requests::{AttemptLocation, Kept, KeptRequest, Request, Response};
pub use self::stored::Stored;
pub(super) use self::tasks::SaveKind;
pub use self::tasks::{
    CommitFiles, CommitKind, Committed, Copied, CopyFiles, CopyPart, Event, Fetch, OffSiteCopy, Task,
};
