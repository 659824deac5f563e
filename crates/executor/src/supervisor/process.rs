//! Supervises a job that runs as a child of this process.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use sunward_protocol::agent::Exit;

use super::elapsed_since;
use super::event_loop::{DesiredState, EventLoop, Requests};
use super::stopping::{GracefulStop, Termination};
use crate::Launch;
use crate::program::Role;
use crate::tree::{self, KILLED};
use crate::user::as_user;

/// How long a pipeline filter that outlives the program may print nothing before it is killed.
const FILTER_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const FILTER_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How much later than the job its supervisor may get a signal that is sent to every process.
const SIGNAL_SKEW: Duration = Duration::from_millis(50);

/// Runs the program, and returns when all of its processes are gone.
pub(super) fn run<'a>(
    launch: &'a Launch,
    requests: Requests<'a>,
    log: &'a mut dyn Write,
) -> io::Result<Exit> {
    // A subreaper inherits every orphan, so no process that the job starts can leave the tree.
    nix::sys::prctl::set_child_subreaper(true)?;
    let (output, input) = io::pipe()?;
    let null = File::open("/dev/null")?;
    let root =
        launch.program.start(&launch.confinement, [null.as_fd(), input.as_fd(), input.as_fd()], Role::Job)?;
    drop(input);
    let events = EventLoop::open(requests, output, log)?;
    Supervisor { launch, events, root, root_termination: None, started: Instant::now(), stopping: None }.run()
}

struct Supervisor<'a> {
    launch: &'a Launch,
    events: EventLoop<'a>,
    /// The job's first process.
    root: Pid,
    root_termination: Option<Termination>,
    started: Instant,
    /// The stop in progress, and the time at which its grace period ends.
    stopping: Option<(GracefulStop, Instant)>,
}

impl Supervisor<'_> {
    fn run(mut self) -> io::Result<Exit> {
        let exit = self.watch()?;
        if matches!(exit, Exit::Finished { .. }) {
            self.wait_for_filters()?;
        }
        while self.reap() {
            tree::kill_descendants();
            std::thread::sleep(Duration::from_millis(1));
        }
        self.events.drain_output();
        Ok(exit)
    }

    fn watch(&mut self) -> io::Result<Exit> {
        loop {
            // A machine that shuts down, or Slurm, signals the job and its supervisor together. The stop must begin
            // before the job's exit is seen, or a job that has only saved would be taken to have finished.
            if self.events.is_terminated() {
                self.begin_stop()?;
            }
            let has_children = self.reap();
            if self.stopping.is_none()
                && self.root_termination.is_some()
                && self.launch.is_on_leased_node
                && self.events.is_terminated_within(SIGNAL_SKEW)?
            {
                continue;
            }
            let elapsed = elapsed_since(self.started);
            match (&self.stopping, self.root_termination.map(Termination::code)) {
                (None, Some(code)) => {
                    return Ok(Exit::Finished {
                        code,
                        by_signal: matches!(self.root_termination, Some(Termination::Killed(_))),
                        out_of_memory: false,
                    });
                }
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
            let desired_state = self.events.desired_state();
            if desired_state == DesiredState::Kill
                || self.grace_ends().is_some_and(|end| Instant::now() >= end)
            {
                return Ok(Exit::Stopped { code: KILLED, saved: false, elapsed });
            }
            if desired_state == DesiredState::Stop {
                self.begin_stop()?;
            }
            self.events.wait(self.grace_ends())?;
        }
    }

    fn begin_stop(&mut self) -> io::Result<()> {
        if self.stopping.is_none() {
            let stopping = GracefulStop::begin(self.launch.signal.to_string().parse()?);
            self.stopping = Some((stopping, Instant::now() + self.launch.grace.to_std()));
        }
        Ok(())
    }

    /// Waits for filters of the job's output, as in `exec > >(tee log)`, to write their last lines.
    ///
    /// All other processes are killed first, so that the pipes close. The wait lasts at most the grace
    /// period.
    fn wait_for_filters(&mut self) -> io::Result<()> {
        let ended = Instant::now();
        while self.reap() && self.events.desired_state() == DesiredState::Run {
            let is_silent = self.events.last_output_at().max(ended).elapsed() > FILTER_IDLE_TIMEOUT;
            if is_silent || ended.elapsed() > self.launch.grace.to_std() {
                break;
            }
            let mut filters = BTreeSet::new();
            for process in tree::descendants(Pid::this()) {
                let is_filter = || as_user(self.launch.confinement.user.as_ref(), || process.is_filter());
                if filters.contains(&process.parent) || is_filter() {
                    filters.insert(process.pid);
                } else {
                    _ = kill(process.pid, Signal::SIGKILL);
                }
            }
            if filters.is_empty() {
                break;
            }
            self.events.wait(Some(Instant::now() + FILTER_POLL_INTERVAL))?;
        }
        Ok(())
    }

    fn grace_ends(&self) -> Option<Instant> {
        self.stopping.as_ref().map(|(_, end)| *end)
    }

    /// Reaps the children that have ended, and returns whether any are left.
    fn reap(&mut self) -> bool {
        let mut has_reaped = false;
        loop {
            let (pid, termination) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, Termination::Exited(code)),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, Termination::Killed(signal)),
                Err(Errno::ECHILD) => return false,
                // nix returns this error, without a pid, after reaping a child that a real-time signal
                // killed.
                Err(Errno::EINVAL) if kill(self.root, None).is_err() => {
                    (self.root, Termination::Killed(Signal::SIGKILL))
                }
                Err(Errno::EINVAL) => continue,
                Ok(_) | Err(_) => break,
            };
            has_reaped = true;
            if pid == self.root {
                self.root_termination.get_or_insert(termination);
            }
            if let Some((stopping, _)) = &mut self.stopping {
                stopping.record_exit(pid, termination);
            }
        }
        if has_reaped && let Some((stopping, _)) = &mut self.stopping {
            stopping.signal_orphans();
        }
        true
    }
}
