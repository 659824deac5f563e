//! The supervisor's poll loop. It waits for child exits, the job's output, and requests to stop.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::AttemptFolder;
use crate::attempt::WAKE;
use crate::log::SAMPLE_EVERY;

/// The most reads of output between two checks for signals, so that a job that prints endlessly can be
/// stopped.
const READS_PER_WAKE: usize = 32;

/// What the supervisor has been asked to do with the job. It only ever advances, from `Run` towards `Kill`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DesiredState {
    Run,
    Stop,
    Kill,
}

/// Where stop and kill requests come from.
pub(super) enum Requests<'a> {
    /// On the node: request files in the attempt's folder.
    Folder { folder: &'a AttemptFolder, needs_permit: bool },
    /// In a container: a pipe from the outer supervisor. A byte requests a stop, and end of file requests a
    /// kill.
    Pipe(File),
}

pub(super) struct EventLoop<'a> {
    requests: Requests<'a>,
    desired_state: DesiredState,
    /// Whether this process has received SIGTERM.
    is_terminated: bool,
    signals: SignalFd,
    /// The pipe from the job's stdout and stderr, or `None` once every writer has closed it.
    output: Option<PipeReader>,
    last_output_at: Instant,
    log: &'a mut dyn Write,
}

impl<'a> EventLoop<'a> {
    /// Call this after the job has started. It blocks signals, and the job would inherit that mask.
    pub fn open(requests: Requests<'a>, output: PipeReader, log: &'a mut dyn Write) -> io::Result<Self> {
        let handled = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, WAKE]);
        handled.thread_block()?;
        let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        match &requests {
            Requests::Folder { folder, .. } => fs::write(folder.lock(), Pid::this().to_string())?,
            Requests::Pipe(pipe) => _ = fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?,
        }
        Ok(Self {
            requests,
            desired_state: DesiredState::Run,
            is_terminated: false,
            signals,
            output: Some(output),
            last_output_at: Instant::now(),
            log,
        })
    }

    /// The time left on an exclusive job's permit. `None` if the job needs no permit, or is already being
    /// killed.
    fn permit_left(&self) -> Option<Duration> {
        let Requests::Folder { folder, needs_permit: true } = self.requests else { return None };
        (self.desired_state < DesiredState::Kill).then(|| folder.permit_left())
    }

    pub fn is_terminated(&self) -> bool {
        self.is_terminated
    }

    /// Waits up to `time` for SIGTERM, and returns whether it has come.
    pub fn is_terminated_within(&mut self, time: Duration) -> io::Result<bool> {
        let deadline = Instant::now() + time;
        while !self.is_terminated && Instant::now() < deadline {
            self.wait(Some(deadline))?;
        }
        Ok(self.is_terminated)
    }

    /// When the job last printed anything.
    pub fn last_output_at(&self) -> Instant {
        self.last_output_at
    }

    /// Checks the permit and any new requests, and returns the resulting state.
    pub fn desired_state(&mut self) -> DesiredState {
        if self.permit_left().is_some_and(|left| left.is_zero()) {
            _ = writeln!(
                self.log,
                "sunward: killed, as this job is exclusive and its node has not heard from its region"
            );
            self.desired_state = DesiredState::Kill;
        }
        let requested = match &mut self.requests {
            Requests::Folder { folder, .. } if folder.kill_request().exists() => DesiredState::Kill,
            Requests::Folder { folder, .. } if folder.stop_request().exists() => DesiredState::Stop,
            Requests::Folder { .. } => DesiredState::Run,
            Requests::Pipe(pipe) => match pipe.read(&mut [0]) {
                Ok(0) => DesiredState::Kill,
                Ok(_) => DesiredState::Stop,
                Err(_) => DesiredState::Run,
            },
        };
        self.desired_state = self.desired_state.max(requested);
        self.desired_state
    }

    /// Waits for a signal, a request, output or `deadline`.
    pub fn wait(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let until_deadline = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        // The permit is checked every second, because poll's timeout stops while the machine is suspended.
        let until_permit_check = self.permit_left().map(|left| left.min(Duration::from_secs(1)));
        // A log that is past its limit may still have its latest lines in a buffer.
        let until_flush = (self.last_output_at.elapsed() < 2 * SAMPLE_EVERY).then_some(SAMPLE_EVERY);
        let left = [until_deadline, until_permit_check, until_flush].into_iter().flatten().min();
        let timeout = left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
        let pipe = if let Requests::Pipe(pipe) = &self.requests { Some(pipe.as_fd()) } else { None };
        let sources = [Some(self.signals.as_fd()), self.output.as_ref().map(AsFd::as_fd), pipe];
        let mut sources: Vec<_> =
            sources.into_iter().flatten().map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        match poll(&mut sources, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        while let Some(signal) = self.signals.read_signal()? {
            if signal.ssi_signo == Signal::SIGTERM as u32 {
                self.is_terminated = true;
                self.desired_state = self.desired_state.max(DesiredState::Stop);
            }
        }
        self.drain_output();
        _ = self.log.flush();
        Ok(())
    }

    /// Copies the job's pending output to the log, without blocking.
    pub fn drain_output(&mut self) {
        let mut buffer = [0; 64 << 10];
        for _ in 0..READS_PER_WAKE {
            match self.output.as_mut().map(|output| output.read(&mut buffer)) {
                Some(Ok(0)) => self.output = None,
                Some(Ok(read)) => {
                    self.last_output_at = Instant::now();
                    _ = self.log.write_all(&buffer[..read]);
                }
                Some(Err(_)) | None => return,
            }
        }
    }
}
