//! Commits what an attempt saves: every rank's part, or none.

use sunward_domain::reason::{Note, Stop};
use sunward_domain::wire::Exit;
use sunward_domain::{AttemptId, Checkpoint, Duration, FileSet, JobId, Outcome, TeamName};

use super::attempts::Ranks;
use super::{Region, Task};

/// Merge each rank's changes to `base` into one file set, and check that the store has all of it.
#[derive(Debug, Clone)]
pub struct Seal {
    pub attempt: AttemptId,
    pub kind: SealKind,
    pub team: TeamName,
    pub base: Option<FileSet>,
    /// By rank. A rank with no files is left out.
    pub parts: Vec<(u16, FileSet)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SealKind {
    /// A checkpoint that the job asked for, after running for `elapsed`.
    Requested {
        serial: u32,
        elapsed: Duration,
    },
    /// A checkpoint saved on our signal.
    OnExit {
        elapsed: Duration,
    },
    Outputs,
}

impl Ranks {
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

    /// How long the attempt ran, if every rank saved cleanly.
    fn saved_after(&self, nodes: u16) -> Option<Duration> {
        let elapsed = |rank| match self.statuses.get(&rank).filter(|status| status.collected)?.exit {
            Some(Exit::Stopped { saved: true, elapsed, .. }) => Some(elapsed),
            _ => None,
        };
        (0..nodes).map(elapsed).min()?
    }
}

impl Region {
    /// Starts on the newest requested checkpoint that is complete, if no other seal is under way.
    pub(super) fn seal_requested(&mut self, id: &JobId) {
        let Some(attempt) = self.job(id).progress.live() else { return };
        let (nodes, answered) = (usize::from(attempt.nodes), attempt.last_request);
        let Some(ranks) = self.running.get_mut(id).filter(|ranks| ranks.sealing.is_none()) else { return };
        // A rank only ever reports newer parts, so a serial that one has passed can never be complete.
        let passed_by_all =
            ranks.statuses.values().map(|status| status.part.map_or(0, |part| part.serial)).min();
        let complete =
            ranks.parts.iter().rfind(|(serial, parts)| **serial > answered && parts.len() == nodes);
        let complete = complete.map(|(serial, parts)| (*serial, parts.clone()));
        ranks.parts.retain(|serial, _| *serial > answered && Some(*serial) >= passed_by_all);
        if let Some((serial, parts)) = complete {
            let elapsed = parts.values().map(|part| part.elapsed).min().unwrap_or_default();
            let parts = parts.into_iter().map(|(rank, part)| (rank, part.files)).collect();
            self.seal(id, SealKind::Requested { serial, elapsed }, parts);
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
        let kind = match (&attempt.stop, ranks.saved_after(attempt.nodes)) {
            _ if job.progress.cancelled || ranks.have_succeeded(attempt.nodes) => SealKind::Outputs,
            (Some(why), Some(elapsed)) if why.wants_save() => SealKind::OnExit { elapsed },
            (Some(why), None) if why.wants_save() && attempt.running_since.is_some() => {
                let message =
                    "on the signal, not every process exited by itself with 0 or 143 within the grace period";
                self.note(id, Note::CheckpointRefused { attempt: attempt.number, message: message.into() });
                return true;
            }
            (Some(why), _) if is_requeued(why) => return true,
            _ => SealKind::Outputs,
        };
        let parts: Vec<_> =
            ranks.statuses.values().filter_map(|status| Some((status.rank, status.leftovers?))).collect();
        let is_empty = parts.is_empty();
        if !is_empty {
            self.seal(id, kind, parts);
        }
        is_empty
    }

    fn seal(&mut self, id: &JobId, kind: SealKind, parts: Vec<(u16, FileSet)>) {
        let job = self.job(id);
        let seal = Seal {
            attempt: job.live_attempt_id().expect("only live attempts are sealed"),
            kind,
            team: job.owner.team.clone(),
            base: job
                .progress
                .live()
                .and_then(|attempt| attempt.resumed_from)
                .map(|checkpoint| checkpoint.files),
            parts,
        };
        self.running.entry(id.clone()).or_default().sealing = Some(kind);
        self.out.tasks.push(Task::Seal(seal));
    }

    pub(super) fn hear_sealed(
        &mut self,
        attempt: &AttemptId,
        kind: SealKind,
        result: Result<FileSet, String>,
    ) {
        let id = &attempt.job;
        let is_live = self.is_live(attempt);
        let Some(ranks) = self.running.get_mut(id).filter(|ranks| is_live && ranks.sealing == Some(kind))
        else {
            return;
        };
        ranks.sealing = None;
        match kind {
            SealKind::Requested { serial, .. } => {
                self.change(id).live_mut().expect("it is live").last_request = serial
            }
            SealKind::OnExit { .. } | SealKind::Outputs => ranks.has_sealed_leftovers = true,
        }
        match (result, kind) {
            (Ok(files), SealKind::Requested { elapsed, .. }) => self.commit_checkpoint(id, files, elapsed),
            (Ok(files), SealKind::OnExit { elapsed }) => {
                self.commit_checkpoint(id, files, elapsed - self.policy.jobs.save);
                self.note(id, Note::Saved { attempt: attempt.number, bytes: files.bytes });
            }
            (Ok(files), SealKind::Outputs) => self.change(id).outputs = Some(files.into()),
            (Err(message), _) => {
                let message = message.chars().take(300).collect();
                self.note(id, Note::CheckpointRefused { attempt: attempt.number, message });
            }
        }
        self.mark(id);
    }

    fn commit_checkpoint(&mut self, id: &JobId, files: FileSet, elapsed: Duration) {
        let attempt = self.job(id).progress.live().expect("only live attempts commit");
        let before = attempt.kept_before();
        let kept = before + (elapsed - self.restore_allowance(attempt)).at_least_zero();
        let checkpoint = Checkpoint { files, kept, committed_at: self.now };
        let progress = self.change(id);
        if let Some(replaced) =
            progress.checkpoint.replace(checkpoint).filter(|replaced| replaced.files != files)
        {
            progress.previous_checkpoint = Some(replaced.into());
        }
    }
}
