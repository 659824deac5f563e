//! The options that `predict`, `backtest` and `train` share, and the loading of the series and
//! model that they name.

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use sunward_domain::demand::{Step, Tz};
use sunward_domain::policy::Weekday;
use sunward_domain::{Duration, Timestamp};
use sunward_forecast::{
    Calendar, Device, DeviceChoice, Fitted, Kind, Model, Past, Series, Training, Workload,
};

use crate::output;
use crate::terminal::{plain, with_progress};

#[derive(Args)]
#[command(next_help_heading = "The series")]
pub struct SeriesOptions {
    /// The region's time zone, such as Asia/Tokyo. It applies to times that have no UTC offset
    #[arg(long, value_name = "TZ", default_value = "UTC", value_parser = sunward_domain::zone::parse)]
    pub timezone: Tz,
    /// The region's country code, such as JP, which sets its weekend and holidays
    #[arg(long, value_name = "CC")]
    country: Option<String>,
    /// The days of the weekend, such as fri,sat [default: the country's]
    #[arg(long, value_name = "DAYS", value_delimiter = ',')]
    weekend: Option<Vec<Weekday>>,
    /// A calendar of additional holidays and seasons. May be repeated
    #[arg(long, value_name = "FILE.ics")]
    calendar: Vec<PathBuf>,
    /// The interval between values: 1h, or 5m for the models lstm, gru, arima and seasonal-naive
    #[arg(long, default_value = "1h")]
    step: Step,
}

impl SeriesOptions {
    pub fn read(&self, path: &Path) -> anyhow::Result<Series> {
        let mut calendar = Calendar::new(self.timezone, self.country.as_deref());
        if let Some(days) = &self.weekend {
            calendar = calendar.with_weekend(days);
        }
        self.calendar.iter().try_for_each(|file| calendar.read(file))?;
        let (series, repairs) = Series::read(path, self.step, &calendar)?;
        repairs.iter().for_each(|repair| note!("note: {}: {repair}", plain(&path.display().to_string())));
        if let Some(warning) = calendar.warning(series.time(series.values().len() + self.step.horizon() - 1))
        {
            note!("warning: {warning}");
        }
        Ok(series)
    }
}

#[derive(Args)]
#[command(next_help_heading = "The model")]
pub struct ModelOptions {
    /// The model: auto, pretrained, seasonal-naive, arima, seasonal-trend, tcn, informer-lite,
    /// tft-lite, lstm, gru, transgru or prism
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub model: Kind,
    /// The device to compute on: auto, cpu or cuda
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The random seed. The same seed gives the same model
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl ModelOptions {
    pub fn train<E: Into<anyhow::Error>>(
        &self,
        how: impl FnOnce(Training) -> Result<Fitted, E>,
    ) -> anyhow::Result<Fitted> {
        let device = Device::open(self.device)?;
        let label = format!("Training {}", self.model);
        with_progress(label, |progress| how(Training { device: &device, seed: self.seed, progress }))
            .map_err(Into::into)
    }
}

#[derive(Args)]
pub struct ForecastOptions {
    /// A CSV file with the columns time,gpus
    #[arg(value_name = "SERIES.csv")]
    pub series: PathBuf,
    /// How far ahead to forecast [default and maximum: 72h, or 50m with --step 5m]
    #[arg(long)]
    horizon: Option<Duration>,
    /// Write the chart to this SVG file
    #[arg(long, value_name = "FILE.svg")]
    pub svg: Option<PathBuf>,
    #[command(flatten)]
    pub series_options: SeriesOptions,
    #[command(flatten)]
    model_options: ModelOptions,
    /// Load a model that `forecast train` saved, instead of training one
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "seed"])]
    pub weights: Option<PathBuf>,
    /// Adjust the forecast for the kinds of job that have been arriving, as listed in this jobs
    /// file
    #[arg(long, value_name = "JOBS.csv")]
    jobs: Option<PathBuf>,
    /// The time from which `creation_time` counts, if the jobs file gives it in seconds
    #[arg(long, value_name = "TIME", requires = "jobs")]
    jobs_epoch: Option<Timestamp>,
}

impl ForecastOptions {
    /// Returns the forecast horizon, in steps.
    pub fn horizon(&self) -> anyhow::Result<usize> {
        let step = self.series_options.step;
        let steps = self.horizon.map_or(Ok(step.horizon()), |length| self.steps("--horizon", length))?;
        anyhow::ensure!(
            steps <= step.horizon(),
            "--horizon may be at most {}",
            step.length() * step.horizon() as f64
        );
        Ok(steps)
    }

    pub fn steps(&self, flag: &str, length: Duration) -> anyhow::Result<usize> {
        let step = self.series_options.step;
        let steps = length.per(self.series_options.step.length());
        anyhow::ensure!(
            steps >= 1.0 && steps.fract() == 0.0,
            "{flag} is {length}, but must be a whole number of steps of {step}"
        );
        Ok(steps as usize)
    }

    pub fn workload(&self, series: &Series) -> anyhow::Result<Option<Workload>> {
        let read = |path| Workload::read(path, series, self.series_options.timezone, self.jobs_epoch);
        Ok(self.jobs.as_deref().map(read).transpose()?)
    }

    pub fn fit(&self, past: Past) -> anyhow::Result<Fitted> {
        match &self.weights {
            Some(path) => Ok(Fitted::load(path, &Device::open(self.model_options.device)?)?),
            None => self.model_options.train(|training| {
                Fitted::train(self.model_options.model, past, training)
                    .with_context(|| self.series.display().to_string())
            }),
        }
    }

    /// Checks that each output can be written, and would not overwrite an input.
    pub fn check_outputs<'a>(&self, outputs: impl IntoIterator<Item = &'a PathBuf>) -> anyhow::Result<()> {
        let inputs = [&self.series]
            .into_iter()
            .chain(&self.jobs)
            .chain(&self.weights)
            .chain(&self.series_options.calendar);
        outputs.into_iter().try_for_each(|path| output::check(path, inputs.clone()))
    }
}

pub fn with_workload(
    model: Fitted,
    workload: Option<Workload>,
    past: Past,
) -> anyhow::Result<Box<dyn Model>> {
    Ok(match workload {
        Some(workload) => workload.inform(Box::new(model), past)?,
        None => Box::new(model),
    })
}
