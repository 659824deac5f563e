//! `sunward forecast predict`: forecasts the continuation of a series.

use clap::Args;
use serde::Serialize;
use sunward_domain::Timestamp;
use sunward_domain::demand::Quantiles;
use sunward_forecast::{Kind, Primitive, Risk};

use super::chart::Chart;
use super::inputs::{ForecastOptions, with_workload};
use super::report;
use crate::format::Format;
use crate::terminal;

#[derive(Args)]
pub struct Options {
    /// Show a chart, the shortfall risk and any daily patterns (primitives) that the model learned,
    /// instead of CSV
    #[arg(long, conflicts_with = "json")]
    chart: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    forecast_options: ForecastOptions,
}

#[derive(Serialize)]
struct Prediction {
    model: Kind,
    forecast: Vec<Step>,
    risk: Vec<Risk>,
    primitives: Vec<Primitive>,
}

#[derive(Serialize)]
struct Step {
    time: Timestamp,
    #[serde(flatten)]
    gpus: Quantiles,
}

pub fn run(Options { chart: wants_chart, format, forecast_options }: &Options) -> anyhow::Result<()> {
    let horizon = forecast_options.horizon()?;
    forecast_options.check_outputs(&forecast_options.svg)?;
    let series = forecast_options.series_options.read(&forecast_options.series)?;
    let past = series.past();
    let origin = series.values().len();
    let workload = forecast_options.workload(&series)?;
    let model = forecast_options.fit(past)?;
    let kind = model.kind();
    let primitives = model.primitives(past)?;
    let mut forecast = with_workload(model, workload, past)?.forecast(past)?;
    forecast.truncate(horizon);

    let title = format!("GPUs, and the forecast of {kind}");
    let chart = Chart::of_series(title, &series, origin, &forecast, forecast_options.series_options.timezone);
    forecast_options.svg.as_deref().map(|path| chart.write_svg(path)).transpose()?;
    let risk = Risk::curve(&forecast);
    let steps =
        forecast.iter().zip(origin..).map(|(gpus, index)| Step { time: series.time(index), gpus: *gpus });
    if format.json {
        terminal::json(&Prediction { model: kind, forecast: steps.collect(), risk, primitives });
    } else if *wants_chart {
        terminal::write(&chart.for_terminal());
        report::risk(&risk);
        report::primitives(&primitives);
    } else {
        let rows: String = steps.map(|step| report::csv_row(step.time, step.gpus)).collect();
        terminal::write(&format!("time,p10,p50,p90\n{rows}"));
    }
    Ok(())
}
