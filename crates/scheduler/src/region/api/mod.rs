//! Serves requests. `submit`, `changes` and `operations` change the state. The other modules only read it.

pub mod changes;
pub mod explain;
pub mod fleet_status;
pub mod job_status;
pub mod operations;
pub mod purge;
pub mod renumbered;
mod resubmission;
pub mod routing;
pub mod submit;
pub mod usage;
