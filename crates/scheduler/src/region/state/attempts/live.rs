//! The reports of one live attempt's ranks, and the progress of committing their files.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::{Attempt, Duration, FileSet, Timestamp};
use sunward_protocol::agent::{Exit, Part, RankStatus};

use super::gang::{Gang, main_save};
use super::rounds::Rounds;
use crate::region::interface::{CommitKind, SaveKind};

/// Lost work below this is reported as none, since it is only the time that messages take.
const SMALLEST_LOSS: Duration = Duration::seconds(1);
/// The time that a node has to report where it keeps files that could not be committed.
const KEPT_FOLDER_TIMEOUT: Duration = Duration::seconds(10);

/// What has become of the files that the ranks left when they exited.
#[derive(Default, PartialEq)]
enum FinalFiles {
    #[default]
    Pending,
    /// Nothing more is to be done with them, and they are not the job's checkpoint.
    Done,
    Checkpointed,
    /// The job ends with them, and their commit failed.
    Uncommitted {
        message: String,
        since: Timestamp,
    },
}

#[derive(Default)]
pub struct LiveAttempt {
    statuses: BTreeMap<u16, RankStatus>,
    /// When each rank was first reported to have started.
    started_at: BTreeMap<u16, Timestamp>,
    /// The ranks whose nodes went silent or were reclaimed.
    lost: BTreeSet<u16>,
    last_lost_at: Option<Timestamp>,
    /// When the first rank exited or was lost.
    ended_at: Option<Timestamp>,
    rounds: Rounds,
    /// The uploaded parts of snapshots, by the snapshot's number and the rank.
    parts: BTreeMap<u32, BTreeMap<u16, Part>>,
    /// The commit that the driver is working on. There is at most one at a time.
    committing: Option<CommitKind>,
    /// Why the store is failing that commit.
    commit_refusal: Option<String>,
    /// Since when the ranks have all exited, and waited for a store that refuses their files.
    waits_for_store_since: Option<Timestamp>,
    final_files: FinalFiles,
    /// Whether the job has saved deliberately since the region decided to stop it. If so, no work was lost.
    has_saved_to_stop: bool,
}

/// Methods that track the processes of an attempt's ranks.
impl LiveAttempt {
    /// Records a rank's report and returns true. A lost rank's report is ignored and gives false, so that the
    /// rank's permit lapses.
    pub fn on_status(&mut self, status: RankStatus, now: Timestamp) -> bool {
        if self.lost.contains(&status.rank) {
            return false;
        }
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
        true
    }

    /// Marks a rank as lost. Returns false if that does not matter, because it had exited and uploaded its
    /// files.
    pub fn lose(&mut self, rank: u16, now: Timestamp) -> bool {
        if self.is_collected(rank) {
            return false;
        }
        if self.lost.insert(rank) {
            self.last_lost_at = Some(now);
            self.ended_at.get_or_insert(now);
        }
        true
    }

    fn is_collected(&self, rank: u16) -> bool {
        self.statuses.get(&rank).is_some_and(|status| status.collected)
    }

    /// When the last lost rank was lost, which is the latest time at which it was given a permit.
    pub fn last_lost_at(&self) -> Option<Timestamp> {
        self.last_lost_at
    }

    /// Whether all `nodes` ranks have reported, and each report passes `test`.
    pub fn all(&self, nodes: u16, test: impl Fn(&RankStatus) -> bool) -> bool {
        self.statuses.len() == usize::from(nodes) && self.statuses.values().all(test)
    }

    /// Whether every rank is lost, or has exited and uploaded its files.
    pub fn is_over(&self, nodes: u16) -> bool {
        (0..nodes).all(|rank| self.lost.contains(&rank) || self.is_collected(rank))
    }

    pub fn has_succeeded(&self, nodes: u16) -> bool {
        self.all(nodes, |status| status.collected && status.exit == Some(Exit::SUCCESS))
    }

    pub fn exits(&self) -> impl Iterator<Item = (u16, &Exit)> {
        self.statuses.iter().filter_map(|(rank, status)| Some((*rank, status.exit.as_ref()?)))
    }

