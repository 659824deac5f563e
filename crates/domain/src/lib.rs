//! The words that every part of Sunward shares: ids, quantities, jobs, files that people write,
//! the public API and the messages between agents. Nothing here decides anything.

#[macro_use]
mod scalar;

pub mod api;
pub mod axis;
mod batch;
pub mod carbon;
mod day;
pub mod demand;
pub mod document;
mod fit;
pub mod folders;
mod job;
mod names;
pub mod policy;
mod quantity;
pub mod reason;
mod spec;
pub mod table;
pub mod text;
mod time;
pub mod topology;
pub mod wire;
pub mod zone;

pub use batch::{Array, Condition, Dependency, NodeRange};
pub use day::Day;
pub use fit::{Account, Bid, Haste, Needs, Shape};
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
pub use spec::{Checkpoints, Class, Command, JobSpec, Signal};
pub use time::{Deadline, Duration, Timestamp};
pub use topology::{Purchase, Topology};
