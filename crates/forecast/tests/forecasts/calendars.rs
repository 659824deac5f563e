//! Tests that forecasts follow a region's local hours and days off, and that calendar files are read
//! correctly.

use sunward_domain::Duration;
use sunward_domain::demand::{Step, Tz};
use sunward_domain::policy::Weekday;
use sunward_forecast::{Calendar, Kind, Series};

use crate::fixtures::*;

/// The hours after `origin` that are forecast to be busy, after five weeks of office demand that follows
/// `calendar`.
fn busy_hours(calendar: &Calendar, origin: &str) -> Vec<usize> {
    let start = time(origin) - Duration::hours(5 * WEEK as i64);
    let series = Series::new(start, Step::Hour, office(start, 5 * WEEK, calendar), calendar);
    predict(Kind::Auto, &series)
        .iter()
        .zip(0..)
        .filter(|(step, _)| step.p50 > 55.0)
        .map(|(_, hour)| hour)
        .collect()
}

fn working_days(first_hours: &[usize]) -> Vec<usize> {
    first_hours.iter().flat_map(|first| *first..first + 8).collect()
}

#[test]
fn the_morning_comes_an_hour_sooner_when_the_clocks_go_forward() {
    let berlin = Calendar::new(Tz::Europe__Berlin, None);
    assert_eq!(busy_hours(&berlin, "2026-03-22T00:00:00Z"), working_days(&[32, 56]));
    assert_eq!(busy_hours(&berlin, "2026-03-29T00:00:00Z"), working_days(&[31, 55]));
}

#[test]
fn the_morning_comes_an_hour_later_when_the_clocks_go_back() {
    let berlin = Calendar::new(Tz::Europe__Berlin, None);
    assert_eq!(busy_hours(&berlin, "2026-10-18T00:00:00Z"), working_days(&[31, 55]));
    assert_eq!(busy_hours(&berlin, "2026-10-25T00:00:00Z"), working_days(&[32, 56]));
}

#[test]
fn a_half_hour_zone_begins_its_day_at_half_past() {
    let india = Calendar::new(Tz::Asia__Kolkata, None);
    assert_eq!(india.moment(time("2026-06-05T18:00:00Z")).minute, 23 * 60 + 30);
    assert!(india.moment(time("2026-06-05T18:30:00Z")).is_weekend);
    assert_eq!(busy_hours(&india, "2026-06-07T00:30:00Z"), working_days(&[27, 51]));
}

#[test]
fn a_holiday_is_forecast_quiet() {
    let ascension_eve = "2026-05-13T00:00:00Z";
    assert_eq!(busy_hours(&Calendar::new(Tz::UTC, None), ascension_eve), working_days(&[9, 33, 57]));
    assert_eq!(busy_hours(&Calendar::new(Tz::UTC, Some("de")), ascension_eve), working_days(&[9, 57]));
}

#[test]
fn a_weekend_may_be_friday_and_saturday() {
    let friday = "2026-08-07T00:00:00Z";
    assert_eq!(busy_hours(&Calendar::new(Tz::UTC, Some("SA")), friday), working_days(&[57]));
    assert_eq!(busy_hours(&utc().with_weekend(&[Weekday::Friday]), friday), working_days(&[33, 57]));
}

#[test]
fn august_ramadan_and_the_lunar_new_year_are_seasons() {
    for (country, inside, outside) in [
        ("BE", "2026-08-31", "2026-09-01"),
        ("SA", "2026-03-01", "2026-04-01"),
        ("SG", "2027-02-10", "2027-01-10"),
    ] {
        let is_season =
            |day| Calendar::new(Tz::UTC, Some(country)).moment(time(&format!("{day}T12:00Z"))).is_season;
        assert_eq!([inside, outside].map(is_season), [true, false], "{country}");
    }
}

#[test]
fn a_calendar_that_has_ended_or_is_missing_gives_a_warning() {
    for country in ["BE", "CN", "DE", "JP", "SA", "SG", "US"] {
        let calendar = Calendar::new(Tz::UTC, Some(country));
        assert_eq!(calendar.warning(time("2030-12-31T00:00Z")), None);
        assert!(calendar.warning(time("2031-01-01T00:00Z")).unwrap().contains("ends in 2030"));
    }
    assert!(
        Calendar::new(Tz::UTC, Some("PE"))
            .warning(time(MONDAY))
            .unwrap()
            .contains("no built-in holidays for \"PE\"")
    );
    assert_eq!(utc().warning(time(MONDAY)), None);
}

