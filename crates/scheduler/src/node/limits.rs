//! How many ranks a node can run at once, given the limits that the operating system sets.

/// The descriptors that the agent keeps for itself: for its connections, its records and exec sessions.
const AGENT_DESCRIPTORS: u64 = 128;
/// The agent holds one descriptor for a running rank, and more while it transfers the rank's files or log.
const DESCRIPTORS_PER_RANK: u64 = 4;
/// The processes and threads that are kept for the agent and its helper programs.
const AGENT_PROCESSES: u64 = 128;
/// A rank has a supervisor, and usually a shell and a program with a few threads.
const PROCESSES_PER_RANK: u64 = 8;

/// The limits under which a node agent runs.
#[derive(Debug, Clone, Copy)]
pub struct SystemLimits {
    /// The most files that the agent may have open.
    pub descriptors: u64,
    /// The most processes and threads that the agent and its jobs may have together.
    pub processes: u64,
}

impl SystemLimits {
    /// The most ranks that the node can run at once. It is at least 1.
    pub fn max_ranks(self) -> u32 {
        let by_descriptors = self.descriptors.saturating_sub(AGENT_DESCRIPTORS) / DESCRIPTORS_PER_RANK;
        let by_processes = self.processes.saturating_sub(AGENT_PROCESSES) / PROCESSES_PER_RANK;
        by_descriptors.min(by_processes).clamp(1, u32::MAX.into()) as u32
    }
}
