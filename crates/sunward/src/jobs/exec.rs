//! `sunward exec`: a command or a shell inside a running job.

use std::convert::Infallible;
use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use clap::Args;
use rustix::termios::{self, OptionalActions, Termios};
use sunward_client::Client;
use sunward_domain::JobId;
use sunward_protocol::api::{Base64, ExecInput, ExecOutput, ExecRequest, ExecStep, Terminal, TerminalSize};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::INTERRUPTED;
use crate::connect::connect;

const BYTES_PER_INPUT: usize = 32 << 10;

#[derive(Args)]
pub struct Options {
    id: JobId,
    /// The rank to run in, for a multi-node job
    #[arg(long, default_value_t = 0)]
    rank: u16,
    /// Do not allocate a pseudo-terminal
    #[arg(long, short = 'T')]
    no_terminal: bool,
    /// The program and its arguments [default: a shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

struct Session {
    client: Client,
    id: JobId,
    rank: u16,
    name: String,
}

pub async fn run(Options { id, rank, no_terminal, command }: Options) -> anyhow::Result<ExitCode> {
    let session = Session { client: connect().await?, id, rank, name: uuid::Uuid::new_v4().to_string() };
    let has_terminal = !no_terminal && io::stdin().is_terminal() && io::stdout().is_terminal();
    let terminal = has_terminal
        .then(|| Terminal { kind: std::env::var("TERM").unwrap_or("xterm".into()), size: size() });
    let stopped = crate::stop::signal()?;
    session.step(ExecStep::Open { command, terminal }).await?;
    let _raw = has_terminal.then(RawMode::enter).transpose()?;
    let code = tokio::select! {
        code = session.receive() => code?,
        failure = session.send(has_terminal) => match failure? {},
        () = stopped => INTERRUPTED,
    };
    // If this request is lost, the node agent times the session out.
    _ = tokio::time::timeout(std::time::Duration::from_secs(1), session.step(ExecStep::Close)).await;
    Ok(code.into())
}

impl Session {
    async fn step(&self, step: ExecStep) -> Result<Vec<ExecOutput>, sunward_client::Error> {
        let request = ExecRequest { id: self.id.clone(), rank: self.rank, session: self.name.clone(), step };
        self.client.exec(&request).await.map(|reply| reply.outputs)
    }

    async fn receive(&self) -> anyhow::Result<u8> {
        let mut from = 0;
        loop {
            for output in self.step(ExecStep::Read { from }).await? {
                from += 1;
                let written = match output {
                    ExecOutput::Stdout(Base64(bytes)) => {
                        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
                    }
                    ExecOutput::Stderr(Base64(bytes)) => io::stderr().write_all(&bytes),
                    ExecOutput::Exit(code) => return Ok(code as u8),
                };
                match written {
                    // Exit with the code of a process that SIGPIPE killed.
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(141),
                    written => written?,
                }
            }
        }
    }

    async fn send(&self, has_terminal: bool) -> anyhow::Result<Infallible> {
        let mut typed = read_stdin();
        let mut resized = signal(SignalKind::window_change())?;
        let mut number = 0;
        loop {
            let input = tokio::select! {
                Some(input) = typed.recv() => input,
                _ = resized.recv(), if has_terminal => ExecInput::Resize(size()),
                else => std::future::pending().await,
            };
            // Retry a timeout, because the command may just be slow to read. In a real outage,
            // `receive` fails and ends the session.
            while let Err(error) = self.step(ExecStep::Write { number, input: input.clone() }).await {
                if !error.is_outage() {
                    return Err(error.into());
                }
            }
            number += 1;
        }
    }
}

/// Reads standard input on a detached thread, because a blocking read cannot be cancelled.
fn read_stdin() -> mpsc::Receiver<ExecInput> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = [0; BYTES_PER_INPUT];
        while let Ok(read @ 1..) = io::stdin().read(&mut buffer) {
            sender.blocking_send(ExecInput::Stdin(Base64(buffer[..read].into()))).ok()?;
        }
        sender.blocking_send(ExecInput::End).ok()
    });
    receiver
}

fn size() -> TerminalSize {
    termios::tcgetwinsize(io::stdout()).map_or(TerminalSize { rows: 24, columns: 80 }, |size| TerminalSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// A guard that keeps the terminal in raw mode, so that every key goes to the remote command.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
