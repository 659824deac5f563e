//! Orders snapshots of the saves that a job makes by itself, and holds back its signal until the latest is taken.
//!
//! Each rank is unchanged from its report until its snapshot ends, or it discards that snapshot. The order falls
//! within all those spans, so the parts of a round show the whole gang at one moment.

use std::collections::BTreeMap;

use sunward_domain::{Attempt, Duration, Timestamp};
use sunward_protocol::agent::{RankStatus, Round, Save, Saves, Settled};

use super::restarts::save_on_trial;

/// Ranks whose periods are within this factor are taken to write parts of the same saves.
const ALIKE_PERIODS: f64 = 2.0;
/// Saves within this share of their period are one and the same, however often each rank has counted. One may have
/// made an extra save at its start, or have begun to count anew when its agent restarted.
const SAME_MOMENT: f64 = 0.1;

/// What is known of one attempt's ranks.
#[derive(Clone, Copy)]
pub(super) struct Gang<'a> {
    statuses: &'a BTreeMap<u16, RankStatus>,
    started_at: &'a BTreeMap<u16, Timestamp>,
    nodes: u16,
    /// A save whose largest file is smaller than this is not worth a commit.
    least_bytes: u64,
}

impl<'a> Gang<'a> {
    /// While a resumed save is on trial, the small files that a program writes as it starts must not displace it.
    pub fn of(
        statuses: &'a BTreeMap<u16, RankStatus>,
        started_at: &'a BTreeMap<u16, Timestamp>,
        attempt: &Attempt,
        now: Timestamp,
    ) -> Self {
        Self {
            statuses,
            started_at,
            nodes: attempt.nodes,
            least_bytes: save_on_trial(attempt, now).map_or(0, |bytes| bytes / 2),
        }
    }

    /// By rank, if the files of every one have settled.
    fn settled(self) -> Option<Vec<Settled>> {
        (0..self.nodes).map(|rank| self.statuses.get(&rank)?.saves.as_ref()?.settled()).collect()
    }

    fn is_worth_a_commit(self, settled: &[Settled]) -> bool {
        let bytes = main_save(settled.iter().map(|rank| rank.last)).map_or(0, |save| save.bytes);
        settled.iter().any(|rank| rank.version > 0) && bytes >= self.least_bytes
    }

    /// Whether every rank has ended between two saves, and between the same two.
    pub fn has_ended_settled(self) -> bool {
        self.settled().is_some_and(|settled| {
            self.timed_saves(&settled).array_windows().all(|[one, other]| one.is_part_of(other))
        })
    }

    /// Why the files that the ranks have left are no checkpoint, if they were watched.
    pub fn why_unsettled(self) -> Option<String> {
        let of_a_rank = self.statuses.values().find_map(|status| match status.saves.as_ref()? {
            Saves::Unfinished { path, is_partial: true } => {
                Some(format!("it ended during a save, at {path}"))
            }
            Saves::Unfinished { path, .. } => Some(format!("it ended before {path} had settled")),
            Saves::Changing | Saves::Settled(_) => None,
        });
        of_a_rank.or_else(|| self.settled().map(|_| "its ranks had not all made the same save".into()))
    }

    /// The ranks' last saves, by period.
    fn timed_saves(self, settled: &[Settled]) -> Vec<TimedSave> {
        let timed = |(rank, settled): (u16, &Settled)| {
            settled.last.map(|save| TimedSave {
                save,
                at: self.started_at.get(&rank).copied().unwrap_or_default() + save.after,
            })
        };
        let mut saves: Vec<_> = (0..).zip(settled).filter_map(timed).collect();
        saves.sort_by_key(|timed| timed.save.period);
        saves
    }

    /// Whether one rank has written its part of a save that another, which saves as often, has yet to begin.
    fn is_one_rank_ahead(self, settled: &[Settled]) -> bool {
        self.timed_saves(settled).array_windows().any(|[one, other]| {
            let periods = one.save.period.zip(other.save.period);
            let are_alike = periods.is_some_and(|(shorter, longer)| longer <= shorter * ALIKE_PERIODS);
            are_alike && !one.is_part_of(other) && (one.save.is_recent || other.save.is_recent)
        })
    }