    /// The image that rank 0 runs, by its digest.
    pub fn image(&self) -> Option<Box<str>> {
        self.statuses.get(&0)?.image.clone()
    }

    /// The fault of its node that made a rank fail, if the node has reported one.
    pub fn node_fault(&self, rank: u16) -> Option<&String> {
        self.statuses.get(&rank)?.node_fault.as_ref()
    }

    /// The exit code of the lowest rank that did not exit with 0, or else 0. `None` if no rank has an exit
    /// code.
    pub fn exit_code(&self) -> Option<i32> {
        let codes = self.exits().filter_map(|(_, exit)| match exit {
            Exit::Finished { code, .. } | Exit::Stopped { code, .. } => Some(*code),
            _ => None,
        });
        codes.reduce(|first, next| if first == 0 { next } else { first })
    }

    /// How long the attempt ran, or `None` unless every rank exited cleanly after the stop signal.
    pub fn stopped_cleanly_after(&self, nodes: u16) -> Option<Duration> {
        let elapsed = |rank| match self.statuses.get(&rank).filter(|status| status.collected)?.exit {
            Some(Exit::Stopped { saved: true, elapsed, .. }) => Some(elapsed),
            _ => None,
        };
        (0..nodes).map(elapsed).min()?
    }

    /// Whether the job is known to have written no save between the stop signal and its exit.
    pub fn has_ignored_signal(&self) -> bool {
        self.statuses.values().all(|status| status.ignored_signal)
    }

    /// For each rank of an exclusive job, the number of its latest request for a permit.
    pub fn permits_wanted(&self, nodes: u16) -> Vec<u64> {
        (0..nodes).map(|rank| self.statuses.get(&rank).map_or(0, |status| status.wants_permit)).collect()
    }

    /// How long the attempt worked after its last committed save.
    pub fn unsaved_work(&self, attempt: &Attempt, now: Timestamp) -> Duration {
        let Some(since) = attempt.running_since else { return Duration::ZERO };
        let unsaved = self.ended_at.unwrap_or(now) - since - attempt.saved_after.unwrap_or_default();
        if self.has_saved_to_stop || unsaved < SMALLEST_LOSS { Duration::ZERO } else { unsaved }
    }
}

/// Snapshots: the local copies of a save that the ranks take, and then upload.
impl LiveAttempt {
    pub fn gang(&self, attempt: &Attempt, now: Timestamp) -> Gang<'_> {
        Gang::new(&self.statuses, &self.started_at, attempt, now)
    }

    pub fn rounds(&self) -> &Rounds {
        &self.rounds
    }

    /// Orders every rank to take a snapshot if the job's own save has settled. `signal_delay` is set if the
    /// job must stop: it is the longest that the signal may wait for one more snapshot.
    pub fn advance_rounds(&mut self, attempt: &Attempt, now: Timestamp, signal_delay: Option<Duration>) {
        let gang = Gang::new(&self.statuses, &self.started_at, attempt, now);
        if let Some(longest) = signal_delay {
            self.rounds.prepare_signal(gang, now, longest);
        }
        self.rounds.advance(gang);
    }

    /// The number of the snapshot that rank 0 of a gang has asked every rank to take. It is 0 if rank 0 has
    /// not asked, or the job has one node.
    pub fn snapshot_requested(&self, nodes: u16) -> u32 {
        if nodes > 1 { self.statuses.get(&0).map_or(0, |first| first.asked) } else { 0 }
    }

    /// The number of the requested snapshot once every rank has taken its part or never will, and 0 until
    /// then.
    pub fn snapshot_taken(&self, nodes: u16) -> u32 {
        let requested = self.snapshot_requested(nodes);
        let is_done = |rank: u16| {
            let status = self.statuses.get(&rank);
            self.lost.contains(&rank)
                || status.is_some_and(|status| status.taken >= requested || status.exit.is_some())
        };
        if (0..nodes).all(is_done) { requested } else { 0 }
    }
}

