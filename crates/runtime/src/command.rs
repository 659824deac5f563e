//! Runs a command of the operator's, for a limited time. It has the region's environment, for its credentials.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

const MAX_OUTPUT_BYTES: u64 = 16 << 20;

pub(crate) struct Failure {
    pub how: String,
    /// Its standard error, which may show credentials and is for operators alone.
    pub said: String,
}

/// # Panics
/// If `words` is empty, which a topology's are not.
pub(crate) fn of(words: &sunward_domain::Command) -> Command {
    let mut command = Command::new(&words.0[0]);
    command
        .args(&words.0[1..])
        .env_remove(crate::METRICS_VARIABLE)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Returns its standard output.
pub(crate) async fn run(command: Command, input: &str, patience: Duration) -> Result<String, Failure> {
    let failure = |how: String| Failure { how: format!("its command {how}"), said: String::new() };
    let mut child = tokio::process::Command::from(command)
        .spawn()
        .map_err(|error| failure(format!("could not be started: {error}")))?;
    let (group, stdin, stdout, stderr) =
        (child.id(), child.stdin.take(), child.stdout.take(), child.stderr.take());
    let feed = async { stdin?.write_all(input.as_bytes()).await.ok() };
    let whole = async { tokio::join!(feed, read(stdout), read(stderr), child.wait()) };
    let Ok((_, output, said, status)) = tokio::time::timeout(patience, whole).await else {
        group.into_iter().for_each(|id| _ = killpg(Pid::from_raw(id as i32), Signal::SIGKILL));
        return Err(failure("took too long, and was stopped".into()));
    };
    match status.map_err(|error| failure(error.to_string()))? {
        status if status.success() => Ok(output),
        status => Err(Failure { said, ..failure(format!("ended with {status}")) }),
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        _ = (&mut pipe).take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
        _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
