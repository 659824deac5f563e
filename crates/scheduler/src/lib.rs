//! Every decision that Sunward makes, as five state machines.
//!
//! | Machine | Decides | Keeps on disk |
//! |---|---|---|
//! | [`global`] | where movable jobs would be cheapest; it only advises | nothing |
//! | [`region`] | what runs, stops, moves and is rented; it commits | jobs, leases, demand |
//! | [`cluster`] | which GPUs and which victims; it only proposes | nothing |
//! | [`node`] | when a process may start, and what to upload | its attempts |
//! | [`gc`] | which files a region's store deletes | nothing |
//!
//! No machine has a clock, socket, thread or tensor. A driver feeds it [`Input`] and carries out its
//! [`Effects`], on real time in production and on virtual time in the simulator.

mod allocation;
pub mod cluster;
pub mod gc;
pub mod global;
mod link;
mod machine;
pub mod node;
pub mod planner;
pub mod region;

pub use machine::{Effects, Envelope, Input, Machine};
