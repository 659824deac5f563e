//! Why a job is not running: either not yet, or never.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Booking;
use super::Crashes;
use crate::{
    Bytes, ClusterName, Condition, Cpus, DatasetName, Dependency, Duration, Gpus, JobId, MountName, NodeName,
    RegionName, SecretName, Timestamp, Usd,
};

/// Why a region or cluster can never run a job. Waiting will not help.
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
    FixedMount { mount: MountName, path: String },
    TooFar { latency: Option<Duration>, most: Duration },
}

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::StaysHome => write!(f, "jobs of this class stay in their home region"),
            Self::RegionNotAllowed => write!(f, "the region is not among the job's allowed regions"),
            Self::OutsideResidency { residency } => {
                write!(f, "the region is outside the jurisdiction {residency:?}")
            }
            Self::NoLawfulPath { residency } => {
                write!(f, "the route there crosses the hub, whose jurisdictions do not include {residency:?}")
            }
            Self::NoClusters => write!(f, "the region has no clusters"),
            Self::OtherGpuModel { asked, has } => {
                write!(f, "the job asks for {asked}, and the cluster has {has}")
            }
            Self::TooFewGpus { asked, has } => {
                write!(f, "the job asks for {asked} GPUs per node, and each node has {has}")
            }
            Self::TooFewCpus { asked, has } => {
                write!(f, "the job asks for {asked} CPUs per node, and each node has {has}")
            }
            Self::TooLittleMemory { asked, has } => {
                write!(f, "the job asks for {asked} of memory per node, and each node has {has}")
            }
            Self::TooFewNodes { asked, has } => {
                write!(f, "the job asks for {asked} nodes, and the cluster has {has}")
            }
            Self::TooLittleGpuMemory { asked, has } => {
                write!(f, "the job asks for {asked} of GPU memory, and would get {has}")
            }
            Self::MigSlices { model } => {
                write!(f, "the cluster has MIG slices; a job can use one by asking for {model}:1")
            }
            Self::MissingLabel { label } => write!(f, "the cluster lacks the label {label:?}"),
            Self::NoDataset { dataset } => {
                write!(f, "the region does not have the dataset {dataset} and may not fetch it")
            }
            Self::NoSecret { secret } => write!(f, "the region does not have the secret {secret}"),
            Self::NoContainers => {
                write!(f, "the job names an image, and the cluster does not run containers")
            }
            Self::NoMount { mount, has } => {
                write!(f, "the cluster has no mount named {mount}; it has {has:?}")
            }
            Self::FixedMount { mount, path } => {
                write!(f, "the cluster's pods can give the mount {mount} only at {path}")
            }
            Self::TooFar { latency: Some(latency), most } => {
                write!(f, "the region is {latency} from the job's home, and the job allows {most}")
            }
            Self::TooFar { latency: None, most } => {
                write!(f, "the job allows {most} from its home, and the topology gives that link no latency")
            }
            Self::NotOnSpot => {
                write!(f, "spot nodes need a short or resumable job, of a class that allows them")
            }
        }
    }
}

/// Why a provider did not create a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// The provider has no such node at present.
    SoldOut,
    /// The account may not have more such nodes.
    Quota,
    /// Any other failure. The call may have created part of the node.
    Fault,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::SoldOut => "is sold out",
            Self::Quota => "has reached the provider's quota",
            Self::Fault => "failed to start a node (see the region's log)",
        })
    }
}

