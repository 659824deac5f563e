//! All that a supervisor waits for: its children, the job's output, and word to stop.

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

/// Reads between looks at signals, so that a job that prints without end can still be stopped.
const READS_PER_TURN: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wish {
    Run,
    Stop,
    Kill,
}

pub(super) enum Requests<'a> {
    Folder {
        folder: &'a AttemptFolder,
        needs_permit: bool,
    },
    /// In a container: a byte asks for a stop. The end means that the supervisor outside is gone.
    Pipe(File),
}

pub(super) struct Ears<'a> {
    requests: Requests<'a>,
    wish: Wish,
    signals: SignalFd,
    /// `None` once every writer has closed it.
    output: Option<PipeReader>,
    heard_at: Instant,
    log: &'a mut dyn Write,
}

impl<'a> Ears<'a> {
    /// Call it once the job has started, as that would have inherited the blocked signals.
    pub fn open(requests: Requests<'a>, output: PipeReader, log: &'a mut dyn Write) -> io::Result<Self> {
        let heard = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, WAKE]);
        heard.thread_block()?;
        let signals = SignalFd::with_flags(&heard, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        match &requests {
            Requests::Folder { folder, .. } => fs::write(folder.lock(), Pid::this().to_string())?,
            Requests::Pipe(pipe) => _ = fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?,
        }
        Ok(Self { requests, wish: Wish::Run, signals, output: Some(output), heard_at: Instant::now(), log })
    }

    fn permit_left(&self) -> Option<Duration> {
        let Requests::Folder { folder, needs_permit: true } = self.requests else { return None };
        (self.wish < Wish::Kill).then(|| folder.permit_left())
    }

    /// When the job last printed anything.
    pub fn heard_at(&self) -> Instant {
        self.heard_at
    }

    pub fn wish(&mut self) -> Wish {
        if self.permit_left().is_some_and(|left| left.is_zero()) {
            _ = writeln!(
                self.log,
                "sunward: killed, as this job is exclusive and its node has not heard from its region"
            );
            self.wish = Wish::Kill;
        }
        let said = match &mut self.requests {
            Requests::Folder { folder, .. } if folder.kill_request().exists() => Wish::Kill,
            Requests::Folder { folder, .. } if folder.stop_request().exists() => Wish::Stop,
            Requests::Folder { .. } => Wish::Run,
            Requests::Pipe(pipe) => match pipe.read(&mut [0]) {
                Ok(0) => Wish::Kill,
                Ok(_) => Wish::Stop,
                Err(_) => Wish::Run,
            },
        };
        self.wish = self.wish.max(said);
        self.wish
    }

    /// Waits for a signal, a request, output or `deadline`.
    pub fn sleep(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        // A wait does not count the time that the machine sleeps.
        let left =
            left.into_iter().chain(self.permit_left().map(|left| left.min(Duration::from_secs(1)))).min();
        // A log that is past its limit may be holding the last lines back.
        let until_flush = (self.heard_at.elapsed() < 2 * SAMPLE_EVERY).then_some(SAMPLE_EVERY);
        let left = left.into_iter().chain(until_flush).min();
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
                self.wish = self.wish.max(Wish::Stop);
            }
        }
        self.keep_output();
        _ = self.log.flush();
        Ok(())
    }

    pub fn keep_output(&mut self) {
        let mut buffer = [0; 64 << 10];
        for _ in 0..READS_PER_TURN {
            match self.output.as_mut().map(|output| output.read(&mut buffer)) {
                Some(Ok(0)) => self.output = None,
                Some(Ok(read)) => {
                    self.heard_at = Instant::now();
                    _ = self.log.write_all(&buffer[..read]);
                }
                Some(Err(_)) | None => return,
            }
        }
    }
}
