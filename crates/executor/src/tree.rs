//! Inspects and kills a job's process tree, through `/proc`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// The exit code that a shell reports for a process killed by SIGKILL.
pub(crate) const KILLED: i32 = 137;
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "busybox"];
/// The mode bit of a link in `/proc/PID/fd` that shows that the descriptor is open for reading.
pub(crate) const OPEN_TO_READ: u32 = 0o400;
pub(crate) const OPEN_TO_WRITE: u32 = 0o200;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub session: Pid,
}

impl Process {
    /// Reads a process from `/proc`. Returns `None` if it has ended, whether or not it has been reaped.
    fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The fields start after the last `)`, because the process's name may itself contain brackets.
        let mut fields =
            std::str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?.split_whitespace();
        let is_zombie = fields.next()? == "Z";
        let mut number = |skipped| fields.nth(skipped)?.parse::<i64>().ok();
        let parent = number(0)?;
        let session = number(1)?;
        let threads = number(13)?;
        // A process whose main thread has exited shows as a zombie while its other threads still run.
        (!is_zombie || threads > 1).then(|| Self {
            pid,
            parent: Pid::from_raw(parent as i32),
            session: Pid::from_raw(session as i32),
        })
    }

    pub fn runs(&self, programs: &[&str]) -> bool {
        let program = fs::read_link(format!("/proc/{}/exe", self.pid)).unwrap_or_default();
        programs.iter().any(|name| program.file_name() == Some(OsStr::new(name)))
    }

    pub fn is_shell(&self) -> bool {
        self.runs(&SHELLS)
    }

    pub fn reads_a_pipe(&self) -> bool {
        is_pipe(Path::new(&format!("/proc/{}/fd/0", self.pid)))
    }

    /// Whether the process reads a pipe, or is a shell that was just forked to start a program that will.
    pub fn is_filter(&self) -> bool {
        self.reads_a_pipe()
            || (self.is_shell() && descriptors(self.pid, OPEN_TO_READ).any(|link| is_pipe(&link)))
    }

    pub fn has_handler_for(&self, signal: Signal) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let caught = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
        caught.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
    }
}

fn is_pipe(descriptor: &Path) -> bool {
    fs::read_link(descriptor).is_ok_and(|file| file.as_os_str().as_bytes().starts_with(b"pipe:"))
}

/// The links in `/proc/PID/fd` whose descriptors are open with `access`: [`OPEN_TO_READ`],
/// [`OPEN_TO_WRITE`], or either if both bits are set.
pub(crate) fn descriptors(pid: Pid, access: u32) -> impl Iterator<Item = PathBuf> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    links
        .filter(move |link| link.metadata().is_ok_and(|link| link.mode() & access != 0))
        .map(|link| link.path())
}

pub(crate) fn of_user(uid: u32) -> Vec<Pid> {
    all_pids()
        .filter(|pid| fs::metadata(format!("/proc/{pid}")).is_ok_and(|found| found.uid() == uid))
        .collect()
}

fn all_pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// The living descendants of `root`, each listed after its parent.
pub(crate) fn descendants(root: Pid) -> Vec<Process> {
    if Path::new("/proc/thread-self/children").exists() {
        walk(root, listed_children)
    } else {
        walk(root, scanned_children())
    }
}

fn walk(root: Pid, mut children_of: impl FnMut(Pid) -> Vec<Process>) -> Vec<Process> {
    let mut found = children_of(root);
    let mut next = 0;
    while let Some(process) = found.get(next) {
        found.extend(children_of(process.pid));
        next += 1;
    }
    found
}

/// The children of `parent`, from the kernel's `children` files.
///
/// A read can skip one child while another exits, so the files are read until two reads agree.
fn listed_children(parent: Pid) -> Vec<Process> {
    const MAX_READS: usize = 8;
    let list = || -> Vec<_> {
        let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect()
    };
    let mut reads = vec![list(), list()];
    while reads.len() < MAX_READS && reads[reads.len() - 1] != reads[reads.len() - 2] {
        reads.push(list());
    }
    let pids =
        reads.iter().flatten().flat_map(|list| list.split_whitespace()).filter_map(|pid| pid.parse().ok());
    BTreeSet::from_iter(pids).into_iter().map(Pid::from_raw).filter_map(Process::read).collect()
}

/// The fallback for a kernel without `children` files. It scans every process on the machine, which may be
/// thousands.
fn scanned_children() -> impl FnMut(Pid) -> Vec<Process> {
    let mut children: BTreeMap<Pid, Vec<Process>> = BTreeMap::new();
    all_pids()
        .filter_map(Process::read)
        .for_each(|process| children.entry(process.parent).or_default().push(process));
    move |parent| children.remove(&parent).unwrap_or_default()
}

/// The processes whose environment has exactly this `NAME=value` entry.
pub(crate) fn with_variable(variable: &OsStr) -> Vec<Pid> {
    let has_it = |env: Vec<u8>| env.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes());
    all_pids().filter(|pid| fs::read(format!("/proc/{pid}/environ")).is_ok_and(has_it)).collect()
}

/// Kills until `find` finds nothing, since a process may fork between being seen and being killed.
pub(crate) fn kill_all(find: impl Fn() -> Vec<Pid>) {
    let mut pause = Duration::from_millis(2);
    while find().into_iter().filter(|pid| kill(*pid, Signal::SIGKILL).is_ok()).count() > 0 {
        std::thread::sleep(pause);
        // The pause grows, because a process that is stuck in a driver may never exit.
        pause = (pause * 5 / 4).min(Duration::from_secs(1));
    }
}

pub(crate) fn kill_descendants() {
    kill_all(|| descendants(Pid::this()).iter().map(|process| process.pid).collect());
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_tree_is_found_whole_and_parents_first_with_or_without_the_kernels_lists() {
        let script = "sleep 60 & (setsid sleep 60 & echo ready; wait) & wait";
        let mut shell = Command::new("sh").args(["-c", script]).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(shell.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let root = Pid::from_raw(shell.id() as i32);

        let trees = [descendants(root), walk(root, scanned_children())];

        trees[1].iter().for_each(|process| _ = kill(process.pid, Signal::SIGKILL));
        shell.wait().unwrap();
        for tree in trees {
            assert_eq!(
                tree.iter().map(|process| process.parent == root).collect::<Vec<_>>(),
                [true, true, false]
            );
        }
    }
}
