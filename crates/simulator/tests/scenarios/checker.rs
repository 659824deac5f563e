//! Holds the fleet to its seven promises, from what can be seen of disks, wires and machines.
//! It calls none of the scheduler's code, and keeps its own account of everything.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sunward_domain::reason::Stop;
use sunward_domain::{
    Attempt, AttemptId, Digest, Duration, FileSet, Job, JobId, JobSpec, JobState, NodeName, Outcome,
    RegionName, Timestamp,
};
use sunward_protocol::agent::{Address, Message, OwnershipSync, RankOrder};
use sunward_protocol::api::{Explanation, JobStatus};
use sunward_scheduler::region::{Record, Stored};
use sunward_simulator::TraceEvent;

macro_rules! promise {
    ($number:literal, $holds:expr, $($message:tt)*) => {
        assert!($holds, "promise {} is broken: {}", $number, format!($($message)*))
    };
}

/// Every job's command begins so, and goes on with its residency.
pub const COMMAND: &str = "private-command-";

/// What the checker is told of the fleet, apart from the topology file.
pub struct Rules {
    /// By jurisdiction, the regions within it, and `hub` if that is.
    pub jurisdictions: BTreeMap<&'static str, Vec<&'static str>>,
    /// No node is given up before it has been unheard for this long.
    pub least_silence: Duration,
}

#[derive(Default)]
struct Machine {
    heard_at: Timestamp,
    /// When it last crashed, or was heard after a long silence.
    troubled_at: Timestamp,
    ranks: BTreeMap<AttemptId, (Vec<u16>, u64)>,
}

#[derive(Default)]
struct Account {
    /// As each region's disk has it.
    copies: BTreeMap<RegionName, Job>,
    /// The last to have held it, at which epoch.
    holder: Option<(RegionName, u32)>,
    committed: Option<FileSet>,
    /// Where and when each attempt was stored.
    attempts: BTreeMap<AttemptId, (RegionName, Timestamp)>,
    launched: BTreeSet<(AttemptId, u16)>,
    completed: BTreeSet<AttemptId>,
    /// Those whose holder has stored that they are to stop, or are over.
    doomed: BTreeSet<u32>,
    spec: Option<Arc<JobSpec>>,
    /// A region was lost or restored in its time, so its story may have gone back to an earlier page.
    is_disturbed: bool,
    /// It was submitted after the backup from which its home was restored.
    is_unsaved: bool,
}

pub struct Checker {
    rules: Rules,
    now: Timestamp,
    jobs: BTreeMap<JobId, Account>,
    keys: BTreeMap<(RegionName, String), JobId>,
    machines: BTreeMap<NodeName, Machine>,
    stores: BTreeSet<(RegionName, Digest)>,
    makers: BTreeMap<Digest, AttemptId>,
    residencies: BTreeMap<Digest, String>,
    leases: BTreeMap<NodeName, RegionName>,
    ever_asked: BTreeSet<NodeName>,
    instances: BTreeSet<NodeName>,
    /// Rented while their lease was on disk, and so never to be without it.
    accounted_for: BTreeSet<NodeName>,
    /// What each home has on its own disk of losses and restores.
    syncs: BTreeMap<RegionName, OwnershipSync>,
    pub handoffs: usize,
}

fn node_of(address: &Address) -> Option<(&RegionName, &NodeName)> {
    if let Address::Node(region, node) = address { Some((region, node)) } else { None }
}

fn open_attempt(job: &Job) -> Option<&Attempt> {
    job.progress.attempts.iter().find(|attempt| attempt.outcome.is_none())
}

