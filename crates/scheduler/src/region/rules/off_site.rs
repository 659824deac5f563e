//! Which of a job's files need a copy in a second region, so that they outlive the loss of one site.

use sunward_domain::{Checkpoint, Duration, FileSet, Job, RegionName, Timestamp};

use super::retention;
use crate::region::env::Env;
use crate::region::state::Ownership;

/// The largest working directory that is copied. Code is small and cannot be made again; larger data usually
/// has a source of its own, and costs more to send.
const MAX_INPUT_BYTES: u64 = 256 << 20;
/// The age at which a job's working directory is copied. A job that ends sooner needs no copy.
const INPUT_DELAY: Duration = Duration::seconds(1);
/// How long after a job's end its home goes on trying to fetch the results.
const RESULT_PERIOD: Duration = Duration::hours(24 * 3);

#[derive(Debug, Clone)]
pub enum Need {
    Inputs {
        to: RegionName,
        files: FileSet,
    },
    Checkpoint {
        to: RegionName,
        checkpoint: Checkpoint,
    },
    /// The outputs and logs that a finished job has left in other regions, which its home fetches.
    Results,
}

/// The next copy that this region must make for the job, and when it is due.
pub fn next_need(env: &Env, ownership: &Ownership, job: &Job) -> Option<(Timestamp, Need)> {
    let progress = &job.progress;
    if !env.policy.backups.copy_files {
        return None;
    }
    if progress.ending.is_some() {
        return needs_results_fetched(env, job).then_some((env.now, Need::Results));
    }
    if progress.holder != env.name {
        return None;
    }
    let is_uncopied = job.id.home == env.name && job.id.task.is_none() && progress.inputs_in.is_empty();
    if let Some(files) = job.spec.inputs().filter(|files| is_uncopied && files.bytes <= MAX_INPUT_BYTES) {
        let to = second_place(env, ownership, job)?;
        return Some((job.terms.submitted_at + INPUT_DELAY, Need::Inputs { to, files }));
    }
    let checkpoint = progress.checkpoint?;
    let newest_copy =
        progress.left_behind.iter().rfind(|(region, _)| *region != env.name).map(|(_, copy)| copy);
    if newest_copy.is_some_and(|copy| copy.committed_at >= checkpoint.committed_at) {
        return None;
    }
    let since = newest_copy
        .map(|copy| copy.committed_at)
        .or(progress.attempts.first().map(|first| first.placed_at))?;
    let to = second_place(env, ownership, job)?;
    Some((since + env.policy.backups.copy_checkpoint_every, Need::Checkpoint { to, checkpoint }))
}

/// Whether this is the home of a finished job that has run elsewhere, and has yet to fetch what it left there.
pub fn needs_results_fetched(env: &Env, job: &Job) -> bool {
    let progress = &job.progress;
    env.policy.backups.copy_files
        && job.id.home == env.name
        && !progress.are_results_home
        && progress.ending.as_ref().is_some_and(|ending| env.now < ending.at + RESULT_PERIOD)
        && progress.attempts.iter().any(|attempt| attempt.region != env.name)
        && retention::keeps_files(env, job)
}

/// The job's home, which takes the job back if this region is lost, or else the nearest lawful keeper.
fn second_place(env: &Env, ownership: &Ownership, job: &Job) -> Option<RegionName> {
    let mut places = [&job.id.home].into_iter().chain(env.topology.keepers_of(env.spec()));
    let is_usable = |place: &&RegionName| {
        env.is_peer(place)
            && !ownership.is_lost(place)
            && env.topology.may_send(job.spec.residency.as_ref(), place)
    };
    places.find(is_usable).cloned()
}
