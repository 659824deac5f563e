//! A region that has been restored from a backup. It starts, kills and deletes nothing until its peers
//! have said which jobs they share with it, and its clusters what runs and what is rented.

use std::collections::BTreeMap;

use sunward_domain::reason::{FleetNote, Note};
use sunward_domain::{
    Attempt, AttemptId, Checkpoint, Duration, Job, JobId, NodeName, Outcome, Placement, RegionName, Slot,
    Timestamp,
};
use sunward_protocol::agent::{ClusterFact, ClusterOrder, FactKey, OrderKey, PeerEntry, RankOrder, RunOrder};

use super::attempts::PERMIT_MARGIN;
use super::pool::{Pool, PoolId};
use super::{JobRecord, Region, Stored};
use crate::machine::next_session;

/// How far the clock of the machine that restores may be behind that of the one that was lost.
const CLOCK_ALLOWANCE: Duration = Duration::hours(1);
/// Far more than a region could have kept up since the backup.
const JOBS_PER_SECOND: u64 = 10_000;
const LEASES_PER_SECOND: u64 = 10;
/// While a session is ahead of the clock, each restart adds one to it.
const RESTARTS: u64 = 10_000;

impl Stored {
    /// Makes a backup of `region` the record of a new incarnation. Its ids lie above any that could have
    /// been given since, so it does not matter who remembers those, or how often this backup is restored.
    pub fn bump_incarnation(&mut self, region: &RegionName, taken_at: Timestamp, now: Timestamp) {
        let seconds = ((now - taken_at).at_least_zero() + CLOCK_ALLOWANCE).millis().unsigned_abs() / 1000;
        let skip = |last: u64, rate: u64| (last + seconds * rate).next_multiple_of(rate);
        let counters = &mut self.counters;
        counters.last_job = skip(counters.last_job, JOBS_PER_SECOND);
        counters.last_lease = skip(counters.last_lease, LEASES_PER_SECOND);
        counters.session = next_session(counters.session + RESTARTS, now + CLOCK_ALLOWANCE);

        // All that it had going with others may have been settled since. They will say.
        self.jobs.retain(|id, _| id.home == *region);
        self.jobs.values_mut().for_each(|record| record.is_offered = false);
        self.receipts.clear();
        self.leases.clear();
        let roll = self.syncs.entry(region.clone()).or_default();
        (roll.number, roll.incarnation) = (counters.session, counters.session);
        (roll.is_open, roll.is_recovering) = (true, true);
    }
}

/// An attempt whose every rank has been found.
struct Found {
    pool: PoolId,
    run: RunOrder,
    slots: Vec<Slot>,
}

impl Region {
    pub(super) fn is_recovering(&self) -> bool {
        self.roll(&self.name).is_recovering
    }

    pub(super) fn order_survey(&mut self) {
        if self.is_recovering() {
            self.pools.iter_mut().for_each(|pool| pool.link.set(ClusterOrder::Inventory));
        }
    }

    /// The regions and clusters that it must hear from to close its roll call, or to recover.
    pub(super) fn awaited(&self) -> Vec<String> {
        let is_surveyed =
            |pool: &Pool| pool.link.is_whole() && pool.link.mirrored(&FactKey::InventoryDone).is_some();
        let clusters = self.pools.iter().filter(|pool| self.is_recovering() && !is_surveyed(pool));
        self.unheard_peers()
            .map(ToString::to_string)
            .chain(clusters.map(|pool| pool.spec.name.to_string()))
            .collect()
    }

    pub(super) fn adopt_lease(&mut self, pool: PoolId, node: NodeName) {
        if !self.pools[pool].leases.contains_key(&node) {
            self.open_accounts();
            self.add_lease(pool, node);
        }
    }

    /// Of one of this home's jobs. Those of other homes are read when the recovery ends, as they then stand.
    pub(super) fn hear_reminder(&mut self, from: &RegionName, mut job: Job) {
        let known = self.jobs.get(&job.id).map(|known| &known.job.progress);
        let is_news = known
            .is_none_or(|known| (known.epoch, known.revision) < (job.progress.epoch, job.progress.revision));
        if is_news && job.id.home == self.name && self.is_recovering() && !self.is_lost(from) {
            job.progress.cancelled |= known.is_some_and(|known| known.cancelled);
            let has_just_ended =
                job.progress.ending.is_some() && known.is_none_or(|known| known.ending.is_none());
            let id = job.id.clone();
            self.replace_job(job);
            if has_just_ended {
                self.notify_of_ending(&id);
            }
        }
    }

    fn replace_job(&mut self, job: Job) {
        let known = self.jobs.remove(&job.id);
        if let Some(known) =
            known.as_ref().filter(|known| job.id.home == self.name && known.job.progress.ending.is_none())
        {
            self.census.leave(&known.job);
        }
        self.changed.insert(job.id.clone());
        self.enrol(JobRecord::new(job, known.and_then(|known| known.key)));
    }

    pub(super) fn finish_recovery(&mut self) -> bool {
        if !self.is_recovering() || self.roll(&self.name).is_open || !self.awaited().is_empty() {
            return false;
        }
        self.take_in_guests();
        let adopted: Vec<_> = self.found_attempts().filter_map(|found| self.adopt(found)).collect();
        self.rebuild_arrays();
        self.change_roll(|roll| roll.is_recovering = false);
        for id in self
            .jobs
            .keys()
            .filter(|id| self.holds(id) && adopted.binary_search(id).is_err())
            .cloned()
            .collect::<Vec<_>>()
        {
            self.write_off_attempt(&id);
        }
        self.pools.iter_mut().for_each(|pool| pool.link.remove(OrderKey::Inventory));
        self.answer_watchers();
        self.record(FleetNote::Recovered { jobs: self.jobs.len(), adopted: adopted.len() });
        true
    }

