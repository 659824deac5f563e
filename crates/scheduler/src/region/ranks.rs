//! What the region has heard from the ranks of one live attempt.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Attempt, Duration, FileSet, Timestamp};
use sunward_protocol::agent::{Exit, Part, RankStatus};

use super::checkpoints::CommitKind;
use super::rounds::{Gang, Rounds};

/// Less lost work than this is the time that messages take.
const LEAST_LOSS: Duration = Duration::seconds(1);

/// It is only in memory, since the nodes repeat it all after a restart.
#[derive(Default)]
pub(super) struct Ranks {
    pub statuses: BTreeMap<u16, RankStatus>,
    /// By rank, when it was first heard to have started.
    pub started_at: BTreeMap<u16, Timestamp>,
    pub lost: BTreeSet<u16>,
    /// When the last of those was lost, and so last given a permit.
    lost_at: Option<Timestamp>,
    /// When the first rank ended or was lost.
    ended_at: Option<Timestamp>,
    rounds: Rounds,
    /// Uploaded parts of snapshots, by serial and rank.
    pub parts: BTreeMap<u32, BTreeMap<u16, Part>>,
    pub sealing: Option<CommitKind>,
    pub has_sealed_leftovers: bool,
    /// What they left has become the job's checkpoint.
    pub has_committed_leftovers: bool,
    /// The job has committed a checkpoint of its own accord since it was to stop.
    pub has_saved_to_stop: bool,
    /// Why their last files could not be committed, and since when that is known.
    pub uncommitted: Option<(String, Timestamp)>,
}

impl Ranks {
    pub fn hear(&mut self, status: RankStatus, now: Timestamp) {
        if let Some(part) = status.part {
            self.parts.entry(part.serial).or_default().insert(status.rank, part);
        }
        if status.started {
            self.started_at.entry(status.rank).or_insert(now);
        }
        if status.exit.is_some() {
            self.ended_at.get_or_insert(now);
        }
        self.statuses.insert(status.rank, status);
    }

    pub fn lose(&mut self, rank: u16, now: Timestamp) {
        if self.lost.insert(rank) {
            self.lost_at = Some(now);
            self.ended_at.get_or_insert(now);
        }
    }

    pub fn last_lost_at(&self) -> Option<Timestamp> {
        self.lost_at
    }

    pub fn rounds(&self) -> &Rounds {
        &self.rounds
    }

    /// Has a watched job's saves taken as they settle. With `patience` it is to stop, and one more is taken first.
    pub fn advance_rounds(&mut self, attempt: &Attempt, now: Timestamp, patience: Option<Duration>) {
        let gang = Gang::of(&self.statuses, &self.started_at, attempt, now);
        if let Some(patience) = patience {
            self.rounds.prepare_signal(gang, now, patience);
        }
        self.rounds.advance(gang);
    }

    /// The serial that every rank should snapshot, and the one that all of them have.
    pub fn gang_handshake(&self, nodes: u16) -> (u32, u32) {
        let asked = self.statuses.get(&0).filter(|_| nodes > 1).map_or(0, |first| first.asked);
        let has_taken = |rank: u16| {
            let status = self.statuses.get(&rank);
            self.lost.contains(&rank)
                || status.is_some_and(|status| status.taken >= asked || status.exit.is_some())
        };
        (asked, if (0..nodes).all(has_taken) { asked } else { 0 })
    }

    /// How long the attempt ran, if every rank ended cleanly after our signal.
    pub fn stopped_cleanly_after(&self, nodes: u16) -> Option<Duration> {
        let elapsed = |rank| match self.statuses.get(&rank).filter(|status| status.collected)?.exit {
            Some(Exit::Stopped { saved: true, elapsed, .. }) => Some(elapsed),
            _ => None,
        };
        (0..nodes).map(elapsed).min()?
    }

    /// Says which files are not in the store, and where they are kept.
    pub fn unstored(&self, attempt: &Attempt) -> Option<String> {
        let of_a_rank = || self.statuses.values().find_map(|status| status.unstored.as_ref());
        let what = self.uncommitted.as_ref().map(|(message, _)| message).or_else(of_a_rank)?;
        let mut keepers = self.statuses.values().filter_map(|status| {
            Some((
                &attempt.placement.as_ref()?.slots.get(usize::from(status.rank))?.node,
                status.kept.as_ref()?,
            ))
        });
        let Some((node, kept)) = keepers.next() else { return Some(what.clone()) };
        let others = match keepers.count() {
            0 => String::new(),
            count => format!(", as do {count} more nodes"),
        };
        Some(format!("{what}; node {node} keeps them in {} until {}{others}", kept.path, kept.until))
    }

    /// How long the attempt worked after its last committed save.
    pub fn unsaved_work(&self, attempt: &Attempt, now: Timestamp) -> Duration {
        let Some(since) = attempt.running_since.filter(|_| !self.has_saved_to_stop) else {
            return Duration::ZERO;
        };
        let unsaved = self.ended_at.unwrap_or(now) - since - attempt.saved_after.unwrap_or_default();
        if unsaved < LEAST_LOSS { Duration::ZERO } else { unsaved }
    }

    pub fn exits(&self) -> impl Iterator<Item = (u16, &Exit)> {
        self.statuses.iter().filter_map(|(rank, status)| Some((*rank, status.exit.as_ref()?)))
    }

    /// Uploaded, and not committed yet.
    pub fn files(&self) -> impl Iterator<Item = FileSet> {
        let parts = self.parts.values().flat_map(BTreeMap::values).map(|part| part.files);
        parts.chain(self.statuses.values().filter_map(|status| status.final_files))
    }

    pub fn all(&self, nodes: u16, holds: impl Fn(&RankStatus) -> bool) -> bool {
        self.statuses.len() == usize::from(nodes) && self.statuses.values().all(holds)
    }

    /// Nothing more is heard from a rank once it is lost, so its permit is not renewed.
    pub fn permits_wanted(&self, nodes: u16) -> Vec<u64> {
        (0..nodes).map(|rank| self.statuses.get(&rank).map_or(0, |status| status.wants_permit)).collect()
    }

    pub fn are_over(&self, nodes: u16) -> bool {
        (0..nodes).all(|rank| {
            self.lost.contains(&rank) || self.statuses.get(&rank).is_some_and(|status| status.collected)
        })
    }

    pub fn have_succeeded(&self, nodes: u16) -> bool {
        self.all(nodes, |status| status.collected && status.exit == Some(Exit::SUCCESS))
    }

    pub fn exit_code(&self) -> Option<i32> {
        let codes = self.exits().filter_map(|(_, exit)| match exit {
            Exit::Finished { code, .. } | Exit::Stopped { code, .. } => Some(*code),
            _ => None,
        });
        codes.reduce(|first, next| if first == 0 { next } else { first })
    }
}
