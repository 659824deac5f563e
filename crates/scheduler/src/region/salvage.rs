//! Fetches the checkpoint that a job is to resume from out of another region's store: after its home has taken it
//! back, when it falls back on the checkpoint before a move, and when it continues a job that ended elsewhere.

use sunward_domain::reason::Note;
use sunward_domain::{Checkpoint, Duration, FileSet, JobId, JobState, Outcome, RegionName};

use super::{CopyFiles, Region, Task};

/// The checkpoint before may be days older.
const PATIENCE: Duration = Duration::hours(1);

/// More handoffs than can have been made without the home hearing of one.
const EPOCHS_SKIPPED: u32 = 1000;

impl Region {
    pub(super) fn take_back(&mut self, id: &JobId) {
        self.dismiss_guest(id);
        let record = self.jobs.get_mut(id).expect("it is this home's");
        let (was_offered, is_held) = (std::mem::take(&mut record.is_offered), record.job.spec.exclusive);
        let from = std::mem::replace(&mut record.job.progress.holder, self.name.clone());
        self.note(id, Note::TakenBack { from: from.clone(), is_held });
        let now = self.now;
        let progress = self.change(id);
        if !was_offered {
            progress.leave_checkpoint_in(&from);
        }
        if let Some(attempt) = progress.live_mut() {
            (attempt.outcome, attempt.ended_at, attempt.placement) =
                (Some(Outcome::Superseded), Some(now), None);
        }
        progress.epoch += EPOCHS_SKIPPED;
        progress.inputs_in.clear();
        (progress.checkpoint, progress.previous_checkpoint, progress.outputs) = (None, None, None);
        (progress.previous_in, progress.has_fallen_back) = (None, false);
        (progress.settled_at, progress.is_recovering_checkpoint) = (now, true);
        progress.is_held |= is_held;
        self.mark(id);
    }

    pub(super) fn advance_salvage(&mut self, id: &JobId) {
        while self.job(id).progress.is_recovering_checkpoint && !self.salvaging.contains(id) {
            let job = self.job(id);
            match job.progress.left_behind.last().cloned().filter(|_| job.progress.ending.is_none()) {
                None => self.end_salvage(id, None),
                Some(own) if own.0 == self.name => self.end_salvage(id, Some(own)),
                Some((from, _)) if self.is_lost(&from) || !self.peers.contains_key(&from) => {
                    self.change(id).left_behind.pop();
                }
                Some((from, Checkpoint { files, .. })) => {
                    let team = job.owner.team.clone();
                    let egress = self.topology.transfer(&from, &self.name, files.bytes).cost;
                    self.charge_egress(Some(job.account()), egress);
                    self.salvaging.insert(id.clone());
                    self.out.tasks.push(Task::Copy(CopyFiles {
                        job: id.clone(),
                        team,
                        from,
                        files,
                        timeout: PATIENCE,
                    }));
                }
            }
        }
    }

    pub(super) fn hear_salvaged(&mut self, id: &JobId, files: FileSet, result: Result<(), String>) {
        let newest =
            self.job(id).progress.left_behind.last().filter(|(_, newest)| newest.files == files).cloned();
        if newest.is_none() || !self.salvaging.remove(id) {
            return;
        }
        match result {
            Ok(()) => self.end_salvage(id, newest),
            Err(_) => drop(self.change(id).left_behind.pop()),
        }
        self.mark(id);
    }

    fn end_salvage(&mut self, id: &JobId, found: Option<(RegionName, Checkpoint)>) {
        let (from, checkpoint) = found.unzip();
        let progress = self.change(id);
        (progress.checkpoint, progress.is_recovering_checkpoint) = (checkpoint, false);
        let kept = progress.kept();
        // A job that was resubmitted to go on from that checkpoint is not wanted without it.
        let is_new = progress.continues.is_some() && progress.attempts.is_empty() && progress.epoch == 0;
        if is_new && from.is_none() && progress.ending.is_none() {
            let reason = "the checkpoint that it was to go on from cannot be reached; resubmit that job again, or submit it anew";
            return self.end_job(id, JobState::Failed, None, reason.into());
        }
        self.note(id, Note::CheckpointRecovered { from, kept });
    }
}
