//! The jobs that this region holds, is the home of, or is handing over.
//!
//! Every method that changes a job also marks it dirty, and no mutable reference leaves by any other way. So
//! a change cannot go unstored, or unreported to the job's home.
//!
//! Most finished jobs are [on disk](on_disk). Only the methods that say so see those.

mod active;
mod keys;
mod on_disk;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Index, RangeBounds};

use sunward_domain::reason::{Note, Stop};
use sunward_domain::{
    Attempt, AttemptId, Ending, Job, JobId, JobState, Outcome, Owner, Policy, Progress, RegionName, TeamName,
    Terms, Timestamp,
};

use self::active::ActiveIndex;
use self::keys::KeyIndex;
use self::on_disk::OnDisk;
use crate::region::env::Env;
use crate::region::interface::{FinishedJobs, JobRange, JobRecord, Order, Record};
use crate::region::outbox::{FeedEntry, Outbox};

pub use self::active::ArrayStep;

/// The epochs that a home skips when it takes a job back. It is more than the handoffs that can have happened
/// without the home learning of them, so that every copy of the job elsewhere is older.
const EPOCHS_SKIPPED: u32 = 1000;

pub struct Jobs {
    region: RegionName,
    records: BTreeMap<JobId, Box<JobRecord>>,
    on_disk: OnDisk,
    keys: KeyIndex,
    active: ActiveIndex,
    /// The jobs that have been offered to another region, which has not answered yet.
    offered: BTreeSet<JobId>,
    /// The finished jobs of other homes. Each is kept until its home has stored the result.
    unreported: BTreeSet<JobId>,
    /// The jobs whose records must be stored again, or deleted.
    dirty: BTreeSet<JobId>,
}

impl Index<&JobId> for Jobs {
    type Output = Job;

    fn index(&self, id: &JobId) -> &Job {
        &self.records[id].job
    }
}

fn ids_of_tasks(array: &JobId) -> JobRange {
    (Bound::Included(array.with_task(Some(0))), Bound::Included(array.with_task(Some(u32::MAX))))
}

/// Methods that look jobs up.
impl Jobs {
    pub fn new(region: RegionName, finished: Box<dyn FinishedJobs>) -> Self {
        Self {
            region,
            records: BTreeMap::new(),
            on_disk: OnDisk::new(finished),
            keys: KeyIndex::default(),
            active: ActiveIndex::default(),
            offered: BTreeSet::new(),
            unreported: BTreeSet::new(),
            dirty: BTreeSet::new(),
        }
    }

    pub fn record(&self, id: &JobId) -> Option<&JobRecord> {
        self.records.get(id).map(Box::as_ref)
    }

    pub fn get(&self, id: &JobId) -> Option<&Job> {
        self.record(id).map(|record| &record.job)
    }

    /// The job, or `None` unless this region is its holder.
    pub fn held(&self, id: &JobId) -> Option<&Job> {
        self.get(id).filter(|job| job.progress.holder == self.region)
    }

    pub fn holds(&self, id: &JobId) -> bool {
        self.held(id).is_some()
    }

    /// Whether this is the live attempt of a job that is held here. Reports from any other attempt are
    /// ignored.
    pub fn is_live(&self, attempt: &AttemptId) -> bool {
        self.held(&attempt.job).is_some_and(|job| job.live_attempt_id().as_ref() == Some(attempt))
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.range(..)
    }

    pub fn range(&self, ids: impl RangeBounds<JobId>) -> impl DoubleEndedIterator<Item = &Job> {
        self.records.range(ids).map(|(_, record)| &record.job)
    }

    pub fn ids_where(&self, is_wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        self.iter().filter(|job| is_wanted(job)).map(|job| job.id.clone()).collect()
    }

    pub fn tasks_of(&self, array: &JobId) -> impl Iterator<Item = &Job> {
        self.range(ids_of_tasks(array))
    }

