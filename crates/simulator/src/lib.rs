//! The production state machines on virtual time.
//!
//! [`World`] is the driver. It simulates the network, disks, processes, stores and providers, and makes no
//! scheduling decision. [`replay()`] submits the jobs of a [`Scenario`] to it, and returns the [`Ledger`].

mod figures;
mod ledger;
mod replay;
mod scenario;
mod sizing;
mod timeline;
mod world;

pub use figures::Figures;
pub use ledger::Ledger;
pub use replay::{ForecastMode, Replay, ReplayError, replay, round_for};
pub use scenario::Scenario;
pub use sizing::{Sizing, Trial};
pub use timeline::{Crossings, RegionUse, Timeline, add_run};
pub use world::{
    Backup, Crash, Faults, Forecaster, MarketView, Observer, OnSignal, PART_COLLECTED, Program, STORE_FULL,
    TraceEvent, World,
};
