//! The region's view of the finished jobs that it has moved from memory to disk.

use std::ops::Bound;

use sunward_domain::JobId;

use super::records::JobRecord;

pub type JobRange = (Bound<JobId>, Bound<JobId>);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Order {
    Ascending,
    Descending,
}

impl Order {
    pub fn of<'a, T>(
        self,
        items: impl DoubleEndedIterator<Item = T> + 'a,
    ) -> Box<dyn Iterator<Item = T> + 'a> {
        if self == Self::Ascending { Box::new(items) } else { Box::new(items.rev()) }
    }
}

/// Reads the [`Record::Finished`](super::Record::Finished) and [`Record::JobKey`](super::Record::JobKey) records
/// that the driver has stored. It is the one thing that a region asks of its driver without a task, because
/// nearly every request may name such a job.
pub trait FinishedJobs {
    /// The jobs with an id in the range, in the order of their ids.
    fn jobs(&self, ids: JobRange, order: Order) -> Box<dyn Iterator<Item = Box<JobRecord>> + '_>;

    /// The numbers in the ids of the jobs whose idempotency keys have this hash.
    fn serials_with_key(&self, hash: u64) -> Vec<u64>;

    /// How many finished jobs the region keeps in memory. The latest are asked for most.
    fn most_in_memory(&self) -> usize {
        500
    }
}