    pub fn count_tasks(&self, array: &JobId) -> BTreeMap<JobState, usize> {
        if let Some(counts) = self.record(array).and_then(|record| record.task_counts.as_ref()) {
            return counts.iter().copied().collect();
        }
        let mut counts = BTreeMap::new();
        self.tasks_of(array).for_each(|task| *counts.entry(task.progress.state()).or_default() += 1);
        counts
    }

    /// The number of unfinished jobs that the team has submitted to this region.
    pub fn unfinished(&self, team: &TeamName) -> usize {
        self.active.unfinished(team)
    }

    pub fn is_express(&self, id: &JobId) -> bool {
        self.active.is_express(id)
    }

    pub fn offered(&self) -> impl Iterator<Item = &JobId> {
        self.offered.iter()
    }

    pub fn unreported(&self) -> impl Iterator<Item = &JobId> {
        self.unreported.iter()
    }

    /// # Panics
    /// If an index disagrees with the records.
    pub fn check_invariants(&self) {
        let offered = self.records.iter().filter(|(_, record)| record.is_offered).map(|(id, _)| id);
        assert!(offered.eq(&self.offered), "the index of offers is wrong");
        assert!(self.unreported.iter().all(|id| self.records.contains_key(id)), "an unreported job is gone");
        assert_eq!(self.dirty.first(), None, "a change to this job was not stored");
        self.active.check_invariants(self.iter().filter(|job| self.is_active(job)));
    }

    /// Whether the job belongs in the [`ActiveIndex`].
    fn is_active(&self, job: &Job) -> bool {
        job.id.home == self.region && job.progress.ending.is_none()
    }
}

/// Methods that also see the finished jobs on disk.
impl Jobs {
    fn find_record(&self, id: &JobId) -> Option<Cow<'_, JobRecord>> {
        self.record(id).map(Cow::Borrowed).or_else(|| Some(Cow::Owned(*self.on_disk.get(id)?)))
    }

    /// How the team's job has ended: `Some(None)` if it has not, and `None` if the team has no such job.
    pub fn end_state(&self, id: &JobId, team: &TeamName) -> Option<Option<JobState>> {
        let record = self.find_record(id).filter(|record| record.job.owner.team == *team)?;
        Some(record.job.progress.ending.as_ref().map(|ending| ending.state))
    }

    /// The job that `owner` submitted with this idempotency key.
    pub fn with_key(&self, owner: &Owner, key: &str) -> Option<Job> {
        let hash = keys::hash(owner, key);
        let id = |serial| JobId { home: self.region.clone(), serial, task: None };
        let serials = self.keys.serials(hash).chain(self.on_disk.serials_with_key(hash));
        let mut candidates = serials.filter_map(|serial| self.find_record(&id(serial)));
        let record =
            candidates.find(|record| record.job.owner == *owner && record.key.as_deref() == Some(key));
        record.map(|record| record.job.clone())
    }

    pub fn range_with_disk(&self, ids: JobRange, order: Order) -> impl Iterator<Item = Cow<'_, Job>> {
        let in_memory = order.of(self.records.range(ids.clone()).map(|(_, record)| &**record));
        on_disk::merge(in_memory.peekable(), self.on_disk.read(ids, order).peekable(), order)
    }

    pub fn range_on_disk(&self, ids: JobRange, order: Order) -> impl Iterator<Item = Job> {
        self.on_disk.read(ids, order).map(|record| record.job)
    }

    /// Brings a job back from disk, if it is there, for the rest of this input.
    pub fn load_from_disk(&mut self, id: &JobId) {
        if id.home == self.region && !self.records.contains_key(id) {
            self.load_range((Bound::Included(id.clone()), Bound::Included(id.clone())));
        }
    }

    /// Brings the tasks of a loaded array back from disk too.
    pub fn load_tasks_from_disk(&mut self, id: &JobId) {
        if self.on_disk.is_loaded(id) && self[id].is_array() {
            self.load_range(ids_of_tasks(id));
        }
    }

    fn load_range(&mut self, ids: JobRange) {
        for record in self.on_disk.read(ids, Order::Ascending).collect::<Vec<_>>() {
            self.on_disk.mark_loaded(record.job.id.clone());
            self.records.entry(record.job.id.clone()).or_insert(record);
        }
    }

    /// Lets a finished job of this home move to disk, with its tasks, once `is_settled` holds for them all.
    pub fn allow_move_to_disk(&mut self, id: &JobId, is_settled: impl Fn(&Job) -> bool) {
        let records = || self.tasks_of(id).chain([&self[id]]);
        if !self.on_disk.is_loaded(id) && !self.on_disk.is_movable(id) && records().all(is_settled) {
            self.on_disk.add_movable(id.clone(), records().count());
        }
    }

    /// Drops the loaded jobs from memory, and moves the oldest finished jobs to disk if there are too many.
    /// Returns whether it must be called again soon. Every change must have been stored first.
    pub fn free_memory(&mut self, out: &mut Outbox) -> bool {
        for id in self.on_disk.take_unneeded() {
            self.records.remove(&id).inspect(|record| self.keys.remove(record));
            out.clear_timer(&id);
        }
        for id in self.on_disk.take_due() {
            if self[&id].is_array() {
                self.record_mut(&id).task_counts = Some(self.count_tasks(&id).into_iter().collect());
            }
            for id in self.tasks_of(&id).map(|task| task.id.clone()).chain([id.clone()]).collect::<Vec<_>>() {
                self.dirty.remove(&id);
                self.on_disk.write(&self.records[&id]).for_each(|record| out.store(record));
                out.store(Record::ForgetJob(id.clone()));
                self.on_disk.mark_loaded(id);
            }
        }
        self.on_disk.is_writing()
    }
}

