//! Reads a `time,gpus` table, and resamples it to regular steps. Every repair is reported, and no repair uses
//! a later row.

use std::collections::BTreeMap;
use std::path::Path;

use sunward_domain::{Duration, Timestamp};
use sunward_formats::document::{FileError, Malformed};
use sunward_formats::table::{LocalTimes, read_table};

use super::{Series, Step};
use crate::Calendar;

const MAX_GPUS: f64 = 1e9;
const MAX_STEPS: f64 = 1_000_000.0;
/// The largest allowed median gap between rows, in steps. Sparser rows do not show the pattern that is to be
/// forecast.
const WIDEST_SPACING: f64 = 6.0;

pub(super) fn read_series(
    path: &Path,
    step: Step,
    calendar: &Calendar,
) -> Result<(Series, Vec<String>), FileError> {
    let mut times = LocalTimes::new(calendar.timezone());
    let rows = read_table(path, &["time", "gpus"], |row| {
        Ok((times.read(row, "time")?, row.number("gpus", MAX_GPUS)?))
    })?;
    let mut repairs = Vec::new();
    if times.has_local {
        repairs.push(format!("times without an offset are read as {}", calendar.timezone()));
    }
    if let Some(time) = times.ambiguous_time() {
        repairs.push(format!(
            "the clocks show {time} twice and the rows are out of order, so that hour may be misplaced; \
                 write the times with UTC offsets"
        ));
    }
    let last_row = rows.iter().map(|(time, _)| *time).max();
    let rows = merge_repeats(rows.into_iter().filter_map(|(time, gpus)| Some((time, gpus?))), &mut repairs);
    if let Some((last, _)) = rows.last().filter(|(last, _)| Some(*last) < last_row) {
        repairs.push(format!("the rows after {last} have no value, so the series ends there"));
    }
    let series = resample(&rows, step, calendar, &mut repairs);
    Ok((series.map_err(|problem| Malformed::new(None, problem).in_file(path))?, repairs))
}

/// The mean and the count of the values with each key.
fn means<K: Ord>(rows: impl Iterator<Item = (K, f64)>) -> BTreeMap<K, (f64, usize)> {
    let mut means = BTreeMap::<K, (f64, usize)>::new();
    for (key, value) in rows {
        let (mean, count) = means.entry(key).or_default();
        *count += 1;
        *mean += (value - *mean) / *count as f64;
    }
    means
}

fn merge_repeats(
    rows: impl Iterator<Item = (Timestamp, f64)>,
    repairs: &mut Vec<String>,
) -> Vec<(Timestamp, f64)> {
    let merged = means(rows);
    let mut repeated = merged.iter().filter(|(_, (_, count))| *count > 1);
    if let Some((first, _)) = repeated.next() {
        let count = 1 + repeated.count();
        repairs.push(format!(
            "rows whose time occurs more than once are averaged: {count} such times, the first at {first}"
        ));
    }
    merged.into_iter().map(|(time, (mean, _))| (time, mean)).collect()
}

fn resample(
    rows: &[(Timestamp, f64)],
    step: Step,
    calendar: &Calendar,
    repairs: &mut Vec<String>,
) -> Result<Series, String> {
    let (Some((first, _)), Some((last, _))) = (rows.first(), rows.last()) else {
        return Err("has no row with a number under `gpus`".into());
    };
    let length = step.length();
    if (*last - *first).per(length) >= MAX_STEPS {
        return Err(format!(
            "runs from {first} to {last}, which is over {MAX_STEPS} steps; check the dates or shorten the series"
        ));
    }
    let mut gaps: Vec<_> = rows.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
    gaps.sort_unstable();
    let spacing = gaps.get(gaps.len().saturating_sub(1) / 2).copied().unwrap_or(length);
    if spacing.per(length) > WIDEST_SPACING {
        let widest = length * WIDEST_SPACING;
        return Err(format!("has a row every {spacing}; steps of {length} need one at least every {widest}"));
    }
    // Rows that are about a step apart keep their own phase, such as half past the hour, and may be a few
    // seconds off it. Denser rows are averaged over whole steps.
    let is_finer = spacing.per(length) < 0.75;
    let grid = if is_finer { length } else { Duration::minutes(5) };
    let slack = if is_finer { Duration::ZERO } else { length * 0.1 };
    let start = Timestamp::from_millis(
        (*first + slack.min(grid * 0.1)).millis().div_euclid(grid.millis()) * grid.millis(),
    );
    let known = means(rows.iter().map(|(time, gpus)| ((*time + slack - start).per(length) as usize, *gpus)));
    if known.len() < rows.len() {
        repairs.push(format!(
            "rows closer than {length} are averaged: {} rows make {} steps",
            rows.len(),
            known.len()
        ));
    }
    let mut values: Vec<f32> = Vec::new();
    let mut filled = Vec::new();
    for (index, (gpus, _)) in &known {
        if *index > values.len()
            && let Some(held) = values.last().copied()
        {
            filled.extend(values.len()..*index);
            values.resize(*index, held);
        }
        values.push(*gpus as f32);
    }
    if let Some(time) = filled.first().map(|index| start + length * *index as f64) {
        let filled = filled.len();
        let all = values.len();
        if filled as f64 > known.len() as f64 * WIDEST_SPACING {
            return Err(format!(
                "has a value for only {} of its {all} steps, from {first} to {last}; check the dates",
                known.len()
            ));
        }
        repairs.push(format!(
            "steps without a value repeat the one before: {filled} of {all}, the first at {time}"
        ));
    }
    Ok(Series { filled, ..Series::new(start, step, values, calendar) })
}
