//! `sunward forecast predict`: forecasts the continuation of a series.

use clap::Args;
use serde::Serialize;
use sunward_domain::Timestamp;
use sunward_domain::demand::Quantiles;
use sunward_forecast::{Kind, Primitive, Risk};

use super::chart::Chart;
use super::inputs::{Forecasting, informed};
use super::report;
use crate::jobs::Format;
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
    forecasting: Forecasting,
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

pub fn run(Options { chart: wants_chart, format, forecasting }: &Options) -> anyhow::Result<()> {
    let horizon = forecasting.horizon()?;
    forecasting.check_outputs(&forecasting.svg)?;
    let series = forecasting.reading.read(&forecasting.series)?;
    let past = series.past();
    let origin = series.values().len();
    let workload = forecasting.workload(&series)?;
    let model = forecasting.fit(past)?;
    let kind = model.kind();
    let primitives = model.primitives(past)?;
    let mut forecast = informed(model, workload, past)?.forecast(past)?;
    forecast.truncate(horizon);

    let title = format!("GPUs, and the forecast of {kind}");
    let chart = Chart::of_series(title, &series, origin, &forecast, forecasting.reading.timezone);
    forecasting.svg.as_deref().map(|path| chart.write_svg(path)).transpose()?;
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
