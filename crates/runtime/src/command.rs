//! Runs a command that the operator has configured, with a timeout.
//!
//! The command inherits the agent's environment, which holds its credentials.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

const MAX_OUTPUT_BYTES: u64 = 16 << 20;

pub(crate) struct Failure {
    /// How the command failed, in words that are safe to show to users.
    pub how: String,
    /// The command's stderr. It may contain credentials, so only operators may see it.
    pub error_output: String,
    output: String,
    /// The exit code, if the command ran and exited.
    pub code: Option<i32>,
}

impl Failure {
    /// The last line of the command's stderr, or else of its stdout.
    pub fn last_line(&self) -> Option<&str> {
        [&self.error_output, &self.output].into_iter().find_map(|text| text.trim().lines().last())
    }
}

/// Turns a command from the configuration, such as a health check, into a process that [`run`] can start.
///
/// # Panics
/// If `argv` is empty. Validation of the topology rules that out.
pub(crate) fn of(argv: &sunward_domain::Command) -> Command {
    let mut command = Command::new(&argv.0[0]);
    command.args(&argv.0[1..]).env_remove(crate::METRICS_VARIABLE);
    piped(command)
}

/// Gives a command piped streams and its own process group, as [`run`] needs.
pub(crate) fn piped(mut command: Command) -> Command {
    command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs `command` with `input` on its stdin, and returns its stdout. On a timeout, its process group is
/// killed.
pub(crate) async fn run(command: Command, input: &str, timeout: Duration) -> Result<String, Failure> {
    let failure = |how: String| Failure {
        how: format!("its command {how}"),
        error_output: String::new(),
        output: String::new(),
        code: None,
    };
    let mut child = tokio::process::Command::from(command)
        .spawn()
        .map_err(|error| failure(format!("could not be started: {error}")))?;
    let group = child.id();
    let stdin = child.stdin.take();
    let stdout = child.stdout.take();
    let stderr = child.stderr.take();
    let feed = async { stdin?.write_all(input.as_bytes()).await.ok() };
    let finished = async { tokio::join!(feed, read(stdout), read(stderr), child.wait()) };
    let Ok((_, output, error_output, status)) = tokio::time::timeout(timeout, finished).await else {
        if let Some(group) = group {
            _ = killpg(Pid::from_raw(group as i32), Signal::SIGKILL);
        }
        return Err(failure("took too long, and was stopped".into()));
    };
    match status.map_err(|error| failure(error.to_string()))? {
        status if status.success() => Ok(output),
        status => Err(Failure {
            error_output,
            output,
            code: status.code(),
            ..failure(format!("ended with {status}"))
        }),
    }
}

/// Reads a pipe to its end, and keeps the first [`MAX_OUTPUT_BYTES`].
async fn read(pipe: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        _ = (&mut pipe).take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
        _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
