//! The region's policy, as pure functions of its state. A rule changes no part of the region: it returns
//! what should happen.

pub mod admission;
pub mod advice;
pub mod caps;
pub mod deadlines;
pub mod fair_share;
pub mod fate;
pub mod invariants;
pub mod load;
pub mod off_site;
pub mod orders;
pub mod phase;
pub mod preemptibility;
pub mod query;
pub mod ranking;
pub mod relocation;
pub mod rent_or_preempt;
pub mod report;
pub mod restarts;
pub mod retention;
pub mod scale_up;
pub mod stops;
pub mod sync_acks;
pub mod terms;
pub mod victims;
pub mod warm_pool;
pub mod work;
