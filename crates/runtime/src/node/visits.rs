//! The node's end of `sunward exec`: numbers a command's input and output, so that a request can be repeated.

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

const MAX_SESSIONS: usize = 16;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30);
const WAIT_FOR_OUTPUT: Duration = Duration::from_secs(1);
/// Together they keep a reply under the NATS payload limit.
const MAX_LINE_BYTES: usize = 64 << 10;
const OUTPUTS_PER_REPLY: usize = 8;

#[derive(Default)]
pub(super) struct Visits(Rc<Sessions>);

type Sessions = RefCell<HashMap<String, Rc<Session>>>;

/// Dropping it closes the command's pipes, which ends it.
pub(super) struct Session {
    /// With the number of the next input.
    input: Mutex<(ChildStdin, u64)>,
    output: Mutex<Output>,
    read_at: Cell<Instant>,
    closed: Notify,
}

struct Output {
    pipe: BufReader<ChildStdout>,
    line: Vec<u8>,
    /// What has been sent and may not have arrived, and the number of the first.
    unconfirmed: Vec<ExecOutput>,
    first: u64,
}

impl Visits {
    pub async fn open(
        &self,
        name: String,
        prepare: impl FnOnce() -> io::Result<(Command, String)>,
    ) -> Result<(), ApiError> {
        if self.0.borrow().contains_key(&name) {
            return Ok(());
        }
        if self.0.borrow().len() >= MAX_SESSIONS {
            return Err(
                ErrorCode::Conflict.because(format!("the job has {MAX_SESSIONS} commands open; end one"))
            );
        }
        let idle = |_| ErrorCode::Unavailable.because("the job is still starting, or has just ended");
        let (mut command, first_line) = prepare().map_err(idle)?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = tokio::process::Command::from(command)
            .spawn()
            .map_err(|error| ErrorCode::Conflict.because(error))?;
        let (input, pipe) = child.stdin.take().zip(child.stdout.take()).expect("they are piped");
        let output =
            Output { pipe: BufReader::new(pipe), line: Vec::new(), unconfirmed: Vec::new(), first: 0 };
        let session = Rc::new(Session {
            input: (input, 0).into(),
            output: output.into(),
            read_at: Instant::now().into(),
            closed: Notify::new(),
        });
        self.0.borrow_mut().insert(name.clone(), session.clone());
        actix::spawn(close_when_forgotten(Rc::downgrade(&self.0), name));
        session.send(&mut session.input.lock().await.0, &first_line).await;
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<Rc<Session>, ApiError> {
        self.0.borrow().get(name).cloned().ok_or_else(|| {
            ErrorCode::Conflict.because("the command was ended, as the job or its node's agent was restarted")
        })
    }

    pub fn close(&self, name: &str) {
        self.0.borrow_mut().remove(name).inspect(|session| session.closed.notify_one());
    }
}

async fn close_when_forgotten(sessions: Weak<Sessions>, name: String) {
    while let Some(read_at) =
        sessions.upgrade().and_then(|sessions| Some(sessions.borrow().get(&name)?.read_at.get()))
    {
        if read_at.elapsed() >= FORGOTTEN_AFTER {
            return sessions.upgrade().into_iter().for_each(|sessions| Visits(sessions).close(&name));
        }
        tokio::time::sleep_until(read_at + FORGOTTEN_AFTER).await;
    }
}

impl Session {
    /// A command that has ended takes no input, and its exit code says the rest.
    async fn send(&self, pipe: &mut ChildStdin, line: &str) {
        tokio::select! {
            _ = pipe.write_all(line.as_bytes()) => {}
            () = self.closed.notified() => {}
        }
    }

    pub async fn write(&self, number: u64, input: &ExecInput) -> Result<(), ApiError> {
        let busy = |_| ErrorCode::Unavailable.because("the command has not taken its last input yet");
        let (pipe, next) = &mut *self.input.try_lock().map_err(busy)?;
        if number > *next {
            return Err(ErrorCode::InvalidRequest
                .because(format!("`number` is {number}, and input {next} has not come")));
        }
        if number == *next {
            *next += 1;
            self.send(pipe, &(serde_json::to_string(input).expect("an input is plain data") + "\n")).await;
        }
        Ok(())
    }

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
            let patience = if output.unconfirmed.is_empty() { WAIT_FOR_OUTPUT } else { Duration::ZERO };
            match timeout(patience, output.next()).await {
                Ok(Some(next)) => output.unconfirmed.push(next),
                Ok(None) => {
                    let complaint = Base64(sunward_executor::CUT_SHORT.into());
                    output.unconfirmed.extend([ExecOutput::Stderr(complaint), ExecOutput::Exit(137)]);
                }
                Err(_) => break,
            }
        }
        Ok(ExecReply { outputs: output.unconfirmed.clone() })
    }
}

impl Output {
    /// In a container the job can write to this pipe too, so a line's length is limited. Safe to cancel.
    async fn next(&mut self) -> Option<ExecOutput> {
        let room = (MAX_LINE_BYTES - self.line.len()) as u64;
        (&mut self.pipe).take(room).read_until(b'\n', &mut self.line).await.ok()?;
        serde_json::from_slice(&std::mem::take(&mut self.line)).ok()
    }
}
