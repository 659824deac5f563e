//! The node machine: runs the ranks that its cluster orders, and reports their status and the node's
//! hardware.
//!
//! The machine decides when to launch a rank, signal it, take a snapshot (a local copy) of its files, and
//! clean up. Its driver does that work as [`Work`] tasks.

mod autosave;
mod checkpoints;
mod disk;
mod health;
mod last_orders;
mod limits;
mod permit;
mod run;

use std::collections::BTreeMap;

use sunward_domain::{AttemptId, Duration, FileSet, Gpus, Policy, Timestamp};
use sunward_protocol::agent::{
    Address, Exit, Frame, GpuFault, Hardware, Message, NodeFact, NodeKey, RankOrder, Saves,
};

use self::health::Health;
use self::last_orders::LastOrders;
use self::run::Run;
use crate::link::Link;
use crate::machine::next_session;
use crate::{Effects, Input, Machine};

pub use self::disk::{DiskLevel, DiskResource, DiskUsage, Space};
pub use self::health::SelfTestResult;
pub use self::limits::SystemLimits;
pub use self::run::StoredRun;

/// The number of heartbeats without a message from the cluster after which the cluster counts as unreachable.
const HEARTBEATS_UNTIL_UNREACHABLE: f64 = 3.0;
/// The length to which messages and paths in a node's reports are cut. They are stored with the job, which
/// must stay small.
const MAX_MESSAGE_CHARS: usize = 300;

type Out = Effects<Record, (AttemptId, Work)>;

/// The current time, and the policy settings that apply to every rank.
struct Env {
    now: Timestamp,
    /// When the cluster machine will count as unreachable, unless a message from it arrives first.
    cluster_unreachable_at: Timestamp,
    checkpoint_every: Duration,
    keep_unstored: Duration,
    /// Whether the provider is about to reclaim the node.
    has_notice: bool,
}

/// A change to the node's [`Stored`] state.
#[derive(Debug)]
pub enum Record {
    Session(u64),
    Run(Box<StoredRun>),
    Forget(AttemptId),
}

/// The state that a node agent reads from its disk when it starts.
#[derive(Debug, Default, Clone)]
pub struct Stored {
    pub session: u64,
    pub runs: BTreeMap<AttemptId, StoredRun>,
}

impl Stored {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Session(session) => self.session = session,
            Record::Run(run) => {
                self.runs.insert(run.order.run.attempt.clone(), *run);
            }
            Record::Forget(attempt) => {
                self.runs.remove(&attempt);
            }
        }
    }
}

/// A task for the driver, which concerns this node's rank of one attempt.
#[derive(Debug)]
pub enum Work {
    /// Create the rank's folders, and fetch its inputs and its checkpoint.
    Prepare(Box<RankOrder>),
    /// Make the rank's supervisor kill it at `until`, unless a later permit extends that time. An exclusive
    /// job gets its first permit before it is launched.
    Permit {
        until: Timestamp,
    },
    Launch(Box<RankOrder>),
    /// Find the processes that were launched before the node agent restarted.
    Adopt(Box<RankOrder>),
    /// Watch the job's files for saves, and report each change as [`AttemptEvent::Saves`]. The rank has run
    /// for `elapsed`.
    Watch {
        elapsed: Duration,
        settle: Duration,
        is_gang: bool,
    },
    Unwatch,
    /// Send the job its stop signal, and kill the processes that remain after the grace period.
    Signal,
    Kill,
    /// Prompt the job to save, by creating the file `$SUNWARD_CHECKPOINT_WANTED`.
    WantCheckpoint,
    /// Make a local copy of the job's files. If `version` is set, the job keeps running, and the copy counts
    /// as intact only if the files are still at that version afterwards.
    Snapshot {
        serial: u32,
        version: Option<u64>,
    },
    /// Let a job that has requested a commit continue.
    Release,
    /// Upload a snapshot to the region's store.
    Upload {
        serial: u32,
    },
    DropSnapshot {
        serial: u32,
    },
    /// Check that the store still has the rank's log, and upload it again if not. The region has restarted, perhaps
    /// on a new machine.
    CheckLog,
    /// Upload the rest of the rank's log, and the chosen final files.
    Collect(FinalFiles),
    /// Delete the rank's files, and upload the rest of its log.
    Discard,
    /// Stop waiting for the store, and report [`AttemptEvent::Collected`] with nothing stored.
    AbandonUploads,
    /// Cancel the rank's other tasks, but keep its folders until [`Work::Remove`].
    Keep,
    /// Cancel the rank's other tasks, and delete its folders.
    Remove,
}

