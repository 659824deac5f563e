//! The server of a `sunward exec` session. It runs a command beside a job: as the job's user, and in the
//! job's folder or container.
//!
//! The command is outside the job's process tree, so it does not affect the detection of saves. It is killed
//! when the job or the agent ends. The agent writes lines of JSON to the server, first a [`SessionSpec`] and
//! then inputs, and reads outputs as lines of JSON.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, waitpid};
use rustix::termios::{Winsize, tcsetwinsize};
use serde::{Deserialize, Serialize};
use sunward_protocol::api::{Base64, ExecInput, ExecOutput, Terminal, TerminalSize};

use crate::program::Role;
use crate::tree::KILLED;
use crate::{AttemptFolder, COMMAND, Confinement, Launch, PidLock, Program, tree};

/// The message for the user when the command is killed because its job ended.
pub const CUT_SHORT: &str =
    "sunward: the command was cut short, as the job has ended, or is being moved or restarted\n";
/// The default command: `bash` if it exists, and otherwise `sh`.
const SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
const POLL_INTERVAL_MS: u16 = 50;
const BYTES_PER_OUTPUT: usize = 32 << 10;

#[derive(Serialize, Deserialize)]
struct SessionSpec {
    program: Program,
    confinement: Confinement,
    terminal: Option<TerminalSize>,
    /// The attempt's folder. It is `None` in a container, where the session dies with the container.
    attempt: Option<PathBuf>,
}

/// Returns the command that starts a session's server, and the first line to write to it.
///
/// The session does not get the job's secrets.
pub fn exec_command(
    folder: &AttemptFolder,
    sunward: &Path,
    command: Vec<String>,
    terminal: Option<Terminal>,
) -> io::Result<(Command, String)> {
    let Launch { mut program, confinement, container, .. } = Launch::read(folder)?;
    if container.is_some() && folder.inner_exit().metadata()?.len() == 0 {
        return Err(io::Error::other("the job's container is starting"));
    }
    if confinement.namespace.is_some() && folder.paths().program_pid().metadata()?.len() == 0 {
        return Err(io::Error::other("the job is starting"));
    }
    program.command = if command.is_empty() { SHELL.map(str::to_owned).into() } else { command };
    program.env.extend(terminal.as_ref().map(|terminal| ("TERM".into(), terminal.kind.clone())));
    let terminal = terminal.map(|terminal| terminal.size);
    let (server, spec) = match container {
        Some(container) => (
            container.exec_command(),
            SessionSpec { program, confinement: Confinement::default(), terminal, attempt: None },
        ),
        None => {
            let mut server = Command::new(sunward);
            server.args([COMMAND, "visit"]).env_clear();
            (server, SessionSpec { program, confinement, terminal, attempt: Some(folder.path()) })
        }
    };
    Ok((server, serde_json::to_string(&spec)? + "\n"))
}

/// The server's main function.
pub(crate) fn serve() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let SessionSpec { program, confinement, terminal, attempt } = serde_json::from_str(&line)?;
    let attempt = attempt.map(AttemptFolder::at);
    let program = if attempt.is_some() { program } else { program.within_image() };
    let attempt_lock = attempt.as_ref().map(lock_attempt).transpose()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    // This fails harmlessly if the process is already a session leader.
    _ = nix::unistd::setsid();
    let (child, streams) = start(&program, &confinement, terminal)?;
    // The terminal sends these signals to the command's process group, which includes this process.
    SigSet::from_iter([
        Signal::SIGINT,
        Signal::SIGQUIT,
        Signal::SIGTSTP,
        Signal::SIGTTIN,
        Signal::SIGTTOU,
        Signal::SIGHUP,
    ])
    .thread_block()?;
    let watched = attempt.clone();
    thread::spawn(move || kill_when_job_or_agent_ends(watched, attempt_lock));
    thread::spawn(move || forward_input(streams.input, terminal.is_some()));
    let outputs = [
        Some((streams.output, ExecOutput::Stdout as fn(_) -> _)),
        streams.errors.map(|file| (file, ExecOutput::Stderr as _)),
    ];
    let forwarders: Vec<_> = outputs
        .into_iter()
        .flatten()
        .map(|(file, kind)| thread::spawn(move || forward_output(file, kind)))
        .collect();
    let status = waitpid(rustix::process::Pid::from_raw(child.as_raw()), WaitOptions::empty())?;
    let code = status.and_then(|(_, status)| {
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
    });
    tree::kill_descendants();
    forwarders.into_iter().for_each(|forward_output| _ = forward_output.join());
    if attempt.is_some_and(|attempt| !PidLock::is_held(&attempt.lock())) {
        write_output(&ExecOutput::Stderr(Base64(CUT_SHORT.into())))?;
    }
    write_output(&ExecOutput::Exit(code.unwrap_or(KILLED)))
}

