//! Reading a column of times that may be in a region's local time.

use chrono::{NaiveDateTime, TimeZone};
use chrono_tz::Tz;
use sunward_domain::Timestamp;

use super::Row;
use super::dates::ParsedTime;
use crate::document::Malformed;

/// A reader for one column of times, in which a time without an offset is in a given zone. It tracks the
/// order of the rows, to resolve the hour that occurs twice when daylight saving ends.
pub struct LocalTimes {
    zone: Tz,
    last: Option<Timestamp>,
    is_newest_first: bool,
    has_risen: bool,
    has_fallen: bool,
    repeated_time: Option<NaiveDateTime>,
    /// Whether any time so far had no offset.
    pub has_local: bool,
}

impl LocalTimes {
    pub fn new(zone: Tz) -> Self {
        Self {
            zone,
            last: None,
            is_newest_first: false,
            has_risen: false,
            has_fallen: false,
            repeated_time: None,
            has_local: false,
        }
    }

    pub fn read(&mut self, row: &Row, column: &str) -> Result<Timestamp, Malformed> {
        let time = match row.require(column, Row::parsed_time)? {
            ParsedTime::Instant(time) => time,
            ParsedTime::Local(local) => {
                self.resolve(local).map_err(|problem| row.value_error(column, problem))?
            }
        };
        let last = self.last.replace(time).unwrap_or(time);
        self.is_newest_first = time < last;
        self.has_risen |= time > last;
        self.has_fallen |= time < last;
        Ok(time)
    }

    /// A local time that occurs twice and could not be resolved, because the rows are not in order of time.
    pub fn ambiguous_time(&self) -> Option<NaiveDateTime> {
        let is_unordered = self.has_risen && self.has_fallen;
        if is_unordered { self.repeated_time } else { None }
    }

    /// Converts a local time to an instant. If the local time occurs twice, the result is the occurrence that
    /// comes next in the order of the rows.
    fn resolve(&mut self, local: NaiveDateTime) -> Result<Timestamp, &'static str> {
        self.has_local = true;
        let found = self.zone.from_local_datetime(&local).map(Timestamp::from);
        if found.earliest() != found.latest() {
            self.repeated_time.get_or_insert(local);
        }
        let is_first = |first: &Timestamp| match self.last {
            Some(last) if self.is_newest_first || Some(last) > found.latest() => Some(last) <= found.latest(),
            last => last.is_none_or(|last| last < *first),
        };
        let first = found.earliest().filter(is_first);
        first.or(found.latest()).ok_or("is skipped by that time zone's clocks; write the times with offsets")
    }
}
