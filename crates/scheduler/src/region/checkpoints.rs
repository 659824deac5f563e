//! Commits what an attempt saves: every rank's part, or none.

use std::collections::BTreeMap;

use sunward_domain::reason::{Note, Stop};
use sunward_domain::{AttemptId, Checkpoint, Duration, FileSet, JobId, Outcome, TeamName};
use sunward_protocol::agent::{Part, Save};

use super::rounds::{Gang, main_save};
use super::{Region, Task};

/// Merge each rank's changes to `base` into one file set, and check that the store has all of it.
#[derive(Debug, Clone)]
pub struct CommitFiles {
    pub attempt: AttemptId,
    pub kind: CommitKind,
    pub team: TeamName,
    /// `None` if the one part is the whole.
    pub base: Option<FileSet>,
    /// By rank. A rank with no files is left out.
    pub parts: Vec<(u16, FileSet)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CommitKind {
    /// Of the snapshot that the parts are, or `None` for what the attempt has left.
    serial: Option<u32>,
    /// `None` if they hold no checkpoint.
    save: Option<Saved>,
    /// The job may end with them, so its results are wanted as a file set of their own.
    pub is_last: bool,
    /// The job has no checkpoint and these are none, so its checkpoint folder stays among its results.
    pub has_only_copy: bool,
}

/// Why files count as a checkpoint. Each time is how long the attempt had run.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Saved {
    OnRequest(Duration),
    OnSignal(Duration),
    OnSuccess(Duration),
    /// They had settled. It is `None` if only logs had changed.
    Noticed(Option<Save>),
}