/// Methods that add and remove jobs.
impl Jobs {
    /// Adds a job that is already stored.
    pub fn load(&mut self, policy: &Policy, record: Box<JobRecord>) {
        let id = record.job.id.clone();
        if self.is_active(&record.job) {
            self.active.add(&record.job, policy);
        }
        if record.is_offered {
            self.offered.insert(id.clone());
        }
        self.keys.add(&record);
        self.records.insert(id, record);
    }

    /// Adds a job, or replaces this region's copy of it.
    pub fn put(&mut self, policy: &Policy, job: Job, key: Option<String>) {
        let known = self.records.remove(&job.id);
        if let Some(known) = known.as_ref().filter(|known| self.is_active(&known.job)) {
            self.active.remove(&known.job);
        }
        self.offered.remove(&job.id);
        self.dirty.insert(job.id.clone());
        self.load(policy, JobRecord::new(job, key.or_else(|| known?.key)));
    }

    /// Forgets a finished job of this home, wherever it is kept.
    pub fn forget_finished(&mut self, out: &mut Outbox, id: &JobId) {
        if self.on_disk.is_loaded(id) {
            self.on_disk.delete(&self.records[id]).for_each(|record| out.store(record));
        }
        self.forget(id);
    }

    pub fn forget(&mut self, id: &JobId) {
        if let Some(record) = self.records.remove(id) {
            self.on_disk.remove_movable(id);
            self.keys.remove(&record);
            self.offered.remove(id);
            self.unreported.remove(id);
            self.dirty.insert(id.clone());
        }
    }

    /// Keeps a finished job of another home until that home has acknowledged the result.
    pub fn keep_until_reported(&mut self, id: &JobId) {
        self.unreported.insert(id.clone());
    }

    pub fn take_dirty(&mut self) -> BTreeSet<JobId> {
        std::mem::take(&mut self.dirty)
    }

    /// Stores a job's record, or its removal.
    pub fn store(&mut self, out: &mut Outbox, id: JobId) {
        match self.records.get(&id) {
            Some(record) if self.on_disk.is_loaded(&id) => {
                self.on_disk.write(record).for_each(|record| out.store(record))
            }
            Some(record) => out.store(Record::Job(record.clone())),
            None => out.store(Record::ForgetJob(id)),
        }
    }
}

