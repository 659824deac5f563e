//! The independent checker of the seven promises. It reads the simulator's trace, calls none of the
//! scheduler's code, and keeps its own model of every job, node and store.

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

/// The prefix of every job's command. The job's residency follows it, so that the checker can find commands
/// in messages.
pub const COMMAND: &str = "private-command-";

/// The checker's own description of the fleet, independent of the topology file.
pub struct Rules {
    /// The places in each jurisdiction: regions, and `hub` if the hub is in it.
    pub jurisdictions: BTreeMap<&'static str, Vec<&'static str>>,
    /// The shortest silence after which a node may be declared lost.
    pub min_silence: Duration,
    /// The time for which a store must keep a new file set, even if no job refers to it yet.
    pub keep_unused: Duration,
}

#[derive(Default)]
struct NodeModel {
    last_message_at: Timestamp,
    /// The last time that the node crashed, or sent a message after a long silence.
    troubled_at: Timestamp,
    /// The live ranks, each with its GPUs and its share of each in thousandths.
    ranks: BTreeMap<AttemptId, (Vec<u16>, u64)>,
}

#[derive(Default)]
struct JobModel {
    /// The job as each region's state database has it.
    copies: BTreeMap<RegionName, Job>,
    /// The region that last held the job, and the epoch at which it did.
    holder: Option<(RegionName, u32)>,
    committed: Option<FileSet>,
    /// The region that first stored each attempt, and the time.
    attempts: BTreeMap<AttemptId, (RegionName, Timestamp)>,
    launched: BTreeSet<(AttemptId, u16)>,
    completed: BTreeSet<AttemptId>,
    /// The numbers of the attempts whose holder has stored a decision to stop them, or their outcome.
    stop_requested: BTreeSet<u32>,
    spec: Option<Arc<JobSpec>>,
    /// Whether a region was lost or restored during the job's life, so that the job may have gone back to an
    /// earlier state.
    is_disturbed: bool,
    /// Whether the job was submitted after the backup from which its home was restored.
    is_missing_from_backup: bool,
}

pub struct Checker {
    rules: Rules,
    now: Timestamp,
    jobs: BTreeMap<JobId, JobModel>,
    keys: BTreeMap<(RegionName, String), JobId>,
    nodes: BTreeMap<NodeName, NodeModel>,
    /// The file sets in each region's store, with the time at which each was last written.
    stores: BTreeMap<(RegionName, Digest), Timestamp>,
    /// The file sets that a job has needed in each store. Unlike an upload, they may go as soon as none does.
    referenced: BTreeSet<(RegionName, Digest)>,
    /// The attempt that produced each file set.
    saved_by: BTreeMap<Digest, AttemptId>,
    /// The jurisdiction that each file set must stay in.
    residencies: BTreeMap<Digest, String>,
    leases: BTreeMap<NodeName, RegionName>,
    ever_requested: BTreeSet<NodeName>,
    /// The rented nodes that exist at their providers.
    instances: BTreeSet<NodeName>,
    /// Rented nodes on which a job has been placed. Their leases must stay on disk for as long as they exist.
    must_keep_lease: BTreeSet<NodeName>,
    /// Each region's own stored record of lost and restored regions.
    syncs: BTreeMap<RegionName, OwnershipSync>,
    /// The finished jobs that have just been stored under another key, so that their first record may go.
    moved_to_disk: BTreeSet<JobId>,
    pub handoffs: usize,
}

fn node_of(address: &Address) -> Option<(&RegionName, &NodeName)> {
    if let Address::Node(region, node) = address { Some((region, node)) } else { None }
}

fn open_attempt(job: &Job) -> Option<&Attempt> {
    job.progress.attempts.iter().find(|attempt| attempt.outcome.is_none())
}

