//! Runs the operator's command that copies a dataset into this region.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use sunward_scheduler::region::Fetch;

/// It has the region's environment, for the credentials of the stores. What it prints could show them, so
/// that goes to a file in the region's own folder, and users hear only how it ended.
pub(super) async fn run(fetch: &Fetch, log: &Path, patience: Duration) -> Result<(), String> {
    let (program, arguments) = fetch.command.0.split_first().ok_or("it has no command")?;
    let cannot_start = |error: std::io::Error| format!("its command could not be started: {error}");
    let output = std::fs::File::create(log).map_err(cannot_start)?;
    let mut command = Command::new(program);
    command.args(arguments).env("SUNWARD_FROM", &fetch.from).env("SUNWARD_TO", &fetch.to).process_group(0);
    command.stdin(Stdio::null()).stdout(output.try_clone().map_err(cannot_start)?).stderr(output);
    let mut child = tokio::process::Command::from(command).spawn().map_err(cannot_start)?;
    let Ok(status) = tokio::time::timeout(patience, child.wait()).await else {
        child.id().into_iter().for_each(|id| _ = killpg(Pid::from_raw(id as i32), Signal::SIGKILL));
        _ = child.wait().await;
        return Err("its command took too long, and was stopped".into());
    };
    let status = status.map_err(|error| error.to_string())?;
    status.success().then_some(()).ok_or_else(|| {
        format!(
            "its command ended with {status}; an operator finds why in the region's prefetch-{}.log",
            fetch.dataset
        )
    })
}
