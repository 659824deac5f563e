//! Rebuilds the jobs of a region that has been restored from a backup.
//!
//! The region starts, kills and deletes nothing until its peers have sent the jobs of which it is the home or
//! the holder, and its clusters have listed what runs and what is leased.

use std::collections::{BTreeMap, BTreeSet};

use sunward_domain::reason::Note;
use sunward_domain::{
    Attempt, AttemptId, Checkpoint, Job, JobId, JobSpec, Outcome, Placement, RegionName, Slot,
};
use sunward_protocol::agent::{ClusterFact, PeerEntry, RunOrder};

use super::federation::FederationController;
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::fate::NodeEvidence;
use crate::region::rules::stops::PERMIT_MARGIN;
use crate::region::rules::sync_acks::has_inventory;
use crate::region::state::{Capacity, Estimates, Jobs, Ownership};

pub struct RecoveryController<'a> {
    pub capacity: &'a Capacity,
    pub estimates: &'a mut Estimates,
    pub federation: FederationController<'a>,
}

/// An attempt that the clusters' inventories show to be running.
struct FoundAttempt {
    cluster: ClusterId,
    run: RunOrder,
    slots: Vec<Slot>,
}

impl FoundAttempt {
    /// The attempt's job as it was submitted, as far as the order shows that.
    fn new_job(&self, env: &Env) -> Job {
        let RunOrder { attempt, owner, spec, .. } = &self.run;
        Job::new(attempt.job.clone(), owner.clone(), JobSpec::clone(spec), &env.policy, attempt.placed_at)
    }
}

