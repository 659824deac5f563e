//! Why an attempt stops.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Duration, Gpus, JobId, NodeName, Outcome, TeamName, is_default};

/// The rule that allows one job to preempt another, which is called the victim.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Rule {
    /// The victim is elastic, and continues with fewer nodes.
    Shrink,
    /// The preempting job's priority (`theirs`) is higher than the victim's (`own`).
    Priority { theirs: u16, own: u16 },
    /// Both jobs have deadlines, and the victim has more slack.
    Deadline,
    /// Both jobs are near their deadlines, and only the victim can run in another region.
    Bound,
    /// The victim is small and has slack. Stopping it lets a larger job use the idle GPUs on the
    /// same nodes. Only the histories that version 0.1.0 stored contain this rule.
    Packing,
    /// The preempting job's `team` is within its share or guarantee, and the victim's team exceeds
    /// its own by `over`.
    Share { team: TeamName, over: Gpus },
}

/// Why an attempt was stopped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Stop {
    Cancelled,
    TimeLimit {
        limit: Duration,
    },
    Preempted {
        by: JobId,
        rule: Rule,
    },
    Growing {
        from: u16,
        to: u16,
    },
    /// The node is being drained, or is about to enter a maintenance window.
    Closed {
        node: NodeName,
        is_drain: bool,
    },
    Moving {
        to: String,
    },
    RankFailed {
        rank: u16,
        code: i32,
        /// Whether a signal killed the rank. If so, `code` is 128 plus the signal's number.
        #[serde(default, skip_serializing_if = "is_default")]
        by_signal: bool,
        /// Whether the kernel had killed one of the rank's processes for lack of memory.
        #[serde(default, skip_serializing_if = "is_default")]
        out_of_memory: bool,
    },
    /// A node could not fetch the job's files or start its supervisor.
    Unprepared {
        rank: u16,
        message: String,
        damaged_checkpoint: bool,
    },
    FilledDisk {
        node: NodeName,
        bytes: Bytes,
    },
    /// The node is about to be reclaimed.
    Notice {
        node: NodeName,
    },
    Reclaimed {
        node: NodeName,
    },
    GpuFault {
        node: NodeName,
        gpu: u16,
        why: String,
        /// Whether the fault is an Xid error, which a program can cause.
        #[serde(default, skip_serializing_if = "is_default")]
        is_quarantine: bool,
    },
    NodeLost {
        node: NodeName,
        /// What was wrong with the node, if it still answered and said so itself.
        #[serde(default, skip_serializing_if = "is_default")]
        fault: Option<String>,
    },
}

impl Stop {
    /// The stop for a node that has lost the job's processes without saying why.
    pub fn node_lost(node: NodeName) -> Self {
        Self::NodeLost { node, fault: None }
    }

    /// Whether Sunward chose to stop a healthy job. If so, a clean exit shows that the job's save
    /// is complete.
    pub fn is_ours(&self) -> bool {
        self.wants_save() || matches!(self, Self::Cancelled | Self::TimeLimit { .. })
    }

