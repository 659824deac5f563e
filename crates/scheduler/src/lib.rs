//! Sunward's scheduling decisions, as state machines.
//!
//! | Machine | Decides | Stores on disk |
//! |---|---|---|
//! | [`global`] | where movable jobs would be cheapest, using the [`planner`]; it only advises | nothing |
//! | [`region`] | which jobs run, stop and move, and which nodes are rented | jobs, leases, demand |
//! | [`cluster`] | which GPUs a job gets, and which jobs it preempts; it only proposes | nothing |
//! | [`node`] | when a process may start, and what to upload | its attempts |
//! | [`gc`] | which files a region's store takes and deletes | which regions are silent |
//!
//! A machine reads no clock, does no I/O and runs no forecasting model. A driver feeds it each [`Input`] and
//! carries out the [`Effects`] that it returns. The production driver uses real time, and the simulator uses
//! virtual time.

mod allocation;
pub mod cluster;
mod cost;
pub mod gc;
pub mod global;
mod link;
mod machine;
pub mod node;
pub mod planner;
pub mod region;
mod tuning;

pub use machine::{Effects, Envelope, Input, Machine};
