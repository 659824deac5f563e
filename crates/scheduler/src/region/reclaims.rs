//! How far a spot market can be relied on, from what it has offered and what it has taken back.

use std::collections::VecDeque;

use sunward_domain::{Duration, Timestamp};

/// Markets change their mood within a day.
const HALF_LIFE: Duration = Duration::hours(6);
/// A market counts as having had this many node-hours without a reclaim, so that one does not condemn it.
const BENEFIT_OF_DOUBT: f64 = 4.0;

#[derive(Default)]
pub(super) struct Reclaims {
    /// Offers that have been raised since, lowest and oldest first, and when each ended.
    lows: VecDeque<(u32, Timestamp)>,
    offered: Option<u32>,
    /// Both fade with time.
    nodes_lost: f64,
    node_hours: f64,
    as_of: Timestamp,
}

impl Reclaims {
    pub fn hear_offer(&mut self, now: Timestamp, nodes: u32) {
        let Some(before) = self.offered.replace(nodes) else { return };
        self.lows.retain(|(low, _)| *low < before);
        self.lows.push_back((before, now));
    }

    /// The most nodes that have been on offer all the time since `since`.
    pub fn steady_nodes(&self, since: Timestamp) -> u32 {
        let low = self.lows.iter().find(|(_, until)| *until > since).map(|(low, _)| *low);
        low.into_iter().chain(self.offered).min().unwrap_or(0)
    }

    /// Call it before the number of leases changes.
    pub fn pass(&mut self, now: Timestamp, leases: usize) {
        let elapsed = (now - std::mem::replace(&mut self.as_of, now)).at_least_zero();
        let kept = 0.5_f64.powf(elapsed.per(HALF_LIFE));
        self.nodes_lost *= kept;
        self.node_hours = self.node_hours * kept + leases as f64 * elapsed.min(HALF_LIFE).as_hours();
    }

    pub fn count_loss(&mut self) {
        self.nodes_lost += 1.0;
    }

    pub fn per_hour(&self) -> f64 {
        self.nodes_lost / (self.node_hours + BENEFIT_OF_DOUBT)
    }
}
