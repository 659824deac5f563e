//! Orders snapshots of the saves that a job makes by itself, and holds back its signal until the latest is taken.
//!
//! Each rank is unchanged from its report until its snapshot ends, or it discards that snapshot. The order falls
//! within all those spans, so the parts of a round show the whole gang at one moment.

use std::collections::BTreeMap;

use sunward_domain::wire::{RankStatus, Round, Save, Saves, Settled};
use sunward_domain::{Attempt, Duration, Timestamp};

use super::restarts::save_on_trial;

/// Ranks whose periods are within this factor are taken to write parts of the same saves.
const ALIKE_PERIODS: f64 = 2.0;

/// What is known of one attempt's ranks.
#[derive(Clone, Copy)]
pub(super) struct Gang<'a> {
    statuses: &'a BTreeMap<u16, RankStatus>,
    nodes: u16,
    /// A save whose largest file is smaller than this is not worth a commit.
    least_bytes: u64,
}

impl<'a> Gang<'a> {
    /// While a resumed save is on trial, the small files that a program writes as it starts must not displace it.
    pub fn of(statuses: &'a BTreeMap<u16, RankStatus>, attempt: &Attempt, now: Timestamp) -> Self {
        Self {
            statuses,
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
            let mut counts = settled.iter().filter_map(|rank| Some(rank.last?.count));
            counts.next().is_none_or(|first| counts.all(|count| count == first))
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

/// Whether one rank has written its part of a save that another, which saves as often, has yet to begin.
fn is_one_rank_ahead(settled: &[Settled]) -> bool {
    let mut saves: Vec<_> =
        settled.iter().filter_map(|rank| Some((rank.last?.period?, rank.last?))).collect();
    saves.sort_by_key(|(period, _)| *period);
    saves.array_windows().any(|[(shorter, one), (longer, other)]| {
        *longer <= *shorter * ALIKE_PERIODS && one.count != other.count && (one.is_recent || other.is_recent)
    })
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
        if !self.has_ordered(&settled) && !is_one_rank_ahead(&settled) {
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

/// Why the files that an attempt has left are no checkpoint, if a rank has said.
pub(super) fn unfinished_save(statuses: &BTreeMap<u16, RankStatus>) -> Option<String> {
    statuses.values().find_map(|status| match &status.saves {
        Some(Saves::Unfinished { path, is_partial: true }) => {
            Some(format!("it ended during a save, at {path}"))
        }
        Some(Saves::Unfinished { path, .. }) => Some(format!("it ended before {path} had settled")),
        _ => None,
    })
}