/// The file sets that must exist, each with the region whose store must have it, according to the copy of a
/// job that `region` has on disk.
fn needed_files<'a>(region: &'a RegionName, job: &'a Job) -> Vec<(&'a RegionName, FileSet)> {
    let Job { id, progress, .. } = job;
    let mut needed = Vec::new();
    if *region == id.home {
        needed.extend(job.spec.inputs().map(|inputs| (region, inputs)));
    }
    if progress.ending.is_some() {
        // A user can resubmit the job from its last checkpoint, which stays where the job ended.
        needed.extend(progress.checkpoint.map(|last| (&progress.holder, last.files)));
        let results_in = if progress.are_results_home { &id.home } else { &progress.holder };
        needed.extend(progress.outputs.as_deref().map(|outputs| (results_in, *outputs)));
    } else if *region == progress.holder {
        let previous_in = progress.previous_in.as_ref().unwrap_or(region);
        needed.extend(job.spec.inputs().map(|inputs| (region, inputs)));
        needed.extend(progress.checkpoint.map(|last| (region, last.files)));
        needed.extend(progress.previous_checkpoint.as_ref().map(|previous| (previous_in, previous.files)));
        // The home falls back on these if the holder is lost.
        needed.extend(progress.left_behind.iter().map(|(place, left)| (place, left.files)));
    }
    needed
}

