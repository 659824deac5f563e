//! The model of a cluster's GPUs that the cluster and its region share. The cluster proposes placements by
//! these rules and the region checks each proposal by the same ones, so the two cannot disagree.

mod preemption;
mod reservations;
mod table;

pub(crate) use self::preemption::{Claimant, PreemptionRank};
pub(crate) use self::reservations::ReservationTable;
pub(crate) use self::table::{
    Allocation, AllocationId, AllocationState, AllocationTable, FreeResources, Node, RankAllocation, WHOLE,
};
