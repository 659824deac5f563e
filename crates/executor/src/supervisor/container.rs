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

use super::event_loop::{Ears, Requests, Wish};
use super::{process, since};
use crate::container::OURS;
use crate::tree::KILLED;
use crate::{AttemptFolder, Confinement, Container, Launch};

/// How long the inner supervisor has to report the job's exit, after the grace period or a kill.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the container, passes requests in, and returns what the supervisor inside made of it.
pub(super) fn supervise_outside(
    container: &Container,
    launch: &Launch,
    folder: &AttemptFolder,
    log: &mut dyn Write,
) -> io::Result<Exit> {
    let (output, input) = io::pipe()?;
    let mut engine =
        container.run_command().stdin(Stdio::piped()).stdout(input.try_clone()?).stderr(input).spawn()?;
    let (mut ears, mut pipe) = (
        Ears::open(Requests::Folder { folder, needs_permit: launch.is_exclusive }, output, log)?,
        engine.stdin.take(),
    );
    let line = serde_json::to_string(launch)? + "\n";
    pipe.iter_mut().for_each(|pipe| _ = pipe.write_all(line.as_bytes()));
    let (started, mut told, mut deadline) = (Instant::now(), Wish::Run, None);
    while engine.try_wait()?.is_none() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        match ears.wish() {
            Wish::Stop if told < Wish::Stop => {
                pipe.iter_mut().for_each(|pipe| _ = pipe.write_all(b"."));
                (told, deadline) = (Wish::Stop, Some(Instant::now() + launch.grace.to_std() + EXIT_TIMEOUT));
            }
            Wish::Kill if told < Wish::Kill => {
                (pipe, told, deadline) = (None, Wish::Kill, Some(Instant::now() + EXIT_TIMEOUT))
            }
            _ => {}
        }
        ears.sleep(deadline)?;
    }
    ears.keep_output();
    let code = engine.try_wait()?.and_then(|status| status.code());
    let mut result = Vec::new();
    File::open(folder.inner_exit())?.take(1024).read_to_end(&mut result)?;
    // The job can write that file too, so it proves nothing unless the container has ended well.
    if let (Some(0), Ok(exit @ (Exit::Finished { .. } | Exit::Stopped { .. }))) =
        (code, serde_json::from_slice(&result))
    {
        return Ok(exit);
    }
    _ = engine.kill();
    let was_away = container.remove_for_certain();
    Ok(match (told, code) {
        // The engine could not start it, and has said why in the log.
        (Wish::Run, Some(code)) if code != KILLED && !was_away => Exit::with_code(code.max(1)),
        (Wish::Run, _) => Exit::Vanished,
        _ => Exit::Stopped { code: KILLED, saved: false, elapsed: since(started) },
    })
}

pub(crate) fn supervise_inside() -> io::Result<u8> {
    let mut pipe = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut line, mut byte) = (Vec::new(), [0]);
    // A byte at a time, as a request may follow at once.
    while pipe.read(&mut byte)? == 1 && byte != *b"\n" {
        line.extend(byte);
    }
    let launch: Launch = serde_json::from_slice(&line)?;
    let launch =
        Launch { program: launch.program.within_image(), confinement: Confinement::default(), ..launch };
    // Blank, to show that it can be visited.
    fs::write(Path::new(OURS).join("exit"), " ")?;
    let mut log = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let exit = process::run(&launch, Requests::Pipe(pipe), &mut log)?;
    fs::write(Path::new(OURS).join("exit"), serde_json::to_vec(&exit)?).map(|()| 0)
}
