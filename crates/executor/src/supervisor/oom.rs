//! Finds out whether the kernel has killed a job's process for lack of memory.

use std::io::Write;

use sunward_protocol::agent::Exit;

use crate::Cgroup;
use crate::tree::KILLED;

pub(super) struct OomWatch {
    cgroup: Cgroup,
    kills_before: u64,
    /// Whether other jobs are in the cgroup too. A kill then counts only if the job ended as a killed one does.
    is_shared: bool,
}

impl OomWatch {
    /// Watches a cgroup that has only the job in it.
    pub fn of(cgroup: Cgroup) -> Self {
        Self { kills_before: cgroup.oom_kills(), cgroup, is_shared: false }
    }

    /// Watches the agent's cgroup, for a job that has none of its own.
    pub fn of_node() -> Self {
        Self { is_shared: true, ..Self::of(Cgroup::own()) }
    }

    /// Records any kill in the job's `log`, and in its `exit` if that is a failure.
    pub fn explain(self, mut exit: Exit, log: &mut dyn Write) -> Exit {
        let may_be_ours = !self.is_shared || matches!(exit, Exit::Finished { code: KILLED, .. });
        if may_be_ours && self.cgroup.oom_kills() > self.kills_before {
            let limit = self.cgroup.memory_limit().filter(|_| !self.is_shared);
            let limit = limit
                .map(|limit| format!(", at this job's limit of {}", limit.rounded()))
                .unwrap_or_default();
            _ = writeln!(
                log,
                "sunward: a process was killed for lack of memory{limit}; ask for more with `memory`"
            );
            if let Exit::Finished { code: 1.., out_of_memory, .. } = &mut exit {
                *out_of_memory = true;
            }
        }
        exit
    }
}
