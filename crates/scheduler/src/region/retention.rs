//! Which files and logs must stay in a region's store. A region forgets a job that has left it, so each
//! region names what its own records need of every other's store.

use std::ops::Bound;

use serde::{Deserialize, Serialize};
use sunward_domain::{FileSet, Job, JobId, RegionName, TeamName};

use super::Region;

/// Keeps a page under the NATS payload limit, and the work for one page small.
const FILE_SETS_PER_PAGE: usize = 2000;
const JOBS_SEARCHED_PER_PAGE: usize = 10_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeptRequest {
    pub store: RegionName,
    pub after: Option<JobId>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Kept {
    /// The store need not have them all.
    pub files: Vec<(TeamName, FileSet)>,
    pub logs: Vec<JobId>,
    /// Where the next page begins.
    pub after: Option<JobId>,
}

impl Region {
    pub(super) fn keeps_files(&self, job: &Job) -> bool {
        let expiry = job.progress.ending.as_ref().zip(self.policy.jobs.keep_files);
        expiry.is_none_or(|(ending, keep)| self.now < ending.at + keep)
    }

    pub(super) fn kept(&self, KeptRequest { store, after }: KeptRequest) -> Kept {
        let (mut kept, is_own) = (Kept::default(), store == self.name);
        if is_own && after.is_none() {
            kept.files.extend(self.files_of_guests());
        }
        let records = self.jobs.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        for (searched, (id, record)) in records.enumerate() {
            let job = &record.job;
            if self.keeps_files(job) {
                let on_their_way =
                    self.running.get(id).filter(|_| is_own).into_iter().flat_map(|ranks| ranks.files());
                let left_behind = job
                    .progress
                    .left_behind
                    .iter()
                    .filter(|(region, _)| *region == store && job.progress.ending.is_none());
                let files = files_of(job, &store)
                    .into_iter()
                    .flatten()
                    .chain(on_their_way)
                    .chain(left_behind.map(|(_, checkpoint)| checkpoint.files));
                kept.files.extend(files.map(|files| (job.owner.team.clone(), files)));
                // A home may not have heard of the latest attempts.
                let may_have_run = job.progress.attempts.iter().any(|attempt| attempt.region == store)
                    || (job.progress.ending.is_none() && job.progress.epoch > 0);
                kept.logs.extend(may_have_run.then(|| id.clone()));
            }
            if kept.files.len().max(kept.logs.len()) >= FILE_SETS_PER_PAGE
                || searched + 1 == JOBS_SEARCHED_PER_PAGE
            {
                return Kept { after: Some(id.clone()), ..kept };
            }
        }
        kept
    }
}

/// An unfinished job's files stay wherever they are, since it may come back and count on them.
fn files_of(job: &Job, store: &RegionName) -> [Option<FileSet>; 5] {
    let progress = &job.progress;
    let checkpoints = [
        progress.checkpoint,
        progress.previous_checkpoint.as_deref().copied(),
        progress.live().and_then(|attempt| attempt.resumed_from),
    ];
    let [last, before, base] = checkpoints.map(|checkpoint| checkpoint.map(|checkpoint| checkpoint.files));
    let outputs = progress.outputs.as_deref().copied();
    // Its home keeps the upload, for `resubmit`.
    let inputs_at_home = job.spec.inputs().filter(|_| job.id.home == *store);
    match progress.ending {
        None => [job.spec.inputs(), last, before, base, outputs],
        Some(_) if progress.holder == *store => [inputs_at_home, last, None, None, outputs],
        Some(_) => [inputs_at_home, None, None, None, None],
    }
}
