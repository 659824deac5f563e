//! Builds the order that tells a cluster and its nodes how a live attempt should be.

use std::collections::BTreeSet;
use std::ops::Range;

use sunward_domain::{DatasetName, Duration, Job, JobId, RestartTimes};
use sunward_protocol::agent::{AttemptOrder, Autosave, Permits, PreemptionInfo, RunOrder, StopOrder};

use super::{deadlines, preemptibility, work};
use crate::allocation::{AllocationId, Node, RankAllocation};
use crate::cost;
use crate::region::env::Env;
use crate::region::state::{ClusterLeases, Estimates, Jobs, LiveAttempt};

/// The ports for a gang's rendezvous. They are below the range that Linux assigns automatically.
const MASTER_PORTS: Range<u16> = 22_000..32_000;

/// A rendezvous port that no other attempt on rank 0's node has. The search starts at a hash of the job's
/// whole id, because the emulated nodes of several regions can share one host.
pub fn master_port(jobs: &Jobs, node: Option<&Node>, id: &JobId, attempt: u32) -> u16 {
    let port_of = |rank: &RankAllocation| match &rank.id {
        AllocationId::Attempt(job) => Some(jobs[job].progress.live()?.placement.as_ref()?.master_port),
        AllocationId::Claim(_) => None,
    };
    let taken: BTreeSet<_> = node.iter().flat_map(|node| &node.ranks).filter_map(port_of).collect();
    let numbers = id.serial * 7 + u64::from(attempt) + 13 * u64::from(id.task.unwrap_or(0));
    let hash =
        id.home.as_str().bytes().fold(numbers, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let mut ports = MASTER_PORTS.cycle().skip(hash as usize % MASTER_PORTS.len()).take(MASTER_PORTS.len());
    ports.find(|port| !taken.contains(port)).unwrap_or(MASTER_PORTS.start)
}

/// How long a job's files must be unchanged before they count as a finished save.
pub fn settle_time(env: &Env, job: &Job) -> Duration {
    job.spec.settle.unwrap_or(env.policy.jobs.settle)
}

/// The order for the job's live attempt. `leases` are those of the cluster that it runs in.
pub fn attempt_order(
    env: &Env,
    estimates: &Estimates,
    leases: &ClusterLeases,
    job: &Job,
    live: &LiveAttempt,
) -> AttemptOrder {
    let attempt = job.progress.live().expect("only live attempts are ordered");
    let placement = attempt.placement.as_ref().expect("a live attempt has a placement");
    let is_signal_delayed = job.is_watched() && live.rounds().delays_signal_until().is_some();
    let stop = match &attempt.stop {
        Some(_) if is_signal_delayed => None,
        Some(why) if why.wants_save() && !job.progress.cancelled => Some(StopOrder::Save),
        Some(_) => Some(StopOrder::End),
        None => None,
    };
    let location =
        |name: &DatasetName| Some((name.clone(), env.topology.dataset(name)?.place_in(&env.name)?.clone()));
    let restart = RestartTimes::of(job, &env.policy);
    let run = RunOrder {
        attempt: attempt.id(&job.id),
        owner: job.owner.clone(),
        spec: job.spec.clone(),
        shape: job.shape(),
        grace: job.terms.grace,
        resume: attempt.resumed_from.map(|checkpoint| checkpoint.files),
        datasets: job.spec.datasets.iter().filter_map(location).collect(),
        checkpoint_every: leases.checkpoint_every(&env.policy, restart.save),
        master_addr: placement.master_addr.clone(),
        master_port: placement.master_port,
        has_started: attempt.running_since.is_some(),
        stop,
        take: live.snapshot_requested(attempt.nodes),
        release: live.snapshot_taken(attempt.nodes),
        permits: job
            .terms
            .permit
            .map(|length| Permits { length, granted: live.permits_wanted(attempt.nodes) }.into()),
        autosave: job.is_watched().then(|| Autosave {
            settle: settle_time(env, job),
            is_stop_imminent: is_signal_delayed,
            round: live.rounds().latest(),
        }),
        continues: job.progress.continues.as_deref().cloned(),
        pinned_image: job.progress.pinned_image.clone(),
        keep_files: live.must_keep_files(),
    };
    let start = work::effective_start(&env.policy, attempt);
    let needs = job.needs(&env.policy);
    let slack = deadlines::slack_after_restart(env, estimates, job, attempt);
    let is_waiting_for_store = live.waits_for_store_since().is_some();
    let preemption = PreemptionInfo {
        team: job.owner.team.clone(),
        ends_at: start + estimates.expected_run_time(env, job, env.now - start),
        ends_by: start + job.terms.time,
        preemptible_priority: (!is_waiting_for_store && preemptibility::is_preemptible(env, job))
            .then_some(placement.priority),
        urgency: slack.and_then(|slack| deadlines::urgency_of_attempt(env, estimates, job, &needs, slack)),
        is_pinned: needs.is_pinned(&env.topology, &job.id.home),
        safe_from: placement.safe_from.clone(),
        spare_nodes: attempt.nodes.saturating_sub(job.spec.nodes.least),
        unsaved_since: (!job.saves_on_signal()).then(|| preemptibility::last_saved_at(attempt)),
        restarts: attempt.number - 1,
        slack,
        weight: cost::victim_weight(&env.policy, job.shape().total_gpus(), restart, slack),
    };
    AttemptOrder { run, slots: placement.slots.clone(), preemption, is_waiting_for_store }
}