impl Checker {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            now: Timestamp::default(),
            jobs: BTreeMap::new(),
            keys: BTreeMap::new(),
            nodes: BTreeMap::new(),
            stores: BTreeMap::new(),
            referenced: BTreeSet::new(),
            saved_by: BTreeMap::new(),
            residencies: BTreeMap::new(),
            leases: BTreeMap::new(),
            ever_requested: BTreeSet::new(),
            instances: BTreeSet::new(),
            must_keep_lease: BTreeSet::new(),
            syncs: BTreeMap::new(),
            moved_to_disk: BTreeSet::new(),
            handoffs: 0,
        }
    }

    pub fn observe(&mut self, now: Timestamp, event: TraceEvent) {
        self.now = now;
        match event {
            TraceEvent::Synced(region, record) => self.on_record(region, record),
            TraceEvent::Restored(region, stored) => self.on_restore(region, stored),
            TraceEvent::Delivered { from, to, message } => self.on_message(from, to, message),
            TraceEvent::Handled(_) => {}
            TraceEvent::Stored(region, files) => {
                self.check_place(self.residencies.get(&files.root), region.as_str(), "files");
                self.stores.insert((region.clone(), files.root), now);
            }
            TraceEvent::Deleted(region, root) => self.on_deletion(region, root),
            TraceEvent::Saved(attempt, files) => {
                let residency = self.jobs[&attempt.job].spec.as_ref().unwrap().residency.clone();
                self.residencies.extend(residency.map(|residency| (files.root, residency)));
                self.saved_by.insert(files.root, attempt.clone());
            }
            TraceEvent::Restoring(region, RankOrder { run, .. }) => {
                for files in run.resume.iter().chain(run.spec.inputs.as_deref()) {
                    promise!(
                        3,
                        self.stores.contains_key(&(region.clone(), files.root)),
                        "{} starts from files that {region} lacks",
                        run.attempt
                    );
                }
            }
            TraceEvent::Launched(host, order) => self.on_launch(host, order),
            TraceEvent::Stopped(host, attempt) => {
                let model = &self.jobs[&attempt.job];
                promise!(
                    4,
                    model.is_disturbed || model.stop_requested.contains(&attempt.number),
                    "{host} stopped {attempt}, although no region had stored the decision to stop it"
                );
            }
            TraceEvent::Exited(host, attempt) => {
                _ = self.node(host).map(|machine| machine.ranks.remove(attempt))
            }
            TraceEvent::Completed(attempt) => {
                _ = self.jobs.get_mut(&attempt.job).unwrap().completed.insert(attempt.clone())
            }
            TraceEvent::Crashed(process) => {
                self.node(process).into_iter().for_each(|machine| machine.troubled_at = now)
            }
            TraceEvent::NodeRequested(region, node) => {
                promise!(
                    6,
                    self.leases.contains_key(node),
                    "{region} asked for {node} with no lease on disk"
                );
                promise!(6, self.ever_requested.insert(node.clone()), "{region} asked for {node} twice");
            }
            TraceEvent::Rented(node) => {
                self.instances.insert(node.clone());
                self.nodes.entry(node.clone()).or_default();
            }
            TraceEvent::Notified(..) => {}
            TraceEvent::Returned(node) => {
                self.instances.remove(node);
                self.must_keep_lease.remove(node);
            }
        }
    }

    fn node(&mut self, address: &Address) -> Option<&mut NodeModel> {
        Some(self.nodes.entry(node_of(address)?.1.clone()).or_default())
    }

    pub fn register_inputs(&mut self, files: FileSet, residency: Option<String>) {
        self.residencies.extend(residency.map(|residency| (files.root, residency)));
    }

    pub fn check_acknowledged(&mut self, id: &JobId, key: &str) {
        let stored = self.keys.get(&(id.home.clone(), key.into()));
        promise!(
            1,
            stored == Some(id),
            "{id} was acknowledged, and its home's disk has {stored:?} for that key"
        );
    }

    fn check_place(&self, residency: Option<&String>, place: &str, what: &str) {
        let is_allowed = |residency: &String| self.rules.jurisdictions[residency.as_str()].contains(&place);
        promise!(
            5,
            residency.is_none_or(is_allowed),
            "the {what} of a job bound to {residency:?} reached {place}"
        );
    }

    fn on_deletion(&mut self, store: &RegionName, root: Digest) {
        let age = self.now - self.stores.remove(&(store.clone(), root)).unwrap();
        let (purged, kept): (Vec<_>, Vec<_>) =
            self.jobs.values().partition(|model| model.copies.values().any(|job| job.progress.is_purged));
        let is_file_of = |job: &Job| {
            job.spec
                .inputs()
                .into_iter()
                .chain(job.progress.outputs.as_deref().copied())
                .any(|files| files.root == root)
                || self.saved_by.get(&root).is_some_and(|attempt| attempt.job == job.id)
        };
        let is_purged = purged.iter().flat_map(|model| model.copies.values()).any(is_file_of);
        let is_uploading = !is_purged && !self.referenced.contains(&(store.clone(), root));
        promise!(
            3,
            !is_uploading || age >= self.rules.keep_unused,
            "{store} deleted files that were stored only {age} ago"
        );
        for (region, job) in kept.iter().flat_map(|model| &model.copies) {
            let is_needed =
                needed_files(region, job).iter().any(|(place, files)| *place == store && files.root == root);
            promise!(3, !is_needed, "{store} deleted files that {} needs, as {region} has the job", job.id);
        }
    }

    fn on_message(&mut self, from: &Address, to: &Address, message: &Message) {
        let now = self.now;
        let min_silence = self.rules.min_silence;
        if let Some(machine) = self.node(from) {
            if now - machine.last_message_at >= min_silence {
                machine.troubled_at = now;
            }
            machine.last_message_at = now;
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

    fn on_launch(&mut self, host: &Address, RankOrder { run, rank, gpus }: &RankOrder) {
        let (region, _) = node_of(host).unwrap();
        let attempt = &run.attempt;
        self.check_place(run.spec.residency.as_ref(), region.as_str(), "processes");
        let model = self.jobs.entry(attempt.job.clone()).or_default();
        let stored_by = model.attempts.get(attempt).map(|(region, _)| region);
        promise!(
            2,
            stored_by == Some(region),
            "{attempt} started in {region}, and was stored by {stored_by:?}"
        );
        promise!(
            2,
            model.launched.insert((attempt.clone(), *rank)),
            "rank {rank} of {attempt} started twice"
        );
        let mut alive = self.nodes.values().flat_map(|machine| machine.ranks.keys());
        let rival = alive.find(|other| run.spec.exclusive && other.job == attempt.job && *other != attempt);
        promise!(2, rival.is_none(), "the exclusive {attempt} started while {rival:?} ran");
        let ranks = &mut self.node(host).unwrap().ranks;
        ranks.insert(attempt.clone(), (gpus.clone(), run.shape.gpus.milli().min(1000)));
        for gpu in gpus {
            let used: u64 =
                ranks.values().filter(|(gpus, _)| gpus.contains(gpu)).map(|(_, share)| share).sum();
            promise!(6, used <= 1000, "GPU {gpu} of {host} was handed out twice: {ranks:?}");
        }
    }

    fn on_record(&mut self, region: &RegionName, record: &Record) {
        if let Record::Finished(record) = record {
            promise!(1, record.job.progress.ending.is_some(), "{} left memory before its end", record.job.id);
            self.moved_to_disk.insert(record.job.id.clone());
        }
        match record {
            Record::Job(record) | Record::Finished(record) => {
                if let Some(key) = record.key.clone() {
                    let first = self.keys.entry((region.clone(), key)).or_insert(record.job.id.clone());
                    promise!(
                        1,
                        *first == record.job.id,
                        "one submit made both {first} and {}",
                        record.job.id
                    );
                }
                self.on_job(region, &record.job);
            }
            Record::ForgetJob(id) if id.home == *region && self.moved_to_disk.remove(id) => {}
            Record::ForgetJob(id) => {
                promise!(1, id.home != *region, "{id} was forgotten by its home");
                let is_ownership_unsettled = self.is_ownership_unsettled();
                let JobModel { copies, is_disturbed, .. } = self.jobs.get_mut(id).unwrap();
                let own =
                    copies.remove(region).map(|job| (job.progress.epoch, job.progress.ending.is_some()));
                let is_kept = |job: &Job| Some((job.progress.epoch, job.progress.ending.is_some())) >= own;
                promise!(
                    1,
                    *is_disturbed || is_ownership_unsettled || copies.values().any(is_kept),
                    "{region} forgot {id} while no other disk had all that it knew"
                );
            }
            Record::Lease(node, _) => {
                self.leases.insert(node.clone(), region.clone());
            }
            Record::ForgetLease(node) => {
                promise!(
                    6,
                    !self.must_keep_lease.contains(node),
                    "the lease of {node} was forgotten while it ran"
                );
                self.leases.remove(node);
            }
            Record::OwnershipSync(home, sync) if home == region => {
                // Regions that the home had declared lost stay lost while the home recovers from a restore.
                let mut sync = sync.clone();
                if sync.is_recovering
                    && let Some(before) = self.syncs.get(home)
                {
                    sync.lost.extend(before.lost.clone());
                }
                self.syncs.insert(home.clone(), sync);
                self.disturb_jobs();
            }
            _ => {}
        }
    }

    fn is_ownership_unsettled(&self) -> bool {
        self.syncs.values().any(|sync| sync.is_open || sync.is_recovering || !sync.lost.is_empty())
    }

    fn disturb_jobs(&mut self) {
        for model in self.jobs.values_mut() {
            model.is_disturbed |=
                model.copies.len() != 1 || model.copies.values().any(|job| job.progress.ending.is_none());
        }
    }

    fn on_restore(&mut self, region: &RegionName, stored: &Stored) {
        for (id, model) in &mut self.jobs {
            let was = model.copies.remove(region);
            let is = stored.jobs.get(id).map(|record| record.job.clone());
            model.is_disturbed |= was != is;
            model.is_missing_from_backup |= id.home == *region && is.is_none();
            model.copies.extend(is.map(|job| (region.clone(), job)));
        }
        self.keys.retain(|(home, _), id| home != region || stored.jobs.contains_key(id));
        self.leases.retain(|_, lessee| lessee != region);
        self.on_record(region, &Record::OwnershipSync(region.clone(), stored.syncs[region].clone()));
    }

    /// Checks that at most one region claims to hold a job. A claim is void while the claimant or the job's
    /// home is recovering, and once the home has declared the claimant lost.
    fn check_holders(&self, id: &JobId) {
        let is_void = |region: &RegionName| {
            let home = self.syncs.get(&id.home);
            home.is_some_and(|sync| sync.lost.contains(region) || sync.is_recovering)
                || self.syncs.get(region).is_some_and(|sync| sync.is_recovering)
        };
        let claims = self.jobs[id].copies.iter().filter(|(region, job)| job.progress.holder == **region);
        let holders: Vec<_> = claims.map(|(region, _)| region).filter(|region| !is_void(region)).collect();
        promise!(2, holders.len() <= 1, "{id} is held by {holders:?}");
    }

    fn on_job(&mut self, region: &RegionName, job: &Job) {
        let Job { id, progress, .. } = job;
        self.check_place(job.spec.residency.as_ref(), region.as_str(), "record");
        self.referenced
            .extend(needed_files(region, job).into_iter().map(|(place, files)| (place.clone(), files.root)));
        let is_ownership_unsettled = self.is_ownership_unsettled();
        let model = self.jobs.entry(id.clone()).or_default();
        model.is_disturbed |= is_ownership_unsettled;
        let before = model.copies.insert(region.clone(), job.clone());
        let is_disturbed = model.is_disturbed;
        promise!(
            1,
            *model.spec.get_or_insert(job.spec.clone()) == job.spec,
            "the id {id} was given to two jobs"
        );
        let is_recovering = self.syncs.get(region).is_some_and(|sync| sync.is_recovering);
        if let Some(before) = &before
            && !is_recovering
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
        let model = self.jobs.get_mut(id).unwrap();
        if let Some((earlier, epoch)) =
            model.holder.replace((region.clone(), progress.epoch)).filter(|(earlier, _)| earlier != region)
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
        let is_here = checkpoint.is_none_or(|files| self.stores.contains_key(&(region.clone(), files.root)));
        promise!(3, is_here || job.progress.is_purged, "{region} holds {id} without its checkpoint");
        if std::mem::replace(&mut model.committed, checkpoint) != checkpoint {
            let saver = checkpoint.map(|files| &self.saved_by[&files.root]);
            promise!(3, saver.is_none_or(|saver| saver.job == *id), "{id} has a checkpoint of {saver:?}");
            let saver = saver.map(|saver| saver.number);
            let counted = before.as_ref().and_then(open_attempt).map(|attempt| attempt.number);
            promise!(
                2,
                is_disturbed || (saver.is_some() && saver == counted),
                "{id} has a checkpoint of attempt {saver:?}, while {counted:?} counted"
            );
        }
        self.on_attempts(region, job, before.as_ref());
    }

    fn on_attempts(&mut self, region: &RegionName, job: &Job, before: Option<&Job>) {
        let id = &job.id;
        let model = self.jobs.get_mut(id).unwrap();
        let count =
            |outcome| job.progress.attempts.iter().filter(|attempt| attempt.outcome == outcome).count();
        promise!(2, count(None) + count(Some(Outcome::Succeeded)) <= 1, "two attempts of {id} count");
        for attempt in &job.progress.attempts {
            let number = attempt.number;
            let name = attempt.id(id);
            let is_new = !model.attempts.contains_key(&name);
            let (place, stored_at) = model.attempts.entry(name.clone()).or_insert((region.clone(), self.now));
            promise!(
                2,
                *place == attempt.region,
                "attempt {number} of {id} was made in both {place} and {}",
                attempt.region
            );
            let resumes_from = attempt.resumed_from.map(|checkpoint| checkpoint.files);
            promise!(
                3,
                !is_new || resumes_from == model.committed,
                "attempt {number} of {id} is not given the last checkpoint"
            );
            promise!(
                2,
                attempt.outcome != Some(Outcome::Succeeded) || model.completed.contains(&name),
                "{id} succeeded with work left"
            );
            if attempt.stop.is_some() || attempt.outcome.is_some() {
                model.stop_requested.insert(number);
            }
            let earlier =
                before.and_then(|job| job.progress.attempts.iter().find(|earlier| earlier.number == number));
            let is_new_stop = !job.spec.exclusive
                && !model.is_disturbed
                && attempt.region == *region
                && earlier.is_some_and(|earlier| earlier.outcome.is_none() && earlier.stop != attempt.stop);
            if is_new_stop && let Some(Stop::NodeLost { node, fault: None }) = &attempt.stop {
                // The cluster machine may have declared the node lost some time before the region learned of
                // it.
                let machine = &self.nodes[node];
                let is_silent = self.now - machine.last_message_at >= self.rules.min_silence;
                promise!(
                    4,
                    is_silent || machine.troubled_at + self.rules.min_silence >= *stored_at,
                    "{id} was restarted, though {node} was healthy and its messages arrived"
                );
            }
        }
        // The region knows that a node exists once it has placed a job there, so it must not forget the
        // lease.
        let slots = open_attempt(job)
            .and_then(|attempt| attempt.placement.as_ref())
            .into_iter()
            .flat_map(|placement| placement.slots.iter());
        self.must_keep_lease
            .extend(slots.map(|slot| slot.node.clone()).filter(|node| self.instances.contains(node)));
    }

    pub fn check_explanation(
        &self,
        Explanation { summary, waits, history, .. }: &Explanation,
        attempts: usize,
    ) {
        let waits_for_nothing = summary.state == JobState::Pending
            && !summary.is_array
            && waits.is_empty()
            && summary.reason != "being cancelled";
        promise!(7, !waits_for_nothing, "{} waits for no reason: {}", summary.id, summary.reason);
        promise!(7, !summary.reason.is_empty(), "{} is {} for no reason", summary.id, summary.state);
        promise!(7, attempts == 0 || !history.is_empty(), "{} has attempts and no history", summary.id);
        for reason in waits.iter().chain(history) {
            promise!(7, !reason.text.is_empty(), "{reason:?} has no text");
            promise!(7, reason.detail["kind"].is_string(), "{reason:?} is not data");
        }
    }

    pub fn check_ran_while_cut_off(&self, status: &JobStatus) {
        promise!(
            4,
            status.summary.state == JobState::Succeeded,
            "{} did not run in a region that was cut off: {}",
            status.summary.id,
            status.summary.reason
        );
    }

    /// Checks that nothing runs or is rented, and that every job has ended. Returns the jobs as their homes
    /// have them.
    pub fn check_final_state(&self) -> Vec<Job> {
        promise!(6, self.instances.is_empty(), "{:?} are still rented", self.instances);
        promise!(6, self.leases.is_empty(), "the leases {:?} are still on disk", self.leases);
        for (node, machine) in &self.nodes {
            promise!(6, machine.ranks.is_empty(), "{node} still runs {:?}", machine.ranks);
        }
        let ended = |(id, model): (&JobId, &JobModel)| {
            let job = model.copies.get(&id.home);
            let has_ended = job.map_or(model.is_missing_from_backup, |job| job.progress.ending.is_some());
            promise!(1, has_ended, "{id} has not ended at its home: {:?}", model.copies);
            promise!(
                1,
                model.copies.len() == usize::from(job.is_some()),
                "{id} is still stored outside its home: {:?}",
                model.copies
            );
            job.cloned()
        };
        self.jobs.iter().filter_map(ended).collect()
    }

    pub fn unfinished(&self) -> usize {
        self.jobs
            .values()
            .filter(|model| model.copies.values().any(|job| job.progress.ending.is_none()))
            .count()
    }
}
