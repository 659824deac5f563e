//! The region: the record of its jobs and leases, and the one place where decisions are committed.
//!
//! An input only notes what it learned and marks the jobs concerned. [`Region::settle`] then brings
//! each of those jobs one step nearer to where it should be, whatever the reason it was marked. So a
//! restart is no special case: it marks every job.
//!
//! A job passes through `admission`, `gates`, `bids`, `placing`, `ranking` (by `shares`), `claims` and
//! `attempts`. It leaves by `departures`, and arrives elsewhere by `guests`. When a region is lost or
//! restored, `roll_calls` settle who holds it, and `salvage` and `recovery` what it goes on from.

mod admission;
mod advice;
mod alarms;
mod arrays;
mod arrivals;
mod attempts;
mod bids;
mod books;
mod census;
mod chargeback;
mod checkpoints;
mod claims;
mod controls;
mod cordons;
mod datasets;
mod deadlines;
mod demand;
mod departures;
mod driving;
mod elastic;
mod events;
mod gaps;
mod gates;
mod guests;
mod homes;
mod keys;
mod limit_use;
mod listing;
mod notifications;
mod peers;
mod placing;
mod pool;
mod prices;
mod prospects;
mod queue;
mod ranking;
mod ranks;
mod reclaims;
mod record;
mod recovery;
mod renting;
mod reports;
mod requests;
mod restarts;
mod resubmission;
mod retention;
mod roll_calls;
mod rounds;
mod run_times;
mod salvage;
mod shares;
mod spending;
mod stays;
mod tabs;
mod views;
mod warming;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sunward_domain::carbon::Intensity;
use sunward_domain::reason::Note;
use sunward_domain::{
    Daily, Job, JobId, NodeName, Policy, Progress, RegionName, Timestamp, Topology, topology,
};
use sunward_protocol::agent::{Address, Message, OwnershipSync, PeerEntry};

use self::advice::Planning;
use self::alarms::Alarms;
use self::books::Books;
use self::census::Census;
use self::chargeback::Chargeback;
use self::datasets::Datasets;
use self::demand::Demand;
use self::departures::Move;
use self::events::{Events, Happening};
use self::gaps::Gaps;
use self::gates::Dependencies;
use self::guests::Guest;
use self::keys::Keys;
use self::limit_use::LimitUse;
use self::pool::Pool;
use self::queue::Queue;
use self::ranks::Ranks;
use self::run_times::RunTimes;
use self::spending::Meter;
use self::warming::Warmth;
use crate::link::Link;
use crate::machine::next_session;
use crate::{Effects, Input, Machine};

pub use self::checkpoints::{CommitFiles, CommitKind, Committed};
pub use self::datasets::Fetch;
pub use self::driving::{CopyFiles, Event, Task};
pub use self::record::{
    Arrived, Counters, DurationProfile, JobRecord, LeaseRecord, Receipt, Reclaims, Record, SpendHistory,
    Stored,
};
pub use self::requests::{AttemptLocation, Request, Response};
pub use self::retention::{Kept, KeptRequest};

