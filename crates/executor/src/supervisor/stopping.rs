//! Signals a job's whole tree, each process once, and judges whether it saved.

use std::collections::BTreeMap;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::tree::{self, Process};

/// How a process that the supervisor reaped had ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Exited(i32),
    Killed(Signal),
}

impl Fate {
    /// As a shell would report it.
    pub fn code(self) -> i32 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) => 128 + signal as i32,
        }
    }
}

struct Member {
    parent: Pid,
    is_shell: bool,
    has_handler: bool,
    /// Further down a shell's pipeline, like `tee`. It ends when the program does, and killing it
    /// would break the program's output.
    is_filter: bool,
    /// Its death costs nothing.
    is_idler: bool,
    is_signalled: bool,
    fate: Option<Fate>,
}

pub(super) struct Stopping {
    signal: Signal,
    members: BTreeMap<Pid, Member>,
}

impl Stopping {
    /// Parents go first, so that a wrapper shell dies before it can reap its program and hide its fate.
    pub fn begin(signal: Signal) -> Self {
        let mut stopping = Self { signal, members: BTreeMap::new() };
        let processes = tree::descendants(Pid::this());
        let sessions: BTreeMap<_, _> =
            processes.iter().map(|process| (process.pid, process.session)).collect();
        let mut spared = Vec::new();
        for process in &processes {
            // A launcher that puts its workers in sessions of their own passes the signal on itself,
            // and a second one could break their save.
            let is_launcher = |parent: &Member| parent.has_handler && !parent.is_shell;
            let is_worker = stopping.members.get(&process.parent).is_some_and(is_launcher)
                && sessions.get(&process.parent) != Some(&process.session);
            if is_worker || spared.contains(&process.parent) {
                spared.push(process.pid);
            }
            stopping.enrol(process);
        }
        processes
            .iter()
            .filter(|process| !spared.contains(&process.pid))
            .for_each(|process| stopping.send(process.pid));
        stopping
    }

    fn enrol(&mut self, process: &Process) {
        let has_handler = process.has_handler_for(self.signal);
        let is_under_shell = self.members.get(&process.parent).is_some_and(|parent| parent.is_shell);
        self.members.entry(process.pid).or_insert_with(|| Member {
            parent: process.parent,
            is_shell: process.is_shell(),
            has_handler,
            is_filter: is_under_shell && !has_handler && process.reads_a_pipe(),
            is_idler: process.runs(&["sleep"]),
            is_signalled: false,
            fate: None,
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

    /// Once all that were signalled have ended, whatever is left has nobody to tell it but us.
    pub fn signal_orphans(&mut self) {
        let alive = tree::descendants(Pid::this());
        if alive
            .iter()
            .all(|process| self.members.get(&process.pid).is_none_or(|member| !member.is_signalled))
        {
            alive.iter().for_each(|process| self.enrol(process));
            alive.iter().for_each(|process| self.send(process.pid));
        }
    }

    pub fn note(&mut self, pid: Pid, fate: Fate) {
        let stranger = Member {
            parent: Pid::this(),
            is_shell: false,
            has_handler: false,
            is_filter: false,
            is_idler: false,
            is_signalled: false,
            fate: None,
        };
        self.members.entry(pid).or_insert(stranger).fate = Some(fate);
    }

    /// The program's exit code, if it ended cleanly and nothing else ended badly.
    pub fn clean_exit(&self) -> Option<i32> {
        let mut code = None;
        for member in self.members.values() {
            match member.fate {
                None if self.is_reported_killed(member) => return None,
                None => {}
                Some(Fate::Killed(signal))
                    if signal == self.signal && (member.is_shell || self.is_vouched_for(member)) => {}
                Some(fate) if !is_clean(fate) => return None,
                // A shell with no handler only passes on what its child did, and a filter does nothing.
                Some(fate) if member.is_signalled && (member.has_handler || !member.is_shell) => {
                    code = code.or(Some(fate.code()))
                }
                Some(_) => {}
            }
        }
        code
    }

    /// A wrapper that reaps a program which our signal killed exits with 143, just as a clean save may.
    fn is_reported_killed(&self, member: &Member) -> bool {
        let is_doomed = member.is_signalled && !(member.has_handler || member.is_shell || member.is_idler);
        is_doomed
            && self.members.get(&member.parent).is_some_and(|parent| parent.fate == Some(Fate::Exited(143)))
    }

    /// A helper that died of our signal is the business of its parent, if that handled it and saved.
    fn is_vouched_for(&self, helper: &Member) -> bool {
        self.members
            .get(&helper.parent)
            .is_some_and(|parent| parent.has_handler && parent.fate.is_some_and(is_clean))
    }
}

fn is_clean(fate: Fate) -> bool {
    matches!(fate, Fate::Exited(0 | 143))
}
