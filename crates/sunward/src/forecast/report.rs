//! Formats forecasts and their scores as CSV rows and tables.

use chrono::SecondsFormat;
use sunward_domain::Timestamp;
use sunward_domain::demand::{Quantiles, Step};
use sunward_forecast::{Primitive, Risk, Scores};

use crate::terminal::{headed_table, sparkline};

pub fn csv_time(time: Timestamp) -> String {
    time.utc().to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// Formats one CSV row, with enough decimals (2 to 9) to give p90 five significant digits.
pub fn csv_row(time: Timestamp, Quantiles { p10, p50, p90 }: Quantiles) -> String {
    let decimals = if p90 > 0.0 { (4.0 - p90.log10().floor()).clamp(2.0, 9.0) as usize } else { 2 };
    format!("{},{p10:.decimals$},{p50:.decimals$},{p90:.decimals$}\n", csv_time(time))
}

pub fn scores(scores: &[Scores], step: Step) {
    let (unit, each) = if step == Step::Hour { ("h", 1) } else { ("min", 5) };
    let figure = |value: Option<f32>, decimals: usize, unit| {
        value.map_or("-".into(), |value| format!("{value:.decimals$}{unit}"))
    };
    let rows = scores.iter().map(|band| {
        [
            format!("{}-{} {unit}", band.from_step * each, band.to_step * each),
            format!("{:.1}%", band.smape_pct),
            figure(band.mase, 3, ""),
            figure(band.pinball, 3, ""),
            format!("{:.2}", band.rmse),
            figure(band.r2, 2, ""),
            figure(band.peak_error_pct, 1, "%"),
            format!("{:.0}%", band.coverage * 100.0),
        ]
    });
    headed_table(["AHEAD", "SMAPE", "MASE", "PINBALL", "RMSE", "R²", "AT PEAKS", "IN P10-P90"], rows);
    say!(
        "\nMASE and pinball are relative to the error of repeating yesterday's value. About 80% of values should fall in p10-p90."
    );
}

pub fn risk(curve: &[Risk]) {
    say!("");
    let rows = curve.iter().map(|risk| {
        [
            risk.capacity_gpus.to_string(),
            format!("{:.1}%", risk.chance * 100.0),
            format!("{:.1}", risk.expected_shortfall_gpus),
        ]
    });
    headed_table(["WITH GPUS", "CHANCE OF BEING SHORT", "GPUS SHORT ON AVERAGE"], rows);
}

pub fn primitives(primitives: &[Primitive]) {
    if primitives.is_empty() {
        return;
    }
    let all = || primitives.iter().flat_map(|primitive| primitive.shape.iter().copied());
    let range = all().fold(0.0, f32::min)..all().fold(0.0, f32::max);
    say!("");
    let rows = primitives.iter().map(|Primitive { shape, weight }| {
        [sparkline(shape, range.clone()), format!("{:.0}%", weight * 100.0)]
    });
    headed_table(["PRIMITIVE, FROM MIDNIGHT", "SHARE OF THE LAST WEEK"], rows);
}