pub struct Region {
    name: RegionName,
    topology: Arc<Topology>,
    policy: Arc<Policy>,
    now: Timestamp,
    counters: Counters,
    /// Jobs that are held here, were submitted here, or are being handed over.
    jobs: BTreeMap<JobId, Box<JobRecord>>,
    keys: Keys,
    queue: Queue,
    /// One for each cluster, in the topology's order.
    pools: Vec<Pool>,
    /// What the ranks of each live attempt have reported.
    running: BTreeMap<JobId, Ranks>,
    moves: BTreeMap<JobId, Move>,
    /// Jobs whose last move came to nothing: how often in a row, and when the next may be tried.
    setbacks: BTreeMap<JobId, (usize, Timestamp)>,
    guests: BTreeMap<JobId, Guest>,
    receipts: BTreeMap<(RegionName, JobId), Receipt>,
    peers: BTreeMap<RegionName, Link<PeerEntry, PeerEntry>>,
    /// Finished jobs of other homes, kept until their home has stored the result.
    reporting: BTreeSet<JobId>,
    /// Jobs whose offers have not been answered.
    offered: BTreeSet<JobId>,
    /// By home, this one among them. Empty until a region has been lost or restored.
    syncs: BTreeMap<RegionName, OwnershipSync>,
    /// Jobs that were taken back, and whose checkpoints are being copied.
    salvaging: BTreeSet<JobId>,
    census: Census,
    dependencies: Dependencies,
    books: Books,
    /// How many GPUs a unit of each resource counts as.
    rates: [f64; 3],
    run_times: RunTimes,
    limit_use: LimitUse,
    gaps: Gaps,
    /// Drained places, and whether by force.
    drains: BTreeMap<NodeName, bool>,
    closures_due: Option<Timestamp>,
    demand: Demand,
    warmth: Option<Warmth>,
    datasets: Datasets,
    meter: Meter,
    chargeback: Chargeback,
    /// Jobs and arrays that were said to be at risk, and of missing which deadlines.
    warned: BTreeMap<JobId, BTreeSet<Timestamp>>,
    carbon: Intensity,
    /// Worked out from `carbon` each quarter of an hour.
    grams_per_kwh: Option<Daily>,
    next_quarter: Timestamp,
    planning: Planning,
    events: Events,
    alarms: Alarms,
    next_report: Timestamp,
    last_ticket: u64,
    /// Jobs to look at before this input is done with.
    marked: BTreeSet<JobId>,
    /// Jobs whose records must be stored again.
    changed: BTreeSet<JobId>,
    out: Effects<Record, Task>,
}

impl Region {
    /// # Panics
    /// If `topology` has no region `name`.
    pub fn new(
        name: RegionName,
        topology: Arc<Topology>,
        policy: Arc<Policy>,
        mut stored: Stored,
        now: Timestamp,
    ) -> Self {
        let session = next_session(stored.counters.session, now);
        let spec = topology.region(&name).expect("the region is in its topology");
        let others = topology.regions.iter().filter(|other| other.name != name);
        let pools = spec.clusters.iter().map(|cluster| Pool {
            quote: stored.prices.remove(&cluster.name).filter(|_| cluster.purchase.is_rented()),
            reclaims: stored.reclaims.remove(&cluster.name).unwrap_or_default(),
            ..Pool::new(cluster.clone(), session)
        });
        let mut region = Self {
            pools: pools.collect(),
            datasets: Datasets::new(stored.fetched),
            meter: Meter::new(stored.accounts, now),
            chargeback: Chargeback::new(stored.charges, stored.charged_until, now),
            warned: BTreeMap::new(),
            carbon: Intensity::default(),
            grams_per_kwh: None,
            next_quarter: now,
            planning: Planning::new(stored.planner_mode),
            events: Events::new(session),
            peers: others.map(|other| (other.name.clone(), Link::new(session))).collect(),
            demand: Demand::new(&policy, stored.arrivals, stored.stays, now),
            warmth: None,
            counters: Counters { session, ..stored.counters },
            census: Census::default(),
            dependencies: Dependencies::default(),
            books: Books::restore(stored.usage),
            rates: shares::exchange_rates(&topology),
            run_times: RunTimes::default(),
            limit_use: LimitUse::default(),
            gaps: Gaps::default(),
            drains: stored.drains,
            closures_due: Some(now),
            name,
            topology,
            policy,
            now,
            jobs: BTreeMap::new(),
            keys: Keys::default(),
            queue: Queue::default(),
            running: BTreeMap::new(),
            moves: BTreeMap::new(),
            setbacks: BTreeMap::new(),
            guests: BTreeMap::new(),
            receipts: BTreeMap::new(),
            reporting: BTreeSet::new(),
            offered: BTreeSet::new(),
            syncs: stored.syncs,
            salvaging: BTreeSet::new(),
            alarms: Alarms::default(),
            next_report: now,
            // A session is a time in milliseconds, so this is above every ticket of the last one.
            last_ticket: session * 1000,
            marked: BTreeSet::new(),
            changed: BTreeSet::new(),
            out: Effects::default(),
        };
        region.out.records.push(Record::Counters(region.counters));
        region.state_roll();
        region.order_survey();
        stored.leases.into_iter().for_each(|(node, lease)| region.restore_lease(node, lease));
        stored.receipts.into_values().for_each(|receipt| region.state_receipt(receipt));
        stored.jobs.into_values().for_each(|record| region.enrol(record));
        region
    }

