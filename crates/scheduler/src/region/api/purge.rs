//! Deletes a finished job's files at a user's request.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::Note;
use sunward_domain::{JobId, RegionName};
use sunward_protocol::api::{ApiError, Caller, ErrorCode};

use super::changes;
use crate::gc::Released;
use crate::region::env::Env;
use crate::region::interface::Task;
use crate::region::outbox::Outbox;
use crate::region::state::Jobs;

/// The most jobs in one release, which keeps it under the NATS payload limit.
const JOBS_PER_RELEASE: usize = 500;

/// Marks the job and its tasks as purged, and releases their files in every store that may have them.
pub fn purge(
    env: &Env,
    out: &mut Outbox,
    jobs: &mut Jobs,
    caller: &Caller,
    id: &JobId,
) -> Result<(), ApiError> {
    changes::check_permission(env, caller, &jobs[id])?;
    if id.home != env.name {
        return Err(ErrorCode::Conflict.because(format!("{id} cannot be purged while {} is lost", id.home)));
    }
    jobs.load_tasks_from_disk(id);
    let tasks = jobs.tasks_of(id).filter(|_| id.task.is_none());
    let ids: Vec<_> = tasks.map(|task| task.id.clone()).chain([id.clone()]).collect();
    if let Some(unfinished) = ids.iter().rfind(|id| jobs[id].progress.ending.is_none()) {
        return Err(ErrorCode::Conflict
            .because(format!("{unfinished} has not ended; cancel it first, or wait for it")));
    }
    for batch in ids.chunks(JOBS_PER_RELEASE) {
        let mut by_store: BTreeMap<RegionName, Released> = BTreeMap::new();
        for job in batch.iter().map(|id| &jobs[id]) {
            let progress = &job.progress;
            let checkpoints = progress.stored_checkpoints().into_iter().map(|(_, files)| files);
            let files: Vec<_> =
                checkpoints.chain(progress.outputs.as_deref().copied()).chain(job.spec.inputs()).collect();
            let ran_in = progress.attempts.iter().map(|attempt| &attempt.region);
            let stores = ran_in
                .chain(progress.left_behind.iter().map(|(region, _)| region))
                .chain(&progress.inputs_in);
            for store in stores.chain([&env.name]).collect::<BTreeSet<_>>() {
                let nothing = || Released { is_urgent: true, ..Released::nothing(job.owner.team.clone()) };
                let released = by_store.entry(store.clone()).or_insert_with(nothing);
                released.files.extend(&files);
                released.logs.push(job.id.clone());
            }
        }
        by_store.into_iter().for_each(|(store, released)| out.start(Task::Release(store, released)));
    }
    for id in &ids {
        if !jobs[id].progress.is_purged {
            jobs.edit(env, id).is_purged = true;
            jobs.edit(env, id)
                .note(env.now, Note::Changed { by: caller.user().clone(), what: "purged its files".into() });
        }
    }
    Ok(())
}
