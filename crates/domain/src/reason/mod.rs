//! Why a job waits, stops or moves, as data, with the figures that decided it.
//! The wording here is the only wording; no code matches on it.

mod planning;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Bytes, ClusterName, Condition, Cpus, DatasetName, Dependency, Duration, Gpus, JobId, JobState, MountName,
    NodeName, Outcome, RegionName, SecretName, TeamName, Timestamp, Usd, UserName,
};

pub use self::planning::{Booking, FleetNote, WhyMove};

/// Why a place can never run a job. Waiting will not help.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Unfit {
    StaysHome,
    RegionNotAllowed,
    OutsideResidency { residency: String },
    NoLawfulPath { residency: String },
    NoClusters,
    OtherGpuModel { asked: String, has: String },
    TooFewGpus { asked: Gpus, has: u16 },
    TooFewCpus { asked: Cpus, has: Cpus },
    TooLittleMemory { asked: Bytes, has: Bytes },
    TooFewNodes { asked: u16, has: u32 },
    NotOnSpot,
    TooLittleGpuMemory { asked: Bytes, has: Bytes },
    MigSlices { model: String },
    MissingLabel { label: String },
    NoDataset { dataset: DatasetName },
    NoSecret { secret: SecretName },
    NoContainers,
    NoMount { mount: MountName, has: Vec<MountName> },
    TooFar { latency: Option<Duration>, most: Duration },
}

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::StaysHome => write!(f, "the job's class stays in its home region"),
            Self::RegionNotAllowed => write!(f, "it is not among the job's regions"),
            Self::OutsideResidency { residency } => write!(f, "it is outside the jurisdiction {residency:?}"),
            Self::NoLawfulPath { residency } => {
                write!(f, "the way there crosses the hub, whose jurisdictions do not include {residency:?}")
            }
            Self::NoClusters => write!(f, "it has no clusters"),
            Self::OtherGpuModel { asked, has } => write!(f, "the job asks for {asked}, and it has {has}"),
            Self::TooFewGpus { asked, has } => {
                write!(f, "the job asks for {asked} GPUs a node, and it has {has}")
            }
            Self::TooFewCpus { asked, has } => {
                write!(f, "the job asks for {asked} CPUs a node, and it has {has}")
            }
            Self::TooLittleMemory { asked, has } => {
                write!(f, "the job asks for {asked} a node, and it has {has}")
            }
            Self::TooFewNodes { asked, has } => write!(f, "the job asks for {asked} nodes, and it has {has}"),
            Self::TooLittleGpuMemory { asked, has } => {
                write!(f, "the job asks for {asked} of GPU memory, and would get {has}")
            }
            Self::MigSlices { model } => {
                write!(f, "it has MIG slices, of which a job can have one, by asking for {model}:1")
            }
            Self::MissingLabel { label } => write!(f, "it lacks the label {label:?}"),
            Self::NoDataset { dataset } => write!(f, "it neither has the dataset {dataset} nor may fetch it"),
            Self::NoSecret { secret } => write!(f, "it does not have the secret {secret}"),
            Self::NoContainers => write!(f, "the job names an image, and it runs no containers"),
            Self::NoMount { mount, has } => write!(f, "it offers no mount named {mount}; it has {has:?}"),
            Self::TooFar { latency: Some(latency), most } => {
                write!(f, "it is {latency} from the job's home, and the job allows {most}")
            }
            Self::TooFar { latency: None, most } => {
                write!(f, "the job allows {most} from its home, and the topology gives that link no latency")
            }
            Self::NotOnSpot => {
                write!(f, "it is spot, which the job's class bars or which needs a short or resumable job")
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum WhyPending {
    Held,
    Dependency {
        after: Dependency,
    },
    /// Its array has not let it go yet.
    Throttled,
    NotBefore {
        time: Timestamp,
    },
    /// `holder` is a team or a class.
    OverLimit {
        holder: String,
        asked: Gpus,
        used: Gpus,
        limit: Gpus,
    },
    /// It cannot be preempted, and what is left is guaranteed to others.
    CannotBorrow {
        asked: Gpus,
        left: Gpus,
    },
    /// It has a reservation, and by the time limits of others starts no later than `by`.
    Reserved {
        cluster: ClusterName,
        by: Timestamp,
    },
    /// There is room, but the job might still be running when another's reservation begins.
    HeldFor {
        cluster: ClusterName,
        job: JobId,
        until: Timestamp,
    },
    /// Drained if `window` is `None`.
    Closed {
        place: String,
        window: Option<(Timestamp, Timestamp)>,
    },
    /// Too few GPUs are free in all.
    Busy {
        cluster: ClusterName,
        asked: Gpus,
        free: Gpus,
    },
    /// Enough GPUs are free, but too few nodes have room for a rank.
    Fragmented {
        cluster: ClusterName,
        per_node: Gpus,
        nodes_asked: u16,
        nodes_with_room: usize,
    },
    /// There is room, and the job's turn has not come.
    Queued {
        cluster: ClusterName,
        ahead: usize,
    },
    /// Room is held for the job while other attempts stop.
    Clearing {
        cluster: ClusterName,
    },
    Renting {
        cluster: ClusterName,
        booting: usize,
        available: u32,
        /// Nodes in a row that never came up.
        failed: u32,
    },
    /// `cost` is what waiting may save, and `from` is when the region will rent by itself.
    NotRented {
        cluster: ClusterName,
        usd_per_gpu_hour: Usd,
        cost: Usd,
        from: Option<Timestamp>,
    },
    Booked(Booking),
    /// `holder` is a team or the fleet. `asked` is the rent for the job's time limit, or for a period if that is less.
    OverCap {
        holder: String,
        cap: Usd,
        spent: Usd,
        committed: Usd,
        asked: Usd,
    },
    /// With `failure`, it is tried again.
    Fetching {
        dataset: DatasetName,
        failure: Option<String>,
    },
    Moving {
        to: RegionName,
    },
    /// Its home has taken it back, and is copying a checkpoint that holds `kept` of its work.
    Salvaging {
        from: RegionName,
        kept: Duration,
    },
    Never {
        place: String,
        why: Unfit,
    },
}

impl fmt::Display for WhyPending {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Busy { cluster, asked, free } => {
                write!(f, "{cluster} is busy: {asked} GPUs asked, {free} free")
            }
            Self::Fragmented { cluster, per_node, nodes_asked, nodes_with_room } => write!(
                f,
                "{cluster} has room for {per_node} GPUs with the job's CPUs and memory on {nodes_with_room} \
                 nodes, and the job needs {nodes_asked}"
            ),
            Self::Held => write!(f, "held until it is released"),
            Self::Dependency { after: Dependency { job, on } } => match on {
                Condition::Any => write!(f, "waiting for {job} to end"),
                _ => write!(f, "waiting for the {on} of {job}"),
            },
            Self::Throttled => write!(f, "waiting for its turn in the array"),
            Self::NotBefore { time } => write!(f, "not to start before {time}"),
            Self::OverLimit { holder, asked, used, limit } => {
                write!(
                    f,
                    "{holder} has a limit of {limit} GPUs: {used} are in use, and the job asks for {asked}"
                )
            }
            Self::CannotBorrow { asked, left } => write!(
                f,
                "the job asks for {asked} GPUs and {left} are not guaranteed to others; only a preemptible job may borrow"
            ),
            Self::Reserved { cluster, by } => {
                write!(f, "nodes in {cluster} are reserved for it, from {by} at the latest")
            }
            Self::HeldFor { cluster, job, until } => {
                write!(
                    f,
                    "the room in {cluster} is reserved for {job}, which starts by {until}; a shorter time limit might fit"
                )
            }
            Self::Closed { place, window: None } => write!(f, "{place} is drained"),
            Self::Closed { place, window: Some((from, until)) } => {
                write!(f, "{place} has maintenance from {from} to {until}")
            }
            Self::Queued { cluster, ahead } => write!(f, "queued for {cluster} behind {ahead} jobs"),
            Self::Clearing { cluster } => {
                write!(f, "room is held in {cluster} while the jobs there save and stop")
            }
            Self::Renting { cluster, booting, available, failed } => {
                write!(f, "renting in {cluster}: {booting} nodes booting, {available} more on offer")?;
                match failed {
                    0 => Ok(()),
                    _ => write!(
                        f,
                        "; the last {failed} never came up, and an operator finds why in the region's log"
                    ),
                }
            }
            Self::NotRented { cluster, usd_per_gpu_hour, cost, from } => {
                write!(
                    f,
                    "{cluster} costs {usd_per_gpu_hour} a GPU-hour, about {cost} for this job, and is rented "
                )?;
                match from {
                    Some(from) => write!(f, "from {from} if need be"),
                    None => write!(f, "if the planner advises it"),
                }
            }
            Self::Booked(booking) => booking.fmt(f),
            Self::OverCap { holder, cap, spent, committed, asked } => write!(
                f,
                "{holder} has a cap of {cap}: {spent} is spent, {committed} is committed, and renting for the \
                 job could take {asked} more"
            ),
            Self::Fetching { dataset, failure: None } => write!(f, "the dataset {dataset} is not here yet"),
            Self::Fetching { dataset, failure: Some(failure) } => {
                write!(f, "the dataset {dataset} could not be fetched, and is tried again: {failure}")
            }
            Self::Moving { to } => write!(f, "moving to {to}"),
            Self::Salvaging { from, kept } => {
                write!(f, "fetching its checkpoint from {from}, with {} of work", kept.rounded())
            }
            Self::Never { place, why } => write!(f, "never in {place}: {why}"),
        }
    }
}

