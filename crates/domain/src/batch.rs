//! The parts of a job that use Slurm's shorthand: node ranges, job arrays and dependencies.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::{JobId, JobState, ParseError};

/// The number of nodes that a job asks for: `4`, or a range such as `2-8` for an elastic job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NodeRange {
    pub least: u16,
    pub most: u16,
}

impl NodeRange {
    pub fn exactly(nodes: u16) -> Self {
        Self { least: nodes, most: nodes }
    }
}

impl Default for NodeRange {
    fn default() -> Self {
        Self::exactly(1)
    }
}

impl FromStr for NodeRange {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        range(text)
            .filter(|(least, most)| *least >= 1 && *most <= 1024)
            .map(|(least, most)| Self { least: least as u16, most: most as u16 })
            .ok_or_else(|| ParseError::new(text, "a number of nodes from 1 to 1024, or a range such as 2-8"))
    }
}

impl Serialize for NodeRange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.least == self.most {
            serializer.serialize_u16(self.least)
        } else {
            serializer.collect_str(&format_args!("{}-{}", self.least, self.most))
        }
    }
}

read_as_word!(NodeRange, { "type": ["integer", "string"], "description": "4, or 2-8 for an elastic job." });

fn range(text: &str) -> Option<(u32, u32)> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let first = first.trim().parse().ok()?;
    let last = last.trim().parse().ok()?;
    (first <= last).then_some((first, last))
}

/// The task indices of a job array, in Slurm's syntax: `0-99`, `1,3,5` or `0-20:4`, with an optional `%N`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Array {
    /// The indices, as inclusive ranges of (first, last, step).
    ranges: Vec<(u32, u32, u32)>,
    /// The most tasks that may be queued or running at the same time, written after `%`.
    pub throttle: Option<u32>,
}

impl Array {
    const MAX_TASKS: u64 = 10_000;

    /// Builds an array from `indices`, which must be in ascending order.
    pub fn of(indices: impl IntoIterator<Item = u32>, throttle: Option<u32>) -> Self {
        let mut ranges: Vec<(u32, u32, u32)> = Vec::new();
        for index in indices {
            match ranges.last_mut() {
                Some((_, last, _)) if *last + 1 == index => *last = index,
                _ => ranges.push((index, index, 1)),
            }
        }
        Self { ranges, throttle }
    }

    /// An upper bound on the serialized size, in bytes, of the ranges after the first 100.
    /// `JobSpec::size_bound` has a fixed allowance for those 100.
    pub fn size_bound(&self) -> usize {
        let digits = |number: u32| number.checked_ilog10().unwrap_or(0) as usize + 2;
        let size = |(first, last, _): &(u32, u32, u32)| digits(*last) * if first == last { 1 } else { 3 };
        self.ranges.iter().skip(100).map(size).sum()
    }

    pub fn indices(&self) -> BTreeSet<u32> {
        self.ranges.iter().flat_map(|(first, last, step)| (*first..=*last).step_by(*step as usize)).collect()
    }

    fn parse(text: &str) -> Option<Self> {
        let positive = |number: &str| number.trim().parse().ok().filter(|number| *number > 0);
        let (list, throttle) = match text.split_once('%') {
            Some((list, most)) => (list, Some(positive(most)?)),
            None => (text, None),
        };
        let stepped = |part: &str| {
            let (span, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range(span)?;
            let step = positive(step)?;
            Some((first, last, if first == last { 1 } else { step }))
        };
        let ranges: Vec<_> =
            list.split(',').take(Self::MAX_TASKS as usize + 1).map(stepped).collect::<Option<_>>()?;
        let tasks: u64 = ranges.iter().map(|(first, last, step)| u64::from((last - first) / step) + 1).sum();
        (tasks <= Self::MAX_TASKS).then_some(Self { ranges, throttle })
    }
}

impl FromStr for Array {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text).ok_or_else(|| {
            ParseError::new(text, "an array of up to 10000 tasks, such as 0-99%8 or 1,3,5-9:2")
        })
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let written = self.ranges.iter().map(|(first, last, step)| match step {
            _ if first == last => first.to_string(),
            1 => format!("{first}-{last}"),
            _ => format!("{first}-{last}:{step}"),
        });
        f.write_str(&written.collect::<Vec<_>>().join(","))?;
        self.throttle.map_or(Ok(()), |most| write!(f, "%{most}"))
    }
}

word!(Array, { "type": ["string", "integer"], "description": "Such as 0-99%8 or 1,3,5-9:2." });

keywords!(
    /// How a job must end for a dependency on it to be met.
    Condition, "a condition", {
        Success => "success" | "ok" | "afterok",
        /// The job failed or was cancelled.
        Failure => "failure" | "notok" | "afternotok",
        Any => "any" | "afterany",
    }
);

/// A job that must end before another job may start. It is written as `tokyo-7` (which must succeed),
/// `failure:tokyo-7` or `any:tokyo-7`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dependency {
    pub job: JobId,
    pub on: Condition,
}

impl Dependency {
    pub fn is_met_by(&self, ending: JobState) -> bool {
        match self.on {
            Condition::Success => ending == JobState::Succeeded,
            Condition::Failure => ending != JobState::Succeeded,
            Condition::Any => true,
        }
    }
}

impl FromStr for Dependency {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (on, job) = text.split_once(':').unwrap_or(("success", text));
        Ok(Self { on: on.parse()?, job: job.parse()? })
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.on, self.job)
    }
}

word!(Dependency, { "type": "string", "description": "ID, success:ID, failure:ID or any:ID." });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrays_parse_as_in_slurm_and_a_huge_one_is_refused() {
        let array: Array = "1,3,10-20:5%2".parse().unwrap();
        assert_eq!(array.indices(), [1, 3, 10, 15, 20].into());
        assert_eq!(array.throttle, Some(2));
        assert_eq!(array.to_string().parse(), Ok(array));
        assert_eq!("7:3".parse::<Array>(), "7".parse());
        for text in ["", "5-1", "0-9%0", "0-9:0", "0-4294967295", "a"] {
            assert!(text.parse::<Array>().is_err(), "{text}");
        }
    }
}
