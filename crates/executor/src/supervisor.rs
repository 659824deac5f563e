//! The supervisor: starts the job, keeps its log, stops it when asked, and leaves no process behind.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, setsid};
use sunward_domain::Duration;
use sunward_domain::wire::Exit;

use crate::log::CappedLog;
use crate::stopping::{Fate, Stopping};
use crate::{AttemptFolder, Launch, tree};

/// Tells the supervisor to look for a request in its folder.
pub(crate) const WAKE: Signal = Signal::SIGUSR1;
/// Reads between looks at signals, so that a job that prints without end can still be stopped.
const READS_PER_TURN: usize = 32;
const KILLED: i32 = 137;

/// Runs the attempt in `folder` to its end, and writes the result there.
pub fn supervise(folder: &AttemptFolder) -> io::Result<()> {
    let launch: Launch = serde_json::from_slice(&fs::read(folder.launch_file())?)?;
    // Its own session keeps it clear of signals meant for the agent. As a subreaper it inherits every
    // orphan, so nothing that the job starts can leave the tree.
    setsid()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut log =
        CappedLog::new(File::options().create(true).append(true).open(folder.log())?, launch.log_limit);
    let exit = match spawn(folder, &launch) {
        Ok((root, output)) => Supervisor::new(folder, &launch, root, output, &mut log)?.run()?,
        Err(error) => {
            log.add(format!("sunward: cannot run {:?}: {error}\n", launch.command[0]).as_bytes());
            Exit::Finished { code: if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 } }
        }
    };
    log.finish();
    folder.write_exit(exit)
}

fn spawn(folder: &AttemptFolder, launch: &Launch) -> io::Result<(Pid, PipeReader)> {
    let (output, input) = io::pipe()?;
    fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mut command = Command::new(&launch.command[0]);
    command
        .args(&launch.command[1..])
        .env_clear()
        .envs(&launch.env)
        .current_dir(folder.work())
        .process_group(0);
    let child = command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input).spawn()?;
    Ok((Pid::from_raw(child.id() as i32), output))
}

struct Supervisor<'a> {
    folder: &'a AttemptFolder,
    launch: &'a Launch,
    log: &'a mut CappedLog<File>,
    /// `None` once every writer has closed it.
    output: Option<PipeReader>,
    signals: SignalFd,
    root: Pid,
    root_fate: Option<Fate>,
    started: Instant,
    /// With the end of the grace period.
    stopping: Option<(Stopping, Instant)>,
}

impl<'a> Supervisor<'a> {
    /// Signals are blocked only now, as the job would have inherited the mask.
    fn new(
        folder: &'a AttemptFolder,
        launch: &'a Launch,
        root: Pid,
        output: PipeReader,
        log: &'a mut CappedLog<File>,
    ) -> io::Result<Self> {
        let heard = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, WAKE]);
        heard.thread_block()?;
        let signals = SignalFd::with_flags(&heard, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        fs::write(folder.lock(), Pid::this().to_string())?;
        Ok(Self {
            folder,
            launch,
            log,
            output: Some(output),
            signals,
            root,
            root_fate: None,
            started: Instant::now(),
            stopping: None,
        })
    }

    fn run(mut self) -> io::Result<Exit> {
        let exit = self.watch()?;
        while self.reap() {
            tree::kill_all(|| tree::descendants(Pid::this()).iter().map(|process| process.pid).collect());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        self.keep_output();
        Ok(exit)
    }

    fn watch(&mut self) -> io::Result<Exit> {
        let mut is_asked_to_stop = false;
        loop {
            let has_children = self.reap();
            let elapsed = Duration::from_millis(self.started.elapsed().as_millis() as i64);
            let root_code = self.root_fate.map(Fate::code);
            match (&self.stopping, root_code) {
                (None, Some(code)) => return Ok(Exit::Finished { code }),
                (Some((stopping, _)), Some(code)) if !has_children => {
                    let clean = stopping.clean_exit();
                    return Ok(Exit::Stopped {
                        code: clean.unwrap_or(code),
                        saved: clean.is_some(),
                        elapsed,
                    });
                }
                _ => {}
            }
            let grace_is_over =
                self.stopping.as_ref().is_some_and(|(_, grace_ends)| Instant::now() >= *grace_ends);
            if grace_is_over || self.folder.kill_request().exists() {
                return Ok(Exit::Stopped { code: KILLED, saved: false, elapsed });
            }
            if self.stopping.is_none() && (is_asked_to_stop || self.folder.stop_request().exists()) {
                let stopping = Stopping::begin(self.launch.signal.to_string().parse()?);
                self.stopping = Some((stopping, Instant::now() + self.launch.grace.to_std()));
            }
            is_asked_to_stop = self.sleep()?;
            self.keep_output();
        }
    }

    /// Waits for a signal, output or the end of the grace period. Returns whether SIGTERM came.
    fn sleep(&mut self) -> io::Result<bool> {
        let grace_left =
            self.stopping.as_ref().map(|(_, ends)| ends.saturating_duration_since(Instant::now()));
        let timeout =
            grace_left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
        let sources = [self.signals.as_fd()].into_iter().chain(self.output.as_ref().map(AsFd::as_fd));
        match poll(
            &mut sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect::<Vec<_>>(),
            timeout,
        ) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut heard_term = false;
        while let Some(signal) = self.signals.read_signal()? {
            heard_term |= signal.ssi_signo == Signal::SIGTERM as u32;
        }
        Ok(heard_term)
    }

    /// Collects the children that have ended, and returns whether any are left.
    fn reap(&mut self) -> bool {
        let mut has_reaped = false;
        loop {
            let (pid, fate) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, Fate::Exited(code)),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, Fate::Killed(signal)),
                Err(Errno::ECHILD) => return false,
                // A child killed by a real-time signal is reaped, but comes back as this error, without its pid.
                Err(Errno::EINVAL) if nix::sys::signal::kill(self.root, None).is_err() => {
                    (self.root, Fate::Killed(Signal::SIGKILL))
                }
                Err(Errno::EINVAL) => continue,
                Ok(_) | Err(_) => break,
            };
            has_reaped = true;
            self.root_fate = self.root_fate.or((pid == self.root).then_some(fate));
            if let Some((stopping, _)) = &mut self.stopping {
                stopping.note(pid, fate);
            }
        }
        if let Some((stopping, _)) = self.stopping.as_mut().filter(|_| has_reaped) {
            stopping.signal_orphans();
        }
        true
    }

    fn keep_output(&mut self) {
        let mut buffer = [0; 64 << 10];
        for _ in 0..READS_PER_TURN {
            match self.output.as_mut().map(|output| output.read(&mut buffer)) {
                Some(Ok(0)) => self.output = None,
                Some(Ok(read)) => self.log.add(&buffer[..read]),
                Some(Err(_)) | None => return,
            }
        }
    }
}
