//! The production state machines on virtual time.
//!
//! [`World`] is the driver: it stands in for the network, disks, processes, stores and providers, and
//! makes no scheduling decision. [`replay`] feeds it a [`Scenario`] and keeps the ledger.

mod figures;
mod ledger;
mod replay;
mod scenario;
mod timeline;
mod world;

pub use figures::Figures;
pub use ledger::Ledger;
pub use replay::{ForecastMode, Replay, ReplayError, replay, round_for};
pub use scenario::Scenario;
pub use timeline::{Crossings, RegionUse, Timeline, add_run};
pub use world::{Backup, Crash, Faults, Forecaster, Observer, OnSignal, Program, TraceEvent, World};
