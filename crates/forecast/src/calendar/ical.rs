//! Reads the whole-day events of an iCalendar file (RFC 5545) as holidays and seasons.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use rrule::{RRule, Unvalidated};
use sunward_domain::demand::Tz;
use sunward_formats::document::Malformed;

/// The length of the longest event that counts as a holiday. A longer event is a season.
const LONGEST_HOLIDAY_DAYS: i64 = 14;
const LONGEST_EVENT_DAYS: i64 = 366;
/// The last year for which repeating events are expanded.
const LAST_YEAR: i32 = 2099;
const MAX_REPEATS: u16 = 10_000;
const MAX_DAYS: usize = 1_000_000;
/// The properties that determine which days an event covers. A line that starts with one of them must be well
/// formed. `DURATION` is omitted, because that word can also start a line of a description.
const DATED: [&str; 5] = ["DTSTART", "DTEND", "RRULE", "RDATE", "EXDATE"];

/// The dates that a calendar file marks.
#[derive(Default)]
pub(super) struct Days {
    pub holidays: BTreeSet<NaiveDate>,
    pub seasons: BTreeSet<NaiveDate>,
    /// The last year that has a holiday, ignoring holidays that repeat for ever.
    pub last_year: Option<i32>,
}

#[derive(Clone)]
struct Property {
    line: u64,
    name: String,
    value: String,
}

impl Property {
    fn error(&self, problem: impl std::fmt::Display) -> Malformed {
        Malformed::new(Some(self.line), format!("`{}`: {problem}", self.name))
    }

    /// Parses a date or a time. A UTC time is converted to `zone`, and any other time is taken as already
    /// local.
    fn time(&self, text: &str, zone: Tz) -> Result<NaiveDateTime, Malformed> {
        let plain = text.trim().replace(['-', ':'], "");
        let time = |text| NaiveDateTime::parse_from_str(text, "%Y%m%dT%H%M%S").ok();
        let read = match plain.strip_suffix('Z') {
            Some(utc) => time(utc).map(|utc| utc.and_utc().with_timezone(&zone).naive_local()),
            None => time(&plain).or(NaiveDate::parse_from_str(&plain, "%Y%m%d").ok().map(Into::into)),
        };
        // The month and day must be zero-padded. Without this check, 2027-1-12 would be read as 2 November.
        let is_padded = plain.split('T').next().is_some_and(|date| date.len() == 8);
        let read = read.filter(|time| is_padded && (1..=9999).contains(&time.year()));
        read.ok_or_else(|| self.error(format!("{text:?} is not a date such as 20270131")))
    }

    fn times(&self, zone: Tz) -> Result<Vec<NaiveDateTime>, Malformed> {
        self.value.split(',').map(|text| self.time(text, zone)).collect()
    }

    fn length(&self) -> Result<TimeDelta, Malformed> {
        let mut total = TimeDelta::zero();
        for part in
            self.value.trim_start_matches(['+', 'P']).replace('T', "").split_inclusive(char::is_alphabetic)
        {
            let units = [('W', 604_800), ('D', 86_400), ('H', 3600), ('M', 60), ('S', 1)];
            let seconds = units.iter().find_map(|(unit, seconds)| {
                Some(i64::from(part.strip_suffix(*unit)?.parse::<u32>().ok()?) * seconds)
            });
            total += TimeDelta::seconds(seconds.ok_or_else(|| self.error("is not a length such as P3D"))?);
        }
        Ok(total)
    }