impl CommitKind {
    /// Whether two ranks' different versions of a checkpoint file fail it. That tells a job which commits for
    /// itself of its mistake, while there is time to mend it.
    pub fn refuses_conflicts(self) -> bool {
        !self.is_last && matches!(self.save, Some(Saved::OnRequest(_) | Saved::OnSignal(_)))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Committed {
    pub files: FileSet,
    /// For the last files of a job: what its user fetches, if that is anything.
    pub results: Option<FileSet>,
    /// For the last files of a job: whether the checkpoint folder holds anything.
    pub has_checkpoint: bool,
}

/// `None` if the parts are not of one snapshot, though they have one serial.
fn saved_in(parts: &BTreeMap<u16, Part>) -> Option<Saved> {
    let stamp = |part: &Part| part.noticed.map(|noticed| noticed.stamp);
    let first = stamp(parts.values().next()?);
    parts.values().all(|part| stamp(part) == first).then(|| match first {
        Some(_) => Saved::Noticed(main_save(parts.values().map(|part| part.noticed?.last))),
        None => Saved::OnRequest(parts.values().map(|part| part.elapsed).min().unwrap_or_default()),
    })
}

impl Region {
    /// Starts on the newest snapshot that is complete, if no other seal is under way.
    pub(super) fn seal_snapshot(&mut self, id: &JobId) {
        let Some(attempt) = self.job(id).progress.live() else { return };
        let (nodes, answered) = (usize::from(attempt.nodes), attempt.last_request);
        let Some(ranks) = self.running.get_mut(id).filter(|ranks| ranks.sealing.is_none()) else { return };
        // A rank only ever reports newer parts, so a serial that one has passed can never be complete.
        let passed_by_all =
            ranks.statuses.values().map(|status| status.part.map_or(0, |part| part.serial)).min();
        let mut complete =
            ranks.parts.iter().rev().filter(|(serial, parts)| **serial > answered && parts.len() == nodes);
        let newest = complete.find_map(|(serial, parts)| {
            let kind = CommitKind {
                serial: Some(*serial),
                save: Some(saved_in(parts)?),
                is_last: false,
                has_only_copy: false,
            };
            Some((kind, parts.iter().map(|(rank, part)| (*rank, part.files)).collect()))
        });
        ranks.parts.retain(|serial, _| *serial > answered && Some(*serial) >= passed_by_all);
        if let Some((kind, parts)) = newest {
            self.seal(id, kind, parts);
        }
    }

    /// Once every rank is over: starts on what they left. Returns true when nothing is left to commit.
    pub(super) fn seal_leftovers(&mut self, id: &JobId) -> bool {
        let (job, ranks) = (self.job(id), &self.running[id]);
        if ranks.sealing.is_some() || ranks.has_sealed_leftovers {
            return ranks.sealing.is_none();
        }
        let attempt = job.progress.live().expect("only live attempts leave files");
        let is_requeued =
            |why: &Stop| !matches!(why.outcome(), Outcome::Failed | Outcome::Cancelled | Outcome::TimedOut);
        let is_last = job.progress.cancelled
            || ranks.have_succeeded(attempt.nodes)
            || !attempt.stop.as_ref().is_some_and(is_requeued);
        let (number, save) = (attempt.number, self.save_left(id));
        let parts: Vec<_> =
            ranks.statuses.values().filter_map(|status| Some((status.rank, status.final_files?))).collect();
        let has_only_copy = save.is_err() && job.progress.checkpoint.is_none();
        if let Err(Some(message)) = save.clone() {
            self.note(id, Note::CheckpointRefused { attempt: number, message });
        }
        if parts.is_empty() || (save.is_err() && !is_last) {
            self.running.get_mut(id).expect("it is running").has_sealed_leftovers = true;
            return true;
        }
        self.seal(id, CommitKind { serial: None, save: save.ok(), is_last, has_only_copy }, parts);
        false
    }

    /// The save that the attempt's ranks have left, or why there is none, if one was to be expected.
    fn save_left(&self, id: &JobId) -> Result<Saved, Option<String>> {
        let (job, ranks) = (self.job(id), &self.running[id]);
        let attempt = job.progress.live().expect("only live attempts leave files");
        let Some(since) = attempt.running_since.filter(|_| ranks.lost.is_empty()) else { return Err(None) };
        if ranks.have_succeeded(attempt.nodes) {
            // A service is started again, and has not finished anything.
            let is_service = self.policy.class(job.spec.class).restarts;
            let is_whole = ranks.all(attempt.nodes, |status| status.has_checkpoint_folder);
            return if is_whole && !is_service { Ok(Saved::OnSuccess(self.now - since)) } else { Err(None) };
        }
        let Some(why) =
            attempt.stop.as_ref().filter(|why| why.is_ours() || matches!(why, Stop::RankFailed { .. }))
        else {
            return Err(None);
        };
        let gang = Gang::of(&ranks.statuses, &ranks.started_at, attempt, self.now);
        // A job that merely exits on the signal has saved no more than it had before.
        let is_as_before = ranks.all(attempt.nodes, |status| {
            status.ignored_signal && status.saves.as_ref().is_some_and(|saves| saves.settled().is_some())
        });
        if let Some(elapsed) =
            ranks.stopped_cleanly_after(attempt.nodes).filter(|_| why.is_ours() && !is_as_before)
        {
            return Ok(Saved::OnSignal(elapsed));
        }
        if job.is_watched() && gang.has_ended_settled() {
            return gang.last_save().map(Saved::Noticed).ok_or(None);
        }
        let is_unclean = why.is_ours() && !job.is_watched() && (why.wants_save() || job.can_resume());
        let unclean =
            "on the signal, not every process exited by itself with 0 or 143 within the grace period";
        Err(gang.why_unsettled().or_else(|| is_unclean.then(|| unclean.into())))
    }

    fn seal(&mut self, id: &JobId, kind: CommitKind, parts: Vec<(u16, FileSet)>) {
        let job = self.job(id);
        let base = job.progress.live().and_then(|attempt| attempt.resumed_from);
        let seal = CommitFiles {
            attempt: job.live_attempt_id().expect("only live attempts are sealed"),
            kind,
            team: job.owner.team.clone(),
            base: base.filter(|_| job.spec.nodes.most > 1).map(|checkpoint| checkpoint.files),
            parts,
        };
        self.running.entry(id.clone()).or_default().sealing = Some(kind);
        self.out.tasks.push(Task::CommitFiles(seal));
    }

    pub(super) fn hear_sealed(
        &mut self,
        attempt: &AttemptId,
        kind: CommitKind,
        result: Result<Committed, String>,
    ) {
        let id = &attempt.job;
        let (is_live, now) = (self.is_live(attempt), self.now);
        let Some(ranks) = self.running.get_mut(id).filter(|ranks| is_live && ranks.sealing == Some(kind))
        else {
            return;
        };
        let result = result.map_err(|message| message.chars().take(300).collect::<String>());
        ranks.sealing = None;
        ranks.has_sealed_leftovers |= kind.serial.is_none();
        if let Some(message) = result.as_ref().err().filter(|_| kind.is_last) {
            ranks.uncommitted = Some((message.clone(), now));
        }
        if let Some(serial) = kind.serial {
            self.change(id).live_mut().expect("it is live").last_request = serial;
        }
        match result {
            Ok(sealed) => self.commit_files(id, kind, sealed),
            Err(message) => self.note(id, Note::CheckpointRefused { attempt: attempt.number, message }),
        }
        self.mark(id);
    }

    fn commit_files(
        &mut self,
        id: &JobId,
        kind: CommitKind,
        Committed { files, results, has_checkpoint }: Committed,
    ) {
        if kind.is_last {
            self.change(id).outputs = results.map(Box::new);
        }
        let is_checkpoint = |save: &Saved| {
            !matches!(save, Saved::OnSuccess(_)) || has_checkpoint || self.job(id).can_resume()
        };
        let Some(save) = kind.save.filter(is_checkpoint) else { return };
        self.commit_checkpoint(id, files, save);
        let attempt = self.job(id).progress.live().expect("only live attempts commit");
        let (number, is_stopping) = (attempt.number, attempt.stop.is_some());
        let ranks = self.running.get_mut(id).expect("it is running");
        ranks.has_committed_leftovers |= kind.serial.is_none();
        ranks.has_saved_to_stop |= is_stopping && !matches!(save, Saved::Noticed(_));
        let has_saved_on_signal = ranks.statuses.values().any(|status| !status.ignored_signal);
        let progress = self.change(id);
        progress.asks_for_commits |= matches!(save, Saved::OnRequest(_));
        progress.has_saved_on_signal |= matches!(save, Saved::OnSignal(_)) && has_saved_on_signal;
        if kind.serial.is_none() && !matches!(save, Saved::OnSuccess(_)) {
            self.note(id, Note::Saved { attempt: number, bytes: files.bytes });
        }
    }

    fn commit_checkpoint(&mut self, id: &JobId, files: FileSet, save: Saved) {
        let progress = &self.job(id).progress;
        let attempt = progress.live().expect("only live attempts commit");
        let (saved_after, noticed_bytes) = match save {
            Saved::OnRequest(after) | Saved::OnSignal(after) | Saved::OnSuccess(after) => (Some(after), None),
            Saved::Noticed(Some(save)) => (Some(save.after), Some(save.bytes)),
            Saved::Noticed(None) => {
                (attempt.saved_after, progress.checkpoint.map_or(Some(0), |last| last.noticed_bytes))
            }
        };
        // A commit of the same save with longer logs must not displace the save before.
        let is_new_save = saved_after != attempt.saved_after;
        let saving = if matches!(save, Saved::OnSignal(_)) { self.policy.jobs.save } else { Duration::ZERO };
        let worked = saved_after.unwrap_or_default() - saving - self.restore_allowance(attempt);
        let kept = attempt.kept_before() + worked.at_least_zero();
        let checkpoint = Checkpoint { files, kept, committed_at: self.now, noticed_bytes };
        let progress = self.change(id);
        progress.live_mut().expect("found above").saved_after = saved_after;
        let replaced = progress.checkpoint.replace(checkpoint);
        if let Some(replaced) = replaced.filter(|replaced| is_new_save && replaced.files != files) {
            progress.previous_checkpoint = Some(replaced.into());
            progress.previous_in = None;
            progress.has_fallen_back = false;
        }
    }
}