/// What entitles one job to another's GPUs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Rule {
    /// The victim is elastic, and goes on with fewer nodes.
    Shrink,
    Priority {
        theirs: u16,
        own: u16,
    },
    /// Both have deadlines, and the victim has more time to spare.
    Deadline,
    /// Both are short of time, and only the victim may run in another region.
    Bound,
    /// The victim has time to spare, and is small. Without it, a larger job can use the idle GPUs around it.
    Packing,
    /// The other team is within its share or guarantee, and the victim's is `over` its own.
    Share {
        team: TeamName,
        over: Gpus,
    },
}

/// Why an attempt was told to stop.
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
    },
    NodeLost {
        node: NodeName,
    },
}

impl Stop {
    /// Whether what the job saves on the way out is worth committing.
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
            Self::Preempted { by, rule: Rule::Shrink } => write!(f, "shrinking to make room for {by}"),
            Self::Preempted { by, rule: Rule::Priority { theirs, own } } => {
                write!(f, "preempted by {by}, whose priority {theirs} is above its {own}")
            }
            Self::Preempted { by, rule: Rule::Deadline } => {
                write!(f, "preempted by {by}, which has less time to spare before its deadline")
            }
            Self::Preempted { by, rule: Rule::Bound } => {
                write!(f, "preempted by {by}, which is as short of time and may run in no other region")
            }
            Self::Preempted { by, rule: Rule::Packing } => {
                write!(
                    f,
                    "making way for {by}, which is larger and can use the GPUs that stood idle around it"
                )
            }
            Self::Preempted { by, rule: Rule::Share { team, over } } => {
                write!(
                    f,
                    "preempted by {by}, as team {team} takes back its share and this team is {over} GPUs over its own"
                )
            }
            Self::Growing { from, to } => write!(f, "growing from {from} to {to} nodes"),
            Self::Closed { node, is_drain: true } => write!(f, "node {node} is drained"),
            Self::Closed { node, is_drain: false } => write!(f, "node {node} is about to have maintenance"),
            Self::Moving { to } => write!(f, "moving to {to}"),
            Self::RankFailed { rank: 0, code } => write!(f, "exited with code {code}"),
            Self::RankFailed { rank, code } => write!(f, "rank {rank} exited with code {code}"),
            Self::Unprepared { rank, message, .. } => write!(f, "rank {rank} could not start: {message}"),
            Self::FilledDisk { node, bytes } => {
                write!(
                    f,
                    "the disk of node {node} was nearly full, and it had the most there: {}",
                    bytes.rounded()
                )
            }
            Self::Notice { node } => write!(f, "node {node} is about to be reclaimed"),
            Self::GpuFault { node, gpu, why } => write!(f, "GPU {gpu} of node {node} failed: {why}"),
            Self::Reclaimed { node } => write!(f, "node {node} was reclaimed"),
            Self::NodeLost { node } => write!(f, "its processes on node {node} were lost"),
        }
    }
}