    fn repeats(&self, start: NaiveDateTime, zone: Tz) -> Result<Vec<NaiveDateTime>, Malformed> {
        // The `rrule` crate slices the text by bytes, and would panic inside a multi-byte character.
        if !self.value.is_ascii() {
            return Err(self.error(
                "contains a character that is not ASCII; write a rule such as FREQ=YEARLY;BYMONTH=1",
            ));
        }
        let rule: RRule<Unvalidated> = self.value.parse().map_err(|error| self.error(error))?;
        // Only local dates matter here, so the rule is expanded as if its times were in UTC.
        let as_utc = |time: NaiveDateTime| time.and_utc().with_timezone(&rrule::Tz::UTC);
        let last = NaiveDate::from_ymd_opt(LAST_YEAR, 12, 31).expect("a date").into();
        let until = self.value.split(';').find_map(|part| part.strip_prefix("UNTIL="));
        let until = until.map_or(Ok(last), |text| self.time(text, zone))?.min(last).max(start);
        let set = rule.until(as_utc(until)).build(as_utc(start)).map_err(|error| self.error(error))?;
        Ok(set.all(MAX_REPEATS).dates.iter().map(|time| time.naive_utc()).collect())
    }
}

pub(super) fn parse(text: &str, zone: Tz) -> Result<Days, Malformed> {
    let mut days = Days::default();
    let mut budget = MAX_DAYS;
    let mut events = events(text)?;
    exclude_overridden(&mut events);
    for (line, properties) in events {
        let Some(event) = Event::read(line, &properties, zone)? else { continue };
        let too_many =
            || Malformed::new(Some(line), format!("the events cover over {MAX_DAYS} days; keep fewer"));
        budget = budget.checked_sub(event.starts.len() * event.days).ok_or_else(too_many)?;
        if !event.is_season {
            let last_year = event.starts.last().map(Datelike::year).filter(|year| *year < LAST_YEAR);
            days.last_year = days.last_year.max(last_year);
        }
        let kind = if event.is_season { &mut days.seasons } else { &mut days.holidays };
        kind.extend(event.starts.iter().flat_map(|start| start.iter_days().take(event.days)));
    }
    if days.holidays.is_empty() && days.seasons.is_empty() {
        return Err(Malformed::new(
            None,
            "has no whole-day event; give an iCalendar (.ics) file of holidays",
        ));
    }
    Ok(days)
}

/// Adds an `EXDATE` to a repeating event for each occurrence that another event overrides. The overriding
/// event has the same `UID`, and names the occurrence in its `RECURRENCE-ID`.
fn exclude_overridden(events: &mut [(u64, Vec<Property>)]) {
    let find = |properties: &[Property], name: &str| properties.iter().find(|it| it.name == name).cloned();
    let mut overridden = BTreeMap::<String, Vec<Property>>::new();
    for (_, properties) in events.iter() {
        if let Some((uid, date)) = find(properties, "UID").zip(find(properties, "RECURRENCE-ID")) {
            overridden.entry(uid.value).or_default().push(Property { name: "EXDATE".into(), ..date });
        }
    }
    for (_, properties) in
        events.iter_mut().filter(|(_, properties)| find(properties, "RECURRENCE-ID").is_none())
    {
        properties.extend(
            find(properties, "UID").and_then(|uid| overridden.remove(&uid.value)).unwrap_or_default(),
        );
    }
}

struct Event {
    starts: Vec<NaiveDate>,
    days: usize,
    is_season: bool,
}

