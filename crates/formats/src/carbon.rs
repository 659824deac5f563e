//! Reads a grid's carbon intensity from a CSV file.

use std::collections::BTreeMap;
use std::path::Path;

use chrono_tz::Tz;
use sunward_domain::carbon::Intensity;

use crate::document::{FileError, Malformed};
use crate::table::{LocalTimes, read_table_of};

/// The accepted names of each column, in order of preference: plain names, and those of Electricity Maps' old
/// and new exports.
const TIMES: [&str; 3] = ["time", "datetime_(utc)", "datetime"];
const GRAMS: [&str; 4] = [
    "g_per_kwh",
    "carbon_intensity_gco₂eq/kwh_(lca)",
    "carbon_intensity_gco₂eq/kwh_(life_cycle)",
    "carbon_intensity_gco₂eq/kwh_(direct)",
];
const MAX_GRAMS: f64 = 5000.0;

/// Reads a file with a time column and an intensity column. A time without an offset is in UTC.
pub fn read(path: &Path) -> Result<Intensity, FileError> {
    let (mut times, mut seen) = (LocalTimes::new(Tz::UTC), BTreeMap::new());
    read_table_of(path, &[&TIMES, &GRAMS], |row| {
        let time = times.read(row, row.first_of(&TIMES))?;
        let Some(grams) = row.number(row.first_of(&GRAMS), MAX_GRAMS)? else { return Ok(()) };
        match seen.insert(time, grams).is_some_and(|earlier| earlier != grams) {
            true => Err(row.error(
                row.first_of(&TIMES),
                "is given twice, with different intensities; keep one zone's rows",
            )),
            false => Ok(()),
        }
    })?;
    let intensity: Intensity = seen.into_iter().collect();
    match intensity.is_empty() {
        true => Err(Malformed::new(None, "has no row with an intensity").in_file(path)),
        false => Ok(intensity),
    }
}
