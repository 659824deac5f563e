//! A region's calendar, which maps an instant to the local time of day and to the kind of day.

mod ical;

use std::collections::BTreeSet;
use std::path::Path;

use chrono::{Datelike, NaiveDate, Timelike};
use sunward_domain::demand::Tz;
use sunward_domain::policy::Weekday;
use sunward_domain::{Timestamp, topology};
use sunward_formats::document::{self, FileError};

use self::ical::Days;

/// The built-in holiday calendars, by country code.
const BUILT_IN: [(&str, &str); 7] = [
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

/// A region's time zone, weekend, holidays and seasons.
#[derive(Debug, Clone)]
pub struct Calendar {
    timezone: Tz,
    weekend: Vec<Weekday>,
    holidays: BTreeSet<NaiveDate>,
    seasons: BTreeSet<NaiveDate>,
    /// The last year for which holidays are known.
    last_year: Option<i32>,
    /// The configured country, if it has no built-in calendar and no calendar file has been added.
    unknown_country: Option<String>,
}

/// An instant in local terms, as a model sees it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Moment {
    /// The minutes since local midnight, by the wall clock.
    pub minute: u16,
    /// The day of the week, with Monday as 0.
    pub weekday: u8,
    /// The day of the week that this day resembles: `weekday`, or the last day of the weekend on a holiday.
    pub effective_weekday: u8,
    pub is_weekend: bool,
    pub is_holiday: bool,
    /// Whether the day is in a *season*, a stretch of unusually quiet working days such as August or Ramadan.
    pub is_season: bool,
}

impl Moment {
    pub fn hour(self) -> usize {
        usize::from(self.minute / 60)
    }

    /// The hour from 0 to 23 on a working day, and from 24 to 47 on a day off.
    pub(crate) fn hour_and_kind_of_day(self) -> usize {
        self.hour() + 24 * usize::from(self.is_day_off())
    }

    /// The hours since Monday began, with a holiday counted as the last day of the weekend.
    pub(crate) fn hour_of_week(self) -> usize {
        self.hour() + 24 * usize::from(self.effective_weekday)
    }

    pub fn is_day_off(self) -> bool {
        self.is_weekend || self.is_holiday
    }
}

impl Calendar {
    /// Creates a calendar with the weekend of `country`, and with its holidays if they are built in.
    pub fn new(timezone: Tz, country: Option<&str>) -> Self {
        let country = country.map(|code| code.trim().to_ascii_uppercase());
        let weekend = match &country {
            Some(code) if FRIDAY_AND_SATURDAY_OFF.contains(&code.as_str()) => {
                [Weekday::Friday, Weekday::Saturday]
            }
            _ => [Weekday::Saturday, Weekday::Sunday],
        };
        let built_in = BUILT_IN.iter().find(|(code, _)| Some(*code) == country.as_deref());
        let mut calendar = Self {
            timezone,
            weekend: weekend.into(),
            holidays: BTreeSet::new(),
            seasons: BTreeSet::new(),
            last_year: None,
            unknown_country: country,
        };
        if let Some((_, text)) = built_in {
            calendar.add(ical::parse(text, timezone).expect("built-in calendars are valid"));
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
        self.unknown_country = None;
    }

    pub fn timezone(&self) -> Tz {
        self.timezone
    }

    pub fn moment(&self, time: Timestamp) -> Moment {
        let local = time.utc().with_timezone(&self.timezone).naive_local();
        let weekday = local.weekday().num_days_from_monday() as u8;
        let is_weekend = self.weekend.iter().any(|day| *day as u8 == weekday);
        let is_holiday = self.holidays.contains(&local.date());
        let effective_weekday = match self.weekend.last() {
            Some(day) if is_holiday && !is_weekend => *day as u8,
            _ => weekday,
        };
        Moment {
            minute: (local.hour() * 60 + local.minute()) as u16,
            weekday,
            effective_weekday,
            is_weekend,
            is_holiday,
            is_season: self.seasons.contains(&local.date()),
        }
    }

    /// A warning for the user if the country has no known holidays, or if they are not known for the year of
    /// `time`.
    pub fn warning(&self, time: Timestamp) -> Option<String> {
        const HINT: &str = "give an iCalendar file with --calendar";
        if let Some(country) = &self.unknown_country {
            let built_in = BUILT_IN.map(|(code, _)| code).join(", ");
            return Some(format!(
                "there are no built-in holidays for {country:?}, only for {built_in}; {HINT}"
            ));
        }
        let year = self.last_year.filter(|last| *last < time.utc().with_timezone(&self.timezone).year())?;
        Some(format!("the calendar ends in {year}, so later holidays count as working days; {HINT}"))
    }
}
