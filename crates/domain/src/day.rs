//! A calendar day in UTC, the unit by which usage and spending are recorded.

use std::fmt;
use std::str::FromStr;

use chrono::{NaiveDate, NaiveTime};

use crate::{Duration, ParseError, Timestamp};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Day(i64);

impl Day {
    const LENGTH: Duration = Duration::hours(24);

    pub fn of(time: Timestamp) -> Self {
        Self(time.millis().div_euclid(Self::LENGTH.millis()))
    }

    /// The number of days since 1970-01-01.
    pub fn number(self) -> i64 {
        self.0
    }

    pub fn start(self) -> Timestamp {
        Timestamp::from_millis(self.0 * Self::LENGTH.millis())
    }

    pub fn plus(self, days: i64) -> Self {
        Self(self.0 + days)
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.start().utc().date_naive().fmt(f)
    }
}

impl FromStr for Day {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        // Require a four-digit year, or 01-02-03 would be read as a day in the year 1.
        let has_whole_year = text.trim().find('-') == Some(4);
        match text.trim().parse::<NaiveDate>() {
            Ok(date) if has_whole_year => Ok(Self::of(date.and_time(NaiveTime::MIN).and_utc().into())),
            _ => Err(ParseError::new(text, "a day, such as 2027-01-31")),
        }
    }
}

word!(Day, { "type": "string", "format": "date" });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_is_written_with_its_whole_year_first() {
        let day: Day = "2027-1-31".parse().unwrap();

        assert_eq!(day.plus(1).to_string(), "2027-02-01");
        assert_eq!(Day::of("2027-02-01T08:59:00+09:00".parse().unwrap()), day);
        assert!(["01-02-03", "31/01/2027", "2027-02-30"].iter().all(|text| text.parse::<Day>().is_err()));
    }
}
