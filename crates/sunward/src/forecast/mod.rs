//! `sunward forecast` and its subcommands.

mod backtest;
mod chart;
mod inputs;
mod live;
mod predict;
mod report;
mod train;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Forecast the continuation of a series, and print it as CSV: time,p10,p50,p90
    Predict(predict::Options),
    /// Score a model by forecasting from past times, using only the data before each
    Backtest(backtest::Options),
    /// Train a model, and save it to a file for --weights
    Train(train::Options),
    /// Show a running region's forecast
    Live(live::Options),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Predict(options) => predict::run(&options),
            Self::Backtest(options) => backtest::run(&options),
            Self::Train(options) => train::run(&options),
            Self::Live(options) => crate::block_on(live::run(options)),
        }
    }
}