/// The files to store when a rank has ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FinalFiles {
    /// No files, because the job did not save and will run again.
    Nothing,
    /// The output folder and the working directory.
    Results,
    /// The results and the checkpoint folder.
    Everything,
}

/// A report from the driver.
#[derive(Debug)]
pub enum Event {
    Attempt(AttemptId, AttemptEvent),
    /// The number of GPUs that the node has, and which of them are faulty.
    Devices {
        gpus: u16,
        faults: Vec<GpuFault>,
    },
    /// The utilisation of all the node's GPUs, added up.
    Busy(Gpus),
    /// The provider is about to reclaim the node.
    Notice,
    /// A measurement of the disk that jobs write to. The driver sends one when the free space has changed,
    /// regularly while the disk is full, and before it reports the failure of a rank on a full disk.
    Disk(DiskResource, DiskUsage),
    /// The result of a self-test. The driver runs one before it reports a failure that the node may have caused,
    /// and repeats it until it passes.
    SelfTest(SelfTestResult),
}

/// A report from the driver on this node's rank of one attempt.
#[derive(Debug)]
pub enum AttemptEvent {
    /// The rank can be launched. `image` is its image by digest, if it has one from a registry.
    Prepared {
        image: Option<Box<str>>,
    },
    /// The job has requested a commit, and waits for [`Work::Release`].
    CheckpointAsked,
    /// The state of the watched files has changed.
    Saves(Saves),
    /// The state of the watched files after the processes ended. The driver sends it before
    /// [`AttemptEvent::Exited`].
    LastSaves {
        saves: Saves,
        has_saved_on_signal: bool,
    },
    /// A snapshot has ended. `is_whole` is false if it failed, or if the files changed while it was being
    /// taken.
    Snapshotted {
        serial: u32,
        is_whole: bool,
    },
    /// An upload has ended. `files` is `None` if the snapshot could not be read back.
    Uploaded {
        serial: u32,
        files: Option<FileSet>,
    },
    /// The store has begun to refuse the rank's files or log for this reason, or takes them again.
    StoreRefusal(Option<String>),
    Exited(Exit),
    Collected(Collected),
}

/// The result of [`Work::Collect`].
#[derive(Debug, Default)]
pub struct Collected {
    pub final_files: Option<FileSet>,
    /// Whether no file of the checkpoint folder failed to be stored.
    pub is_whole: bool,
    /// A message that names the files that could not be stored, and the reason.
    pub unstored: Option<String>,
    /// The path of the rank's folder on this node.
    pub folder: String,
}

pub struct Node {
    cluster: Address,
    session: u64,
    link: Link<NodeFact, RankOrder>,
    runs: BTreeMap<AttemptId, Run>,
    /// The finished attempts whose folders are being kept, each with the time at which to delete them.
    kept: BTreeMap<AttemptId, Timestamp>,
    /// The hardware as the driver reports it. The faults for `stuck_gpus` and the findings of `health` are
    /// added when it is sent to the cluster.
    hardware: Hardware,
    /// The GPUs that are held by processes that cannot be killed.
    stuck_gpus: Vec<u16>,
    health: Health,
    last_orders: LastOrders,
    heartbeat: Duration,
    checkpoint_every: Duration,
    keep_unstored: Duration,
    next_heartbeat: Timestamp,
    /// When the last message from the cluster arrived.
    last_contact: Timestamp,
    out: Out,
}