/// Methods that change a job.
impl Jobs {
    fn record_mut(&mut self, id: &JobId) -> &mut JobRecord {
        self.dirty.insert(id.clone());
        self.records.get_mut(id).expect("only known jobs change")
    }

    /// Returns the job's progress for a change, and marks the job to be stored. If this region holds the job,
    /// that raises its revision. A job's `ending` and `holder` are indexed, so they change only through the
    /// methods below.
    pub fn edit(&mut self, env: &Env, id: &JobId) -> &mut Progress {
        let progress = &mut self.record_mut(id).job.progress;
        if progress.holder == env.name {
            progress.revision += 1;
            progress.changed_at = env.now;
        }
        progress
    }

    pub fn edit_live_attempt(&mut self, env: &Env, id: &JobId) -> &mut Attempt {
        self.edit(env, id).live_mut().expect("the job has a live attempt")
    }

    /// Appends a note to the job's history, and to the event feed if it belongs there.
    pub fn note(&mut self, env: &Env, out: &mut Outbox, id: &JobId, note: Note) {
        if let Some(entry) = FeedEntry::of_note(&self[id], &note) {
            out.emit(env, entry);
        }
        self.edit(env, id).note(env.now, note);
    }

    /// Changes a job at a user's request. `note` says what was changed.
    pub fn amend(
        &mut self,
        env: &Env,
        out: &mut Outbox,
        id: &JobId,
        terms: Terms,
        is_held: bool,
        note: Note,
    ) {
        let job = &mut self.record_mut(id).job;

        job.terms = terms;
        if job.progress.is_held != is_held {
            job.progress.is_held = is_held;
            job.progress.settled_at = env.now;
        }

        self.note(env, out, id, note);
        out.enqueue(id);
    }

    pub fn set_restored_as_of(&mut self, id: &JobId, as_of: Option<Timestamp>) {
        if self.records[id].restored_as_of != as_of {
            self.record_mut(id).restored_as_of = as_of;
        }
    }

    pub fn remove_from_express(&mut self, id: &JobId) {
        self.active.remove_from_express(&self.records[id].job);
    }

    /// Marks an unfinished job as cancelled. Reconciling it then stops or ends it.
    pub fn cancel(&mut self, env: &Env, out: &mut Outbox, id: &JobId) {
        if self.get(id).is_some_and(|job| job.progress.ending.is_none() && !job.progress.cancelled) {
            self.edit(env, id).cancelled = true;
            out.enqueue(id);
        }
    }

    /// Records why the job's live attempt must stop. The first reason is kept, unless the new one is the loss
    /// of a node or GPU. Such a loss is the real cause of a failure, and it interrupts a save that was under
    /// way.
    pub fn stop_attempt(&mut self, env: &Env, out: &mut Outbox, id: &JobId, why: Stop) {
        let Some(attempt) = self[id].progress.live() else { return };
        let is_loss = matches!(why, Stop::Reclaimed { .. } | Stop::NodeLost { .. } | Stop::GpuFault { .. });
        let replaces =
            |earlier: &Stop| is_loss && (earlier.wants_save() || earlier.outcome() == Outcome::Failed);
        if attempt.stop.as_ref().is_none_or(replaces) {
            self.note(env, out, id, Note::Stopping { attempt: attempt.number, why: why.clone() });
            let attempt = self.edit_live_attempt(env, id);
            attempt.stop = Some(why);
            attempt.stopped_at.get_or_insert(env.now);
            out.enqueue(id);
        }
    }

    pub fn finish(&mut self, env: &Env, id: &JobId, ending: Ending) {
        self.edit(env, id).ending = Some(ending.into());
        if id.home == self.region {
            self.active.remove(&self.records[id].job);
        }
    }

