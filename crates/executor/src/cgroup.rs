//! Memory and CPU limits for jobs without a container. Cgroup v2 gives both, and v1 is used only for memory.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use sunward_domain::{Bytes, Cpus};
use sunward_protocol::agent::Limit;

use crate::tree;

const CONTROLLERS: [(&str, Limit); 2] = [("memory", Limit::Memory), ("cpu", Limit::Cpus)];
const PERIOD_MICROS: u64 = 100_000;
const V2_ROOT: &str = "/sys/fs/cgroup";
const V1_MEMORY_ROOT: &str = "/sys/fs/cgroup/memory";

/// The parent cgroup, under which each attempt gets its own.
#[derive(Clone)]
pub struct Cgroups {
    root: PathBuf,
    is_v1: bool,
    /// The limits whose controllers the host does not delegate to this cgroup.
    pub unenforced: Vec<Limit>,
}

impl Cgroups {
    /// The default parent cgroup. With v2 it is outside the agent's own cgroup, so that the service manager can
    /// restart the agent while jobs run. With v1 the service manager does not go by the memory hierarchy.
    pub fn usual_root() -> PathBuf {
        if is_v1(Path::new(V1_MEMORY_ROOT)) { Cgroup::own().0 } else { V2_ROOT.into() }.join("sunward")
    }

    pub fn open(root: &Path) -> io::Result<Self> {
        if root.parent().is_some_and(is_v1) {
            fs::create_dir_all(root)?;
            return Ok(Self { root: root.into(), is_v1: true, unenforced: vec![Limit::Cpus] });
        }
        let parent = root.parent().filter(|parent| parent.join("cgroup.controllers").exists());
        let parent = parent.ok_or_else(|| io::Error::other("it is not in a cgroup hierarchy"))?;
        let enable = |group: &Path, controller: &str| {
            fs::write(group.join("cgroup.subtree_control"), format!("+{controller}"))
        };
        // `memory` is enabled first. A cgroup that has processes of its own refuses `memory` but accepts
        // `cpu`, and after that no process could join its child groups.
        for (controller, _) in CONTROLLERS {
            if enable(parent, controller).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
                return Err(io::Error::other("its parent cgroup has processes of its own"));
            }
        }
        fs::create_dir_all(root)?;
        if fs::read_to_string(root.join("cgroup.type")).is_ok_and(|kind| kind.trim() != "domain") {
            return Err(io::Error::other("it is in a threaded cgroup subtree"));
        }
        let missing = CONTROLLERS.into_iter().filter(|(name, _)| enable(root, name).is_err());
        Ok(Self { root: root.into(), is_v1: false, unenforced: missing.map(|(_, limit)| limit).collect() })
    }

    /// Tests whether a cgroup can be created, by trying it with this `name`.
    pub fn probe(&self, name: &str) -> io::Result<()> {
        self.create(name, Cpus::default(), Bytes(0)).map(|cgroup| cgroup.remove())
    }

    /// Creates an attempt's cgroup. A limit of zero means no limit.
    pub fn create(&self, name: &str, cpus: Cpus, memory: Bytes) -> io::Result<Cgroup> {
        let path = self.root.join(name);
        fs::create_dir_all(&path)?;
        if memory.0 > 0 && !self.unenforced.contains(&Limit::Memory) {
            let (file, swap_file, swap) = if self.is_v1 {
                ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", memory.0)
            } else {
                ("memory.max", "memory.swap.max", 0)
            };
            fs::write(path.join(file), memory.0.to_string())?;
            // A kernel without swap has no such file.
            _ = fs::write(path.join(swap_file), swap.to_string());
        }
        if cpus.milli() > 0 && !self.unenforced.contains(&Limit::Cpus) {
            let micros = (cpus.milli() * PERIOD_MICROS / 1000).max(1000);
            fs::write(path.join("cpu.max"), format!("{micros} {PERIOD_MICROS}"))?;
        }
        Ok(Cgroup(path))
    }
}

fn is_v1(cgroup: &Path) -> bool {
    cgroup.join("memory.limit_in_bytes").exists()
}

/// One attempt's cgroup.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// The cgroup that accounts for this process's memory. In a container it is mounted as the root.
    pub(crate) fn own() -> Self {
        let (root, line) =
            if is_v1(Path::new(V1_MEMORY_ROOT)) { (V1_MEMORY_ROOT, ":memory:/") } else { (V2_ROOT, "0::/") };
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = memberships.lines().find_map(|text| Some(Path::new(root).join(text.split_once(line)?.1)));
        Self(own.filter(|path| path.exists()).unwrap_or_else(|| root.into()))
    }

    /// Moves the calling process into the cgroup.
    pub(crate) fn join(&self) -> io::Result<()> {
        fs::write(self.0.join("cgroup.procs"), "0")
    }

    /// The cgroup's own limit on memory, if it has one. V1 writes none as a number near 2^63.
    pub(crate) fn memory_limit(&self) -> Option<Bytes> {
        let limit = self.read("memory.max", "memory.limit_in_bytes")?;
        limit.trim().parse().ok().filter(|bytes| *bytes < 1 << 62).map(Bytes)
    }

    /// The number of the cgroup's processes that the kernel has killed for lack of memory.
    pub(crate) fn oom_kills(&self) -> u64 {
        let events = self.read("memory.events", "memory.oom_control").unwrap_or_default();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    /// Reads a control file that has different names in cgroup v2 and v1.
    fn read(&self, v2_name: &str, v1_name: &str) -> Option<String> {
        [v2_name, v1_name].into_iter().find_map(|name| fs::read_to_string(self.0.join(name)).ok())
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
