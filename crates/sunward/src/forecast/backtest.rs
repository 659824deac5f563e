//! `sunward forecast backtest`: scores a model on past data. An origin is a past time from which
//! one forecast is made.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use serde::Serialize;
use sunward_domain::{Duration, Timestamp};
use sunward_forecast::{Backtest, Kind, Scores, Series};

use super::chart::Chart;
use super::inputs::{ForecastOptions, with_workload};
use super::report;
use crate::format::Format;
use crate::output;
use crate::terminal::{self, local_time, with_progress};

const MAX_ORIGINS: usize = 100_000;

#[derive(Args)]
pub struct Options {
    /// The time of the first forecast. The model is trained only on earlier data [default: the
    /// start of the last fifth of the series]
    #[arg(long, value_name = "TIME")]
    test_from: Option<Timestamp>,
    /// The interval between forecasts
    #[arg(long, default_value = "7h")]
    every: Duration,
    /// Write every forecast to this file, with the columns origin,time,p10,p50,p90
    #[arg(long, value_name = "FILE.csv")]
    out: Option<PathBuf>,
    /// Also chart the last forecast against the actual values
    #[arg(long, conflicts_with = "json")]
    chart: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    forecast_options: ForecastOptions,
}

#[derive(Serialize)]
struct Summary {
    model: Kind,
    origins: usize,
    test_from: Timestamp,
    scores: Vec<Scores>,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let forecast_options = &options.forecast_options;
    let horizon = forecast_options.horizon()?;
    let every = forecast_options.steps("--every", options.every)?;
    forecast_options.check_outputs(options.out.iter().chain(&forecast_options.svg))?;
    let series = forecast_options.series_options.read(&forecast_options.series)?;
    let origins = origins(&series, options.test_from, every, horizon)
        .with_context(|| forecast_options.series.display().to_string())?;
    let before = series.past().until(origins[0]);
    let workload = forecast_options.workload(&series)?;
    if forecast_options.weights.is_some() {
        note!(
            "warning: these scores are fair only if --weights was trained only on data from before {}",
            local_time(series.time(origins[0]))
        );
    }
    let model = forecast_options.fit(before)?;
    let kind = model.kind();
    let model = with_workload(model, workload, before)?;
    let backtest = with_progress("Forecasting".into(), |progress| {
        let counted =
            origins.iter().zip(0..).inspect(|(_, done)| progress(*done as f32 / origins.len() as f32));
        Backtest::run(&*model, series.past(), counted.map(|(origin, _)| *origin))
    })?;
    let backtest = backtest.leaving_out(series.filled());

    if let Some(path) = &options.out {
        output::write_with(path, |file| write(file, &series, &backtest, horizon))?;
    }
    let (last, forecast) = backtest.forecasts.last().expect("there is an origin");
    let title = format!("GPUs, and the last forecast of {kind}");
    let chart = Chart::of_series(
        title,
        &series,
        *last,
        &forecast[..horizon],
        forecast_options.series_options.timezone,
    );
    forecast_options.svg.as_deref().map(|path| chart.write_svg(path)).transpose()?;
    let summary = Summary {
        model: kind,
        origins: origins.len(),
        test_from: series.time(origins[0]),
        scores: backtest.scores(horizon),
    };
    options.format.print(&summary, |Summary { origins, test_from, scores, .. }| {
        say!("{kind}, from {origins} origins since {}\n", local_time(*test_from));
        report::scores(scores, series.step());
        if options.chart {
            terminal::write(&format!("\n{}", chart.for_terminal()));
        }
    });
    Ok(())
}

/// Returns the indexes of the origins. Each has at least one value before it, and a full horizon
/// after it.
fn origins(
    series: &Series,
    from: Option<Timestamp>,
    every: usize,
    horizon: usize,
) -> anyhow::Result<Vec<usize>> {
    let steps = series.values().len();
    let reach = series.step().length() * horizon as f64;
    anyhow::ensure!(
        steps > horizon,
        "a backtest needs more than its horizon of {reach}; give a longer series or a shorter --horizon"
    );
    let last = steps - horizon;
    let first = from.map_or(last.min(steps - steps / 5), |time| series.index_from(time));
    let [earliest, latest] = [1, last].map(|origin| report::csv_time(series.time(origin)));
    anyhow::ensure!(
        (1..=last).contains(&first),
        "--test-from must be from {earliest} to {latest}, to have history before it and {reach} after"
    );
    anyhow::ensure!(
        (last - first) / every < MAX_ORIGINS,
        "that makes over {MAX_ORIGINS} origins; raise --every"
    );
    Ok((first..=last).step_by(every).collect())
}

fn write(file: &mut dyn Write, series: &Series, backtest: &Backtest, horizon: usize) -> std::io::Result<()> {
    writeln!(file, "origin,time,p10,p50,p90")?;
    for (origin, forecast) in &backtest.forecasts {
        let from = report::csv_time(series.time(*origin));
        for (gpus, index) in forecast[..horizon].iter().zip(*origin..) {
            write!(file, "{from},{}", report::csv_row(series.time(index), *gpus))?;
        }
    }
    Ok(())
}
