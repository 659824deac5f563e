//! The parts that own the region's data. Each keeps its data private and its own indexes consistent, and none
//! imports another. `Billing` and `Estimates` also expose the smaller parts that they are made of.

mod attempts;
mod billing;
mod capacity;
mod datasets;
mod dependencies;
mod drains;
mod estimates;
mod inbound;
mod jobs;
mod leases;
mod off_site;
mod outbound;
mod ownership;
mod peers;
mod plan;
mod queue;
mod recoveries;
mod warnings;

pub use self::attempts::{Attempts, LiveAttempt, save_on_trial};
pub use self::billing::{Billing, Chargeback};
pub use self::capacity::{Capacity, GpuRates};
pub use self::datasets::Datasets;
pub use self::dependencies::Dependencies;
pub use self::drains::Drains;
pub use self::estimates::{Demand, Estimates};
pub use self::inbound::{Inbound, Incoming};
pub use self::jobs::{ArrayStep, Jobs};
pub use self::leases::{ClusterLeases, Creation, LeaseEnd, Leases, WarmPool};
pub use self::off_site::{CopyPurpose, CopyUnderWay, OffSiteCopies};
pub use self::outbound::{Outbound, Route};
pub use self::ownership::Ownership;
pub use self::peers::Peers;
pub use self::plan::{AdvisedPreemption, PlanState};
pub use self::queue::{Head, HeadEntry, Queue, QueueEntry, QueueKey, SubQueue};
pub use self::recoveries::CheckpointCopies;
pub use self::warnings::DeadlineWarnings;
