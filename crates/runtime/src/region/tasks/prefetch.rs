//! Runs the operator's command that copies a dataset into this region.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sunward_scheduler::region::{Event, Fetch};

use crate::command;
use crate::driver::{Clock, Mailbox};

pub(crate) struct Prefetcher {
    region: Mailbox<Event>,
    /// The private folder for the commands' output, with one file for each dataset.
    log_folder: PathBuf,
    clock: Clock,
}

impl Prefetcher {
    pub fn new(region: Mailbox<Event>, log_folder: PathBuf, clock: Clock) -> Self {
        Self { region, log_folder, clock }
    }

    /// Starts a dataset's command, and sends [`Event::Fetched`] when the command ends or times out.
    pub fn start(&self, fetch: Fetch) {
        let log = self.log_folder.join(format!("{}.log", fetch.dataset));
        let timeout = (fetch.until - self.clock.now()).to_std();
        let region = self.region.clone();
        actix::spawn(async move {
            let result = run(&fetch, &log, timeout).await;
            if let Err(problem) = &result {
                tracing::warn!(
                    "the dataset {} was not fetched: {problem} ({})",
                    fetch.dataset,
                    log.display()
                );
            }
            region.tell(Event::Fetched { dataset: fetch.dataset, result });
        });
    }
}

/// Runs the command with its output in the file `log`.
/// Users see the returned error, so it states only how the command ended: the output could contain credentials.
async fn run(fetch: &Fetch, log: &Path, timeout: Duration) -> Result<(), String> {
    let mut command = command::of(&fetch.command);
    let output = File::create(log).and_then(|file| Ok((file.try_clone()?, file)));
    let (stdout, stderr) = output.map_err(|error| format!("its command could not be started: {error}"))?;
    command.env("SUNWARD_FROM", &fetch.from).env("SUNWARD_TO", &fetch.to).stdout(stdout).stderr(stderr);
    command::run(command, "", timeout).await.map(drop).map_err(|failure| {
        format!(
            "{}; an operator can find the cause in the region's prefetch/{}.log",
            failure.how, fetch.dataset
        )
    })
}