    /// The save that the ranks have ended with, if that is worth a commit. The inner `None` is for logs alone.
    pub fn last_save(self) -> Option<Option<Save>> {
        let settled =
            self.settled().filter(|settled| self.has_ended_settled() && self.is_worth_a_commit(settled))?;
        Some(main_save(settled.iter().map(|rank| rank.last)))
    }

    fn all(self, holds: impl Fn(&RankStatus) -> bool) -> bool {
        self.statuses.values().all(holds)
    }
}

/// The save that stands for the gang's: the largest of those that repeat, or else the largest.
pub(super) fn main_save(saves: impl Iterator<Item = Option<Save>>) -> Option<Save> {
    saves.flatten().max_by_key(|save| (save.count > 1, save.bytes))
}

/// A rank's last save, with its time by the region's clock.
struct TimedSave {
    save: Save,
    at: Timestamp,
}

impl TimedSave {
    fn is_part_of(&self, other: &Self) -> bool {
        let apart = (self.at - other.at).max(other.at - self.at);
        let period = self.save.period.into_iter().chain(other.save.period).min();
        self.save.count == other.save.count || period.is_some_and(|period| apart <= period * SAME_MOMENT)
    }
}

/// Only in memory. After a restart the ranks' reports lead to a new round.
#[derive(Default)]
pub(super) struct Rounds {
    latest: Option<Round>,
    signal: Signal,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Signal {
    #[default]
    NotWanted,
    /// Until that time at the latest, or until a round after that serial has been taken.
    Held {
        until: Timestamp,
        serial: u32,
    },
    Released,
}

impl Rounds {
    pub fn latest(&self) -> Option<Round> {
        self.latest.clone()
    }

    /// When the signal is sent at the latest, if it is being held back.
    pub fn holds_signal_until(&self) -> Option<Timestamp> {
        if let Signal::Held { until, .. } = self.signal { Some(until) } else { None }
    }

    /// Begins a round if every rank has settled, at a save that has not been taken.
    pub fn advance(&mut self, gang: Gang) {
        let Some(settled) = gang.settled().filter(|settled| gang.is_worth_a_commit(settled)) else { return };
        let is_running = gang.all(|status| status.exit.is_none() && status.asked == 0);
        if !is_running || self.signal == Signal::Released || !self.is_over(gang) {
            return;
        }
        let has_failed =
            self.latest.as_ref().is_some_and(|round| !gang.all(|status| status.whole >= round.serial));
        if (has_failed || !self.has_ordered(&settled)) && !gang.is_one_rank_ahead(&settled) {
            let serial = gang.statuses.values().map(|status| status.taken).max().unwrap_or(0) + 1;
            self.latest = Some(Round { serial, versions: settled.iter().map(|rank| rank.version).collect() });
        }
    }

    /// For an attempt that is to stop: holds its signal back while a save is untaken, for `patience` at most.
    pub fn prepare_signal(&mut self, gang: Gang, now: Timestamp, patience: Duration) {
        let latest = self.latest.as_ref().map_or(0, |round| round.serial);
        if self.signal == Signal::NotWanted {
            self.signal = Signal::Held { until: now + patience, serial: latest };
        }
        let Signal::Held { until, serial } = self.signal else { return };
        let is_watched = |status: &RankStatus| status.exit.is_none() && status.saves.is_some();
        let can_take = gang.statuses.len() == usize::from(gang.nodes) && gang.all(is_watched);
        let has_taken = latest > serial && gang.all(|status| status.whole >= latest);
        let has_nothing_to_take = gang.settled().is_some_and(|settled| {
            !gang.is_worth_a_commit(&settled) || (self.has_ordered(&settled) && self.is_over(gang))
        });
        if now >= until || !can_take || has_taken || has_nothing_to_take {
            self.signal = Signal::Released;
        }
    }

    fn has_ordered(&self, settled: &[Settled]) -> bool {
        let versions = settled.iter().map(|rank| &rank.version);
        self.latest.as_ref().is_some_and(|round| round.versions.iter().eq(versions))
    }

    /// Whether every rank has taken its part of the latest round, or failed to.
    fn is_over(&self, gang: Gang) -> bool {
        self.latest.as_ref().is_none_or(|round| gang.all(|status| status.taken >= round.serial))
    }
}