/// Methods that track an attempt's snapshots and checkpoint commits.
impl LiveAttempt {
    /// Returns the newest uncommitted snapshot of which every rank has uploaded its part. `None` if there is
    /// none, or a commit is under way. Forgets the parts that can no longer be committed.
    pub fn next_snapshot(&mut self, attempt: &Attempt) -> Option<(CommitKind, Vec<(u16, FileSet)>)> {
        if self.committing.is_some() || self.must_keep_files() {
            return None;
        }
        let is_new = |serial: u32| serial > attempt.last_request;
        let newest_first = self.parts.iter().rev();
        let mut complete = newest_first
            .filter(|(serial, parts)| is_new(**serial) && parts.len() == usize::from(attempt.nodes));
        let newest = complete.find_map(|(serial, parts)| {
            let save = Some(save_in(parts)?);
            let kind = CommitKind { serial: Some(*serial), save, is_last: false, has_only_copy: false };
            Some((kind, parts.iter().map(|(rank, part)| (*rank, part.files)).collect()))
        });
        // A rank only ever reports newer parts, so a snapshot that every rank has passed can never be
        // completed.
        let oldest_reported =
            self.statuses.values().map(|status| status.part.map_or(0, |part| part.serial)).min();
        self.parts.retain(|serial, _| is_new(*serial) && Some(*serial) >= oldest_reported);
        newest
    }

    /// The files that each rank left when it exited.
    pub fn final_files(&self) -> Vec<(u16, FileSet)> {
        self.statuses.values().filter_map(|status| Some((status.rank, status.final_files?))).collect()
    }

    /// Every file set that has been uploaded and may still be committed.
    pub fn uploaded_files(&self) -> impl Iterator<Item = FileSet> {
        let parts = self.parts.values().flat_map(BTreeMap::values).map(|part| part.files);
        parts.chain(self.statuses.values().filter_map(|status| status.final_files))
    }

    pub fn is_committing(&self) -> bool {
        self.committing.is_some()
    }

    pub fn are_final_files_pending(&self) -> bool {
        self.final_files == FinalFiles::Pending
    }

    pub fn are_final_files_checkpointed(&self) -> bool {
        self.final_files == FinalFiles::Checkpointed
    }

    pub fn skip_final_files(&mut self) {
        self.final_files = FinalFiles::Done;
    }

    pub fn begin_commit(&mut self, kind: CommitKind) {
        self.committing = Some(kind);
    }

    /// Ends the commit that is under way. Returns false if `kind` is not that commit.
    pub fn end_commit(&mut self, kind: CommitKind, error: Option<&String>, now: Timestamp) -> bool {
        if self.committing.take_if(|under_way| *under_way == kind).is_none() {
            return false;
        }
        self.commit_refusal = None;
        if kind.serial.is_none() {
            self.final_files = match error {
                Some(message) if kind.is_last => {
                    FinalFiles::Uncommitted { message: message.clone(), since: now }
                }
                _ => FinalFiles::Done,
            };
        }
        true
    }

    /// Records that a commit has become the job's checkpoint.
    pub fn on_checkpoint(&mut self, kind: CommitKind, is_stopping: bool) {
        if kind.serial.is_none() {
            self.final_files = FinalFiles::Checkpointed;
        }
        self.has_saved_to_stop |= is_stopping && !matches!(kind.save, Some(SaveKind::Detected(_)));
    }

    /// Whether the nodes must keep the ranks' folders, because the final files could not be committed.
    pub fn must_keep_files(&self) -> bool {
        matches!(self.final_files, FinalFiles::Uncommitted { .. })
    }

    /// The time until which to wait for nodes that have not confirmed that they keep uncommitted files, or
    /// `None` if there is no such node. A node deletes an attempt's folder when its order is withdrawn,
    /// unless the order told it to keep the folder.
    pub fn awaits_kept_folders_until(&self) -> Option<Timestamp> {
        let FinalFiles::Uncommitted { since, .. } = self.final_files else { return None };
        self.statuses.values().any(|status| status.kept.is_none()).then(|| since + KEPT_FOLDER_TIMEOUT)
    }

