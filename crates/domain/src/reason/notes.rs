//! The entries of a job's history.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Booking, Refusal, Stop, WhyMove, WhyPending};
use crate::{
    Bytes, ClusterName, Duration, JobId, JobState, NodeName, Outcome, RegionName, Timestamp, Usd, UserName,
    is_default,
};

/// One entry in a job's history, as `sunward explain` shows it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Note {
    Placed {
        attempt: u32,
        cluster: ClusterName,
        first_node: NodeName,
        waited: Duration,
        resumes: bool,
    },
    Stopping {
        attempt: u32,
        why: Stop,
    },
    Saved {
        attempt: u32,
        bytes: u64,
    },
    CheckpointRefused {
        attempt: u32,
        message: String,
    },
    Ended {
        attempt: u32,
        outcome: Outcome,
        /// The attempt's work since its last checkpoint, which the job must repeat.
        #[serde(default, skip_serializing_if = "is_default")]
        lost: Duration,
        /// Whether the next attempt uses the previous checkpoint, because the latest may be
        /// damaged.
        #[serde(default, skip_serializing_if = "is_default")]
        falls_back: bool,
    },
    Renting {
        cluster: ClusterName,
        usd_per_gpu_hour: Usd,
        cost: Usd,
        start_by: Option<Timestamp>,
    },
    /// The provider did not supply the nodes that the job was renting.
    Refused {
        cluster: ClusterName,
        why: Refusal,
    },
    Booked(Booking),
    /// A move that the planner recommended in advise mode, and that was not made.
    Advised {
        to: ClusterName,
        why: WhyMove,
    },
    MoveBegun {
        to: String,
        why: WhyMove,
    },
    MoveAbandoned {
        to: RegionName,
        message: String,
    },
    Arrived {
        from: RegionName,
        to: RegionName,
    },
    Changed {
        by: UserName,
        what: String,
    },
    /// The home took the job back from a lost region. An exclusive job is then held (`is_held`),
    /// because it may still be running there.
    TakenBack {
        from: RegionName,
        is_held: bool,
    },
    /// The result of searching for the checkpoint of a job that was taken back. `from` is `None` if
    /// none was reachable.
    #[serde(rename = "salvaged")]
    CheckpointRecovered {
        from: Option<RegionName>,
        kept: Duration,
        /// Why a newer checkpoint could not be copied, if that was tried.
        #[serde(default, skip_serializing_if = "is_default")]
        failure: Option<String>,
    },
    /// The job's state in a region that was declared lost and has returned, after the home took the
    /// job back.
    Superseded {
        state: JobState,
        attempts: u32,
    },
    /// A restored region found this attempt still running, and kept it.
    Adopted {
        attempt: u32,
    },
    /// A restored region cannot tell whether the job has already ended, and has put it on hold.
    FateUnknown,
    /// The job was given the id `from` by a region that had yet to learn of its earlier jobs.
    Renumbered {
        from: JobId,
    },
    NodeRemoved {
        node: NodeName,
    },
}

impl Note {
    /// The start of a message from outside the region, short enough that a job's history stays bounded.
    pub fn shorten(message: &str) -> String {
        message.chars().take(300).collect()
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Placed { attempt, cluster, first_node, waited, resumes } => {
                write!(
                    f,
                    "attempt {attempt} placed in {cluster} on {first_node} after {}",
                    waited.rounded()
                )?;
                if *resumes { write!(f, ", resuming from its checkpoint") } else { Ok(()) }
            }
            Self::Stopping { attempt, why } => write!(f, "stopping attempt {attempt}: {why}"),
            Self::Saved { attempt, bytes } => {
                write!(f, "attempt {attempt} committed a checkpoint of {}", Bytes(*bytes).rounded())
            }
            Self::CheckpointRefused { attempt, message } => {
                write!(
                    f,
                    "the last files of attempt {attempt} were not committed, so any earlier checkpoint stays: {message}"
                )
            }
            Self::Ended { attempt, falls_back: true, .. } => {
                write!(
                    f,
                    "attempt {attempt} failed at startup; the next attempt uses the previous checkpoint"
                )
            }
            Self::Ended { attempt, outcome, lost: Duration::ZERO, .. } => {
                write!(f, "attempt {attempt} ended: {outcome}")
            }
            Self::Ended { attempt, outcome, lost, .. } => {
                write!(f, "attempt {attempt} ended: {outcome}; its last {} of work is lost", lost.rounded())
            }
            Self::Renting { cluster, usd_per_gpu_hour, cost, start_by } => {
                write!(f, "renting in {cluster} at {usd_per_gpu_hour} a GPU-hour, about {cost} in total, ")?;
                match start_by {
                    Some(start_by) => write!(f, "to start by {start_by}"),
                    None => write!(f, "because no paid-for cluster here can run the job"),
                }
            }
            Self::Refused { cluster, why } => write!(f, "not rented: {cluster} {why}"),
            Self::Booked(booking) => booking.fmt(f),
            Self::Advised { to, why } => {
                write!(f, "would move to {to}, but the planner is in advise mode: {why}")
            }
            Self::MoveBegun { to, why } => write!(f, "starting a move to {to}: {why}"),
            Self::MoveAbandoned { to, message } => write!(f, "not moved to {to}: {message}"),
            Self::TakenBack { from, is_held } => {
                write!(f, "taken back by its home region, because its state in {from} was lost")?;
                if *is_held {
                    write!(f, "; the job is exclusive, so release it once it cannot be running there")
                } else {
                    Ok(())
                }
            }
            Self::CheckpointRecovered { from, kept, failure } => {
                match (from, *kept) {
                    (Some(from), Duration::ZERO) => write!(f, "resumes from its checkpoint in {from}")?,
                    (Some(from), kept) => {
                        write!(f, "resumes from its checkpoint in {from}, with {} of work", kept.rounded())?
                    }
                    (None, _) => write!(f, "starts over, because none of its checkpoints is reachable")?,
                }
                failure.as_ref().map_or(Ok(()), |failure| write!(f, "; {failure}"))
            }
            Self::Superseded { state, attempts } => write!(
                f,
                "superseded, because its home region took it back; here the job was {state} after {attempts} attempts"
            ),
            Self::Adopted { attempt } => {
                write!(f, "attempt {attempt} was found running after a restore, and continues")
            }
            Self::NodeRemoved { node } => WhyPending::NodeRemoved { node: node.clone() }.fmt(f),
            Self::FateUnknown => WhyPending::FateUnknown.fmt(f),
            Self::Renumbered { from } => {
                write!(
                    f,
                    "submitted as {from}, an id that the region had given to another job before it was restored"
                )
            }
            Self::Changed { by, what } => write!(f, "{by} {what}"),
            Self::Arrived { from, to } => write!(f, "handed off from {from} to {to}"),
        }
    }
}
