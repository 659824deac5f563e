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

/// The next copy that this region must make for the job, and when it is due. `failures` counts the job's last
/// copies that failed, after each of which another place is tried.
pub fn next_need(env: &Env, ownership: &Ownership, job: &Job, failures: usize) -> Option<(Timestamp, Need)> {
    if job.progress.ending.is_some() {
        return needs_results_fetched(env, job).then_some((env.now, Need::Results));
    }
    let (checkpoint, inputs) = (uncopied_checkpoint(env, job), uncopied_inputs(env, job));
    if !env.policy.backups.copy_files
        || job.progress.holder != env.name
        || (checkpoint.is_none() && inputs.is_none())
    {
        return None;
    }
    let places = second_places(env, ownership, job);
    let to = places.get(failures.checked_rem(places.len())?).copied()?.clone();
    match (checkpoint, inputs) {
        (Some((due_at, checkpoint)), inputs) if inputs.is_none() || due_at <= env.now => {
            Some((due_at, Need::Checkpoint { to, checkpoint }))
        }
        (_, inputs) => Some((job.terms.submitted_at + INPUT_DELAY, Need::Inputs { to, files: inputs? })),
    }
}

fn uncopied_inputs(env: &Env, job: &Job) -> Option<FileSet> {
    let is_uncopied = job.id.home == env.name && job.id.task.is_none() && job.progress.inputs_in.is_empty();
    job.spec.inputs().filter(|files| is_uncopied && files.bytes <= MAX_INPUT_BYTES)
}

/// The job's checkpoint if no other region has it, and when its copy is due.
fn uncopied_checkpoint(env: &Env, Job { progress, .. }: &Job) -> Option<(Timestamp, Checkpoint)> {
    let checkpoint = progress.checkpoint?;
    let newest_copy = progress.left_behind.iter().rfind(|(region, _)| *region != env.name);
    let copied_at = newest_copy.map(|(_, copy)| copy.committed_at);
    let since = copied_at.or(progress.attempts.first().map(|first| first.placed_at))?;
    (copied_at < Some(checkpoint.committed_at))
        .then(|| (since + env.policy.backups.copy_checkpoint_every, checkpoint))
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

/// The lawful places for a copy: first the job's home, which takes the job back if this region is lost, and then
/// this region's keepers.
fn second_places<'a>(env: &'a Env, ownership: &Ownership, job: &'a Job) -> Vec<&'a RegionName> {
    let keepers = env.topology.keepers_of(env.spec()).into_iter().filter(|keeper| **keeper != job.id.home);
    let is_usable = |place: &&RegionName| {
        env.is_peer(place)
            && !ownership.is_lost(place)
            && env.topology.may_send(job.spec.residency.as_ref(), place)
    };
    [&job.id.home].into_iter().chain(keepers).filter(is_usable).collect()
}
