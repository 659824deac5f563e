//! The reasons for which a live attempt must stop, other than preemption and moves.

use sunward_domain::reason::Stop;
use sunward_domain::{Attempt, Duration, Job, NodeName, Outcome, Timestamp};
use sunward_protocol::agent::{Cordon, Exit};

use super::{preemptibility, work};
use crate::region::env::{ClusterId, Env};
use crate::region::state::{Capacity, Drains, LiveAttempt};

/// The time that a job gets beyond its limit, so that one which needs exactly its limit does not lose a race
/// with it.
const LIMIT_SLACK: Duration = Duration::seconds(1);
/// The wait for a lost rank's permit to lapse, as a multiple of the permit's length. The margin is for clocks
/// that run at different rates, and for the time that a kill takes.
pub const PERMIT_MARGIN: f64 = 1.1;

/// A stop that is due at a given time, which may have passed.
pub struct PlannedStop {
    pub at: Timestamp,
    pub why: Stop,
}

/// The stop for a rank's failure, for a cancel, or else for the job's time limit. `None` if none applies,
/// since the time limit counts only once every rank runs.
pub fn of_job(env: &Env, job: &Job, live: &LiveAttempt) -> Option<PlannedStop> {
    let attempt = job.progress.live()?;
    if let Some(why) = rank_failure(attempt, live).or(job.progress.cancelled.then_some(Stop::Cancelled)) {
        return Some(PlannedStop { at: env.now, why });
    }
    let limit = job.terms.time;
    let at =
        attempt.running_since? + (limit - attempt.kept_before()) + work::restore_time(&env.policy, attempt);
    Some(PlannedStop { at: at + LIMIT_SLACK, why: Stop::TimeLimit { limit } })
}

/// Why a rank has ended too early, or `None` if none has. If one rank has failed and another's node is
/// lost or faulty, the node is given as the reason, since it has probably caused that failure. So is a lack of
/// memory.
fn rank_failure(attempt: &Attempt, live: &LiveAttempt) -> Option<Stop> {
    let node = |rank: u16| attempt.node_of(rank).cloned();
    let failures = live.exits().filter_map(|(rank, exit)| match exit {
        _ if live.node_fault(rank).is_some() => {
            Some(Stop::NodeLost { node: node(rank)?, fault: live.node_fault(rank).cloned() })
        }
        Exit::Vanished => Some(Stop::node_lost(node(rank)?)),
        // Something other than Sunward signalled the supervisor, as a host does when it shuts down.
        Exit::Stopped { .. } if attempt.stop.is_none() => Some(Stop::node_lost(node(rank)?)),
        Exit::FilledDisk { bytes } => Some(Stop::FilledDisk { node: node(rank)?, bytes: *bytes }),
        &Exit::Finished { code, by_signal, out_of_memory } if code != 0 => {
            Some(Stop::RankFailed { rank, code, by_signal, out_of_memory })
        }
        Exit::Unprepared { message, damaged_checkpoint } => {
            Some(Stop::Unprepared { rank, message: message.clone(), damaged_checkpoint: *damaged_checkpoint })
        }
        Exit::Stopped { .. } | Exit::Finished { .. } | Exit::NeverStarted => None,
    });
    failures.min_by_key(|why| {
        (why.outcome() == Outcome::Failed, !matches!(why, Stop::RankFailed { out_of_memory: true, .. }))
    })
}

/// Whether a drained place is the whole of `cluster`, or the whole region.
pub fn covers_cluster(env: &Env, place: &NodeName, cluster: ClusterId) -> bool {
    place.as_str() == env.name.as_str() || place.as_str() == env.cluster(cluster).name.as_str()
}

/// The stop for the first cordon on one of the job's nodes, or `None` if the job need not leave. A job leaves
/// one grace period before a maintenance window. It leaves a drained node immediately, unless it would have
/// to start over and the drain was not forced.
pub fn for_cordon(
    env: &Env,
    capacity: &Capacity,
    drains: &Drains,
    job: &Job,
    cluster: ClusterId,
) -> Option<PlannedStop> {
    let slots = &job.progress.live()?.placement.as_ref()?.slots;
    let must_leave = |cordon: &Cordon, node: &NodeName| {
        let is_forced =
            || drains.forced_places().any(|place| place == node || covers_cluster(env, place, cluster));
        cordon.node.as_ref().is_none_or(|only| only == node)
            && (cordon.until.is_some() || preemptibility::survives_a_stop(env, job) || is_forced())
    };
    capacity.table(cluster).cordons.iter().find_map(|cordon| {
        let slot = slots.iter().find(|slot| must_leave(cordon, &slot.node))?;
        let why = Stop::Closed { node: slot.node.clone(), is_drain: cordon.until.is_none() };
        Some(PlannedStop { at: cordon.from - job.terms.grace, why })
    })
}
