//! Tests of reading series files in the forms in which people export them.

use sunward_domain::demand::{Step, Tz};
use sunward_forecast::{Calendar, Series};

use crate::fixtures::*;

fn read(rows: &str) -> Result<(Series, Vec<String>), String> {
    let (_folder, path) = file("series.csv", &format!("time,gpus\n{}", rows.replace("; ", "\n")));
    Series::read(&path, Step::Hour, &Calendar::new(Tz::Europe__Berlin, None))
        .map_err(|error| error.problem.to_string())
}

#[test]
fn times_read_alike_however_they_are_spelled_or_ordered() {
    let clean = read("2026-06-01T11:00:00Z,1; 2026-06-01T12:00:00Z,2").unwrap();
    assert!(clean.1.is_empty());
    for rows in [
        "2026-06-01 14:00+02:00,2; 2026-06-01 13:00+02:00,1",
        "2026-06-01 13:00,1; 2026/06/01 14:00:00,2",
        "01.06.2026 13:00,1; 01-Jun-2026 2:00 PM,2",
        "1780311600,1; 1780315200000,2",
        "2026-06-01T10:59:58Z,1; 2026-06-01T12:00:03Z,2",
    ] {
        assert_eq!(read(rows).unwrap().0, clean.0, "{rows}");
    }
}

#[test]
fn the_hour_that_the_clocks_show_twice_is_two_hours() {
    let (series, _) =
        read("2026-10-25 01:00,1; 2026-10-25 02:00,2; 2026-10-25 02:00,3; 2026-10-25 03:00,4").unwrap();
    assert_eq!(series.values(), [1.0, 2.0, 3.0, 4.0]);
    let newest_first = read("2026-10-25 03:00,4; 2026-10-25 02:00,3; 2026-10-25 02:00,2; 2026-10-25 01:00,1");
    assert_eq!(newest_first.unwrap().0, series);
}

#[test]
fn a_repeated_hour_is_reported_when_the_order_of_the_rows_cannot_place_it() {
    let is_reported =
        |rows| read(rows).unwrap().1.iter().any(|note| note.contains("2026-10-25 02:00:00 twice"));

    assert!(is_reported("2026-10-25 02:00,3; 2026-10-25 03:00,4; 2026-10-25 01:00,1; 2026-10-25 02:00,2"));
    assert!(!is_reported("2026-10-25 01:00,1; 2026-10-25 02:00,2; 2026-10-25 02:00,3"));
}

#[test]
fn gaps_hold_the_last_value_and_repeats_take_their_mean() {
    let (series, repairs) =
        read("2026-06-01 00:30Z,1; 2026-06-01 01:30Z,2; 2026-06-01 01:30Z,4; 2026-06-01 02:30Z,; 2026-06-01 04:30Z,9").unwrap();

    assert_eq!(series.time(0), time("2026-06-01 00:30Z"));
    assert_eq!(series.values(), [1.0, 3.0, 3.0, 3.0, 9.0]);
    assert_eq!(series.filled(), [2, 3]);
    assert!(repairs[0].contains("more than once"), "{repairs:?}");
    assert!(repairs[1].contains("2 of 5"), "{repairs:?}");
}

#[test]
fn finer_rows_are_averaged_over_each_hour() {
    let (series, _) = read("2026-06-01 00:30Z,1; 2026-06-01 01:00Z,2; 2026-06-01 01:30Z,4").unwrap();
    assert_eq!(series.time(0), time(MONDAY));
    assert_eq!(series.values(), [1.0, 3.0]);
}

#[test]
fn an_invalid_or_ambiguous_file_is_refused_with_its_cause() {
    for (rows, cause) in [
        ("", "has no row with a number"),
        ("06/01/2026 00:00,1", "line 2: `time`: \"06/01/2026 00:00\" may have the day or the month first"),
        ("2026-03-29 02:30,1", "is skipped by that time zone's clocks"),
        ("2026-06-01 00:00Z,-1", "line 2: `gpus`"),
        ("2026-06-01,1; 2026-06-02,1", "has a row every 1d"),
        ("2026-06-01 00:00Z,1; 2026-06-01 01:00Z,1; 2062-06-01 02:00Z,1", "check the dates"),
    ] {
        let error = read(rows).err().unwrap_or_else(|| panic!("{rows} was read"));
        assert!(error.contains(cause), "{error}");
    }
}
