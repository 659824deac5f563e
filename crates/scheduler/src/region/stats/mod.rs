//! Estimators that learn from what the region has seen. They know nothing of the region's other parts.

mod arrivals;
mod durations;
mod limit_use;
mod reclaims;
mod run_times;
mod supply;
mod turnover;

pub use self::arrivals::{Arrivals, Arrived, HOURS_KEPT};
pub use self::durations::{DurationProfile, Load};
pub use self::limit_use::LimitUse;
pub use self::reclaims::Reclaims;
pub use self::run_times::RunTimes;
pub use self::supply::SupplyHistory;
pub use self::turnover::Turnover;
