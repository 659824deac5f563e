//! Which files and logs must stay in a store. The garbage collector deletes whatever no region names.
//!
//! A region forgets a job that has left it, so every region says what its own jobs need of every region's
//! store.

use std::ops::Bound;

use sunward_domain::{FileSet, Job, RegionName};

use crate::region::env::Env;
use crate::region::interface::{Kept, KeptRequest, Order};
use crate::region::state::{Attempts, Inbound, Jobs, LiveAttempt, OffSiteCopies};

/// The size of a page, which keeps it under the NATS payload limit.
const FILE_SETS_PER_PAGE: usize = 2000;
/// The jobs that are searched for one page, which bounds the time that it takes.
const JOBS_SEARCHED_PER_PAGE: usize = 2500;

/// Whether the job is unfinished, or finished less than `jobs.keep_files` ago and has not been purged.
pub fn keeps_files(env: &Env, job: &Job) -> bool {
    let expiry = job.progress.ending.as_ref().zip(env.policy.jobs.keep_files);
    !job.progress.is_purged && expiry.is_none_or(|(ending, keep)| env.now < ending.at + keep)
}

pub fn page(
    env: &Env,
    jobs: &Jobs,
    attempts: &Attempts,
    inbound: &Inbound,
    off_site: &OffSiteCopies,
    request: KeptRequest,
) -> Kept {
    let KeptRequest { store, after } = request;
    let is_own_store = store == env.name;
    let mut kept = Kept::default();
    if is_own_store && after.is_none() {
        kept.files.extend(inbound.files());
    }
    if after.is_none() {
        kept.files.extend(off_site.files());
    }
    let remaining = jobs.range_with_disk(
        (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded),
        Order::Ascending,
    );
    for (searched, job) in (1..).zip(remaining) {
        let job = &*job;
        if keeps_files(env, job) {
            let live = if is_own_store { attempts.get(&job.id) } else { None };
            kept.files
                .extend(files_of(job, live, &store).into_iter().map(|files| (job.owner.team.clone(), files)));
            if may_have_logs_in(job, &store) {
                kept.logs.push(job.id.clone());
            }
        }
        if kept.files.len().max(kept.logs.len()) >= FILE_SETS_PER_PAGE || searched == JOBS_SEARCHED_PER_PAGE {
            return Kept { after: Some(job.id.clone()), ..kept };
        }
    }
    kept
}

/// Whether the job may have logs in this region. A home copies the logs of a job that moved, and may not have
/// heard of its latest attempts.
fn may_have_logs_in(job: &Job, region: &RegionName) -> bool {
    job.progress.attempts.iter().any(|attempt| attempt.region == *region)
        || (job.progress.epoch > 0 && (job.progress.ending.is_none() || job.id.home == *region))
}

/// The job's file sets that must stay in the store of region `store`.
fn files_of(job: &Job, live: Option<&LiveAttempt>, store: &RegionName) -> Vec<FileSet> {
    let progress = &job.progress;
    let checkpoint = progress.checkpoint.map(|checkpoint| checkpoint.files);
    let outputs = progress.outputs.as_deref().copied();
    let mut files = Vec::new();
    if progress.ending.is_some() {
        // The home keeps the inputs, for `resubmit`, and its copy of the outputs.
        if job.id.home == *store {
            files.extend(job.spec.inputs().into_iter().chain(outputs));
        }
        if progress.holder == *store {
            files.extend(checkpoint.into_iter().chain(outputs));
        }
        files.dedup();
        return files;
    }
    // An unfinished job's files stay in every store that has them, since the job may return and count on
    // them.
    let previous = progress.previous_checkpoint.as_ref().map(|checkpoint| checkpoint.files);
    let resumed = progress.live().and_then(|attempt| attempt.resumed_from).map(|checkpoint| checkpoint.files);
    files.extend([job.spec.inputs(), checkpoint, previous, resumed, outputs].into_iter().flatten());
    files.extend(live.into_iter().flat_map(LiveAttempt::uploaded_files));
    let left_behind = progress.left_behind.iter().filter(|(region, _)| region == store);
    files.extend(left_behind.map(|(_, checkpoint)| checkpoint.files));
    files
}