/// The days of June 2026 that `event` marks as holidays in Tokyo's time zone.
fn days_off(event: &str) -> Result<Vec<i64>, String> {
    let other = "BEGIN:VEVENT\nDTSTART:20200101\nEND:VEVENT";
    let text = format!("BEGIN:VCALENDAR\nBEGIN:VEVENT\n{event}\nEND:VEVENT\n{other}\nEND:VCALENDAR\n");
    let (_folder, path) = file("days.ics", &text);
    let mut calendar = Calendar::new(Tz::Asia__Tokyo, None);
    calendar.read(&path).map_err(|error| error.problem.to_string())?;
    Ok((1..=30)
        .filter(|day| calendar.moment(time(MONDAY) + Duration::hours(24 * (day - 1))).is_holiday)
        .collect())
}

#[test]
fn events_read_as_calendar_programs_export_them() {
    let cases: [(&str, &[i64]); 15] = [
        ("DTSTART:20260605T000000\nDURATION:PT86400S\nRRULE:FREQ=WEEKLY;UNTIL=20260611T150000Z", &[5, 12]),
        (
            "UID:a\nDTSTART:20200605\nRRULE:FREQ=YEARLY\nEND:VEVENT\nBEGIN:VEVENT\nUID:a\nRECURRENCE-ID:20260605\nDTSTART:20260608",
            &[8],
        ),
        ("DTSTART:20260602\nDESCRIPTION:Observance\\nTo hide these, see the settings", &[]),
        ("DTSTART;VALUE=DATE:20260602\nDTEND;VALUE=DATE:20260604", &[2, 3]),
        ("dtstart;value=date:2026\n 0602\nduration:P1W", &[2, 3, 4, 5, 6, 7, 8]),
        ("DTSTART;TZID=\"(UTC+09:00) Tokyo\":20260602T000000\nDTEND:20260602T235900", &[2]),
        ("DTSTART:20260601T150000Z\nDTEND:20260602T150000Z", &[2]),
        ("DTSTART:20200615\nRRULE:FREQ=YEARLY;BYMONTH=6;BYDAY=3MO", &[15]),
        (
            "DTSTART:20260605\nRRULE:FREQ=WEEKLY;UNTIL=20260619\nEXDATE:20260612\nRDATE:20260629,20260630",
            &[5, 19, 29, 30],
        ),
        ("DTSTART:20260602\nBEGIN:VALARM\nDURATION:P3D\nEND:VALARM", &[2]),
        ("DTSTART:20260602T100000\nDTEND:20260602T110000", &[]),
        ("DTSTART:20260602\nSTATUS:CANCELLED", &[]),
        ("DTSTART:20260602\nDURATION:P20D", &[]),
        ("DTSTART:20260602\r\nCATEGORIES:Office, Season", &[]),
        ("DTSTART:20260605\r\r\nRRULE:FREQ=WEEKLY\r\r\n\t;COUNT=2", &[5, 12]),
    ];
    for (event, days) in cases {
        assert_eq!(days_off(event), Ok(days.into()), "{event}");
    }
}

#[test]
fn a_broken_event_is_named_by_its_line() {
    assert_eq!(
        days_off("SUMMARY:x\nDTSTART:June").unwrap_err(),
        "line 4: `DTSTART`: \"JUNE\" is not a date such as 20270131"
    );
    assert!(days_off("DTSTART:20260602\nRRULE:FREQ=OFTEN").unwrap_err().starts_with("line 4: `RRULE`"));
    assert!(days_off("DTSTART:20260602\nDTEND:20260501").unwrap_err().contains("must end after it starts"));
}

#[test]
fn a_typo_in_a_handwritten_event_is_an_error() {
    for (event, complaint) in [
        ("DTSTART:2026-6-12", "line 3: `DTSTART`: \"2026-6-12\" is not a date"),
        ("DTSTART:20260602\nDTEND 20260604", "line 4: `DTEND` needs a colon"),
        ("  DTSTART:20260602", "line 4: ends a \"VEVENT\" that is not the open component"),
    ] {
        let error = days_off(event).unwrap_err();
        assert!(error.starts_with(complaint), "{error}");
    }
}
