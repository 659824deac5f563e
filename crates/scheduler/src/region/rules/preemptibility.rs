//! Which jobs may be stopped for others, and at what loss.

use sunward_domain::policy::Preemptible;
use sunward_domain::{Attempt, Duration, Job, Timestamp};

use crate::region::env::Env;

/// The most work that a move which nobody asked for may cost a job that does not save on the stop signal.
const TOLERABLE_LOSS: Duration = Duration::minutes(5);

/// Whether the job's class lets it be preempted. A job that has restarted `jobs.max_restarts` times is no
/// longer preemptible, unless it must borrow GPUs: only a preemptible job may borrow, so sparing it would
/// keep it from running at all.
pub fn is_preemptible(env: &Env, job: &Job) -> bool {
    let by_class = match env.policy.class(job.spec.class).preemptible {
        Preemptible::Never => false,
        Preemptible::IfResumable => job.can_resume(),
        Preemptible::Always => true,
    };
    let restarts = job.progress.attempts_made() - u32::from(job.progress.live().is_some());
    by_class && (restarts < env.policy.jobs.max_restarts || must_borrow(env, job))
}

/// Whether the job could only ever run on GPUs that are guaranteed to others.
pub fn must_borrow(env: &Env, job: &Job) -> bool {
    let needs = job.needs(&env.policy);
    let mut clusters = env.topology.clusters().filter(|(region, cluster)| {
        needs.check_region(&env.topology, &job.id.home, region).is_ok()
            && needs.check_cluster(cluster).is_ok()
    });
    clusters.all(|(region, cluster)| {
        let guaranteed = env.policy.guaranteed_to_others(&region.name, &job.owner.team, job.spec.class);
        cluster.is_fair_shared()
            && needs.shape.total_gpus().milli() + guaranteed.milli() > region.paid_gpus().milli()
    })
}

/// Whether the job continues after a stop, from a checkpoint or as a service, and need not start over.
pub fn survives_a_stop(env: &Env, job: &Job) -> bool {
    job.can_resume() || env.is_service(job)
}

/// When the attempt made its last committed save, or else when it was placed.
pub fn last_saved_at(attempt: &Attempt) -> Timestamp {
    attempt.running_since.zip(attempt.saved_after).map_or(attempt.placed_at, |(since, after)| since + after)
}

/// Whether stopping the job now can be expected to keep nearly all its work.
pub fn can_stop_without_loss(job: &Job, now: Timestamp) -> bool {
    if !job.is_watched() {
        return job.can_resume();
    }
    let has_just_saved =
        |attempt: &Attempt| attempt.saved_after.is_some() && now - last_saved_at(attempt) <= TOLERABLE_LOSS;
    job.saves_on_signal() || job.progress.live().is_some_and(has_just_saved)
}