impl Event {
    /// Reads one event. Returns `None` if it marks no days: a meeting, a cancelled event, or an observance
    /// that is not a day off.
    fn read(line: u64, properties: &[Property], zone: Tz) -> Result<Option<Self>, Malformed> {
        let all = |name: &'static str| properties.iter().filter(move |property| property.name == name);
        let has_word = |name, word| {
            all(name).any(|property| property.value.split([',', '\\']).any(|it| it.trim() == word))
        };
        let first =
            all("DTSTART").next().ok_or_else(|| Malformed::new(Some(line), "the event needs a DTSTART"))?;
        let start = first.times(zone)?[0];
        let length = match (all("DTEND").next(), all("DURATION").next()) {
            (Some(end), _) => end.times(zone)?[0] - start,
            (None, Some(length)) => length.length()?,
            (None, None) => TimeDelta::zero(),
        };
        if !(0..=LONGEST_EVENT_DAYS).contains(&length.num_days()) {
            return Err(first.error("the event must end after it starts, and within a year"));
        }
        // Some calendar programs end a one-day event on the day that it starts, or one minute before
        // midnight.
        let is_one_day = length.is_zero() && start.time() == NaiveTime::MIN;
        let days = if is_one_day { 1 } else { (length + TimeDelta::hours(1)).num_days() };
        if days == 0 || has_word("STATUS", "CANCELLED") || has_word("DESCRIPTION", "OBSERVANCE") {
            return Ok(None);
        }
        let mut starts = vec![start];
        for property in properties {
            match property.name.as_str() {
                "RRULE" => starts.extend(property.repeats(start, zone)?),
                "RDATE" => starts.extend(property.times(zone)?),
                _ => {}
            }
        }
        // An event starts on the first day whose noon it covers.
        let day = |start: NaiveDateTime| (start + TimeDelta::hours(12)).date();
        let mut starts: BTreeSet<_> = starts.into_iter().map(day).collect();
        for property in all("EXDATE") {
            property.times(zone)?.into_iter().for_each(|time| _ = starts.remove(&day(time)));
        }
        let is_season = days > LONGEST_HOLIDAY_DAYS || has_word("CATEGORIES", "SEASON");
        Ok(Some(Self { starts: starts.into_iter().collect(), days: days as usize, is_season }))
    }
}

/// Splits a calendar into events. Returns each event's first line number and its properties in upper case,
/// without those of nested components such as alarms.
fn events(text: &str) -> Result<Vec<(u64, Vec<Property>)>, Malformed> {
    let mut events: Vec<(u64, Vec<Property>)> = Vec::new();
    let mut open = Vec::new();
    for (line, text) in unfolded(text) {
        let wrong = |problem: String| Malformed::new(Some(line), problem);
        let Some((name, value)) = split_property(&text) else {
            // Some programs do not fold the line breaks in a description, so a line without a colon is
            // ignored unless it starts like a date property.
            match text.split(|c: char| !c.is_ascii_alphabetic()).next().filter(|name| DATED.contains(name)) {
                Some(name) => return Err(wrong(format!("`{name}` needs a colon before its value"))),
                None => continue,
            }
        };
        match name.as_str() {
            "BEGIN" => {
                events.extend((value == "VEVENT").then(|| (line, Vec::new())));
                open.push(value);
            }
            "END" if open.last() == Some(&value) => _ = open.pop(),
            "END" => {
                let hint =
                    "each END must match the last BEGIN, and an indented line continues the previous line";
                return Err(wrong(format!("ends a {value:?} that is not the open component; {hint}")));
            }
            _ if open.last().is_some_and(|part| part == "VEVENT") => {
                events.last_mut().expect("an event is open").1.push(Property { line, name, value });
            }
            _ => {}
        }
    }
    match open.last() {
        Some(part) => Err(Malformed::new(None, format!("ends inside a {part:?}; export the calendar again"))),
        None => Ok(events),
    }
}

/// The logical lines of `text` in upper case, with their line numbers. A line that starts with a space or a
/// tab continues the previous line.
fn unfolded(text: &str) -> Vec<(u64, String)> {
    let mut lines: Vec<(u64, String)> = Vec::new();
    for (line, number) in text.to_ascii_uppercase().lines().zip(1..).filter(|(line, _)| !line.is_empty()) {
        match (line.strip_prefix([' ', '\t']), lines.last_mut()) {
            (Some(rest), Some((_, folded))) => folded.push_str(rest),
            _ => lines.push((number, line.into())),
        }
    }
    lines
}

/// Splits a line such as `NAME;PARAMETER="a:b":VALUE` into its name and value.
fn split_property(line: &str) -> Option<(String, String)> {
    let mut is_quoted = false;
    let (head, value) = line.split_once(|c| {
        is_quoted ^= c == '"';
        c == ':' && !is_quoted
    })?;
    Some((head.split(';').next()?.trim().into(), value.trim().into()))
}
