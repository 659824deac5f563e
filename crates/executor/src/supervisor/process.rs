//! The supervisor: starts the job, keeps its log, stops it when asked, and leaves no process behind.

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

use super::event_loop::{Ears, Requests, Wish};
use super::since;
use super::stopping::{Fate, Stopping};
use crate::Launch;
use crate::program::Role;
use crate::tree::{self, KILLED};
use crate::user::as_user;

/// How long a filter that outlives the program may print nothing before it is killed.
const FILTER_PATIENCE: Duration = Duration::from_secs(10);
const LOOK_AT_FILTERS_EVERY: Duration = Duration::from_millis(100);

/// Runs the program as a child of this process, until nothing of it is left.
pub(super) fn run<'a>(
    launch: &'a Launch,
    requests: Requests<'a>,
    log: &'a mut dyn Write,
) -> io::Result<Exit> {
    // As a subreaper it inherits every orphan, so nothing that the job starts can leave the tree.
    nix::sys::prctl::set_child_subreaper(true)?;
    let (output, input) = io::pipe()?;
    let nothing = File::open("/dev/null")?;
    let root = launch.program.start(
        &launch.confinement,
        [nothing.as_fd(), input.as_fd(), input.as_fd()],
        Role::Job,
    )?;
    drop(input);
    let ears = Ears::open(requests, output, log)?;
    Supervisor { launch, ears, root, root_fate: None, started: Instant::now(), stopping: None }.run()
}

struct Supervisor<'a> {
    launch: &'a Launch,
    ears: Ears<'a>,
    root: Pid,
    root_fate: Option<Fate>,
    started: Instant,
    /// With the end of the grace period.
    stopping: Option<(Stopping, Instant)>,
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
        self.ears.keep_output();
        Ok(exit)
    }

    fn watch(&mut self) -> io::Result<Exit> {
        loop {
            let (has_children, elapsed) = (self.reap(), since(self.started));
            match (&self.stopping, self.root_fate.map(Fate::code)) {
                (None, Some(code)) => {
                    return Ok(Exit::Finished {
                        code,
                        by_signal: matches!(self.root_fate, Some(Fate::Killed(_))),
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
            let wish = self.ears.wish();
            if wish == Wish::Kill || self.grace_ends().is_some_and(|end| Instant::now() >= end) {
                return Ok(Exit::Stopped { code: KILLED, saved: false, elapsed });
            }
            if wish == Wish::Stop && self.stopping.is_none() {
                let stopping = Stopping::begin(self.launch.signal.to_string().parse()?);
                self.stopping = Some((stopping, Instant::now() + self.launch.grace.to_std()));
            }
            self.ears.sleep(self.grace_ends())?;
        }
    }

    /// Lets what the program's output is piped through, as by `exec > >(tee log)`, pass on its last lines.
    /// Everything else is killed first, so that the pipes close. It takes the grace period at most.
    fn wait_for_filters(&mut self) -> io::Result<()> {
        let ended = Instant::now();
        while self.reap() && self.ears.wish() == Wish::Run {
            let is_silent = self.ears.heard_at().max(ended).elapsed() > FILTER_PATIENCE;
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
            self.ears.sleep(Some(Instant::now() + LOOK_AT_FILTERS_EVERY))?;
        }
        Ok(())
    }

    fn grace_ends(&self) -> Option<Instant> {
        self.stopping.as_ref().map(|(_, end)| *end)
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
                Err(Errno::EINVAL) if kill(self.root, None).is_err() => {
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
}