    fn take_in_guests(&mut self) {
        let homes = self
            .peers
            .iter()
            .filter(|(peer, _)| !self.is_lost(peer) && !self.roll(peer).lost.contains(&self.name));
        let reminders = homes.flat_map(|(home, link)| {
            link.mirrored_rows().filter_map(move |row| match row {
                PeerEntry::JobResync(job) if job.id.home == *home => Some(Job::clone(job)),
                _ => None,
            })
        });
        for mut job in reminders.collect::<Vec<_>>() {
            job.progress.cancelled |= self.home_cancels(&job.id);
            self.replace_job(job);
        }
    }

    /// The newest of each job, in the order of their ids.
    fn found_attempts(&self) -> impl Iterator<Item = Found> + use<> {
        let mut attempts: BTreeMap<AttemptId, Found> = BTreeMap::new();
        for (pool, row) in self
            .pools
            .iter()
            .enumerate()
            .flat_map(|(index, pool)| pool.link.mirrored_rows().map(move |row| (index, row)))
        {
            let ClusterFact::Found { node, order } = row else { continue };
            let RankOrder { run, gpus, .. } = &**order;
            let found = attempts.entry(run.attempt.clone()).or_insert_with(|| Found {
                pool,
                run: run.clone(),
                slots: Vec::new(),
            });
            // The rows are in the order of their ranks.
            found.slots.push(Slot { node: node.clone(), gpus: gpus.clone() });
        }
        let newest: BTreeMap<_, _> =
            attempts.into_iter().map(|(attempt, found)| (attempt.job, found)).collect();
        newest.into_values().filter(|found| found.slots.len() == usize::from(found.run.shape.nodes))
    }

    /// Returns the job's id if the attempt is now its live one.
    fn adopt(&mut self, Found { pool, run, slots }: Found) -> Option<JobId> {
        let (id, AttemptId { number, placed_at, .. }) = (run.attempt.job.clone(), run.attempt.clone());
        let mut job = match self.jobs.get(&id) {
            Some(_) if self.is_live(&run.attempt) => return Some(id),
            Some(record) => Some(record.job.clone()).filter(|job| {
                self.holds(&id) && job.progress.ending.is_none() && job.progress.attempts_made() < number
            })?,
            None if id.home == self.name => {
                Job::new(id.clone(), run.owner, (*run.spec).clone(), &self.policy, placed_at)
            }
            None => return None,
        };
        let priority = self.policy.class(job.spec.class).priority;
        let progress = &mut job.progress;
        if let Some(earlier) = progress.live_mut() {
            (earlier.outcome, earlier.ended_at, earlier.placement) =
                (Some(Outcome::Lost), Some(placed_at), None);
        }
        // How much work a later checkpoint holds was lost with the record, so the time limit errs on the long side.
        let kept = progress.kept();
        progress.checkpoint =
            run.resume.map(|files| Checkpoint { files, kept, committed_at: placed_at, noticed_bytes: None });
        progress.continues = run.continues.map(Box::new);
        (progress.is_held, progress.is_throttled, progress.is_recovering_checkpoint) = (false, false, false);
        (progress.awaits, progress.settled_at) = (Vec::new(), placed_at);
        let RunOrder { master_addr, master_port, .. } = run;
        let placement =
            Placement { slots: slots.into(), priority, safe_from: Vec::new(), master_addr, master_port };
        let attempt =
            Attempt::new(number, self.name.clone(), self.pools[pool].spec.name.clone(), placement, placed_at);
        progress.add_attempt(Attempt {
            running_since: Some(placed_at),
            resumed_from: progress.checkpoint,
            ..attempt
        });
        self.replace_job(job);
        self.note(&id, Note::Adopted { attempt: number });
        Some(id)
    }

    /// Any one task has all that its array was submitted with.
    fn rebuild_arrays(&mut self) {
        let is_orphan = |id: &&JobId| {
            id.home == self.name && id.task.is_some() && !self.jobs.contains_key(&id.with_task(None))
        };
        let arrays: BTreeMap<_, _> =
            self.jobs.keys().filter(is_orphan).map(|task| (task.with_task(None), task.clone())).collect();
        for (id, task) in arrays {
            let Job { owner, spec, terms, .. } = self.job(&task).clone();
            let mut array =
                Job { terms, ..Job::new(id, owner, (*spec).clone(), &self.policy, terms.submitted_at) };
            (array.progress.is_held, array.progress.awaits) = (false, Vec::new());
            for task in spec.array.iter().flat_map(|tasks| tasks.indices()).map(|index| array.task(index)) {
                if !self.jobs.contains_key(&task.id) {
                    self.replace_job(task);
                }
            }
            self.replace_job(array);
        }
    }

    /// It may yet run, on a silent node or as part of a gang, and an exclusive job waits that out. In a region
    /// that is lost it may run for ever, so then it waits for a person.
    fn write_off_attempt(&mut self, id: &JobId) {
        if self.job(id).progress.live().is_some() {
            self.end_attempt(id, Outcome::Lost, None);
        }
        let job = self.job(id);
        if let Some(permit) = job.terms.permit.filter(|_| job.progress.ending.is_none()) {
            let not_before = job.progress.not_before.max(Some(self.now + permit * PERMIT_MARGIN));
            let is_held = !self.roll(&self.name).lost.is_empty();
            let progress = self.change(id);
            progress.not_before = not_before;
            progress.is_held |= is_held;
        }
    }
}
