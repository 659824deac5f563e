//! The two supervisors of a job in a container: one outside, which runs the engine, and one inside.
//!
//! The outer one writes to the inner one's standard input. It sends the [`Launch`] as a line of JSON, which keeps
//! the job's secrets out of the engine's records. It then sends one byte to stop the job, or closes the pipe to
//! kill it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use sunward_protocol::agent::Exit;

use super::event_loop::{DesiredState, EventLoop, Requests};
use super::oom::OomWatch;
use super::{elapsed_since, process};
use crate::container::SUNWARD_MOUNT;
use crate::tree::KILLED;
use crate::{AttemptFolder, Cgroup, Confinement, Container, Launch};

/// How long the inner supervisor has to report the job's exit, after the grace period or a kill.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the container, forwards stop and kill requests to it, and returns the exit that the inner supervisor
/// reports.
pub(super) fn supervise_outside(
    container: &Container,
    launch: &Launch,
    folder: &AttemptFolder,
    log: &mut dyn Write,
) -> io::Result<Exit> {
    let (output, input) = io::pipe()?;
    let mut engine =
        container.run_command().stdin(Stdio::piped()).stdout(input.try_clone()?).stderr(input).spawn()?;
    let requests = Requests::Folder { folder, needs_permit: launch.is_exclusive };
    let mut events = EventLoop::open(requests, output, log)?;
    let mut pipe = engine.stdin.take();
    let line = serde_json::to_string(launch)? + "\n";
    if let Some(pipe) = &mut pipe {
        _ = pipe.write_all(line.as_bytes());
    }
    let started = Instant::now();
    let mut forwarded = DesiredState::Run;
    let mut deadline = None;
    while engine.try_wait()?.is_none() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        match events.desired_state() {
            DesiredState::Stop if forwarded < DesiredState::Stop => {
                if let Some(pipe) = &mut pipe {
                    _ = pipe.write_all(b".");
                }
                forwarded = DesiredState::Stop;
                deadline = Some(Instant::now() + launch.grace.to_std() + EXIT_TIMEOUT);
            }
            DesiredState::Kill if forwarded < DesiredState::Kill => {
                pipe = None;
                forwarded = DesiredState::Kill;
                deadline = Some(Instant::now() + EXIT_TIMEOUT);
            }
            _ => {}
        }
        events.wait(deadline)?;
    }
    events.drain_output();
    let code = engine.try_wait()?.and_then(|status| status.code());
    let mut result = Vec::new();
    File::open(folder.inner_exit())?.take(1024).read_to_end(&mut result)?;
    // The job can write that file too, so it is trusted only if the inner supervisor exited with 0.
    if let (Some(0), Ok(exit @ (Exit::Finished { .. } | Exit::Stopped { .. }))) =
        (code, serde_json::from_slice(&result))
    {
        return Ok(exit);
    }
    _ = engine.kill();
    let was_engine_down = container.remove_until_gone();
    Ok(match (forwarded, code) {
        // The engine could not start the container, and has written the reason to the log.
        (DesiredState::Run, Some(code)) if code != KILLED && !was_engine_down => Exit::with_code(code.max(1)),
        (DesiredState::Run, _) => Exit::Vanished,
        _ => Exit::Stopped { code: KILLED, saved: false, elapsed: elapsed_since(started) },
    })
}

/// Runs as the container's first process, and returns that process's exit code.
pub(crate) fn supervise_inside() -> io::Result<u8> {
    let mut pipe = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut line = Vec::new();
    let mut byte = [0];
    // The line is read without a buffer, because a stop request may follow it immediately.
    while pipe.read(&mut byte)? == 1 && byte != *b"\n" {
        line.extend(byte);
    }
    let launch: Launch = serde_json::from_slice(&line)?;
    let launch =
        Launch { program: launch.program.within_image(), confinement: Confinement::default(), ..launch };
    // A non-empty exit file shows the agent that the container is ready for exec sessions.
    fs::write(Path::new(SUNWARD_MOUNT).join("exit"), " ")?;
    let mut log = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let oom = OomWatch::of(Cgroup::own());
    let exit = oom.explain(process::run(&launch, Requests::Pipe(pipe), &mut log)?, &mut log);
    fs::write(Path::new(SUNWARD_MOUNT).join("exit"), serde_json::to_vec(&exit)?).map(|()| 0)
}
