//! The node agent's side of `sunward exec`. It numbers a session's inputs and outputs, so that a client can
//! safely repeat a request.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::process::{Command, Stdio};
use std::rc::{Rc, Weak};
use std::time::Duration;

use sunward_protocol::api::{ApiError, Base64, ErrorCode, ExecInput, ExecOutput, ExecReply};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, timeout};

/// The most sessions that one rank may have open.
const MAX_SESSIONS: usize = 16;
/// How long a session stays open without a read from its client.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a read waits for the first output.
const OUTPUT_POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest encoded output. With [`OUTPUTS_PER_REPLY`], it keeps a reply under the NATS payload limit.
const MAX_LINE_BYTES: usize = 64 << 10;
const OUTPUTS_PER_REPLY: usize = 8;

/// The open sessions of one rank, by name.
#[derive(Default)]
pub(super) struct ExecSessions(Rc<Sessions>);

type Sessions = RefCell<HashMap<String, Rc<Session>>>;

/// One running command. Dropping the session closes the command's pipes, which ends the command.
pub(super) struct Session {
    /// The pipe to the session's server, and the number of the next input.
    input: Mutex<(ChildStdin, u64)>,
    output: Mutex<Output>,
    read_at: Cell<Instant>,
    closed: Notify,
}

struct Output {
    pipe: BufReader<ChildStdout>,
    /// The part of the next line that has been read so far.
    line: Vec<u8>,
    /// The outputs that were sent to the client, and that it has not yet acknowledged.
    unconfirmed: Vec<ExecOutput>,
    /// The number of the first output in `unconfirmed`.
    first: u64,
}

impl ExecSessions {
    pub async fn open(
        &self,
        name: String,
        prepare: impl FnOnce() -> io::Result<(Command, String)>,
    ) -> Result<(), ApiError> {
        if self.0.borrow().contains_key(&name) {
            return Ok(());
        }
        if self.0.borrow().len() >= MAX_SESSIONS {
            return Err(ErrorCode::Conflict
                .because(format!("the job has {MAX_SESSIONS} commands open; end one first")));
        }
        let not_running = |_| ErrorCode::Unavailable.because("the job is still starting, or has just ended");
        let (mut command, first_line) = prepare().map_err(not_running)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = tokio::process::Command::from(command)
            .spawn()
            .map_err(|error| ErrorCode::Conflict.because(error))?;
        let (input, pipe) = child.stdin.take().zip(child.stdout.take()).expect("stdin and stdout are piped");
        let output =
            Output { pipe: BufReader::new(pipe), line: Vec::new(), unconfirmed: Vec::new(), first: 0 };
        let session = Rc::new(Session {
            input: (input, 0).into(),
            output: output.into(),
            read_at: Instant::now().into(),
            closed: Notify::new(),
        });
        self.0.borrow_mut().insert(name.clone(), session.clone());
        actix::spawn(close_when_idle(Rc::downgrade(&self.0), name));
        session.send(&mut session.input.lock().await.0, &first_line).await;
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<Rc<Session>, ApiError> {
        self.0.borrow().get(name).cloned().ok_or_else(|| {
            ErrorCode::Conflict
                .because("the command was ended, because the job or its node's agent was restarted")
        })
    }

    pub fn close(&self, name: &str) {
        if let Some(session) = self.0.borrow_mut().remove(name) {
            session.closed.notify_one();
        }
    }
}

async fn close_when_idle(sessions: Weak<Sessions>, name: String) {
    while let Some(read_at) =
        sessions.upgrade().and_then(|sessions| Some(sessions.borrow().get(&name)?.read_at.get()))
    {
        if read_at.elapsed() >= IDLE_TIMEOUT {
            if let Some(sessions) = sessions.upgrade() {
                ExecSessions(sessions).close(&name);
            }
            return;
        }
        tokio::time::sleep_until(read_at + IDLE_TIMEOUT).await;
    }
}

impl Session {
    /// Writes a line to the session's server. An error is ignored: it means that the command has ended, which
    /// the client learns from the exit code.
    async fn send(&self, pipe: &mut ChildStdin, line: &str) {
        tokio::select! {
            _ = pipe.write_all(line.as_bytes()) => {}
            () = self.closed.notified() => {}
        }
    }

    /// Delivers input number `number`, unless it was delivered before.
    pub async fn write(&self, number: u64, input: &ExecInput) -> Result<(), ApiError> {
        let busy = |_| ErrorCode::Unavailable.because("the command has not read its last input yet");
        let (pipe, next) = &mut *self.input.try_lock().map_err(busy)?;
        if number > *next {
            return Err(ErrorCode::InvalidRequest
                .because(format!("`number` is {number}, and input {next} has not arrived")));
        }
        if number == *next {
            *next += 1;
            self.send(pipe, &(serde_json::to_string(input).expect("an input is plain data") + "\n")).await;
        }
        Ok(())
    }

    /// Returns the outputs from number `from` onwards. The call acknowledges all earlier outputs.
    pub async fn read(&self, from: u64) -> Result<ExecReply, ApiError> {
        self.read_at.set(Instant::now());
        let mut output = self.output.lock().await;
        let confirmed =
            from.checked_sub(output.first).filter(|count| *count <= output.unconfirmed.len() as u64);
        let confirmed = confirmed.ok_or_else(|| {
            ErrorCode::InvalidRequest.because("`from` must be the number of outputs read so far")
        })?;
        output.unconfirmed.drain(..confirmed as usize);
        output.first = from;
        while output.unconfirmed.len() < OUTPUTS_PER_REPLY
            && !matches!(output.unconfirmed.last(), Some(ExecOutput::Exit(_)))
        {
            let wait = if output.unconfirmed.is_empty() { OUTPUT_POLL_TIMEOUT } else { Duration::ZERO };
            match timeout(wait, output.next()).await {
                Ok(Some(next)) => output.unconfirmed.push(next),
                Ok(None) => {
                    let message = Base64(sunward_executor::CUT_SHORT.into());
                    output.unconfirmed.extend([ExecOutput::Stderr(message), ExecOutput::Exit(137)]);
                }
                Err(_) => break,
            }
        }
        Ok(ExecReply { outputs: output.unconfirmed.clone() })
    }
}

impl Output {
    /// Reads the next output, or `None` if the pipe is closed or the line is invalid. It is
    /// cancellation-safe.
    ///
    /// The line's length is limited, because a job in a container can write to this pipe too.
    async fn next(&mut self) -> Option<ExecOutput> {
        let max_bytes = (MAX_LINE_BYTES - self.line.len()) as u64;
        (&mut self.pipe).take(max_bytes).read_until(b'\n', &mut self.line).await.ok()?;
        serde_json::from_slice(&std::mem::take(&mut self.line)).ok()
    }
}
