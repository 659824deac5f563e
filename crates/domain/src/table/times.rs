//! Times as spreadsheets and monitoring tools write them.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, TimeZone};
use chrono_tz::Tz;

use super::Row;
use crate::Timestamp;
use crate::document::Malformed;

const DATES: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%b-%Y", "%Y.%m.%d", "%d %B %Y", "%B %d, %Y", "%B %d %Y"];
const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];

/// Reads a column of times. One without an offset is on the region's clocks.
pub struct LocalTimes {
    zone: Tz,
    last: Option<Timestamp>,
    is_newest_first: bool,
    pub has_local: bool,
}

impl LocalTimes {
    pub fn new(zone: Tz) -> Self {
        Self { zone, last: None, is_newest_first: false, has_local: false }
    }

    pub fn read(&mut self, row: &Row, column: &str) -> Result<Timestamp, Malformed> {
        let text = row.text(column).ok_or_else(|| row.error(column, "is empty; fill it in"))?;
        let unix_millis = text.parse().ok().filter(|_| text.len() == 13).map(Timestamp::from_millis);
        let time = match unix_millis.or_else(|| row.time(column).ok().flatten()) {
            Some(time) => time,
            None => wall_clock(text).and_then(|local| self.place(local)).map_err(|problem| {
                row.error(column, format!("{:?} {problem}", text.chars().take(80).collect::<String>()))
            })?,
        };
        self.is_newest_first = self.last.replace(time).is_some_and(|last| time < last);
        Ok(time)
    }

    /// An hour that the clocks show twice is whichever of the two the rows come to next.
    fn place(&mut self, local: NaiveDateTime) -> Result<Timestamp, &'static str> {
        self.has_local = true;
        let found = self.zone.from_local_datetime(&local).map(Timestamp::from);
        let is_first = |first: &Timestamp| match self.last {
            Some(last) if self.is_newest_first || Some(last) > found.latest() => Some(last) <= found.latest(),
            last => last.is_none_or(|last| last < *first),
        };
        let first = found.earliest().filter(is_first);
        first.or(found.latest()).ok_or("is skipped by that time zone's clocks; write the times with offsets")
    }
}

fn wall_clock(text: &str) -> Result<NaiveDateTime, &'static str> {
    const UNKNOWN: &str = "is not a time such as 2027-01-31T09:00:00Z or 2027-01-31 09:00";
    let gap = text.find(':').and_then(|colon| text[..colon].rfind([' ', 'T']));
    let (date, clock) =
        gap.map_or((text, "00:00"), |gap| (text[..gap].trim_end_matches([' ', ',']), &text[gap + 1..]));
    let is_recent = |date: &NaiveDate| *date >= NaiveDate::default() - TimeDelta::days(1);
    let read = |format| NaiveDate::parse_from_str(date, format).ok().filter(is_recent);
    let Some(date) = DATES.into_iter().find_map(read) else {
        let has_no_order = date.split(['/', '-']).filter(|part| part.parse::<u16>().is_ok()).count() == 3;
        return Err(if has_no_order {
            "may have the day or the month first; write dates as 2027-01-31"
        } else {
            UNKNOWN
        });
    };
    let clock = CLOCKS.into_iter().find_map(|format| NaiveTime::parse_from_str(clock.trim(), format).ok());
    clock.map(|clock| date.and_time(clock)).ok_or(UNKNOWN)
}
