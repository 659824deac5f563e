//! Starts, restarts and kills the child processes of a local fleet.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// The minimum time between restarts of one process, which prevents a tight crash loop.
const RESTART_AT_MOST_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Children {
    logs: PathBuf,
    members: BTreeMap<String, Member>,
}

struct Member {
    command: Command,
    log: PathBuf,
    child: Child,
    started: Instant,
}

impl Children {
    pub fn new(logs: PathBuf) -> Self {
        Self { logs, members: BTreeMap::new() }
    }

    pub fn add(&mut self, name: String, program: &Path, arguments: Vec<OsString>) -> anyhow::Result<()> {
        let log = self.logs.join(format!("{}.log", name.replace('/', "-")));
        let file = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .with_context(|| format!("cannot open {}", log.display()))?;
        let mut command = Command::new(program);
        command.env_remove(sunward_runtime::METRICS_VARIABLE);
        // A separate process group keeps the terminal's Ctrl-C from the child, so that `up`
        // controls the order of shutdown.
        command.args(arguments).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let child = command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
        self.members.insert(name, Member { command, log, child, started: Instant::now() });
        Ok(())
    }

    pub fn pids(&self) -> impl Iterator<Item = (String, i32)> {
        self.members.iter().map(|(name, member)| (name.clone(), member.child.id() as i32))
    }

    /// Restarts the processes that have died. Before the fleet is first ready, a process that exits
    /// is an error instead, because it is probably misconfigured.
    pub fn restart_dead(&mut self, has_been_ready: bool) -> anyhow::Result<()> {
        for (name, member) in &mut self.members {
            let Some(status) = member.child.try_wait()? else { continue };
            if !has_been_ready && status.code().is_some() {
                let log = fs::read_to_string(&member.log).unwrap_or_default();
                bail!(
                    "{name} ended with {status}: {}\nIts log is {}",
                    log.lines().last().unwrap_or_default(),
                    member.log.display()
                );
            }
            if member.started.elapsed() >= RESTART_AT_MOST_EVERY {
                note!("{name} ended with {status}; starting it again");
                member.started = Instant::now();
                match member.command.spawn() {
                    Ok(child) => member.child = child,
                    Err(error) => note!("cannot start {name}: {error}"),
                }
            }
        }
        Ok(())
    }

    pub fn hang_up(&self, name: &str) {
        self.members
            .get(name)
            .into_iter()
            .for_each(|member| _ = kill(Pid::from_raw(member.child.id() as i32), Signal::SIGHUP));
    }

    pub fn kill_all(&mut self) {
        self.members.values_mut().for_each(|member| _ = member.child.kill());
        self.members.values_mut().for_each(|member| _ = member.child.wait());
    }
}

/// Kills the processes left by an `up` that was itself killed. Pids are reused, so a process is
/// killed only if its command line names this fleet's `sites`. Rented nodes and jobs keep running,
/// and the new fleet adopts them.
pub(super) fn kill_orphans(pids_file: &Path, sites: &Path) {
    let pids: BTreeMap<String, i32> =
        fs::read(pids_file).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let is_under =
        |word: &[u8], folder: &Path| Path::new(std::ffi::OsStr::from_bytes(word)).starts_with(folder);
    for (name, pid) in pids.into_iter().filter(|(_, pid)| *pid > 0) {
        let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let names = |folder: &Path| command.split(|byte| *byte == 0).any(|word| is_under(word, folder));
        let is_leased = name.starts_with("node/") && names(&sites.with_file_name("state"));
        if names(sites) && !is_leased {
            _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
    }
}
