//! The history of how many nodes a market has offered.

use std::collections::VecDeque;

use sunward_domain::Timestamp;

#[derive(Default)]
pub struct SupplyHistory {
    /// Earlier offers, each with the time at which it ended. Only those lower than every later one are kept,
    /// so both the offers and the times rise.
    lows: VecDeque<(u32, Timestamp)>,
    current: Option<u32>,
}

impl SupplyHistory {
    pub fn set(&mut self, now: Timestamp, nodes: u32) {
        let Some(previous) = self.current.replace(nodes) else { return };
        self.lows.retain(|(low, _)| *low < previous);
        self.lows.push_back((previous, now));
    }

    /// The smallest offer, in nodes, at any time after `since`.
    pub fn lowest_since(&self, since: Timestamp) -> u32 {
        let low = self.lows.iter().find(|(_, until)| *until > since).map(|(low, _)| *low);
        low.into_iter().chain(self.current).min().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn a_dip_counts_until_it_has_left_the_window() {
        let mut history = SupplyHistory::default();
        for (time, nodes) in [("0s", 8), ("1h", 2), ("2h", 6)] {
            history.set(at(time), nodes);
        }

        assert_eq!(history.lowest_since(at("90m")), 2);
        assert_eq!(history.lowest_since(at("2h")), 6);
    }
}