impl Checker {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            now: Timestamp::default(),
            jobs: BTreeMap::new(),
            keys: BTreeMap::new(),
            machines: BTreeMap::new(),
            stores: BTreeSet::new(),
            makers: BTreeMap::new(),
            residencies: BTreeMap::new(),
            leases: BTreeMap::new(),
            ever_asked: BTreeSet::new(),
            instances: BTreeSet::new(),
            accounted_for: BTreeSet::new(),
            syncs: BTreeMap::new(),
            handoffs: 0,
        }
    }

    pub fn see(&mut self, now: Timestamp, event: TraceEvent) {
        self.now = now;
        match event {
            TraceEvent::Synced(region, record) => self.see_record(region, record),
            TraceEvent::Restored(region, stored) => self.see_restore(region, stored),
            TraceEvent::Delivered { from, to, message } => self.see_message(from, to, message),
            TraceEvent::Handled(_) => {}
            TraceEvent::Stored(region, files) => {
                self.check_place(self.residencies.get(&files.root), region.as_str(), "files");
                self.stores.insert((region.clone(), files.root));
            }
            TraceEvent::Saved(attempt, files) => {
                let residency = self.jobs[&attempt.job].spec.as_ref().unwrap().residency.clone();
                self.residencies.extend(residency.map(|residency| (files.root, residency)));
                self.makers.insert(files.root, attempt.clone());
            }
            TraceEvent::Restoring(region, RankOrder { run, .. }) => {
                for files in run.resume.iter().chain(run.spec.inputs.as_deref()) {
                    promise!(
                        3,
                        self.stores.contains(&(region.clone(), files.root)),
                        "{} starts from files that {region} lacks",
                        run.attempt
                    );
                }
            }
            TraceEvent::Launched(host, order) => self.see_launch(host, order),
            TraceEvent::Stopped(host, attempt) => {
                let account = &self.jobs[&attempt.job];
                promise!(
                    4,
                    account.is_disturbed || account.doomed.contains(&attempt.number),
                    "{host} stopped {attempt}, which no region had stored a wish for"
                );
            }
            TraceEvent::Exited(host, attempt) => {
                _ = self.machine(host).map(|machine| machine.ranks.remove(attempt))
            }
            TraceEvent::Completed(attempt) => {
                _ = self.jobs.get_mut(&attempt.job).unwrap().completed.insert(attempt.clone())
            }
            TraceEvent::Crashed(process) => {
                self.machine(process).into_iter().for_each(|machine| machine.troubled_at = now)
            }
            TraceEvent::NodeRequested(region, node) => {
                promise!(
                    6,
                    self.leases.contains_key(node) && self.ever_asked.insert(node.clone()),
                    "{region} asked for {node} twice, or with no lease on disk"
                )
            }
            TraceEvent::Rented(node) => {
                self.instances.insert(node.clone());
                self.machines.entry(node.clone()).or_default();
            }
            TraceEvent::Notified(..) => {}
            TraceEvent::Returned(node) => {
                self.instances.remove(node);
                self.accounted_for.remove(node);
            }
        }
    }

    fn machine(&mut self, address: &Address) -> Option<&mut Machine> {
        Some(self.machines.entry(node_of(address)?.1.clone()).or_default())
    }

    pub fn uploaded(&mut self, files: FileSet, residency: Option<String>) {
        self.residencies.extend(residency.map(|residency| (files.root, residency)));
    }

    pub fn acknowledged(&mut self, id: &JobId, key: &str) {
        let stored = self.keys.get(&(id.home.clone(), key.into()));
        promise!(
            1,
            stored == Some(id),
            "{id} was acknowledged, and its home's disk has {stored:?} for that key"
        );
    }

    fn check_place(&self, residency: Option<&String>, place: &str, what: &str) {
        let is_lawful = |residency: &String| self.rules.jurisdictions[residency.as_str()].contains(&place);
        promise!(
            5,
            residency.is_none_or(is_lawful),
            "the {what} of a job bound to {residency:?} reached {place}"
        );
    }

    fn see_message(&mut self, from: &Address, to: &Address, message: &Message) {
        let (now, least_silence) = (self.now, self.rules.least_silence);
        if let Some(machine) = self.machine(from) {
            let was_silent = now - std::mem::replace(&mut machine.heard_at, now) >= least_silence;
            machine.troubled_at = if was_silent { now } else { machine.troubled_at };
        }
        let place = match (from, to) {
            (Address::Region(_), Address::Region(region)) => region.as_str(),
            (Address::Region(_), Address::Global) => "global",
            _ => return,
        };
        for rest in serde_json::to_string(message).unwrap().split(COMMAND).skip(1) {
            let residency = rest.split('"').next().filter(|name| !name.is_empty()).map(str::to_owned);
            ["hub", place].iter().for_each(|place| self.check_place(residency.as_ref(), place, "command"));
        }
    }

    fn see_launch(&mut self, host: &Address, RankOrder { run, rank, gpus }: &RankOrder) {
        let (region, attempt) = (node_of(host).unwrap().0, &run.attempt);
        self.check_place(run.spec.residency.as_ref(), region.as_str(), "processes");
        let account = self.jobs.entry(attempt.job.clone()).or_default();
        let stored_by = account.attempts.get(attempt).map(|(region, _)| region);
        promise!(
            2,
            stored_by == Some(region),
            "{attempt} started in {region}, and was stored by {stored_by:?}"
        );
        promise!(
            2,
            account.launched.insert((attempt.clone(), *rank)),
            "rank {rank} of {attempt} started twice"
        );
        let mut alive = self.machines.values().flat_map(|machine| machine.ranks.keys());
        let rival = alive.find(|other| run.spec.exclusive && other.job == attempt.job && *other != attempt);
        promise!(2, rival.is_none(), "the exclusive {attempt} started while {rival:?} ran");
        let ranks = &mut self.machine(host).unwrap().ranks;
        ranks.insert(attempt.clone(), (gpus.clone(), run.shape.gpus.milli().min(1000)));
        for gpu in gpus {
            let used: u64 =
                ranks.values().filter(|(gpus, _)| gpus.contains(gpu)).map(|(_, share)| share).sum();
            promise!(6, used <= 1000, "GPU {gpu} of {host} was handed out twice: {ranks:?}");
        }
    }

    fn see_record(&mut self, region: &RegionName, record: &Record) {
        match record {
            Record::Job(record) => {
                if let Some(key) = record.key.clone() {
                    let first = self.keys.entry((region.clone(), key)).or_insert(record.job.id.clone());
                    promise!(
                        1,
                        *first == record.job.id,
                        "one submit made both {first} and {}",
                        record.job.id
                    );
                }
                self.see_job(region, &record.job);
            }
            Record::ForgetJob(id) => {
                promise!(1, id.home != *region, "{id} was forgotten by its home");
                let is_unsettled = self.is_unsettled();
                let Account { copies, is_disturbed, .. } = self.jobs.get_mut(id).unwrap();
                let own =
                    copies.remove(region).map(|job| (job.progress.epoch, job.progress.ending.is_some()));
                let is_kept = |job: &Job| Some((job.progress.epoch, job.progress.ending.is_some())) >= own;
                promise!(
                    1,
                    *is_disturbed || is_unsettled || copies.values().any(is_kept),
                    "{region} forgot {id} while no other disk had all that it knew"
                );
            }
            Record::Lease(node, _) => {
                self.leases.insert(node.clone(), region.clone());
            }
            Record::ForgetLease(node) => {
                promise!(
                    6,
                    !self.accounted_for.contains(node),
                    "the lease of {node} was forgotten while it ran"
                );
                self.leases.remove(node);
            }
            Record::OwnershipSync(home, roll) if home == region => {
                // What it has written off stays so while it is finding out what it knew.
                let mut roll = roll.clone();
                roll.lost.extend(
                    self.syncs
                        .get(home)
                        .filter(|_| roll.is_recovering)
                        .into_iter()
                        .flat_map(|before| before.lost.clone()),
                );
                self.syncs.insert(home.clone(), roll);
                self.disturb_jobs();
            }
            _ => {}
        }
    }

    fn is_unsettled(&self) -> bool {
        self.syncs.values().any(|roll| roll.is_open || roll.is_recovering || !roll.lost.is_empty())
    }

    fn disturb_jobs(&mut self) {
        for account in self.jobs.values_mut() {
            account.is_disturbed |=
                account.copies.len() != 1 || account.copies.values().any(|job| job.progress.ending.is_none());
        }
    }

    fn see_restore(&mut self, region: &RegionName, stored: &Stored) {
        for (id, account) in &mut self.jobs {
            let (was, is) =
                (account.copies.remove(region), stored.jobs.get(id).map(|record| record.job.clone()));
            account.is_disturbed |= was != is;
            account.is_unsaved |= id.home == *region && is.is_none();
            account.copies.extend(is.map(|job| (region.clone(), job)));
        }
        self.keys.retain(|(home, _), id| home != region || stored.jobs.contains_key(id));
        self.leases.retain(|_, lessee| lessee != region);
        self.see_record(region, &Record::OwnershipSync(region.clone(), stored.syncs[region].clone()));
    }

    /// A region's claim is void while it recovers, and once the job's home has written it off.
    fn check_holders(&self, id: &JobId) {
        let is_void = |region: &RegionName| {
            let home = self.syncs.get(&id.home);
            home.is_some_and(|roll| roll.lost.contains(region) || roll.is_recovering)
                || self.syncs.get(region).is_some_and(|roll| roll.is_recovering)
        };
        let claims = self.jobs[id].copies.iter().filter(|(region, job)| job.progress.holder == **region);
        let holders: Vec<_> = claims.map(|(region, _)| region).filter(|region| !is_void(region)).collect();
        promise!(2, holders.len() <= 1, "{id} is held by {holders:?}");
    }

    fn see_job(&mut self, region: &RegionName, job: &Job) {
        let (id, progress) = (&job.id, &job.progress);
        self.check_place(job.spec.residency.as_ref(), region.as_str(), "record");
        let is_unsettled = self.is_unsettled();
        let account = self.jobs.entry(id.clone()).or_default();
        account.is_disturbed |= is_unsettled;
        let (before, is_disturbed) =
            (account.copies.insert(region.clone(), job.clone()), account.is_disturbed);
        promise!(
            1,
            *account.spec.get_or_insert(job.spec.clone()) == job.spec,
            "the id {id} was given to two jobs"
        );
        if let Some(before) =
            before.as_ref().filter(|_| self.syncs.get(region).is_none_or(|roll| !roll.is_recovering))
        {
            promise!(
                2,
                before.progress.epoch <= progress.epoch,
                "{region} took {id} back from epoch {} to {}",
                before.progress.epoch,
                progress.epoch
            );
            promise!(
                2,
                before.progress.ending.is_none() || before.progress.ending == progress.ending,
                "{id} ended twice"
            );
        }
        self.check_holders(id);
        if progress.holder != *region {
            return;
        }
        let account = self.jobs.get_mut(id).unwrap();
        if let Some((earlier, epoch)) =
            account.holder.replace((region.clone(), progress.epoch)).filter(|(earlier, _)| earlier != region)
        {
            promise!(
                2,
                is_disturbed || epoch < progress.epoch,
                "{region} holds {id} at epoch {}, after {earlier} did at {epoch}",
                progress.epoch
            );
            self.handoffs += 1;
        }
        let checkpoint = progress.checkpoint.map(|checkpoint| checkpoint.files);
        let is_here = checkpoint.is_none_or(|files| self.stores.contains(&(region.clone(), files.root)));
        promise!(3, is_here, "{region} holds {id} without its checkpoint");
        if std::mem::replace(&mut account.committed, checkpoint) != checkpoint {
            let maker = checkpoint.map(|files| &self.makers[&files.root]);
            promise!(3, maker.is_none_or(|maker| maker.job == *id), "{id} has a checkpoint of {maker:?}");
            let maker = maker.map(|maker| maker.number);
            let counted = before.as_ref().and_then(open_attempt).map(|attempt| attempt.number);
            promise!(
                2,
                is_disturbed || (maker.is_some() && maker == counted),
                "{id} has a checkpoint of attempt {maker:?}, while {counted:?} counted"
            );
        }
        self.see_attempts(region, job, before.as_ref());
    }

    fn see_attempts(&mut self, region: &RegionName, job: &Job, before: Option<&Job>) {
        let (id, account) = (&job.id, self.jobs.get_mut(&job.id).unwrap());
        let count =
            |outcome| job.progress.attempts.iter().filter(|attempt| attempt.outcome == outcome).count();
        promise!(2, count(None) + count(Some(Outcome::Succeeded)) <= 1, "two attempts of {id} count");
        for attempt in &job.progress.attempts {
            let (number, name) = (attempt.number, attempt.id(id));
            let is_new = !account.attempts.contains_key(&name);
            let (place, stored_at) =
                account.attempts.entry(name.clone()).or_insert((region.clone(), self.now));
            promise!(
                2,
                *place == attempt.region,
                "attempt {number} of {id} was made in both {place} and {}",
                attempt.region
            );
            let resumes_from = attempt.resumed_from.map(|checkpoint| checkpoint.files);
            promise!(
                3,
                !is_new || resumes_from == account.committed,
                "attempt {number} of {id} is not given the last checkpoint"
            );
            promise!(
                2,
                attempt.outcome != Some(Outcome::Succeeded) || account.completed.contains(&name),
                "{id} succeeded with work left"
            );
            account.doomed.extend((attempt.stop.is_some() || attempt.outcome.is_some()).then_some(number));
            let earlier =
                before.and_then(|job| job.progress.attempts.iter().find(|earlier| earlier.number == number));
            let is_news = !job.spec.exclusive
                && !account.is_disturbed
                && attempt.region == *region
                && earlier.is_some_and(|earlier| earlier.outcome.is_none() && earlier.stop != attempt.stop);
            if let Some(Stop::NodeLost { node }) = attempt.stop.as_ref().filter(|_| is_news) {
                // The cluster may have given it up a while before the region heard.
                let machine = &self.machines[node];
                let is_silent = self.now - machine.heard_at >= self.rules.least_silence;
                promise!(
                    4,
                    is_silent || machine.troubled_at + self.rules.least_silence >= *stored_at,
                    "{id} was restarted, though {node} was well and heard"
                );
            }
        }
        // A node that a job has been placed on has been heard of, so nothing excuses forgetting it.
        let slots = open_attempt(job)
            .and_then(|attempt| attempt.placement.as_ref())
            .into_iter()
            .flat_map(|placement| placement.slots.iter());
        self.accounted_for
            .extend(slots.map(|slot| slot.node.clone()).filter(|node| self.instances.contains(node)));
    }

    pub fn explained(&self, Explanation { summary, waits, history, .. }: &Explanation, attempts: usize) {
        let waits_for_nothing = summary.state == JobState::Pending
            && !summary.is_array
            && waits.is_empty()
            && summary.reason != "being cancelled";
        promise!(
            7,
            !waits_for_nothing && !summary.reason.is_empty(),
            "{} is {} for no reason: {}",
            summary.id,
            summary.state,
            summary.reason
        );
        promise!(7, attempts == 0 || !history.is_empty(), "{} has attempts and no history", summary.id);
        for reason in waits.iter().chain(history) {
            promise!(
                7,
                !reason.text.is_empty() && reason.detail["kind"].is_string(),
                "{reason:?} is not data"
            );
        }
    }

    pub fn ran_while_cut_off(&self, status: &JobStatus) {
        promise!(
            4,
            status.summary.state == JobState::Succeeded,
            "{} did not run in a region that was cut off: {}",
            status.summary.id,
            status.summary.reason
        );
    }

    /// Once the faults have healed and the fleet has had its time. Returns the jobs, as their homes have them.
    pub fn at_rest(&self) -> Vec<Job> {
        promise!(
            6,
            self.instances.is_empty() && self.leases.is_empty(),
            "{:?} are still rented, under {:?}",
            self.instances,
            self.leases
        );
        for (node, machine) in &self.machines {
            promise!(6, machine.ranks.is_empty(), "{node} still runs {:?}", machine.ranks);
        }
        let ended = |(id, account): (&JobId, &Account)| {
            let job = account.copies.get(&id.home);
            let has_ended = job.map_or(account.is_unsaved, |job| job.progress.ending.is_some());
            promise!(
                1,
                has_ended && account.copies.len() == usize::from(job.is_some()),
                "{id} has not come to an end at its home: {:?}",
                account.copies
            );
            job.cloned()
        };
        self.jobs.iter().filter_map(ended).collect()
    }

    pub fn unfinished(&self) -> usize {
        self.jobs
            .values()
            .filter(|account| account.copies.values().any(|job| job.progress.ending.is_none()))
            .count()
    }
}
