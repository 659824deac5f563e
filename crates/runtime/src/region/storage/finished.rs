//! Reads finished jobs from the state database, for the region's state machine.

use std::ops::Bound;
use std::sync::Arc;

use sunward_scheduler::region::{FinishedJobs, JobRange, JobRecord, Order, Record};

use super::journal::Journal;
use super::local::{Keys, keys_under};

pub(crate) struct FinishedJobReader(pub Arc<Journal>);

impl FinishedJobReader {
    /// A failure ends the process. To report a job as missing would cancel its dependents and delete its files.
    fn records(&self, keys: Keys, order: Order) -> impl Iterator<Item = Record> {
        self.0.local().records(keys, order).map(|record| {
            record.expect("the state database cannot be read; run `sunward record restore --force`")
        })
    }
}

impl FinishedJobs for FinishedJobReader {
    fn jobs(&self, (from, to): JobRange, order: Order) -> Box<dyn Iterator<Item = Box<JobRecord>> + '_> {
        let (first, last) = keys_under(Record::FINISHED);
        let key = |id: Bound<_>, end| {
            if id == Bound::Unbounded { end } else { id.as_ref().map(Record::key_of_finished) }
        };
        let records = self.records((key(from, first), key(to, last)), order);
        Box::new(
            records.filter_map(|record| if let Record::Finished(job) = record { Some(job) } else { None }),
        )
    }

    fn serials_with_key(&self, hash: u64) -> Vec<u64> {
        let records = self.records(keys_under(&Record::prefix_of_job_keys(hash)), Order::Ascending);
        records
            .filter_map(|record| if let Record::JobKey(_, serial) = record { Some(serial) } else { None })
            .collect()
    }
}