    /// Works out what must happen next to the tasks of an array, and updates the index as if it had happened.
    pub fn step_array(&mut self, id: &JobId, may_release: bool) -> ArrayStep {
        self.active.step_array(&self.records[id].job, may_release)
    }
}

/// Methods that change which region holds a job.
impl Jobs {
    /// Makes `to` the holder at the next epoch, until it answers. `sync_number` is that of the home's latest
    /// ownership sync.
    pub fn offer(&mut self, env: &Env, id: &JobId, to: RegionName, sync_number: u64) {
        let has_inputs = self[id].spec.inputs().is_some();
        let progress = self.edit(env, id);
        progress.leave_checkpoint_in(&env.name);
        progress.sync_number = sync_number;
        if progress.previous_checkpoint.is_some() {
            progress.previous_in.get_or_insert_with(|| env.name.clone());
        }
        if has_inputs && to != id.home && !progress.inputs_in.contains(&to) {
            progress.inputs_in.push(to.clone());
        }
        progress.epoch += 1;
        progress.holder = to;
        self.record_mut(id).is_offered = true;
        self.offered.insert(id.clone());
    }

    /// Closes an offer that was accepted. Only the job's home keeps a record of it afterwards.
    pub fn offer_accepted(&mut self, id: &JobId) {
        self.close_offer(id);
        if id.home != self.region {
            self.forget(id);
        }
    }

    /// Closes an offer that was declined. This region holds the job again, at an epoch above the offered one.
    pub fn offer_declined(&mut self, id: &JobId) {
        let holder = self.region.clone();
        let progress = &mut self.close_offer(id).progress;
        progress.holder = holder;
        progress.epoch += 1;
    }

    fn close_offer(&mut self, id: &JobId) -> &mut Job {
        self.offered.remove(id);
        let record = self.record_mut(id);
        record.is_offered = false;
        &mut record.job
    }

    /// Adds a job whose offer this region accepts. If this is the job's home, the job is in the indexes
    /// already.
    pub fn take_over(&mut self, job: Job) {
        let id = job.id.clone();
        let key = self.records.remove(&id).and_then(|known| known.key);
        self.records.insert(id.clone(), JobRecord::new(job, key));
        self.close_offer(&id);
    }

    /// Updates the home's copy of a job from its holder's report. Returns false if the report is not newer.
    pub fn merge_report(&mut self, id: &JobId, terms: Terms, progress: Progress) -> bool {
        let known = &self.records[id].job;
        if (progress.epoch, progress.revision) <= (known.progress.epoch, known.progress.revision) {
            return false;
        }
        if known.progress.ending.is_none() && progress.ending.is_some() {
            self.active.remove(known);
        }
        let job = self.close_offer(id);
        job.progress = Progress { cancelled: job.progress.cancelled || progress.cancelled, ..progress };
        job.terms = terms;
        true
    }

    /// Makes the home the holder again of a job that no region claims. The job then needs a checkpoint from a
    /// store that can still be reached. An exclusive job is put on hold, since it may still run in the lost
    /// region.
    pub fn take_back(&mut self, env: &Env, out: &mut Outbox, id: &JobId) {
        let was_offered = self.offered.contains(id);
        let job = self.close_offer(id);
        let is_held = job.spec.exclusive;
        let from = std::mem::replace(&mut job.progress.holder, env.name.clone());
        self.note(env, out, id, Note::TakenBack { from: from.clone(), is_held });
        let progress = self.edit(env, id);
        if !was_offered {
            progress.leave_checkpoint_in(&from);
        }
        progress.end_live_attempt(Outcome::Superseded, env.now);
        progress.epoch += EPOCHS_SKIPPED;
        progress.inputs_in.clear();
        progress.checkpoint = None;
        progress.previous_checkpoint = None;
        progress.previous_in = None;
        progress.has_fallen_back = false;
        progress.outputs = None;
        progress.settled_at = env.now;
        progress.is_recovering_checkpoint = true;
        progress.is_held |= is_held;
        out.enqueue(id);
    }
}
