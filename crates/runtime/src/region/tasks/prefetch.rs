//! Runs the operator's command that copies a dataset into this region.

use std::path::Path;
use std::time::Duration;

use sunward_scheduler::region::Fetch;

use crate::command;

/// What it prints could show credentials, so that goes to a file in the region's own folder, and users
/// hear only how it ended.
pub(crate) async fn run(fetch: &Fetch, log: &Path, patience: Duration) -> Result<(), String> {
    let mut command = command::of(&fetch.command);
    let output = std::fs::File::create(log).and_then(|file| Ok((file.try_clone()?, file)));
    let (stdout, stderr) = output.map_err(|error| format!("its command could not be started: {error}"))?;
    command.env("SUNWARD_FROM", &fetch.from).env("SUNWARD_TO", &fetch.to).stdout(stdout).stderr(stderr);
    command::run(command, "", patience).await.map(drop).map_err(|failure| {
        format!("{}; an operator finds why in the region's prefetch/{}.log", failure.how, fetch.dataset)
    })
}