    /// Whether the job is being stopped so that it can resume from what it saves.
    pub fn wants_save(&self) -> bool {
        matches!(
            self,
            Self::Preempted { .. }
                | Self::Moving { .. }
                | Self::Growing { .. }
                | Self::Closed { .. }
                | Self::Notice { .. }
        )
    }

    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Cancelled => Outcome::Cancelled,
            Self::TimeLimit { .. } => Outcome::TimedOut,
            Self::Preempted { rule: Rule::Shrink, .. } | Self::Growing { .. } => Outcome::Resized,
            Self::Preempted { .. } | Self::Closed { .. } => Outcome::Preempted,
            Self::Moving { .. } => Outcome::Migrated,
            Self::RankFailed { .. } | Self::Unprepared { .. } | Self::FilledDisk { .. } => Outcome::Failed,
            Self::Notice { .. } | Self::Reclaimed { .. } => Outcome::Reclaimed,
            Self::GpuFault { .. } | Self::NodeLost { .. } => Outcome::Lost,
        }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cancelled => write!(f, "cancelled"),
            Self::TimeLimit { limit } => write!(f, "reached its time limit of {limit}"),
            Self::Preempted { by, rule: Rule::Shrink } => write!(f, "shrinking to free nodes for {by}"),
            Self::Preempted { by, rule: Rule::Priority { theirs, own } } => {
                write!(f, "preempted by {by}, whose priority {theirs} is above this job's {own}")
            }
            Self::Preempted { by, rule: Rule::Deadline } => {
                write!(f, "preempted by {by}, which has less slack before its deadline")
            }
            Self::Preempted { by, rule: Rule::Bound } => {
                write!(
                    f,
                    "preempted by {by}, which is also near its deadline and cannot run in another region"
                )
            }
            Self::Preempted { by, rule: Rule::Packing } => {
                write!(f, "preempted by {by}, a larger job that can also use the idle GPUs on the same nodes")
            }
            Self::Preempted { by, rule: Rule::Share { team, over } } => {
                write!(
                    f,
                    "preempted by {by}, because team {team} is taking back its share and this job's team is {over} GPUs over its own"
                )
            }
            Self::Growing { from, to } => write!(f, "growing from {from} to {to} nodes"),
            Self::Closed { node, is_drain: true } => write!(f, "node {node} is drained"),
            Self::Closed { node, is_drain: false } => write!(f, "node {node} is about to enter maintenance"),
            Self::Moving { to } => write!(f, "moving to {to}"),
            Self::RankFailed { rank, code, by_signal, out_of_memory } => {
                if *rank > 0 {
                    write!(f, "rank {rank} ")?;
                }
                match (signal_name(code - 128), by_signal) {
                    _ if *out_of_memory => {
                        write!(
                            f,
                            "ran out of memory, and exited with code {code}; ask for more with `memory`"
                        )
                    }
                    (Some(name), true) => write!(f, "was killed by {name}"),
                    (None, true) => write!(f, "was killed by signal {}", code - 128),
                    (Some(name), false) => {
                        write!(
                            f,
                            "exited with code {code}, as a shell does when its program is killed by {name}"
                        )
                    }
                    (None, false) => write!(f, "exited with code {code}"),
                }
            }
            Self::Unprepared { rank, message, .. } => write!(f, "rank {rank} could not start: {message}"),
            Self::FilledDisk { node, bytes } => {
                write!(
                    f,
                    "the disk of node {node} was nearly full, and this job had filled it, using {}",
                    bytes.rounded()
                )
            }
            Self::Notice { node } => write!(f, "node {node} is about to be reclaimed"),
            Self::GpuFault { node, gpu, why, .. } => write!(f, "GPU {gpu} of node {node} failed: {why}"),
            Self::Reclaimed { node } => write!(f, "node {node} was reclaimed"),
            Self::NodeLost { node, fault: None } => write!(f, "the job's processes on node {node} were lost"),
            Self::NodeLost { node, fault: Some(fault) } => write!(f, "node {node} failed the job: {fault}"),
        }
    }
}

/// A run of consecutive attempts, up to the latest, that each exited within a minute without being
/// stopped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Crashes {
    pub count: usize,
    /// How the latest attempt ended.
    pub last: String,
}

impl fmt::Display for Crashes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self { count: 1, last } => write!(f, "its last attempt ended within a minute ({last})"),
            Self { count, last } => {
                write!(f, "in a crash loop: {count} attempts in a row ended within a minute ({last})")
            }
        }
    }
}

/// Returns the name of a signal, given its number on Linux.
fn signal_name(number: i32) -> Option<String> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
        CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let name = NAMES.split(' ').nth(usize::try_from(number - 1).ok()?)?;
    Some(format!("SIG{name}"))
}