impl Node {
    pub fn new(
        cluster: Address,
        hardware: Hardware,
        self_test: SelfTestResult,
        policy: &Policy,
        stored: Stored,
        now: Timestamp,
    ) -> Self {
        let session = next_session(stored.session, now);
        let mut node = Self {
            cluster,
            session,
            link: Link::new(session),
            runs: BTreeMap::new(),
            kept: BTreeMap::new(),
            hardware,
            stuck_gpus: Vec::new(),
            health: Health::default(),
            last_orders: LastOrders::default(),
            heartbeat: policy.timing.heartbeat,
            checkpoint_every: policy.jobs.checkpoint_every,
            keep_unstored: policy.jobs.keep_unstored,
            next_heartbeat: now,
            last_contact: now,
            out: Effects::default(),
        };
        node.out.records.push(Record::Session(session));
        node.on_event(now, Event::SelfTest(self_test));
        for (id, stored) in stored.runs {
            if let Some(until) = stored.kept_until {
                node.kept.insert(id, until);
            } else {
                node.runs.insert(id, Run::adopt(stored, now, &mut node.out));
            }
        }
        node
    }

    fn on_orders(&mut self, now: Timestamp, frame: Frame<RankOrder>) {
        self.last_contact = now;
        let is_new_session = frame.session > self.link.peer_session();
        if is_new_session {
            let running = self.runs.iter().filter(|(_, run)| run.status().started && !run.status().collected);
            self.out.tasks.extend(running.map(|(id, _)| (id.clone(), Work::CheckLog)));
        }
        for order in self.link.receive(now, frame).into_iter().filter_map(|change| change.new) {
            match self.runs.get_mut(&order.run.attempt) {
                Some(run) => run.update_order(order),
                None => {
                    let run = Run::begin(order, self.hardware.gpus, &self.health, now, &mut self.out);
                    self.last_orders.add(now, run.id().clone());
                    self.runs.insert(run.id().clone(), run);
                }
            }
        }
        if self.link.is_synced() {
            for (id, run) in &mut self.runs {
                if self.link.mirrored(id).is_none() {
                    run.withdraw(&mut self.out);
                }
            }
            self.last_orders.on_contact(now);
            self.link.remove(NodeKey::LastOrders);
        } else if is_new_session && let Some(report) = self.last_orders.report(now) {
            self.link.set(report);
        }
    }

    fn on_event(&mut self, now: Timestamp, event: Event) {
        match event {
            Event::Attempt(id, event) => {
                let env = self.env(now);
                if let Some(run) = self.runs.get_mut(&id) {
                    run.on_event(&env, &self.health, event, &mut self.out);
                }
            }
            Event::Devices { gpus, faults } => {
                self.hardware.gpus = gpus;
                self.hardware.faults = faults;
                self.report_hardware();
            }
            Event::Notice => {
                self.hardware.has_notice = true;
                self.report_hardware();
            }
            Event::Busy(gpus) => self.link.set(NodeFact::Busy(gpus)),
            Event::Disk(resource, usage) => {
                if let Some((id, bytes)) = self.health.on_disk_usage(now, resource, usage)
                    && let Some(run) = self.runs.get_mut(&id)
                {
                    run.evict(bytes, &mut self.out);
                }
                self.report_hardware();
            }
            Event::SelfTest(result) => {
                self.health.on_self_test(result);
                self.report_hardware();
            }
        }
    }

    fn report_hardware(&mut self) {
        let mut hardware = Hardware { unhealthy: self.health.problem(), ..self.hardware.clone() };
        let stuck =
            self.stuck_gpus.iter().map(|gpu| GpuFault::fatal(*gpu, "a process that cannot be killed has it"));
        for fault in stuck.chain(self.health.gpu_faults()) {
            if hardware.faults.iter().all(|known| known.gpu != fault.gpu) {
                hardware.faults.push(fault);
            }
        }
        self.link.set(NodeFact::Hardware(hardware));
    }

