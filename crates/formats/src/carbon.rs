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
    let mut times = LocalTimes::new(Tz::UTC);
    let mut seen = BTreeMap::new();
    read_table_of(path, &[&TIMES, &GRAMS], |row| {
        let time = times.read(row, row.first_of(&TIMES))?;
        let Some(grams) = row.number(row.first_of(&GRAMS), MAX_GRAMS)? else { return Ok(()) };
        if seen.insert(time, grams).is_some_and(|earlier| earlier != grams) {
            let problem = "is given twice, with different intensities; keep the rows of only one grid zone";
            return Err(row.error(row.first_of(&TIMES), problem));
        }
        Ok(())
    })?;
    if seen.is_empty() {
        return Err(Malformed::new(None, "has no row with a carbon intensity").in_file(path));
    }
    Ok(seen.into_iter().collect())
}
