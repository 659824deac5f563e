//! Parsing of dates and times in the forms that spreadsheets and monitoring tools write.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};

use super::column_format::ColumnFormat;
use super::numbers;
use sunward_domain::Timestamp;

const UNAMBIGUOUS: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d-%b-%Y",
    "%d %B %Y",
    "%d. %B %Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%A, %d %B %Y",
    "%A, %B %d, %Y",
];
const DAY_FIRST: [&str; 3] = ["%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y"];
const MONTH_FIRST: [&str; 3] = ["%m/%d/%Y", "%m-%d-%Y", "%m.%d.%Y"];
const TIMES_OF_DAY: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];
const NOT_A_TIME: &str = "is not a time such as 2027-01-31T09:00:00Z";

/// A parsed time, which has either a UTC offset or none.
pub(super) enum ParsedTime {
    Instant(Timestamp),
    Local(NaiveDateTime),
}

/// Parses a cell as a time. `shows` reports whether any cell of the same column has a given format, which
/// decides between day-first and month-first dates.
pub(super) fn parse(cell: &str, shows: impl Fn(ColumnFormat) -> bool) -> Result<ParsedTime, &'static str> {
    // Require a four-digit year, or 25-12-26 would be read as a day in the year 25.
    if cell.get(..4).is_some_and(is_digits)
        && let Ok(time) = cell.parse()
    {
        return Ok(ParsedTime::Instant(time));
    }
    if numbers::is_number(cell) {
        return unix_time(cell).map(ParsedTime::Instant);
    }
    let (date, clock) = split(cell);
    let date = read_date(date, shows)?;
    let clock = clock.to_uppercase();
    let (clock, offset) = clock.split_at(clock.find(['+', '-', 'Z', 'U', 'G']).unwrap_or(clock.len()));
    let clock = TIMES_OF_DAY.iter().find_map(|format| NaiveTime::parse_from_str(clock.trim(), format).ok());
    let local = date.and_time(clock.ok_or(NOT_A_TIME)?);
    match offset {
        "" => Ok(ParsedTime::Local(local)),
        _ => with_offset(local, offset).map(ParsedTime::Instant).ok_or(NOT_A_TIME),
    }
}

/// The order of day and month in `cell`, if only one order gives a valid date.
pub(super) fn format_of(cell: &str) -> Option<ColumnFormat> {
    match both_orders(split(cell).0) {
        [Some(_), None] => Some(ColumnFormat::DayFirst),
        [None, Some(_)] => Some(ColumnFormat::MonthFirst),
        _ => None,
    }
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Parses Unix seconds or milliseconds. A spreadsheet's serial date is refused, because its days may count
/// from 1900 or 1904, and it looks like the relative seconds of a trace.
fn unix_time(cell: &str) -> Result<Timestamp, &'static str> {
    const NOT_UNIX_TIME: &str = "is a number, such as a spreadsheet's count of days, but not Unix seconds; \
        format the column as dates with times";
    let (whole, fraction) = cell.split_once(['.', ',']).unwrap_or((cell, ""));
    let millis = match whole.len() {
        _ if !is_digits(whole) || !is_digits(fraction) => None,
        10 if is_date_and_hour(cell) => {
            return Err("may be Unix seconds or a date and an hour; write times as 2027-01-31T09:00:00Z");
        }
        10 if whole.parse::<u32>().is_ok() => format!("{whole}{fraction:0<3.3}").parse().ok(),
        13 => whole.parse().ok(),
        _ => None,
    };
    millis.map(Timestamp::from_millis).ok_or(NOT_UNIX_TIME)
}

/// Whether a ten-digit number could be a date and an hour, such as 2027013109.
fn is_date_and_hour(cell: &str) -> bool {
    cell.starts_with("20") && NaiveDateTime::parse_from_str(&format!("{cell}00"), "%Y%m%d%H%M").is_ok()
}

/// Splits a cell into its date and its time of day, which is midnight if absent.
fn split(cell: &str) -> (&str, &str) {
    let is_gap = |c: char| c.is_whitespace() || c.eq_ignore_ascii_case(&'t');
    let gap = cell.find(':').and_then(|colon| cell[..colon].rmatch_indices(is_gap).next());
    gap.map_or((cell, "00:00"), |(at, gap)| {
        (cell[..at].trim_end_matches([' ', ',']), &cell[at + gap.len()..])
    })
}

fn read_date(text: &str, shows: impl Fn(ColumnFormat) -> bool) -> Result<NaiveDate, &'static str> {
    if let Some(date) = plausible_date(text, &UNAMBIGUOUS) {
        return Ok(date);
    }
    match both_orders(text) {
        [Some(day_first), Some(month_first)] if day_first != month_first => {
            match (shows(ColumnFormat::DayFirst), shows(ColumnFormat::MonthFirst)) {
                (true, false) => Ok(day_first),
                (false, true) => Ok(month_first),
                // Dates that are written with dots put the day first by convention.
                (false, false) if text.contains('.') => Ok(day_first),
                (false, false) => Err("may have the day or the month first; write dates as 2027-01-31"),
                (true, true) => Err("may have the day or the month first, and its column has both orders; \
                    write dates as 2027-01-31"),
            }
        }
        [Some(date), _] | [_, Some(date)] => Ok(date),
        _ if lacks_century(text) => Err("has a year of two digits; write dates as 2027-01-31"),
        _ => Err(NOT_A_TIME),
    }
}

fn dates(text: &str, formats: &[&str]) -> impl Iterator<Item = NaiveDate> {
    formats.iter().filter_map(move |format| NaiveDate::parse_from_str(text, format).ok())
}

/// The first of `formats` that reads `text` as a date from 1969-12-31 on. The cut-off rejects two-digit
/// years.
fn plausible_date(text: &str, formats: &[&str]) -> Option<NaiveDate> {
    dates(text, formats).find(|date| *date >= NaiveDate::default() - TimeDelta::days(1))
}

/// Parses `text` twice: with the day first, and with the month first.
fn both_orders(text: &str) -> [Option<NaiveDate>; 2] {
    [DAY_FIRST, MONTH_FIRST].map(|formats| plausible_date(text, &formats))
}

fn lacks_century(text: &str) -> bool {
    dates(text, &[&UNAMBIGUOUS[..], &DAY_FIRST, &MONTH_FIRST].concat()).any(|date| date.year() < 100)
}

/// Applies a UTC offset to a local time. The only zone names accepted are UTC and GMT, because names such as
/// CST are ambiguous.
fn with_offset(local: NaiveDateTime, offset: &str) -> Option<Timestamp> {
    let offset = match offset.strip_prefix("UTC").or(offset.strip_prefix("GMT")) {
        Some("") => "Z",
        rest => rest.unwrap_or(offset),
    };
    DateTime::parse_from_str(&format!("{local} {offset}"), "%Y-%m-%d %H:%M:%S%.f %#z").ok().map(Into::into)
}
