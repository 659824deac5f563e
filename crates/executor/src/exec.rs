//! A command beside a running job, for `sunward exec`: as its user, in its folder or its container.
//!
//! It is not among the job's processes, so it cannot spoil a save. It ends with the job, or with the agent.
//! The agent writes lines of JSON to this process, a [`Visit`] and then inputs, and reads lines of outputs.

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

pub const CUT_SHORT: &str =
    "sunward: the command was cut short, as the job has ended, or is being moved or restarted\n";
const SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
const WATCH_EVERY_MS: u16 = 50;
const BYTES_PER_OUTPUT: usize = 32 << 10;

#[derive(Serialize, Deserialize)]
struct Visit {
    program: Program,
    confinement: Confinement,
    terminal: Option<TerminalSize>,
    /// `None` in a container, which takes its visitors with it.
    attempt: Option<PathBuf>,
}

/// The process that serves a visit, and the first line to give it. The job's secrets are left out.
pub fn exec_command(
    folder: &AttemptFolder,
    sunward: &Path,
    command: Vec<String>,
    terminal: Option<Terminal>,
) -> io::Result<(Command, String)> {
    let Launch { mut program, confinement, container, .. } = Launch::read(folder)?;
    if container.is_some() && folder.inner_exit().metadata()?.len() == 0 {
        return Err(io::Error::other("its container is starting"));
    }
    if confinement.namespace.is_some() && folder.paths().program_pid().metadata()?.len() == 0 {
        return Err(io::Error::other("it is starting"));
    }
    program.command = if command.is_empty() { SHELL.map(str::to_owned).into() } else { command };
    program.env.extend(terminal.as_ref().map(|terminal| ("TERM".into(), terminal.kind.clone())));
    let terminal = terminal.map(|terminal| terminal.size);
    let (server, visit) = match container {
        Some(container) => (
            container.exec_command(),
            Visit { program, confinement: Confinement::default(), terminal, attempt: None },
        ),
        None => {
            let mut server = Command::new(sunward);
            server.args([COMMAND, "visit"]).env_clear();
            (server, Visit { program, confinement, terminal, attempt: Some(folder.path()) })
        }
    };
    Ok((server, serde_json::to_string(&visit)? + "\n"))
}

pub(crate) fn serve() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let Visit { program, confinement, terminal, attempt } = serde_json::from_str(&line)?;
    let attempt = attempt.map(AttemptFolder::at);
    let program = if attempt.is_some() { program } else { program.within_image() };
    let presence = attempt.as_ref().map(announce).transpose()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    // It may be the leader of a session already.
    _ = nix::unistd::setsid();
    let (child, streams) = start(&program, &confinement, terminal)?;
    // The terminal sends these to the command's group, which is ours too.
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
    thread::spawn(move || watch(watched, presence));
    thread::spawn(move || feed(streams.input, terminal.is_some()));
    let outputs = [
        Some((streams.output, ExecOutput::Stdout as fn(_) -> _)),
        streams.errors.map(|file| (file, ExecOutput::Stderr as _)),
    ];
    let pumps: Vec<_> =
        outputs.into_iter().flatten().map(|(file, kind)| thread::spawn(move || pump(file, kind))).collect();
    let status = waitpid(rustix::process::Pid::from_raw(child.as_raw()), WaitOptions::empty())?;
    let code = status.and_then(|(_, status)| {
        status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
    });
    tree::kill_descendants();
    pumps.into_iter().for_each(|pump| _ = pump.join());
    if attempt.is_some_and(|attempt| !PidLock::is_held(&attempt.lock())) {
        say(&ExecOutput::Stderr(Base64(CUT_SHORT.into())))?;
    }
    say(&ExecOutput::Exit(code.unwrap_or(KILLED)))
}

/// Until this is dropped, the attempt does not count as over, and its GPUs go to no other.
fn announce(attempt: &AttemptFolder) -> io::Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(attempt.visitors())?;
    file.lock_shared()?;
    PidLock::is_held(&attempt.lock()).then_some(file).ok_or_else(|| io::Error::other("the job has ended"))
}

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
        let ((stdin, input), (output, stdout), (errors, stderr)) = (io::pipe()?, io::pipe()?, io::pipe()?);
        let child =
            program.start(confinement, [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()], Role::Visitor)?;
        let [input, output, errors] =
            [input.into(), output.into(), errors.into()].map(|end: OwnedFd| File::from(end));
        return Ok((child, Streams { input, output, errors: Some(errors) }));
    };
    let nix::pty::OpenptyResult { master, slave } = nix::pty::openpty(None, None)?;
    [&master, &slave]
        .into_iter()
        .try_for_each(|end| fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map(drop))?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    resize(&master, size);
    let child = program.start(confinement, [slave.as_fd(); 3], Role::Visitor)?;
    Ok((child, Streams { input: master.try_clone()?.into(), output: master.into(), errors: None }))
}

fn resize(terminal: impl AsFd, size: TerminalSize) {
    _ = tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}

fn watch(attempt: Option<AttemptFolder>, presence: Option<File>) {
    let stdin = io::stdin();
    // A hang-up shows even while input that the command has not read is still in the pipe.
    let is_agent_there =
        || poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::empty())], WATCH_EVERY_MS) != Ok(1);
    while is_agent_there() && attempt.as_ref().is_none_or(|attempt| PidLock::is_held(&attempt.lock())) {}
    tree::kill_descendants();
    drop(presence);
}

fn feed(input: File, is_terminal: bool) {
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

fn pump(mut file: File, kind: fn(Base64) -> ExecOutput) {
    let mut buffer = [0; BYTES_PER_OUTPUT];
    while let Ok(read @ 1..) = file.read(&mut buffer) {
        _ = say(&kind(Base64(buffer[..read].into())));
    }
}

fn say(output: &ExecOutput) -> io::Result<()> {
    io::stdout().write_all((serde_json::to_string(output)? + "\n").as_bytes())
}
