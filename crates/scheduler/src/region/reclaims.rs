//! How far a spot market can be relied on, from what it has offered and what it has taken back.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use sunward_domain::policy::Jobs;
use sunward_domain::{Daily, Duration, Timestamp};

/// Markets change their mood within a day, and their daily habits over weeks.
const MOOD_HALF_LIFE: Duration = Duration::hours(6);
const HABIT_HALF_LIFE: Duration = Duration::hours(24 * 14);
/// A market counts as having had this many node-hours without a reclaim, so that one does not condemn it.
const BENEFIT_OF_DOUBT: f64 = 4.0;
/// However risky the zone, a job works for this many times as long as it saves.
const LEAST_WORK_PER_SAVE: f64 = 10.0;

#[derive(Default)]
pub(super) struct Offers {
    /// Offers that have been raised since, lowest and oldest first, and when each ended.
    lows: VecDeque<(u32, Timestamp)>,
    offered: Option<u32>,
}

impl Offers {
    pub fn hear(&mut self, now: Timestamp, nodes: u32) {
        let Some(before) = self.offered.replace(nodes) else { return };
        self.lows.retain(|(low, _)| *low < before);
        self.lows.push_back((before, now));
    }

    /// The most nodes that have been on offer all the time since `since`.
    pub fn steady_nodes(&self, since: Timestamp) -> u32 {
        let low = self.lows.iter().find(|(_, until)| *until > since).map(|(low, _)| *low);
        low.into_iter().chain(self.offered).min().unwrap_or(0)
    }
}

/// Both fade with time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Tally {
    nodes_lost: f64,
    node_hours: f64,
}

impl Tally {
    fn fade(&mut self, kept: f64) {
        (self.nodes_lost, self.node_hours) = (self.nodes_lost * kept, self.node_hours * kept);
    }

    fn per_hour(self) -> f64 {
        self.nodes_lost / (self.node_hours + BENEFIT_OF_DOUBT)
    }
}

/// A zone's reclaims: lately, and in each hour of its region's day.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reclaims {
    lately: Tally,
    by_hour: [Tally; 24],
    as_of: Timestamp,
}

impl Reclaims {
    /// Call it before the number of leases changes.
    pub(super) fn pass(&mut self, now: Timestamp, hour: usize, leases: usize) {
        let elapsed = (now - std::mem::replace(&mut self.as_of, now)).at_least_zero();
        let kept = 0.5_f64.powf(elapsed.per(HABIT_HALF_LIFE));
        self.lately.fade(0.5_f64.powf(elapsed.per(MOOD_HALF_LIFE)));
        self.by_hour.iter_mut().for_each(|tally| tally.fade(kept));
        for tally in [&mut self.lately, &mut self.by_hour[hour]] {
            tally.node_hours += leases as f64 * elapsed.as_hours().min(1.0);
        }
    }

    pub(super) fn count_loss(&mut self, hour: usize) {
        [&mut self.lately, &mut self.by_hour[hour]].into_iter().for_each(|tally| tally.nodes_lost += 1.0);
    }

    /// Reclaims for each leased node-hour, in `hour` of the day: the worse of the mood and the habit.
    fn per_hour(&self, hour: usize) -> f64 {
        self.lately.per_hour().max(self.by_hour[hour % 24].per_hour())
    }

    pub(super) fn coming_day(&self, hour: usize) -> Daily {
        Daily::from_fn(|ahead| self.per_hour(hour + ahead))
    }

    /// Young's interval (CACM, 1974), at which saves and lost work cost least together. `None` where the
    /// policy's own is shorter. In whole minutes, since each new value is sent to every node.
    pub(super) fn checkpoint_every(&self, hour: usize, jobs: &Jobs) -> Option<Duration> {
        let risk = self.per_hour(hour).max(self.per_hour(hour + 1));
        let best = (2.0 * jobs.save.as_hours() / risk).sqrt().max(jobs.save.as_hours() * LEAST_WORK_PER_SAVE);
        let minutes = (best * 60.0).round().max(1.0);
        (risk > 0.0 && minutes < jobs.checkpoint_every.as_hours() * 60.0)
            .then(|| Duration::minutes(minutes as i64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A week of four leased nodes, all of which are taken back at nine each morning.
    fn a_week_of_mornings() -> Reclaims {
        let mut zone = Reclaims::default();
        for hour in 1..=168 {
            zone.pass(Timestamp::default() + Duration::hours(hour), hour as usize % 24, 4);
            (0..4).filter(|_| hour % 24 == 9).for_each(|_| zone.count_loss(9));
        }
        zone
    }

    #[test]
    fn a_zone_that_reclaims_each_morning_is_risky_then_and_not_at_night() {
        let day = a_week_of_mornings().coming_day(0);

        assert!(day.mean(9, 1.0) > 0.8 && day.mean(2, 1.0) < 0.03, "{day:?}");
    }

    #[test]
    fn checkpoints_are_asked_for_more_often_as_the_risky_hour_comes() {
        let zone = a_week_of_mornings();

        let intervals = [2, 8, 9].map(|hour| zone.checkpoint_every(hour, &Jobs::default()));

        assert_eq!(intervals, [None, Some(Duration::minutes(8)), Some(Duration::minutes(8))]);
    }
}