    /// A sentence that says which files are not in the store, and which node keeps them. `None` if all are
    /// stored.
    pub fn describe_unstored(&self, attempt: &Attempt) -> Option<String> {
        let what = match &self.final_files {
            FinalFiles::Uncommitted { message, .. } => message,
            _ => self.statuses.values().find_map(|status| status.unstored.as_ref())?,
        };
        let mut keepers = self
            .statuses
            .values()
            .filter_map(|status| attempt.node_of(status.rank).zip(status.kept.as_ref()));
        let Some((node, kept)) = keepers.next() else { return Some(what.clone()) };
        let others = match keepers.count() {
            0 => String::new(),
            count => format!(", as do {count} more nodes"),
        };
        Some(format!("{what}; node {node} keeps them in {} until {}{others}", kept.path, kept.until))
    }
}

/// Methods that track an attempt whose files the store refuses.
impl LiveAttempt {
    pub fn on_commit_stalled(&mut self, why: String) {
        self.commit_refusal = self.committing.map(|_| why);
    }

    pub fn store_refusal(&self) -> Option<&String> {
        self.commit_refusal
            .as_ref()
            .or_else(|| self.statuses.values().find_map(|status| status.store_refusal.as_ref()))
    }

    /// Notes when the attempt begins to wait for nothing but the store. Returns true only for that call.
    pub fn begin_wait_for_store(&mut self, nodes: u16, now: Timestamp) -> bool {
        let begins = self.waits_for_store_since.is_none()
            && self.store_refusal().is_some()
            && self.all(nodes, |status| status.exit.is_some());
        if begins {
            self.waits_for_store_since = Some(now);
        }
        begins
    }

    pub fn waits_for_store_since(&self) -> Option<Timestamp> {
        self.waits_for_store_since
    }

    /// Ends the wait, if the store still refuses. The nodes then keep the files.
    pub fn stop_waiting_for_store(&mut self, now: Timestamp) {
        if let Some(message) = self.store_refusal().filter(|_| !self.must_keep_files()).cloned() {
            (self.committing, self.commit_refusal) = (None, None);
            self.final_files = FinalFiles::Uncommitted { message, since: now };
        }
    }
}

/// The save that these parts hold. `None` if they have the same snapshot number but were taken for different
/// orders, which can happen after the region restarts.
fn save_in(parts: &BTreeMap<u16, Part>) -> Option<SaveKind> {
    let stamp = |part: &Part| part.detected.map(|detected| detected.stamp);
    let first = stamp(parts.values().next()?);
    parts.values().all(|part| stamp(part) == first).then(|| match first {
        Some(_) => SaveKind::Detected(main_save(parts.values().map(|part| part.detected?.last))),
        None => SaveKind::OnRequest(parts.values().map(|part| part.elapsed).min().unwrap_or_default()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    use sunward_domain::{AttemptId, Digest, Placement, Slot};

    fn upload(live: &mut LiveAttempt, rank: u16, serial: u32) -> bool {
        let attempt = AttemptId { job: job_id(1), number: 1, placed_at: at("0s") };
        let files = FileSet { root: Digest([serial as u8; 32]), bytes: 1 };
        let part = Some(Part { serial, files, elapsed: duration("1m"), detected: None });
        live.on_status(RankStatus { part, ..RankStatus::new(attempt, rank) }, at("1m"))
    }

    #[test]
    fn only_a_snapshot_that_every_rank_has_uploaded_is_committed() {
        let slots = ["n-0", "n-1"].map(|node| Slot { node: name(node), gpus: vec![0] }).into();
        let placement = Placement {
            slots,
            priority: 0,
            safe_from: Vec::new(),
            master_addr: String::new(),
            master_port: 0,
        };
        let attempt = Attempt::new(1, name("home"), name("owned"), placement, at("0s"));
        let mut live = LiveAttempt::default();

        upload(&mut live, 0, 1);
        assert_eq!(live.next_snapshot(&attempt), None);

        upload(&mut live, 0, 2);
        upload(&mut live, 1, 1);
        assert_eq!(live.next_snapshot(&attempt).unwrap().0.serial, Some(1));
    }

    #[test]
    fn a_lost_rank_counts_as_over_and_its_later_reports_are_ignored() {
        let mut live = LiveAttempt::default();

        live.lose(0, at("1m"));

        assert!(live.is_over(1));
        assert!(!upload(&mut live, 0, 1));
    }
}