/// Takes a shared lock that makes the attempt count as running, so that no other job gets its GPUs meanwhile.
fn lock_attempt(attempt: &AttemptFolder) -> io::Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(attempt.exec_lock())?;
    file.lock_shared()?;
    if !PidLock::is_held(&attempt.lock()) {
        return Err(io::Error::other("the job has ended"));
    }
    Ok(file)
}

/// The server's ends of the command's standard streams. With a terminal there is no separate stderr.
struct Streams {
    input: File,
    output: File,
    errors: Option<File>,
}

fn start(
    program: &Program,
    confinement: &Confinement,
    terminal: Option<TerminalSize>,
) -> io::Result<(Pid, Streams)> {
    let Some(size) = terminal else {
        let (stdin, input) = io::pipe()?;
        let (output, stdout) = io::pipe()?;
        let (errors, stderr) = io::pipe()?;
        let child =
            program.start(confinement, [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()], Role::Exec)?;
        let file = |end: OwnedFd| File::from(end);
        let streams = Streams {
            input: file(input.into()),
            output: file(output.into()),
            errors: Some(file(errors.into())),
        };
        return Ok((child, streams));
    };
    let nix::pty::OpenptyResult { master, slave } = nix::pty::openpty(None, None)?;
    [&master, &slave]
        .into_iter()
        .try_for_each(|end| fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map(drop))?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    resize(&master, size);
    let child = program.start(confinement, [slave.as_fd(); 3], Role::Exec)?;
    Ok((child, Streams { input: master.try_clone()?.into(), output: master.into(), errors: None }))
}

fn resize(terminal: impl AsFd, size: TerminalSize) {
    _ = tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}

fn kill_when_job_or_agent_ends(attempt: Option<AttemptFolder>, attempt_lock: Option<File>) {
    let stdin = io::stdin();
    // poll reports a hang-up even while the pipe still holds input that the command has not read.
    let is_agent_alive =
        || poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::empty())], POLL_INTERVAL_MS) != Ok(1);
    while is_agent_alive() && attempt.as_ref().is_none_or(|attempt| PidLock::is_held(&attempt.lock())) {}
    tree::kill_descendants();
    drop(attempt_lock);
}

fn forward_input(input: File, is_terminal: bool) {
    const END_OF_FILE: &[u8] = b"\x04";
    let mut input = Some(input);
    for line in io::stdin().lines().map_while(Result::ok) {
        match (serde_json::from_str(&line), &mut input) {
            (Ok(ExecInput::Stdin(Base64(bytes))), Some(input)) => _ = input.write_all(&bytes),
            (Ok(ExecInput::Resize(size)), Some(input)) => resize(input, size),
            (Ok(ExecInput::End), Some(input)) if is_terminal => _ = input.write_all(END_OF_FILE),
            (Ok(ExecInput::End), _) => input = None,
            _ => {}
        }
    }
    tree::kill_descendants();
}

fn forward_output(mut file: File, kind: fn(Base64) -> ExecOutput) {
    let mut buffer = [0; BYTES_PER_OUTPUT];
    while let Ok(read @ 1..) = file.read(&mut buffer) {
        _ = write_output(&kind(Base64(buffer[..read].into())));
    }
}

fn write_output(output: &ExecOutput) -> io::Result<()> {
    io::stdout().write_all((serde_json::to_string(output)? + "\n").as_bytes())
}