    /// The session that this region's clusters must be started with.
    pub fn session(&self) -> u64 {
        self.counters.session
    }

    fn settle(&mut self) {
        if self.is_recovering() {
            return self.store_changes();
        }
        self.review_closures();
        loop {
            while let Some(id) = self.marked.pop_first() {
                self.advance(&id);
            }
            self.rank_queue();
            if self.marked.is_empty() {
                self.size_leases();
            }
            if self.marked.is_empty() && !self.queue.is_stale {
                break;
            }
        }
        self.store_changes();
    }

    fn advance(&mut self, id: &JobId) {
        self.alarms.clear(id);
        if self.guests.contains_key(id) {
            // What a guest is told depends on how its search has gone.
            self.advance_placing(id);
            self.advance_guest(id);
        }
        if !self.holds(id) {
            self.read_answer(id);
        }
        if self.holds(id) && self.job(id).is_array() {
            self.advance_gates(id);
            self.advance_array(id);
        } else if self.holds(id) {
            self.advance_attempt(id);
            self.advance_salvage(id);
            self.advance_gates(id);
            self.advance_move(id);
        }
        self.advance_placing(id);
        self.watch_deadline(id);
        self.forget_if_done(id);
    }

    fn store_changes(&mut self) {
        for id in std::mem::take(&mut self.changed) {
            self.tell_peers(&id);
            self.out.records.push(match self.jobs.get(&id) {
                Some(record) => Record::Job(record.clone()),
                None => Record::ForgetJob(id),
            });
        }
    }

    fn hear_event(&mut self, event: Event) {
        match event {
            Event::Request { token, caller, request } => {
                let response = self.serve(&caller, request);
                self.out.tasks.push(Task::Reply { token, response });
            }
            Event::Committed { attempt, kind, result } => self.hear_sealed(&attempt, kind, result),
            Event::Copied { job, files, result } if self.holds(&job) => {
                self.hear_salvaged(&job, files, result)
            }
            Event::Copied { job, files, result } => self.hear_copied(&job, files, result),
            Event::Copying { job, bytes } => self.hear_copying(&job, bytes),
            Event::Fetched { dataset, result } => self.hear_fetched(dataset, result),
            Event::Carbon(intensity) => (self.carbon, self.next_quarter) = (intensity, self.now),
            Event::Forecast(forecast) => self.hear_forecast(forecast),
            Event::History(jobs) => self.import_history(jobs),
        }
    }

    fn flush(&mut self) {
        let is_recovering = self.is_recovering();
        for pool in &mut self.pools {
            if let Some(frame) = pool.link.flush(self.now) {
                self.out.send(
                    Address::Cluster(self.name.clone(), pool.spec.name.clone()),
                    Message::ClusterOrders(frame),
                );
            }
            self.out.wake_by(pool.link.wake_at());
            self.out.wake_by(pool.review_at.filter(|_| !is_recovering));
        }
        for (peer, link) in &mut self.peers {
            if let Some(frame) = link.flush(self.now) {
                self.out.send(Address::Region(peer.clone()), Message::Peer(frame));
            }
            self.out.wake_by(link.wake_at());
        }
        self.out.wake_by(self.alarms.next());
        self.out.wake_by(self.closures_due.filter(|_| !is_recovering));
    }

    fn spec(&self) -> &topology::Region {
        self.topology.region(&self.name).expect("checked when the region was made")
    }