impl RecoveryController<'_> {
    /// Stores a peer's copy of a job of this home, if it is newer than the restored record. Returns true if
    /// it shows that the job has ended since the backup. The copies of other homes' jobs are read only when
    /// the recovery ends.
    pub fn on_resync(&mut self, from: &RegionName, mut job: Job) -> bool {
        let FederationController { env, jobs, ownership, .. } = &self.federation;
        let known = jobs.get(&job.id).map(|known| &known.progress);
        let is_newer = known
            .is_none_or(|known| (known.epoch, known.revision) < (job.progress.epoch, job.progress.revision));
        if !is_newer || job.id.home != env.name || !ownership.is_recovering() || ownership.is_lost(from) {
            return false;
        }
        job.progress.cancelled |= known.is_some_and(|known| known.cancelled);
        let has_just_ended =
            job.progress.ending.is_some() && known.is_none_or(|known| known.ending.is_none());
        self.put(job);
        has_just_ended
    }

    fn put(&mut self, job: Job) {
        let id = job.id.clone();
        self.estimates.learn_from(&job);
        self.federation.jobs.put(&self.federation.env.policy, job, None);
        self.federation.publish(&id);
        self.federation.out.enqueue(&id);
    }

    /// Whether this region may yet find jobs on its nodes of which it has no record.
    pub fn awaits_inventory(&self) -> bool {
        let FederationController { env, ownership, .. } = self.federation;
        ownership.is_recovering() && !env.clusters().all(|cluster| has_inventory(self.capacity, cluster))
    }

    /// Tells each home that is being restored too of its jobs that run here, and of which this region has no
    /// record. The home may have lost them as well, and sends back those of which it knows nothing newer.
    pub fn report_found_jobs(&mut self) {
        let FederationController { env, ownership, .. } = self.federation;
        let is_any_home_restored =
            || self.federation.peers.names().any(|peer| ownership.of(peer).is_recovering);
        if !ownership.is_recovering() || !is_any_home_restored() || self.awaits_inventory() {
            return;
        }
        for found in self.found_attempts() {
            let id = &found.run.attempt.job;
            let is_home_restored = id.home != env.name && ownership.of(&id.home).is_recovering;
            if is_home_restored && self.federation.jobs.get(id).is_none() {
                let mut job = found.new_job(env);
                (job.progress.holder, job.progress.epoch) = (env.name.clone(), 1);
                self.federation.peers.publish(&id.home, PeerEntry::JobResync(job.into()));
            }
        }
    }

    /// Adds all that the peers and clusters have reported. Returns the jobs that were found running.
    pub fn rebuild(&mut self) -> BTreeSet<JobId> {
        self.jobs_of_other_homes().into_iter().for_each(|job| self.put(job));
        let adopted = self.found_attempts().into_iter().filter_map(|found| self.adopt(found)).collect();
        self.rebuild_arrays();
        self.hold_unknown(&adopted);
        adopted
    }

    /// Holds the jobs that were not found running, and may have ended since their records were copied.
    fn hold_unknown(&mut self, adopted: &BTreeSet<JobId>) {
        let FederationController { env, out, jobs, .. } = &mut self.federation;
        let facts = env.clusters().flat_map(|cluster| self.capacity.link(cluster).mirrored_rows());
        let evidence = NodeEvidence::new(facts, env.now);
        for id in jobs.ids_where(|job| job.progress.ending.is_none()) {
            let is_unknown = jobs.record(&id).is_some_and(|record| evidence.leaves_fate_unknown(record));
            jobs.set_restored_as_of(&id, None);
            if is_unknown && jobs.holds(&id) && !adopted.contains(&id) {
                hold_for_unknown_fate(env, out, jobs, &id);
            }
        }
    }

    /// The jobs that, by their homes' records, this region holds.
    fn jobs_of_other_homes(&self) -> Vec<Job> {
        let FederationController { env, peers, ownership, .. } = &self.federation;
        let homes = peers
            .links()
            .filter(|(home, _)| !ownership.is_lost(home) && !ownership.of(home).lost.contains(&env.name));
        let rows = homes.flat_map(|(home, link)| link.mirrored_rows().map(move |row| (home, row)));
        let jobs = rows.filter_map(|(home, row)| match row {
            PeerEntry::JobResync(job) if job.id.home == *home => Some(Job::clone(job)),
            _ => None,
        });
        let with_cancel = |mut job: Job| {
            job.progress.cancelled |= peers.home_cancels(&job.id);
            job
        };
        jobs.map(with_cancel).collect()
    }

    /// The newest attempt of each job, if all its ranks were found.
    fn found_attempts(&self) -> Vec<FoundAttempt> {
        let mut attempts = BTreeMap::new();
        for cluster in self.federation.env.clusters() {
            // The rows of an attempt are in the order of its ranks.
            for row in self.capacity.link(cluster).mirrored_rows() {
                let ClusterFact::Found { node, order } = row else { continue };
                let new = || FoundAttempt { cluster, run: order.run.clone(), slots: Vec::new() };
                let found = attempts.entry(&order.run.attempt).or_insert_with(new);
                found.slots.push(Slot { node: node.clone(), gpus: order.gpus.clone() });
            }
        }
        let newest: BTreeMap<_, _> =
            attempts.into_iter().map(|(attempt, found)| (&attempt.job, found)).collect();
        newest.into_values().filter(|found| found.slots.len() == usize::from(found.run.shape.nodes)).collect()
    }

    /// Makes a found attempt its job's live one, unless the job's record is newer. Returns the job's id if
    /// the attempt is then live, and otherwise `None`.
    fn adopt(&mut self, found: FoundAttempt) -> Option<JobId> {
        self.federation.jobs.load_from_disk(&found.run.attempt.job);
        let FederationController { env, jobs, .. } = &self.federation;
        let env = *env;
        let AttemptId { job: id, number, .. } = found.run.attempt.clone();
        let mut job = match jobs.get(&id) {
            Some(job) if jobs.is_live(&found.run.attempt) => {
                // The record may have come from a peer, and an attempt cannot be ordered without its
                // placement.
                return job.progress.live()?.placement.is_some().then_some(id);
            }
            Some(job)
                if jobs.holds(&id)
                    && job.progress.ending.is_none()
                    && job.progress.attempts_made() < number =>
            {
                job.clone()
            }
            None if id.home == env.name => found.new_job(env),
            None => {
                // Withdraws the report of the job, which its home has not confirmed.
                self.federation.publish(&id);
                return None;
            }
            _ => return None,
        };
        add_found_attempt(env, &mut job, found);
        self.put(job);
        self.federation.jobs.note(env, self.federation.out, &id, Note::Adopted { attempt: number });
        Some(id)
    }

    /// Recreates each array that was submitted after the backup, from any one of its tasks, which has the
    /// whole spec.
    fn rebuild_arrays(&mut self) {
        let FederationController { env, jobs, .. } = &self.federation;
        let env = *env;
        let is_orphan = |task: &&Job| {
            task.id.home == env.name
                && task.id.task.is_some()
                && jobs.end_state(&task.id.with_task(None), &task.owner.team).is_none()
        };
        let arrays: BTreeMap<_, _> =
            jobs.iter().filter(is_orphan).map(|task| (task.id.with_task(None), task.id.clone())).collect();
        for (id, task) in arrays {
            let Job { owner, spec, terms, .. } = self.federation.jobs[&task].clone();
            let mut array =
                Job { terms, ..Job::new(id, owner, JobSpec::clone(&spec), &env.policy, terms.submitted_at) };
            array.progress.is_held = false;
            array.progress.awaits.clear();
            for task in spec.array.iter().flat_map(|tasks| tasks.indices()).map(|index| array.task(index)) {
                if self.federation.jobs.get(&task.id).is_none() {
                    let id = task.id.clone();
                    self.put(task);
                    self.federation.jobs.set_restored_as_of(&id, Some(terms.submitted_at));
                }
            }
            self.put(array);
        }
    }
}

