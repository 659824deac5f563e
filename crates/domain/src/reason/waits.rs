//! Why a job does not run, for now or for good.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Booking;
use super::Crashes;
use crate::{
    Bytes, ClusterName, Condition, Cpus, DatasetName, Dependency, Duration, Gpus, JobId, MountName,
    RegionName, SecretName, Timestamp, Usd,
};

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
    /// A service keeps ending as soon as it starts, so its next start is put off until `time`.
    Restarting {
        crashes: Crashes,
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
    /// Its holder is copying from another region a checkpoint that holds `kept` of its work.
    #[serde(rename = "salvaging")]
    RecoveringCheckpoint {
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
            Self::Restarting { crashes, time } => write!(f, "{crashes}; the next attempt starts at {time}"),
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
            Self::RecoveringCheckpoint { from, kept } => {
                write!(f, "fetching its checkpoint from {from}, with {} of work", kept.rounded())
            }
            Self::Never { place, why } => write!(f, "{place} cannot run it: {why}"),
        }
    }
}
