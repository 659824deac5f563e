//! Sunward's model: ids, quantities, time, jobs, the topology and the policy, and the rules for where a job
//! can run. This crate reads no files and defines no messages.

#[macro_use]
pub mod scalar;

mod batch;
pub mod carbon;
mod class;
mod command;
mod daily;
mod day;
mod defaults;
pub mod demand;
mod file_set;
mod fit;
pub mod folders;
mod gpu_request;
mod job;
mod names;
mod owner;
pub mod policy;
mod quantity;
pub mod reason;
mod resources;
mod restart;
mod spec;
mod state;
pub mod text;
mod time;
pub mod topology;
pub mod validation;
pub mod zone;

pub use batch::{Array, Condition, Dependency, NodeRange};
pub use class::Class;
pub use command::Command;
pub use daily::Daily;
pub use day::Day;
pub use defaults::is_default;
pub use file_set::FileSet;
pub use fit::{Needs, SchedulingRequest, Shape, Urgency};
pub use gpu_request::{GpuModels, GpuRequest};
pub use job::{Attempt, Checkpoint, Ending, Job, Placement, Progress, Slot, Terms};
pub use names::{
    AttemptId, ClusterName, DatasetName, Digest, JobId, MountName, NodeName, ProjectName, RegionName,
    SecretName, TeamName, UserName,
};
pub use owner::{Account, Owner};
pub use policy::Policy;
pub use quantity::{Bytes, Cpus, Gpus, Usd};
pub use resources::Resources;
pub use restart::RestartTimes;
pub use scalar::ParseError;
pub use spec::{Checkpoints, JobSpec, Signal};
pub use state::{JobState, Outcome};
pub use time::{Deadline, Duration, Timestamp};
pub use topology::{Purchase, Topology};
