//! Everything that handling one input produces: effects for the driver, and work for the region itself.

mod feed;
mod timers;

use std::collections::BTreeSet;

use sunward_domain::{JobId, Timestamp};
use sunward_protocol::agent::{Address, Message};

use self::timers::Timers;
use super::env::Env;
use super::interface::{Counters, FirstStart, Record, Task};
use crate::machine::{Effects, next_session};

pub use self::feed::{Feed, FeedEntry};

pub struct Outbox {
    effects: Effects<Record, Task>,
    /// The jobs to reconcile before this input is finished.
    work: BTreeSet<JobId>,
    timers: Timers,
    feed: Feed,
    counters: Counters,
    last_ticket: u64,
}

impl Outbox {
    /// Starts a new session, and stores its number.
    pub fn new(env: &Env, stored: Counters) -> Self {
        let session = next_session(stored.session, env.now);
        let counters = if stored.session == 0 {
            // A standby's shared store would have shown an earlier region.
            let first_start =
                if env.spec().standby.is_some() { FirstStart::Settled } else { FirstStart::Assumed };
            Counters { session, first_session: session, first_start, ..stored }
        } else {
            Counters { session, ..stored }
        };
        // A session number is a time in milliseconds, so this is above every number of the previous session.
        let first_number = counters.session * 1000;
        Self {
            effects: Effects { records: vec![Record::Counters(counters)], ..Effects::default() },
            work: BTreeSet::new(),
            timers: Timers::default(),
            feed: Feed::new(first_number),
            counters,
            last_ticket: first_number,
        }
    }

    pub fn store(&mut self, record: Record) {
        self.effects.records.push(record);
    }

    pub fn send(&mut self, to: Address, message: Message) {
        self.effects.send(to, message);
    }

    pub fn start(&mut self, task: Task) {
        self.effects.tasks.push(task);
    }

    /// Asks the driver for a tick at `time` at the latest. The request must be repeated after each input.
    pub fn wake_by(&mut self, time: impl Into<Option<Timestamp>>) {
        self.effects.wake_by(time);
    }

    pub fn take_effects(&mut self) -> Effects<Record, Task> {
        self.effects.wake_by(self.timers.next());
        std::mem::take(&mut self.effects)
    }

    /// Adds a job to the work queue, so that it is reconciled before this input is finished.
    pub fn enqueue(&mut self, job: &JobId) {
        self.work.insert(job.clone());
    }

    pub fn enqueue_all<'a>(&mut self, jobs: impl IntoIterator<Item = &'a JobId>) {
        self.work.extend(jobs.into_iter().cloned());
    }

    /// Adds a job to the work queue when `time` comes.
    pub fn enqueue_at(&mut self, job: &JobId, time: impl Into<Option<Timestamp>>) {
        if let Some(time) = time.into() {
            self.timers.set(job, time);
        }
    }

    /// Returns true if `time` has come. Otherwise it sets the job's timer for that time, and returns false.
    pub fn is_due_else_wait(&mut self, env: &Env, job: &JobId, time: Timestamp) -> bool {
        if time > env.now {
            self.timers.set(job, time);
        }
        time <= env.now
    }

    pub fn clear_timer(&mut self, job: &JobId) {
        self.timers.clear(job);
    }

    pub fn enqueue_due_timers(&mut self, now: Timestamp) {
        self.work.extend(self.timers.take_due(now));
    }

    /// Takes the next job from the work queue, and clears its timer. Reconciling the job sets a new one if
    /// needed.
    pub fn next_job(&mut self) -> Option<JobId> {
        self.work.pop_first().inspect(|job| self.timers.clear(job))
    }

    pub fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    /// Appends an entry to the feed that `sunward events` follows.
    pub fn emit(&mut self, env: &Env, entry: impl Into<FeedEntry>) {
        self.feed.push(env.now, entry.into());
    }

    pub fn feed(&self) -> &Feed {
        &self.feed
    }

    pub fn session(&self) -> u64 {
        self.counters.session
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn set_first_start(&mut self, first_start: FirstStart) {
        self.counters.first_start = first_start;
        self.store(Record::Counters(self.counters));
    }

    /// A new number for a question to a cluster or a peer. An answer counts only for the ticket that it
    /// names.
    pub fn next_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// The number that the next submitted job will have in its id.
    pub fn next_job_serial(&self) -> u64 {
        self.counters.last_job + 1
    }

    pub fn use_job_serial(&mut self) {
        self.counters.last_job += 1;
        self.store(Record::Counters(self.counters));
    }

    pub fn next_lease_number(&mut self) -> u64 {
        self.counters.last_lease += 1;
        self.store(Record::Counters(self.counters));
        self.counters.last_lease
    }
}
