//! What an instant means to a region's people: the hour on their clocks, and whether they are at work.

mod ical;

use std::collections::BTreeSet;
use std::path::Path;

use chrono::{Datelike, NaiveDate, Timelike};
use sunward_domain::demand::Tz;
use sunward_domain::policy::Weekday;
use sunward_domain::{Timestamp, topology};
use sunward_formats::document::{self, FileError};

use self::ical::Days;

const SHIPPED: [(&str, &str); 7] = [
    ("BE", include_str!("../../../../policies/calendars/be.ics")),
    ("CN", include_str!("../../../../policies/calendars/cn.ics")),
    ("DE", include_str!("../../../../policies/calendars/de.ics")),
    ("JP", include_str!("../../../../policies/calendars/jp.ics")),
    ("SA", include_str!("../../../../policies/calendars/sa.ics")),
    ("SG", include_str!("../../../../policies/calendars/sg.ics")),
    ("US", include_str!("../../../../policies/calendars/us.ics")),
];
const FRIDAY_AND_SATURDAY_OFF: [&str; 15] =
    ["BD", "BH", "DZ", "EG", "IL", "IQ", "JO", "KW", "LY", "MV", "OM", "QA", "SA", "SD", "YE"];

#[derive(Debug, Clone)]
pub struct Calendar {
    timezone: Tz,
    weekend: Vec<Weekday>,
    holidays: BTreeSet<NaiveDate>,
    seasons: BTreeSet<NaiveDate>,
    /// The last year for which holidays are known.
    last_year: Option<i32>,
    /// A country for which no calendar ships, until a file is added.
    uncovered: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Moment {
    /// Since local midnight, by the wall clock.
    pub minute: u16,
    /// Days since Monday.
    pub weekday: u8,
    /// The weekday, or on a holiday a day of the weekend.
    pub feels_like: u8,
    pub is_weekend: bool,
    pub is_holiday: bool,
    /// In a slow stretch of working days, such as August or Ramadan.
    pub is_season: bool,
}

impl Moment {
    pub fn hour(self) -> usize {
        usize::from(self.minute / 60)
    }

    pub fn is_day_off(self) -> bool {
        self.is_weekend || self.is_holiday
    }
}

impl Calendar {
    /// With the weekend of `country`, and its holidays if they ship.
    pub fn new(timezone: Tz, country: Option<&str>) -> Self {
        let country = country.map(|code| code.trim().to_ascii_uppercase());
        let weekend = match &country {
            Some(code) if FRIDAY_AND_SATURDAY_OFF.contains(&code.as_str()) => {
                [Weekday::Friday, Weekday::Saturday]
            }
            _ => [Weekday::Saturday, Weekday::Sunday],
        };
        let shipped = SHIPPED.iter().find(|(code, _)| Some(*code) == country.as_deref());
        let mut calendar = Self {
            timezone,
            weekend: weekend.into(),
            holidays: BTreeSet::new(),
            seasons: BTreeSet::new(),
            last_year: None,
            uncovered: country,
        };
        if let Some((_, text)) = shipped {
            calendar.add(ical::parse(text, timezone).expect("shipped calendars are valid"));
        }
        calendar
    }

    pub fn of(region: &topology::Region) -> Self {
        let calendar = Self::new(region.timezone, region.country.as_deref());
        match &region.weekend {
            Some(days) => calendar.with_weekend(days),
            None => calendar,
        }
    }

    pub fn with_weekend(self, days: &[Weekday]) -> Self {
        Self { weekend: days.into(), ..self }
    }

    /// Adds the holidays and seasons of an iCalendar file.
    pub fn read(&mut self, path: &Path) -> Result<(), FileError> {
        document::load(path, |text| ical::parse(text, self.timezone)).map(|days| self.add(days))
    }

    fn add(&mut self, Days { holidays, seasons, last_year }: Days) {
        self.holidays.extend(holidays);
        self.seasons.extend(seasons);
        self.last_year = self.last_year.max(last_year);
        self.uncovered = None;
    }

    pub fn timezone(&self) -> Tz {
        self.timezone
    }

    pub fn moment(&self, time: Timestamp) -> Moment {
        let local = time.utc().with_timezone(&self.timezone).naive_local();
        let weekday = local.weekday().num_days_from_monday() as u8;
        let is_weekend = self.weekend.iter().any(|day| *day as u8 == weekday);
        let is_holiday = self.holidays.contains(&local.date());
        let day_of_rest = self.weekend.last().filter(|_| is_holiday && !is_weekend);
        Moment {
            minute: (local.hour() * 60 + local.minute()) as u16,
            weekday,
            feels_like: day_of_rest.map_or(weekday, |day| *day as u8),
            is_weekend,
            is_holiday,
            is_season: self.seasons.contains(&local.date()),
        }
    }

    /// Says so if holidays are wanted but not known as far as `time`.
    pub fn warning(&self, time: Timestamp) -> Option<String> {
        const MEND: &str = "give an iCalendar file with --calendar";
        if let Some(country) = &self.uncovered {
            let shipped = SHIPPED.map(|(code, _)| code).join(", ");
            return Some(format!("no holidays ship for {country:?}, only for {shipped}; {MEND}"));
        }
        let year = self.last_year.filter(|last| *last < time.utc().with_timezone(&self.timezone).year())?;
        Some(format!("the calendar runs out with {year}, so later holidays count as working days; {MEND}"))
    }
}