    /// Takes in a job that is new, or that a restart has found.
    fn enrol(&mut self, record: Box<JobRecord>) {
        let job = &record.job;
        match (&job.progress.ending, demand::run_time(job)) {
            (None, _) if job.id.home == self.name => self.census.enter(job, &self.policy),
            (Some(_), Some(ran)) => self.run_times.learn(job, ran),
            _ => {}
        }
        self.limit_use.learn(job);
        self.insert_job(record);
    }

    /// What follows from the end of a job, wherever it ran.
    fn note_ending(&mut self, id: &JobId) {
        self.learn_from(id);
        self.limit_use.learn(&self.jobs[id].job);
        if id.home == self.name {
            self.census.leave(&self.jobs[id].job);
            self.wake_dependents(id);
            self.marked.extend(id.task.map(|_| id.with_task(None)));
            self.notify_of_ending(id);
        }
    }

    fn adopt_policy(&mut self, policy: Arc<Policy>) {
        self.policy = policy;
        (self.closures_due, self.next_report, self.queue.is_stale) = (Some(self.now), self.now, true);
        self.marked.extend(self.jobs.keys().cloned());
    }

    fn insert_job(&mut self, record: Box<JobRecord>) {
        let id = record.job.id.clone();
        self.keys.add(&record);
        self.jobs.insert(id.clone(), record);
        self.tell_peers(&id);
        self.mark(&id);
    }

    fn holds(&self, id: &JobId) -> bool {
        self.jobs.get(id).is_some_and(|record| record.job.progress.holder == self.name)
    }

    fn job(&self, id: &JobId) -> &Job {
        &self.jobs[id].job
    }

    /// The only way to change a job, so that no change goes unstored or unreported.
    fn change(&mut self, id: &JobId) -> &mut Progress {
        self.changed.insert(id.clone());
        let progress = &mut self.jobs.get_mut(id).expect("only known jobs change").job.progress;
        if progress.holder == self.name {
            progress.revision += 1;
            progress.changed_at = self.now;
        }
        progress
    }

    fn note(&mut self, id: &JobId, note: Note) {
        let now = self.now;
        if events::is_an_event(&note) {
            self.record(Happening::Job(id.clone(), self.job(id).owner.team.clone(), note.clone()));
        }
        self.change(id).note(now, note);
    }

    fn mark(&mut self, id: &JobId) {
        self.marked.insert(id.clone());
    }

    fn new_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }

    /// Whether `time` has come. If not, the job is looked at again when it does.
    fn is_time(&mut self, id: &JobId, time: Timestamp) -> bool {
        if time > self.now {
            self.alarms.set(id, time);
        }
        time <= self.now
    }
}

impl Machine for Region {
    type Event = Event;
    type Record = Record;
    type Task = Task;

    fn handle(&mut self, now: Timestamp, input: Input<Event>) -> Effects<Record, Task> {
        self.now = now;
        self.meter_rent();
        self.meter_use();
        self.keep_local_hour();
        self.marked.extend(self.alarms.take_due(now));
        self.settle();
        // After a restart the attempts are back on their floors by now, so their teams are billed.
        self.keep_accounts();
        match input {
            Input::Message(Address::Cluster(site, cluster), Message::ClusterFacts(frame))
                if site == self.name =>
            {
                self.hear_cluster(&cluster, frame);
            }
            Input::Message(Address::Region(peer), Message::Peer(frame)) => self.hear_peer(peer, frame),
            Input::Message(Address::Global, Message::Plan(plan)) if !self.is_recovering() => {
                self.hear_plan(*plan)
            }
            Input::Policy(policy) => self.adopt_policy(policy),
            Input::Event(event) => self.hear_event(event),
            Input::Message(..) | Input::Tick => {}
        }
        self.settle();
        while self.review_rolls() {
            self.settle();
        }
        self.keep_forecasting();
        self.report_if_due();
        self.share_usage();
        self.out.wake_by(self.next_quarter);
        self.out.wake_by(self.accounts_due());
        self.out.wake_by(self.charges_due());
        self.flush();
        std::mem::take(&mut self.out)
    }
}
