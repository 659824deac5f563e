//! `sunward forecast`.

mod backtest;
mod chart;
mod inputs;
mod live;
mod predict;
mod report;
mod svg;
mod train;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Forecast what follows a series, as CSV: time,p10,p50,p90
    Predict(predict::Options),
    /// Forecast from past origins, each knowing only what came before it, and score the results
    Backtest(backtest::Options),
    /// Train a model and keep it in a file, for --weights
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
