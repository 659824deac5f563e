//! Estimators that learn from what the region has seen. They know nothing of the region's other parts.

mod arrivals;
mod durations;
mod hourly;
mod limit_use;
mod outages;
mod reclaims;
mod run_times;
mod supply;
mod turnover;

pub use self::arrivals::{Arrivals, Arrived, HOURS_KEPT};
pub use self::durations::{DurationProfile, Load};
pub use self::hourly::HourlyLoad;
pub use self::limit_use::LimitUse;
pub use self::outages::Outages;
pub use self::reclaims::Reclaims;
pub use self::run_times::RunTimes;
pub use self::supply::{Shortage, Supply};
pub use self::turnover::Turnover;
