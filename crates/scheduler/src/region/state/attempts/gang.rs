//! Compares the saves that an attempt's ranks have written without telling Sunward, to see if they form one
//! save.

use std::collections::BTreeMap;

use sunward_domain::{Attempt, Duration, Timestamp};
use sunward_protocol::agent::{RankStatus, Save, Saves, Settled};

use crate::region::interface::SaveKind;

/// Two ranks are taken to write parts of the same saves if their periods are within this factor.
const SIMILAR_PERIODS: f64 = 2.0;
/// Two ranks' saves are the same save if they are within this fraction of a period, even if their counts
/// differ. One rank may have made an extra save at its start, or its agent may have restarted and begun to
/// count again.
const SAME_SAVE_FRACTION: f64 = 0.1;
/// The time after a resume in which a failure may be due to the checkpoint. A large model takes minutes to
/// load.
const TRIAL_PERIOD: Duration = Duration::minutes(5);

/// The size of the largest file of the detected save that the attempt resumed from, while that save is *on
/// trial*: not yet known to be loadable. Otherwise `None`. The trial ends when the attempt has saved, or has
/// run for [`TRIAL_PERIOD`].
pub fn save_on_trial(attempt: &Attempt, now: Timestamp) -> Option<u64> {
    let is_young = attempt.running_since.is_none_or(|since| now < since + TRIAL_PERIOD);
    if is_young && attempt.saved_after.is_none() { attempt.resumed_from?.detected_bytes } else { None }
}

/// The save that represents the whole gang's: the largest of those that repeat, or else the largest.
pub fn main_save(saves: impl Iterator<Item = Option<Save>>) -> Option<Save> {
    saves.flatten().max_by_key(|save| (save.count > 1, save.bytes))
}

/// A view of the reports of one attempt's ranks.
#[derive(Clone, Copy)]
pub struct Gang<'a> {
    statuses: &'a BTreeMap<u16, RankStatus>,
    started_at: &'a BTreeMap<u16, Timestamp>,
    nodes: u16,
    /// The size that a save's largest file must have for the save to be committed. While a resumed save is on
    /// trial, this keeps the small files that a program writes at its start from replacing that save.
    min_bytes: u64,
}

impl<'a> Gang<'a> {
    pub(super) fn new(
        statuses: &'a BTreeMap<u16, RankStatus>,
        started_at: &'a BTreeMap<u16, Timestamp>,
        attempt: &Attempt,
        now: Timestamp,
    ) -> Self {
        let min_bytes = save_on_trial(attempt, now).map_or(0, |bytes| bytes / 2);
        Self { statuses, started_at, nodes: attempt.nodes, min_bytes }
    }

    pub(super) fn has_all_reports(self) -> bool {
        self.statuses.len() == usize::from(self.nodes)
    }

    pub(super) fn all(self, test: impl Fn(&RankStatus) -> bool) -> bool {
        self.statuses.values().all(test)
    }

    /// The highest number of a snapshot (a local copy of a save) that any rank has tried to take, or 0.
    pub(super) fn last_serial(self) -> u32 {
        self.statuses.values().map(|status| status.taken).max().unwrap_or(0)
    }

    /// The state of each rank's files, or `None` unless all of them have settled.
    pub(super) fn settled(self) -> Option<Vec<Settled>> {
        (0..self.nodes).map(|rank| self.statuses.get(&rank)?.saves.as_ref()?.settled()).collect()
    }

    pub(super) fn is_worth_a_commit(self, settled: &[Settled]) -> bool {
        let bytes = main_save(settled.iter().map(|rank| rank.last)).map_or(0, |save| save.bytes);
        settled.iter().any(|rank| rank.version > 0) && bytes >= self.min_bytes
    }

    /// Whether one rank has written its part of a save that another rank, which saves as often, has yet to
    /// begin.
    pub(super) fn is_one_rank_ahead(self, settled: &[Settled]) -> bool {
        self.timed_saves(settled).array_windows().any(|[one, other]| {
            let periods = one.save.period.zip(other.save.period);
            let are_similar = periods.is_some_and(|(shorter, longer)| longer <= shorter * SIMILAR_PERIODS);
            are_similar && !one.is_same_save(other) && (one.save.is_recent || other.save.is_recent)
        })
    }

    /// Whether no rank was in the middle of a save when it exited, and all had last made the same save.
    pub fn has_ended_settled(self) -> bool {
        self.settled().is_some_and(|settled| {
            self.timed_saves(&settled).array_windows().all(|[one, other]| one.is_same_save(other))
        })
    }

    /// The save that the ranks exited with, or `None` if it is unfinished, too small, or has changed nothing.
    pub fn last_save(self) -> Option<SaveKind> {
        let settled =
            self.settled().filter(|settled| self.has_ended_settled() && self.is_worth_a_commit(settled))?;
        Some(SaveKind::Detected(main_save(settled.iter().map(|rank| rank.last))))
    }

    /// Why the ranks' final files are not a checkpoint. `None` if the files were not watched.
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

    /// Each rank's last save, sorted by period.
    fn timed_saves(self, settled: &[Settled]) -> Vec<TimedSave> {
        let timed = |(rank, settled): (u16, &Settled)| {
            let started_at = self.started_at.get(&rank).copied().unwrap_or_default();
            settled.last.map(|save| TimedSave { save, at: started_at + save.after })
        };
        let mut saves: Vec<_> = (0..).zip(settled).filter_map(timed).collect();
        saves.sort_by_key(|timed| timed.save.period);
        saves
    }
}

/// A rank's last save, with its time on the region's clock.
struct TimedSave {
    save: Save,
    at: Timestamp,
}

impl TimedSave {
    fn is_same_save(&self, other: &Self) -> bool {
        let apart = (self.at - other.at).max(other.at - self.at);
        let period = self.save.period.into_iter().chain(other.save.period).min();
        self.save.count == other.save.count
            || period.is_some_and(|period| apart <= period * SAME_SAVE_FRACTION)
    }
}