/// One line of a job's history.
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
    },
    Renting {
        cluster: ClusterName,
        usd_per_gpu_hour: Usd,
        cost: Usd,
        start_by: Option<Timestamp>,
    },
    Booked(Booking),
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
    /// `is_held` for an exclusive job, which may be running there still.
    TakenBack {
        from: RegionName,
        is_held: bool,
    },
    /// `from` is `None` if no checkpoint could be reached.
    Salvaged {
        from: Option<RegionName>,
        kept: Duration,
    },
    /// Said by a region that was declared lost and has come back.
    Superseded {
        state: JobState,
        attempts: u32,
    },
    Adopted {
        attempt: u32,
    },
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
                if *resumes { write!(f, ", to resume from its checkpoint") } else { Ok(()) }
            }
            Self::Stopping { attempt, why } => write!(f, "stopping attempt {attempt}: {why}"),
            Self::Saved { attempt, bytes } => {
                write!(f, "attempt {attempt} saved a checkpoint of {}", Bytes(*bytes).rounded())
            }
            Self::CheckpointRefused { attempt, message } => {
                write!(f, "files of attempt {attempt} were not committed: {message}")
            }
            Self::Ended { attempt, outcome } => write!(f, "attempt {attempt} ended: {outcome}"),
            Self::Renting { cluster, usd_per_gpu_hour, cost, start_by } => {
                write!(f, "renting in {cluster} at {usd_per_gpu_hour} a GPU-hour, about {cost} in all, ")?;
                match start_by {
                    Some(start_by) => write!(f, "to start by {start_by}"),
                    None => write!(f, "as no paid-for cluster here can run it"),
                }
            }
            Self::Booked(booking) => booking.fmt(f),
            Self::Advised { to, why } => {
                write!(f, "would go to {to}, were the planner not only advising: {why}")
            }
            Self::MoveBegun { to, why } => write!(f, "going to {to}: {why}"),
            Self::MoveAbandoned { to, message } => write!(f, "not moved to {to}: {message}"),
            Self::TakenBack { from, is_held } => {
                write!(f, "taken back by its home, as its record in {from} is lost")?;
                if *is_held {
                    write!(f, "; it is exclusive, so release it once nothing can be running there")
                } else {
                    Ok(())
                }
            }
            Self::Salvaged { from: Some(from), kept } => {
                write!(f, "goes on from its checkpoint in {from}, with {} of work", kept.rounded())
            }
            Self::Salvaged { from: None, .. } => {
                write!(f, "starts over, as no checkpoint of it can be reached")
            }
            Self::Superseded { state, attempts } => write!(
                f,
                "superseded, as its home has taken it back: here it was {state} after {attempts} attempts"
            ),
            Self::Adopted { attempt } => {
                write!(f, "attempt {attempt} was found running after a restore, and goes on")
            }
            Self::Changed { by, what } => write!(f, "{by} {what}"),
            Self::Arrived { from, to } => write!(f, "handed over from {from} to {to}"),
        }
    }
}
