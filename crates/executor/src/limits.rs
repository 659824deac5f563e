//! The limits that the operating system sets on a node agent's open files, locked memory and processes.

use std::fs;
use std::io;
use std::path::Path;

use nix::unistd::Uid;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The highest limit on open files that the agent asks for, which is the kernel's usual ceiling.
const MAX_DESCRIPTORS: u64 = 1 << 20;

/// The most files that this process may have open.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The most bytes that this process may lock in memory, or `None` if there is no limit. RDMA needs none.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// Raises this process's limits on open files and locked memory as far as it may.
pub fn raise_limits() -> io::Result<()> {
    let up_to = |limit| setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
    up_to(None).or_else(|_| up_to(getrlimit(Resource::Memlock).maximum))?;
    set_descriptor_limit(descriptor_limit().max(MAX_DESCRIPTORS))
}

/// Sets the soft limit on open files to `limit`, or to the hard limit if that is lower.
pub(crate) fn set_descriptor_limit(limit: u64) -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = Some(limit.min(maximum.unwrap_or(u64::MAX)));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

/// The most processes and threads that this process and its descendants may have: the lowest of the limits of
/// the kernel, of the cgroups and of the user.
pub fn process_limit() -> u64 {
    let number = |file: &Path| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok();
    let of_kernel = ["pid_max", "threads-max"].map(|name| number(&Path::new("/proc/sys/kernel").join(name)));
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own_cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).map(Path::new);
    let of_cgroups = own_cgroup.into_iter().flat_map(Path::ancestors);
    let of_cgroups =
        of_cgroups.map(|cgroup| number(&Path::new("/sys/fs/cgroup").join(cgroup).join("pids.max")));
    // The user's limit does not apply to root, whose jobs run as other users.
    let of_user = getrlimit(Resource::Nproc).current.filter(|_| !Uid::effective().is_root());
    of_cgroups.chain(of_kernel).chain([of_user]).flatten().min().unwrap_or(u64::MAX)
}
