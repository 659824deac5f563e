//! Counts of the rows that an import skipped and the values that it assumed, to report to the user.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

/// The reason why a row was not imported.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "first_problem")]
pub enum Skipped {
    Step,
    Total,
    Repeated,
    Unfinished,
    NeverRan,
    NoGpus,
    TooLarge,
    Unreadable(String),
}

/// A value that an import had to assume for a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Assumed {
    TimeZone,
    Epoch,
    Seconds,
    ProcessorsAreGpus,
    Requeued,
    Nodes,
    EvenNodes,
    Limit,
    RaisedLimit,
    Class,
    Deadline,
    Sizes,
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Step => "steps, which are parts of their jobs",
            Self::Total => "rows of totals",
            Self::Repeated => "rows that are in the file twice",
            Self::Unfinished => "jobs that had not ended",
            Self::NeverRan => "jobs that never started, or ran for no time",
            Self::NoGpus => "jobs without GPUs",
            Self::TooLarge => "jobs of over 1,024 nodes, 64 GPUs a node or a year",
            Self::Unreadable(first) => return write!(f, "rows that cannot be read, such as: {first}"),
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RowCount {
    pub rows: usize,
    pub first_line: u64,
}

/// The number of rows for each reason, with the first line of each.
#[derive(Debug)]
pub struct RowCounts<Why>(pub BTreeMap<Why, RowCount>);

impl<Why> Default for RowCounts<Why> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Why: Ord> RowCounts<Why> {
    pub(super) fn add(&mut self, why: Why, line: u64) {
        let count = self.0.entry(why).or_insert(RowCount { rows: 0, first_line: line });
        count.rows += 1;
        count.first_line = count.first_line.min(line);
    }
}
