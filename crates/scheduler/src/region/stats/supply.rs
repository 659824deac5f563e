//! What a provider's answers have shown about its stock of one kind of node.
//!
//! No cloud says how many nodes it has. A refusal or a reclaim shows that it has no more than are leased at
//! that moment. The region believes that for a while, and then asks again.

use sunward_domain::reason::Refusal;
use sunward_domain::{Duration, Timestamp};

use crate::tuning;

/// The fraction of the pause that is left when a shortage ends. The next refusal doubles it, to half.
const BACKOFF_KEPT: f64 = 0.25;

/// A limit on leases that a refusal or a reclaim has shown.
#[derive(Debug, Clone, Copy)]
pub struct Shortage {
    pub why: Refusal,
    /// The nodes that the provider has supplied.
    pub nodes: u32,
    /// When the provider may be asked for more.
    pub until: Timestamp,
    /// When the provider first refused, without a success since.
    pub since: Timestamp,
}

#[derive(Default)]
pub struct Supply {
    shortage: Option<Shortage>,
    backoff: Duration,
    /// The number of nodes that the provider was last known to have. `None` until it has refused.
    known: Option<u32>,
    /// The mean of `known` over time, and when that was last updated.
    mean: Option<(f64, Timestamp)>,
}

impl Supply {
    /// Records that the provider has no more than `nodes`. The refusals of one gang's nodes count as one.
    /// `took` is the time that the provider took to answer.
    pub fn on_refusal(&mut self, now: Timestamp, why: Refusal, nodes: u32, took: Duration) {
        // If nobody needed to ask again for this long, the last shortage is over.
        if self.shortage.take_if(|last| now - last.until > tuning::LONGEST_BACKOFF).is_some() {
            self.backoff = self.backoff * BACKOFF_KEPT;
        }
        let since = self.shortage.map_or(now, |shortage| shortage.since);
        let until = self.shortage(now).map(|shortage| shortage.until).unwrap_or_else(|| {
            let pause = (self.backoff * 2.0).max(took * tuning::BACKOFF_PER_ANSWER_TIME);
            self.backoff = pause.clamp(tuning::SHORTEST_BACKOFF, tuning::LONGEST_BACKOFF);
            now + self.backoff
        });
        self.shortage = Some(Shortage { why, nodes, until, since });
        self.set_known(now, nodes);
    }

    /// Records that the provider has supplied `nodes` at the same time.
    pub fn on_supplied(&mut self, now: Timestamp, nodes: u32) {
        if self.known.is_none_or(|known| nodes <= known) {
            return;
        }
        self.set_known(now, nodes);
        match &mut self.shortage {
            // The answer to a request from before the refusal.
            Some(shortage) if now < shortage.until => shortage.nodes = nodes,
            Some(_) => {
                self.shortage = None;
                self.backoff = self.backoff * BACKOFF_KEPT;
            }
            None => {}
        }
    }

    fn set_known(&mut self, now: Timestamp, nodes: u32) {
        self.mean = Some((self.mean_nodes(now).unwrap_or(nodes.into()), now));
        self.known = Some(nodes);
    }

    /// The limit that is in force, or `None` if the provider may be asked for any number of nodes.
    pub fn shortage(&self, now: Timestamp) -> Option<Shortage> {
        self.shortage.filter(|shortage| now < shortage.until)
    }

    /// The number of nodes that the provider has had on average of late. `None` if it has never refused.
    pub fn mean_nodes(&self, now: Timestamp) -> Option<f64> {
        let (mean, as_of) = self.mean?;
        let known = f64::from(self.known?);
        Some(known + (mean - known) * 0.5_f64.powf((now - as_of).per(tuning::SUPPLY_HALF_LIFE)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn the_pause_doubles_while_the_provider_refuses_and_shrinks_once_it_supplies() {
        let mut supply = Supply::default();
        let mut now = at("0s");
        let mut refuse = |supply: &mut Supply| {
            let asked_at = now;
            (0..4).for_each(|_| supply.on_refusal(asked_at, Refusal::SoldOut, 2, Duration::ZERO));
            now = supply.shortage(asked_at).unwrap().until;
            (now - asked_at).to_string()
        };

        assert_eq!([(); 7].map(|()| refuse(&mut supply)), ["15s", "30s", "1m", "2m", "4m", "8m", "8m"]);
        supply.on_supplied(at("1h"), 3);
        assert_eq!(refuse(&mut supply), "4m");
    }

    #[test]
    fn a_provider_that_is_slow_to_refuse_gets_a_longer_pause() {
        let mut supply = Supply::default();

        supply.on_refusal(at("20s"), Refusal::SoldOut, 0, duration("20s"));

        assert_eq!(supply.shortage(at("20s")).unwrap().until, at("220s"));
    }

    #[test]
    fn refusals_that_are_days_apart_are_separate_shortages() {
        let mut supply = Supply::default();
        supply.on_refusal(at("0s"), Refusal::SoldOut, 5, Duration::ZERO);
        supply.on_refusal(at("96h"), Refusal::SoldOut, 5, Duration::ZERO);

        let shortage = supply.shortage(at("96h")).unwrap();
        assert_eq!(shortage.until - shortage.since, duration("15s"));
    }

    #[test]
    fn the_mean_supply_follows_what_was_last_seen() {
        let mut supply = Supply::default();
        supply.on_refusal(at("0s"), Refusal::SoldOut, 0, Duration::ZERO);
        supply.on_supplied(at("1h"), 8);

        assert_eq!(supply.mean_nodes(at("9h")), Some(4.0));
    }
}
