//! A graceful stop: signals each process of a job once, and decides from their exits whether the job saved.

use std::collections::BTreeMap;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::tree::{self, Process};

/// How a reaped process ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Termination {
    Exited(i32),
    Killed(Signal),
}

impl Termination {
    /// The exit code as a shell would report it.
    pub fn code(self) -> i32 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) => 128 + signal as i32,
        }
    }
}

/// One process of the job that is being stopped.
struct Member {
    parent: Pid,
    is_shell: bool,
    /// Whether the process has a handler for the stop signal.
    has_handler: bool,
    /// Whether the process is a later stage of a shell pipeline, such as `tee`. A filter is not signalled: it
    /// ends when its input does, and killing it would break the program's output.
    is_filter: bool,
    /// Whether the process is `sleep`, which loses no work when it is killed.
    is_sleep: bool,
    is_signalled: bool,
    termination: Option<Termination>,
}

pub(super) struct GracefulStop {
    signal: Signal,
    members: BTreeMap<Pid, Member>,
}

impl GracefulStop {
    /// Sends `signal` to the job's processes.
    ///
    /// Parents are signalled first, so that a wrapper shell dies before it can reap its program and hide how
    /// that program ended.
    pub fn begin(signal: Signal) -> Self {
        let mut stopping = Self { signal, members: BTreeMap::new() };
        let processes = tree::descendants(Pid::this());
        let sessions: BTreeMap<_, _> =
            processes.iter().map(|process| (process.pid, process.session)).collect();
        let mut spared = Vec::new();
        for process in &processes {
            // A launcher that puts its workers in their own sessions forwards the signal itself. The workers
            // are skipped, because a second signal could interrupt their save.
            let is_launcher = |parent: &Member| parent.has_handler && !parent.is_shell;
            let is_worker = stopping.members.get(&process.parent).is_some_and(is_launcher)
                && sessions.get(&process.parent) != Some(&process.session);
            if is_worker || spared.contains(&process.parent) {
                spared.push(process.pid);
            }
            stopping.add_member(process);
        }
        processes
            .iter()
            .filter(|process| !spared.contains(&process.pid))
            .for_each(|process| stopping.send(process.pid));
        stopping
    }

    fn add_member(&mut self, process: &Process) {
        let has_handler = process.has_handler_for(self.signal);
        let is_under_shell = self.members.get(&process.parent).is_some_and(|parent| parent.is_shell);
        self.members.entry(process.pid).or_insert_with(|| Member {
            parent: process.parent,
            is_shell: process.is_shell(),
            has_handler,
            is_filter: is_under_shell && !has_handler && process.reads_a_pipe(),
            is_sleep: process.runs(&["sleep"]),
            is_signalled: false,
            termination: None,
        });
    }

    fn send(&mut self, pid: Pid) {
        if let Some(member) =
            self.members.get_mut(&pid).filter(|member| !member.is_filter && !member.is_signalled)
        {
            member.is_signalled = true;
            _ = kill(pid, self.signal);
        }
    }

    /// Signals the remaining processes once every signalled one has ended, since no launcher is left to do
    /// it.
    pub fn signal_orphans(&mut self) {
        let alive = tree::descendants(Pid::this());
        if alive
            .iter()
            .all(|process| self.members.get(&process.pid).is_none_or(|member| !member.is_signalled))
        {
            alive.iter().for_each(|process| self.add_member(process));
            alive.iter().for_each(|process| self.send(process.pid));
        }
    }

    pub fn record_exit(&mut self, pid: Pid, termination: Termination) {
        let unknown = Member {
            parent: Pid::this(),
            is_shell: false,
            has_handler: false,
            is_filter: false,
            is_sleep: false,
            is_signalled: false,
            termination: None,
        };
        self.members.entry(pid).or_insert(unknown).termination = Some(termination);
    }

    /// The program's exit code, if the program exited cleanly and no other process failed. Otherwise `None`.
    pub fn clean_exit(&self) -> Option<i32> {
        let mut code = None;
        for member in self.members.values() {
            match member.termination {
                None if self.is_reported_killed(member) => return None,
                None => {}
                Some(Termination::Killed(signal))
                    if signal == self.signal && (member.is_shell || self.has_parent_that_saved(member)) => {}
                Some(termination) if !is_clean(termination) => return None,
                // Filters and shells without a handler do not count: such a shell only repeats its child's
                // code.
                Some(termination) if member.is_signalled && (member.has_handler || !member.is_shell) => {
                    code = code.or(Some(termination.code()))
                }
                Some(_) => {}
            }
        }
        code
    }

    /// Whether the stop signal probably killed `member`, which its parent then reaped.
    ///
    /// Such a parent exits with 143, which would otherwise be taken for a clean save.
    fn is_reported_killed(&self, member: &Member) -> bool {
        let dies_of_signal =
            member.is_signalled && !(member.has_handler || member.is_shell || member.is_sleep);
        dies_of_signal
            && self
                .members
                .get(&member.parent)
                .is_some_and(|parent| parent.termination == Some(Termination::Exited(143)))
    }

    /// Whether the parent of `helper` handled the signal and exited cleanly. If so, the helper's death is
    /// harmless.
    fn has_parent_that_saved(&self, helper: &Member) -> bool {
        self.members
            .get(&helper.parent)
            .is_some_and(|parent| parent.has_handler && parent.termination.is_some_and(is_clean))
    }
}

/// Whether a process exited with 0, or with 143, the conventional code after handling SIGTERM.
fn is_clean(termination: Termination) -> bool {
    matches!(termination, Termination::Exited(0 | 143))
}
