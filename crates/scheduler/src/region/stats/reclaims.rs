//! The rate at which a spot market reclaims nodes, recently and in each hour of the day.

use serde::{Deserialize, Serialize};
use sunward_domain::{Daily, Duration, Timestamp};

use crate::tuning;

/// Reclaims and leased node-hours, both with exponential decay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct DecayingRate {
    nodes_lost: f64,
    node_hours: f64,
}

impl DecayingRate {
    fn decay(&mut self, factor: f64) {
        self.nodes_lost *= factor;
        self.node_hours *= factor;
    }

    fn per_hour(self) -> f64 {
        self.nodes_lost / (self.node_hours + tuning::RISK_PRIOR_NODE_HOURS)
    }
}

/// One spot cluster's reclaim rates. An `hour` is an hour of the region's local day.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reclaims {
    lately: DecayingRate,
    by_hour: [DecayingRate; 24],
    as_of: Timestamp,
}

impl Reclaims {
    /// Counts the time since the last call, during which `leases` nodes were leased.
    pub(crate) fn advance(&mut self, now: Timestamp, hour: usize, leases: usize) {
        let elapsed = (now - std::mem::replace(&mut self.as_of, now)).at_least_zero();
        let hourly_decay = 0.5_f64.powf(elapsed.per(tuning::HOURLY_RISK_HALF_LIFE));
        self.lately.decay(0.5_f64.powf(elapsed.per(tuning::RECENT_RISK_HALF_LIFE)));
        self.by_hour.iter_mut().for_each(|rate| rate.decay(hourly_decay));
        for rate in [&mut self.lately, &mut self.by_hour[hour]] {
            rate.node_hours += leases as f64 * elapsed.as_hours().min(1.0);
        }
    }

    pub(crate) fn count(&mut self, hour: usize) {
        self.lately.nodes_lost += 1.0;
        self.by_hour[hour].nodes_lost += 1.0;
    }

    /// The expected reclaims per node-hour: the higher of the recent rate and the usual rate for this hour.
    fn per_hour(&self, hour: usize) -> f64 {
        self.lately.per_hour().max(self.by_hour[hour % 24].per_hour())
    }

    /// The expected reclaims per node-hour, for each of the 24 hours from `hour` on.
    pub(crate) fn coming_day(&self, hour: usize) -> Daily {
        Daily::from_fn(|ahead| self.per_hour(hour + ahead))
    }

    /// The checkpoint interval that minimises saving time plus lost work: √(2 × save time ÷ reclaim rate),
    /// from Young (CACM, 1974). `None` if the `usual` interval is shorter. It is rounded to minutes, since
    /// each new value is sent to every node.
    pub(crate) fn checkpoint_every(&self, hour: usize, save: Duration, usual: Duration) -> Option<Duration> {
        let risk = self.per_hour(hour).max(self.per_hour(hour + 1));
        let best = (2.0 * save.as_hours() / risk).sqrt().max(save.as_hours() * tuning::MIN_WORK_PER_SAVE);
        let minutes = (best * 60.0).round().max(1.0);
        (risk > 0.0 && minutes < usual.as_hours() * 60.0).then(|| Duration::minutes(minutes as i64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A week of four leased nodes, all of which are reclaimed at nine each morning.
    fn a_week_of_mornings() -> Reclaims {
        let mut zone = Reclaims::default();
        for hour in 1..=168 {
            zone.advance(Timestamp::default() + Duration::hours(hour), hour as usize % 24, 4);
            if hour % 24 == 9 {
                (0..4).for_each(|_| zone.count(9));
            }
        }
        zone
    }

    #[test]
    fn a_zone_that_reclaims_each_morning_is_risky_then_and_not_at_night() {
        let day = a_week_of_mornings().coming_day(0);

        assert!(day.mean(9, 1.0) > 0.8, "{day:?}");
        assert!(day.mean(2, 1.0) < 0.03, "{day:?}");
    }

    #[test]
    fn checkpoints_are_asked_for_more_often_as_the_risky_hour_comes() {
        let zone = a_week_of_mornings();

        let intervals =
            [2, 8, 9].map(|hour| zone.checkpoint_every(hour, Duration::seconds(30), Duration::minutes(30)));

        assert_eq!(intervals, [None, Some(Duration::minutes(8)), Some(Duration::minutes(8))]);
    }
}
