//! Sunward's model: ids, quantities, time, jobs, the topology and the policy, and the rules for whether a
//! job fits. This crate reads no files and defines no messages.

#[macro_use]
pub mod scalar;

mod batch;
pub mod carbon;
mod daily;
mod day;
pub mod demand;
mod fit;
pub mod folders;
mod job;
mod names;
pub mod policy;
mod quantity;
pub mod reason;
mod spec;
pub mod text;
mod time;
pub mod topology;
pub mod validation;
pub mod zone;

pub use batch::{Array, Condition, Dependency, NodeRange};
pub use daily::Daily;
pub use day::Day;
pub use fit::{Account, Needs, SchedulingRequest, Shape, Urgency};
pub use job::{
    Attempt, Checkpoint, Ending, FileSet, Job, JobState, Outcome, Owner, Placement, Progress, Slot, Terms,
};
pub use names::{
    AttemptId, ClusterName, DatasetName, Digest, JobId, MountName, NodeName, ProjectName, RegionName,
    SecretName, TeamName, UserName,
};
pub use policy::Policy;
pub use quantity::{Bytes, Cpus, GpuRequest, Gpus, Usd};
pub use scalar::ParseError;
pub use spec::{Checkpoints, Class, Command, JobSpec, Signal, is_default};
pub use time::{Deadline, Duration, Timestamp};
pub use topology::{Purchase, Topology};