    fn update_stuck_gpus(&mut self, now: Timestamp) {
        let stuck = self.runs.values().filter(|run| run.is_stuck(now)).flat_map(|run| &run.order().gpus);
        let stuck: Vec<_> = stuck.copied().collect();
        if stuck != self.stuck_gpus {
            self.stuck_gpus = stuck;
            self.report_hardware();
        }
    }

    /// Launches each prepared rank whose GPUs are free. This is the last check that no GPU is used twice: the
    /// processes of an attempt that the region has declared lost may still be running here.
    fn launch_where_free(&mut self, now: Timestamp) {
        let prepared: Vec<_> =
            self.runs.values().filter(|run| run.can_launch(now)).map(|run| run.id().clone()).collect();
        for id in prepared {
            let order = self.runs[&id].order();
            let used = |gpu: &u16| self.runs.values().map(|run| run.share_of(*gpu)).sum::<u64>();
            if order.gpus.iter().all(|gpu| used(gpu) + order.run.shape.gpus.share() <= 1000) {
                let env = self.env(now);
                self.runs.get_mut(&id).expect("the id came from this map").launch(&env, &mut self.out);
            }
        }
    }

    fn env(&self, now: Timestamp) -> Env {
        Env {
            now,
            cluster_unreachable_at: self.last_contact + self.heartbeat * HEARTBEATS_UNTIL_UNREACHABLE,
            checkpoint_every: self.checkpoint_every,
            keep_unstored: self.keep_unstored,
            has_notice: self.hardware.has_notice,
        }
    }

    fn remove_expired_folders(&mut self, now: Timestamp) {
        for (id, _) in self.kept.extract_if(.., |_, until| *until <= now) {
            self.out.records.push(Record::Forget(id.clone()));
            self.out.tasks.push((id, Work::Remove));
        }
        self.out.wake_by(self.kept.values().min().copied());
    }

    /// Advances every run, publishes its status, and forgets the runs that are over.
    fn advance_runs(&mut self, now: Timestamp) {
        let env = self.env(now);
        self.runs.retain(|id, run| {
            let is_active = run.advance(&env, &mut self.out);
            if let Some(until) = run.kept_until() {
                self.kept.insert(id.clone(), until);
            }
            if is_active {
                self.link.set(NodeFact::Rank(run.status().clone().into()));
            } else {
                self.link.remove(NodeKey::Rank(id.clone()));
            }
            // Until the cluster has sent its orders, the node publishes the orders of its started ranks. A
            // region that was restored from a backup needs them to adopt those ranks.
            if is_active && !self.link.is_synced() && run.is_adoptable() {
                self.link.set(NodeFact::Order(run.order().clone().into()));
            } else {
                self.link.remove(NodeKey::Order(id.clone()));
            }
            is_active
        });
    }
}

fn shortened(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_CHARS).collect()
}

impl Machine for Node {
    type Event = Event;
    type Record = Record;
    type Task = (AttemptId, Work);

    fn handle(&mut self, now: Timestamp, input: Input<Self::Event>) -> Effects<Record, Self::Task> {
        match input {
            Input::Message(from, Message::NodeOrders(frame)) if from == self.cluster => {
                self.on_orders(now, frame)
            }
            Input::Event(event) => self.on_event(now, event),
            Input::Policy(policy) => {
                self.heartbeat = policy.timing.heartbeat;
                self.checkpoint_every = policy.jobs.checkpoint_every;
                self.keep_unstored = policy.jobs.keep_unstored;
            }
            Input::Message(..) | Input::Tick => {}
        }
        for run in self.runs.values_mut() {
            run.renew_permit(now, self.session, &mut self.out);
        }
        self.launch_where_free(now);
        self.advance_runs(now);
        self.remove_expired_folders(now);
        self.update_stuck_gpus(now);
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.heartbeat;
            self.link.ping();
        }
        if let Some(frame) = self.link.flush(now) {
            self.out.send(self.cluster.clone(), Message::NodeFacts(frame));
        }
        self.out.wake_by(self.next_heartbeat);
        self.out.wake_by(self.link.wake_at());
        std::mem::take(&mut self.out)
    }
}