/// Why a pending job has not started.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum WhyPending {
    Held,
    /// The job is held because its region was restored, and cannot tell whether it has already ended.
    FateUnknown,
    /// The job is held because its node has left the topology, and may still run it.
    NodeRemoved {
        node: NodeName,
    },
    Dependency {
        after: Dependency,
    },
    /// The job is a task of an array, and the array has not released it to the queue yet.
    Throttled,
    NotBefore {
        time: Timestamp,
    },
    /// A service keeps exiting as soon as it starts, so its next attempt is delayed until `time`.
    Restarting {
        crashes: Crashes,
        time: Timestamp,
    },
    /// The job would exceed the GPU limit of `holder`, which is a team or a class.
    OverLimit {
        holder: String,
        asked: Gpus,
        used: Gpus,
        limit: Gpus,
    },
    /// The job is not preemptible, so it cannot borrow GPUs that are guaranteed to others. Only
    /// `left` are not.
    CannotBorrow {
        asked: Gpus,
        left: Gpus,
    },
    /// The job has a reservation. Given the running jobs' time limits, it starts no later than
    /// `by`.
    Reserved {
        cluster: ClusterName,
        by: Timestamp,
    },
    /// There is capacity, but this job might still be running when the reservation of `job` begins.
    HeldFor {
        cluster: ClusterName,
        job: JobId,
        until: Timestamp,
    },
    /// `place` has a maintenance window, or is drained if `window` is `None`.
    Closed {
        place: String,
        window: Option<(Timestamp, Timestamp)>,
    },
    /// The cluster has too few free GPUs in total.
    Busy {
        cluster: ClusterName,
        asked: Gpus,
        free: Gpus,
    },
    /// The cluster has enough free GPUs in total, but too few nodes can each fit a rank.
    Fragmented {
        cluster: ClusterName,
        per_node: Gpus,
        nodes_asked: u16,
        nodes_with_room: usize,
    },
    /// The job would fit, but `nodes` of the cluster's nodes already run as many ranks as they can.
    RankLimit {
        cluster: ClusterName,
        nodes: usize,
    },
    /// `node` has taken itself out of service, as have `others` more nodes of its cluster.
    Unhealthy {
        node: NodeName,
        why: String,
        others: usize,
    },
    /// There is capacity, but other jobs are ahead in the queue.
    Queued {
        cluster: ClusterName,
        ahead: usize,
    },
    /// The job has a claim on GPUs, and is waiting for the attempts on them to stop.
    Clearing {
        cluster: ClusterName,
    },
    Renting {
        cluster: ClusterName,
        booting: usize,
        available: u32,
        /// The number of consecutive rented nodes that failed to start.
        failed: u32,
    },
    /// The cluster's provider refused its last request for a node, and is not asked for more before `until`.
    Refused {
        cluster: ClusterName,
        why: Refusal,
        until: Timestamp,
    },
    /// The job could rent nodes, but waiting may save `cost`. At `from`, the region rents without
    /// the planner's advice.
    NotRented {
        cluster: ClusterName,
        usd_per_gpu_hour: Usd,
        cost: Usd,
        from: Option<Timestamp>,
    },
    Booked(Booking),
    /// Renting would exceed the spending cap of `holder`, which is a team or the fleet. `asked` is
    /// the rent for the job's time limit, or for one billing period if that is shorter.
    OverCap {
        holder: String,
        cap: Usd,
        spent: Usd,
        committed: Usd,
        asked: Usd,
    },
    /// A dataset is being copied to the region. `failure` is the error of the last try, which will
    /// be repeated.
    Fetching {
        dataset: DatasetName,
        failure: Option<String>,
    },
    Moving {
        to: RegionName,
    },
    /// The holder is copying the job's checkpoint from another region. The checkpoint holds `kept`
    /// of the job's work.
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
                "{cluster} can fit {per_node} GPUs with the job's CPUs and memory on {nodes_with_room} \
                 nodes, and the job needs {nodes_asked}"
            ),
            Self::RankLimit { cluster, nodes } => {
                write!(f, "{cluster} has room, but {nodes} of its nodes cannot run any more jobs at once")
            }
            Self::Unhealthy { node, why, others: 0 } => write!(f, "node {node} is out of service: {why}"),
            Self::Unhealthy { node, why, others } => {
                write!(f, "node {node} and {others} more are out of service: {why}")
            }
            Self::FateUnknown => write!(
                f,
                "held, because its region was restored and cannot tell whether it has already run or been cancelled; release or cancel it"
            ),
            Self::NodeRemoved { node } => write!(
                f,
                "held, because {node} was removed from the topology and may still run it; stop the job there, then release or cancel it"
            ),
            Self::Held => write!(f, "held until released"),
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
                "the job asks for {asked} GPUs and only {left} are not guaranteed to others; only a preemptible job may borrow"
            ),
            Self::Reserved { cluster, by } => {
                write!(f, "nodes in {cluster} are reserved for this job, from {by} at the latest")
            }
            Self::HeldFor { cluster, job, until } => {
                write!(
                    f,
                    "free capacity in {cluster} is reserved for {job}, which starts by {until}; a shorter time limit might fit"
                )
            }
            Self::Closed { place, window: None } => write!(f, "{place} is drained"),
            Self::Closed { place, window: Some((from, until)) } => {
                write!(f, "{place} has maintenance from {from} to {until}")
            }
            Self::Queued { cluster, ahead } => write!(f, "queued for {cluster} behind {ahead} jobs"),
            Self::Clearing { cluster } => {
                write!(f, "GPUs are claimed in {cluster} while the jobs there save and stop")
            }
            Self::Renting { cluster, booting, available, failed } => {
                let nodes = if *booting == 1 { "node" } else { "nodes" };
                write!(f, "renting in {cluster}: {booting} {nodes} booting, {available} more available")?;
                match failed {
                    0 => Ok(()),
                    _ => write!(f, "; the last {failed} failed to start (see the region's log)"),
                }
            }
            Self::Refused { cluster, why, until } => {
                write!(f, "{cluster} {why}, and will be asked again from {until}")
            }
            Self::NotRented { cluster, usd_per_gpu_hour, cost, from } => {
                write!(
                    f,
                    "{cluster} costs {usd_per_gpu_hour} a GPU-hour, about {cost} for this job, and will be rented "
                )?;
                match from {
                    Some(from) => write!(f, "from {from} if needed"),
                    None => write!(f, "if the planner advises it"),
                }
            }
            Self::Booked(booking) => booking.fmt(f),
            Self::OverCap { holder, cap, spent, committed, asked } => write!(
                f,
                "{holder} has a cap of {cap}: {spent} is spent, {committed} is committed, and renting for the \
                 job could cost {asked} more"
            ),
            Self::Fetching { dataset, failure: None } => {
                write!(f, "the dataset {dataset} has not been fetched yet")
            }
            Self::Fetching { dataset, failure: Some(failure) } => {
                write!(f, "the dataset {dataset} could not be fetched, and will be retried: {failure}")
            }
            Self::Moving { to } => write!(f, "moving to {to}"),
            Self::RecoveringCheckpoint { from, kept } => {
                write!(f, "fetching its checkpoint from {from}, with {} of work", kept.rounded())
            }
            Self::Never { place, why } => write!(f, "{place} cannot run the job: {why}"),
        }
    }
}