fn add_found_attempt(env: &Env, job: &mut Job, FoundAttempt { cluster, run, slots }: FoundAttempt) {
    let AttemptId { number, placed_at, .. } = run.attempt;
    let progress = &mut job.progress;
    progress.end_live_attempt(Outcome::Lost, placed_at);
    // The work that a later checkpoint holds is not known, so the job may get more time than its limit, never
    // less.
    let kept = progress.kept();
    progress.checkpoint =
        run.resume.map(|files| Checkpoint { files, kept, committed_at: placed_at, detected_bytes: None });
    progress.continues = run.continues.map(Box::new);
    progress.pinned_image = run.pinned_image;
    progress.is_held = false;
    progress.is_throttled = false;
    progress.is_recovering_checkpoint = false;
    progress.awaits.clear();
    progress.settled_at = placed_at;
    let placement = Placement {
        slots: slots.into(),
        priority: env.policy.class(job.spec.class).priority,
        safe_from: Vec::new(),
        master_addr: run.master_addr,
        master_port: run.master_port,
    };
    let attempt =
        Attempt::new(number, env.name.clone(), env.cluster(cluster).name.clone(), placement, placed_at);
    progress.add_attempt(Attempt {
        running_since: Some(placed_at),
        resumed_from: progress.checkpoint,
        ..attempt
    });
}

/// Takes back a job that no region claims. If its holder is not lost and this region has been restored, the job
/// has probably ended there, and the report of that was among the changes that were lost.
pub fn take_back(env: &Env, out: &mut Outbox, jobs: &mut Jobs, ownership: &Ownership, id: &JobId) {
    let may_have_ended = ownership.is_recovering() && !ownership.is_lost(&jobs[id].progress.holder);
    jobs.take_back(env, out, id);
    if may_have_ended {
        hold_for_unknown_fate(env, out, jobs, id);
    }
}

fn hold_for_unknown_fate(env: &Env, out: &mut Outbox, jobs: &mut Jobs, id: &JobId) {
    if !jobs[id].progress.is_held && !jobs[id].progress.cancelled {
        jobs.edit(env, id).is_held = true;
        jobs.note(env, out, id, Note::FateUnknown);
    }
}

/// Delays an exclusive job that was not found running until any permit has lapsed, since a rank may still run
/// on a silent node. If a region is lost, the job may run there indefinitely, so it is also put on hold for a
/// person.
pub fn fence_exclusive_job(env: &Env, jobs: &mut Jobs, ownership: &Ownership, id: &JobId) {
    if let Some(permit) = jobs[id].terms.permit
        && jobs[id].progress.ending.is_none()
    {
        let progress = jobs.edit(env, id);
        progress.not_before = progress.not_before.max(Some(env.now + permit * PERMIT_MARGIN));
        progress.is_held |= !ownership.own().lost.is_empty();
    }
}
