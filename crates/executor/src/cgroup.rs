//! Memory and CPU limits for jobs without a container, through cgroup v2.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use sunward_domain::{Bytes, Cpus};

use crate::tree;

const CONTROLLERS: [&str; 2] = ["memory", "cpu"];
const PERIOD_MICROS: u64 = 100_000;

/// The parent cgroup, under which each attempt gets its own.
#[derive(Clone)]
pub struct Cgroups {
    root: PathBuf,
    /// The controllers that the host does not delegate to this cgroup.
    pub missing_controllers: Vec<&'static str>,
}

impl Cgroups {
    /// The default parent cgroup. It is outside the agent's own cgroup, so that the service manager can
    /// restart the agent while jobs run.
    pub const USUAL: &str = "/sys/fs/cgroup/sunward";

    pub fn open(root: &Path) -> io::Result<Self> {
        let parent = root.parent().filter(|parent| parent.join("cgroup.controllers").exists());
        let parent = parent.ok_or_else(|| io::Error::other("it is not in a cgroup v2 hierarchy"))?;
        let enable = |group: &Path, controller: &str| {
            fs::write(group.join("cgroup.subtree_control"), format!("+{controller}"))
        };
        // `memory` is enabled first. A cgroup that has processes of its own refuses `memory` but accepts
        // `cpu`, and after that no process could join its child groups.
        for controller in CONTROLLERS {
            if enable(parent, controller).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
                return Err(io::Error::other("its parent cgroup has processes of its own"));
            }
        }
        fs::create_dir_all(root)?;
        if fs::read_to_string(root.join("cgroup.type")).is_ok_and(|kind| kind.trim() != "domain") {
            return Err(io::Error::other("it is in a threaded cgroup subtree"));
        }
        Ok(Self {
            root: root.into(),
            missing_controllers: CONTROLLERS.into_iter().filter(|name| enable(root, name).is_err()).collect(),
        })
    }

    /// Tests whether a cgroup can be created, by trying it with this `name`.
    pub fn probe(&self, name: &str) -> io::Result<()> {
        self.create(name, Cpus::default(), Bytes(0)).map(|cgroup| cgroup.remove())
    }

    /// Creates an attempt's cgroup. A limit of zero means no limit.
    pub fn create(&self, name: &str, cpus: Cpus, memory: Bytes) -> io::Result<Cgroup> {
        let path = self.root.join(name);
        fs::create_dir_all(&path)?;
        if memory.0 > 0 && !self.missing_controllers.contains(&"memory") {
            fs::write(path.join("memory.max"), memory.0.to_string())?;
            // A kernel without swap has no such file.
            _ = fs::write(path.join("memory.swap.max"), "0");
        }
        if cpus.milli() > 0 && !self.missing_controllers.contains(&"cpu") {
            let micros = (cpus.milli() * PERIOD_MICROS / 1000).max(1000);
            fs::write(path.join("cpu.max"), format!("{micros} {PERIOD_MICROS}"))?;
        }
        Ok(Cgroup(path))
    }
}

/// One attempt's cgroup.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Moves the calling process into the cgroup.
    pub(crate) fn join(&self) -> io::Result<()> {
        fs::write(self.0.join("cgroup.procs"), "0")
    }

    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.0.join("memory.events")).unwrap_or_default();
        events.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }

    /// Kills the cgroup's remaining processes, and removes it.
    pub(crate) fn remove(&self) {
        tree::kill_all(|| {
            let members = fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default();
            members
                .lines()
                .filter_map(|pid| pid.parse().ok().filter(|pid| *pid > 0))
                .map(Pid::from_raw)
                .collect()
        });
        _ = fs::remove_dir(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_written_as_the_kernel_reads_them() {
        let host = tempfile::tempdir().unwrap();
        assert!(Cgroups::open(&host.path().join("jobs")).is_err());
        fs::write(host.path().join("cgroup.controllers"), "cpu memory").unwrap();
        let cgroups = Cgroups::open(&host.path().join("jobs")).unwrap();

        let limited = cgroups.create("a", Cpus::from_milli(2500), Bytes(1 << 30)).unwrap();
        let free = cgroups.create("b", Cpus::default(), Bytes(0)).unwrap();

        let read = |name| fs::read_to_string(limited.0.join(name)).unwrap();
        assert_eq!([read("cpu.max"), read("memory.max")], ["250000 100000", "1073741824"]);
        assert_eq!(fs::read_dir(free.0).unwrap().count(), 0);
    }
}
