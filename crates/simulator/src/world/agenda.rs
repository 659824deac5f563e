//! What is yet to happen, in a fixed order.

use std::collections::BTreeMap;

use sunward_domain::{AttemptId, ClusterName, NodeName, RegionName, Timestamp};
use sunward_protocol::agent::{Address, Market};
use sunward_scheduler::node::Work;

use super::Delivery;
use super::programs::Step;
use super::stores::Transfer;

pub(super) enum Happening {
    Program(AttemptId, Step),
    Market(ClusterName, Market),
    Booted(ClusterName, NodeName),
    Arrival(Box<Delivery>),
    Wake(Address),
    Deletion(ClusterName, NodeName),
    /// A creation that the provider was slow to make. It happens even if nobody waits for it any more.
    Creation(ClusterName, NodeName),
    /// A copy into this region's store gets on, if it can.
    Copy(RegionName, Box<Transfer>),
    /// A node tries again to reach its region's store.
    Work(Address, ClusterName, AttemptId, Box<Work>),
    Restart(Address),
}

const MARKETS: u8 = 1;

#[derive(Default)]
pub(super) struct Agenda {
    happenings: BTreeMap<(Timestamp, u8, u64), Happening>,
    added: u64,
}

impl Agenda {
    pub fn add(&mut self, time: Timestamp, happening: Happening) {
        // Within one instant, work that is finished or saved beats a reclaim, which beats any decision.
        let precedence = match happening {
            Happening::Program(..) => 0,
            Happening::Market(..) => MARKETS,
            _ => MARKETS + 1,
        };
        self.added += 1;
        self.happenings.insert((time, precedence, self.added), happening);
    }

    /// Whether the cluster's market is yet to change within this very instant.
    pub fn has_market(&self, time: Timestamp, cluster: &ClusterName) -> bool {
        let mut markets = self.happenings.range((time, MARKETS, 0)..(time, MARKETS + 1, 0));
        markets.any(|(_, happening)| matches!(happening, Happening::Market(own, _) if own == cluster))
    }

    pub fn retain(&mut self, keeps: impl Fn(&Happening) -> bool) {
        self.happenings.retain(|_, happening| keeps(happening));
    }

    pub fn pop_until(&mut self, end: Timestamp) -> Option<(Timestamp, Happening)> {
        let first = self.happenings.first_entry().filter(|first| first.key().0 <= end)?;
        let ((time, ..), happening) = first.remove_entry();
        Some((time, happening))
    }
}

/// Timers and transfers end on whole seconds, which gathers wake-ups and keeps the ledger exact.
pub(super) fn on_the_second(time: Timestamp) -> Timestamp {
    Timestamp::from_millis((time.millis() + 999).div_euclid(1000) * 1000)
}
