//! `sunward forecast train`: trains a model and saves its weights.

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use sunward_forecast::{Fitted, Kind};

use super::inputs::{ModelOptions, SeriesOptions};
use crate::output;
use crate::terminal::plain;

#[derive(Args)]
pub struct Options {
    /// A CSV file with the columns time,gpus. Omit it for the model `pretrained`, which is trained
    /// on generated series
    #[arg(value_name = "SERIES.csv")]
    series: Option<PathBuf>,
    /// The file to save the model to
    #[arg(long, value_name = "FILE.safetensors")]
    out: PathBuf,
    #[command(flatten)]
    series_options: SeriesOptions,
    #[command(flatten)]
    model_options: ModelOptions,
}

pub fn run(Options { series, out, series_options, model_options }: &Options) -> anyhow::Result<()> {
    output::check(out, series)?;
    let model = match (model_options.model, series) {
        (Kind::Pretrained, None) => model_options.train(|training| Fitted::pretrain(1.0, training))?,
        (Kind::Pretrained, Some(_)) => {
            anyhow::bail!(
                "the model pretrained learns from generated series alone; to adapt it to this one, use auto"
            )
        }
        (kind, Some(path)) => {
            let series = series_options.read(path)?;
            let trained = model_options.train(|training| Fitted::train(kind, series.past(), training));
            trained.with_context(|| path.display().to_string())?
        }
        (kind, None) => {
            anyhow::bail!("{kind} needs a series to learn from; give a file with the columns time,gpus")
        }
    };
    // Save to a temporary file first. `save` renames over its target, which would replace a link or
    // a device.
    let scratch = tempfile::NamedTempFile::new()?;
    model.save(scratch.path())?;
    output::write(out, std::fs::read(scratch.path())?)?;
    say!("{} is in {}", model.kind(), plain(&out.display().to_string()));
    Ok(())
}
