//! The node: runs the ranks that it is ordered to, and says how they stand.

mod autosave;
mod checkpoints;
mod permit;
mod run;

use std::collections::BTreeMap;

use sunward_domain::{AttemptId, Bytes, Duration, FileSet, Gpus, Policy, Timestamp};
use sunward_protocol::agent::{
    Address, Exit, Frame, GpuFault, Hardware, Message, NodeFact, NodeKey, RankOrder, Saves,
};

use self::run::Run;
use crate::link::Link;
use crate::machine::next_session;
use crate::{Effects, Input, Machine};

pub use self::run::StoredRun;

/// A cluster unheard for this many heartbeats counts as away.
const HEARTBEATS_UNTIL_AWAY: f64 = 3.0;

type Out = Effects<Record, (AttemptId, Work)>;

/// The time, and the settings that every run goes by.
struct Context {
    now: Timestamp,
    cluster_away_at: Timestamp,
    checkpoint_every: Duration,
    keep_unstored: Duration,
}

#[derive(Debug)]
pub enum Record {
    Session(u64),
    Run(Box<StoredRun>),
    Forget(AttemptId),
}

/// What a node finds on its disk when it starts.
#[derive(Debug, Default, Clone)]
pub struct Stored {
    pub session: u64,
    pub runs: BTreeMap<AttemptId, StoredRun>,
}

impl Stored {
    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Session(session) => self.session = session,
            Record::Run(run) => drop(self.runs.insert(run.order.run.attempt.clone(), *run)),
            Record::Forget(attempt) => drop(self.runs.remove(&attempt)),
        }
    }
}

/// Work on one attempt.
#[derive(Debug)]
pub enum Work {
    /// Make its folders and fetch its inputs and checkpoint.
    Prepare(Box<RankOrder>),
    /// Unless it is told a later time, its supervisor kills it then. It comes before the launch.
    Permit {
        until: Timestamp,
    },
    Launch(Box<RankOrder>),
    /// Find the processes that an earlier agent launched.
    Adopt(Box<RankOrder>),
    /// Report from now on how its files stand. It has run for `elapsed`.
    Watch {
        elapsed: Duration,
        settle: Duration,
        is_gang: bool,
    },
    Unwatch,
    /// Send the checkpoint signal, and kill what is left after the grace period.
    Signal,
    Kill,
    WantCheckpoint,
    /// With a `version`, it is whole only if the files are still at that version afterwards.
    Snapshot {
        serial: u32,
        version: Option<u64>,
    },
    /// Let the job go on after asking for a checkpoint.
    Release,
    Upload {
        serial: u32,
    },
    DropSnapshot {
        serial: u32,
    },
    /// Upload the rest of the log, and these of its files.
    Collect(FinalFiles),
    /// Delete its files, and upload the rest of the log.
    Discard,
    /// Abandon all work on it, and leave its folders until it is removed.
    Keep,
    /// Abandon all work on it, and delete its folders.
    Remove,
}

/// Which files of an attempt that has ended are worth storing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FinalFiles {
    /// It runs again, and has made no save.
    Nothing,
    /// The output folder and the working directory.
    Results,
    /// The checkpoint folder as well.
    Everything,
}

#[derive(Debug)]
pub enum Event {
    Attempt(AttemptId, News),
    Devices {
        gpus: u16,
        faults: Vec<GpuFault>,
    },
    Busy(Gpus),
    /// The machine is about to be taken back.
    Notice,
    /// Less than `reserve` is left, and each attempt has this much.
    DiskLow {
        reserve: Bytes,
        taken: Vec<(AttemptId, Bytes)>,
    },
}

/// News of one attempt.
#[derive(Debug)]
pub enum News {
    Prepared,
    CheckpointAsked,
    /// How its files stand has changed.
    Saves(Saves),
    /// How it has left its files. It comes before [`News::Exited`], if they are watched.
    LastSaves {
        saves: Saves,
        has_saved_on_signal: bool,
    },
    Snapshotted {
        serial: u32,
        is_whole: bool,
    },
    /// `None` if the snapshot could not be read back.
    Uploaded {
        serial: u32,
        files: Option<FileSet>,
    },
    Exited(Exit),
    Collected(Collected),
}

#[derive(Debug, Default)]
pub struct Collected {
    pub final_files: Option<FileSet>,
    /// Nothing is missing from its checkpoint folder.
    pub is_whole: bool,
    /// What could not be stored, and why.
    pub unstored: Option<String>,
    /// Where its files are on this node.
    pub folder: String,
}

pub struct Node {
    cluster: Address,
    session: u64,
    link: Link<NodeFact, RankOrder>,
    runs: BTreeMap<AttemptId, Run>,
    /// Attempts that are over and whose folders stay, each until that time.
    kept: BTreeMap<AttemptId, Timestamp>,
    /// As the driver says it is, without the GPUs of stuck processes.
    hardware: Hardware,
    stuck_gpus: Vec<u16>,
    heartbeat: Duration,
    checkpoint_every: Duration,
    keep_unstored: Duration,
    next_heartbeat: Timestamp,
    heard_at: Timestamp,
    out: Out,
}

impl Node {
    pub fn new(
        cluster: Address,
        hardware: Hardware,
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
            hardware: hardware.clone(),
            stuck_gpus: Vec::new(),
            heartbeat: policy.timing.heartbeat,
            checkpoint_every: policy.jobs.checkpoint_every,
            keep_unstored: policy.jobs.keep_unstored,
            next_heartbeat: now,
            heard_at: now,
            out: Effects::default(),
        };
        node.out.records.push(Record::Session(session));
        node.link.set(NodeFact::Hardware(hardware));
        for (id, stored) in stored.runs {
            match stored.kept_until {
                Some(until) => _ = node.kept.insert(id, until),
                None => _ = node.runs.insert(id, Run::adopt(stored, now, &mut node.out)),
            }
        }
        node
    }

    fn follow_orders(&mut self, now: Timestamp, frame: Frame<RankOrder>) {
        self.heard_at = now;
        for order in self.link.receive(now, frame).into_iter().filter_map(|change| change.new) {
            match self.runs.get_mut(&order.run.attempt) {
                Some(run) => run.follow(order),
                None => {
                    let run = Run::begin(order, self.hardware.gpus, now, &mut self.out);
                    self.runs.insert(run.id().clone(), run);
                }
            }
        }
        if self.link.is_synced() {
            let unordered = self.runs.iter_mut().filter(|(id, _)| self.link.mirrored(id).is_none());
            unordered.for_each(|(_, run)| run.withdraw(&mut self.out));
        }
    }

    fn hear(&mut self, now: Timestamp, event: Event) {
        match event {
            Event::Attempt(id, news) => {
                let context = self.context(now);
                if let Some(run) = self.runs.get_mut(&id) {
                    run.hear(&context, news, &mut self.out);
                }
            }
            Event::Devices { gpus, faults } => {
                (self.hardware.gpus, self.hardware.faults) = (gpus, faults);
                self.report_hardware();
            }
            Event::Notice => {
                self.hardware.has_notice = true;
                self.report_hardware();
            }
            Event::Busy(gpus) => self.link.set(NodeFact::Busy(gpus)),
            Event::DiskLow { reserve, taken } => self.make_room(reserve, taken),
        }
    }

    fn report_hardware(&mut self) {
        let mut hardware = self.hardware.clone();
        let stuck =
            self.stuck_gpus.iter().filter(|gpu| self.hardware.faults.iter().all(|fault| fault.gpu != **gpu));
        let why = "a process that cannot be killed has it";
        hardware.faults.extend(stuck.map(|gpu| GpuFault { gpu: *gpu, why: why.into(), is_fatal: true }));
        self.link.set(NodeFact::Hardware(hardware));
    }

    fn watch_for_stuck_runs(&mut self, now: Timestamp) {
        let stuck = self.runs.values().filter(|run| run.is_stuck(now)).flat_map(|run| &run.order().gpus);
        let stuck: Vec<_> = stuck.copied().collect();
        if stuck != self.stuck_gpus {
            self.stuck_gpus = stuck;
            self.report_hardware();
        }
    }

    /// Only the largest goes, and only if that frees the reserve: the disk may be full for other reasons.
    fn make_room(&mut self, reserve: Bytes, taken: Vec<(AttemptId, Bytes)>) {
        let largest =
            taken.into_iter().max_by_key(|(_, bytes)| *bytes).filter(|(_, bytes)| *bytes >= reserve);
        if let Some((run, bytes)) = largest.and_then(|(id, bytes)| Some((self.runs.get_mut(&id)?, bytes))) {
            run.evict(bytes, &mut self.out);
        }
    }

    /// The last check that no GPU is handed out twice: an attempt that the region has written off
    /// may still be dying here.
    fn launch_where_free(&mut self, now: Timestamp) {
        let prepared: Vec<_> =
            self.runs.values().filter(|run| run.can_launch(now)).map(|run| run.id().clone()).collect();
        for id in prepared {
            let order = self.runs[&id].order();
            let used = |gpu: &u16| self.runs.values().map(|run| run.share_of(*gpu)).sum::<u64>();
            if order.gpus.iter().all(|gpu| used(gpu) + order.run.shape.gpus.share() <= 1000) {
                let context = self.context(now);
                self.runs.get_mut(&id).expect("just listed").launch(&context, &mut self.out);
            }
        }
    }

    fn context(&self, now: Timestamp) -> Context {
        Context {
            now,
            cluster_away_at: self.heard_at + self.heartbeat * HEARTBEATS_UNTIL_AWAY,
            checkpoint_every: self.checkpoint_every,
            keep_unstored: self.keep_unstored,
        }
    }

    fn remove_expired_folders(&mut self, now: Timestamp) {
        for (id, _) in self.kept.extract_if(.., |_, until| *until <= now) {
            self.out.records.push(Record::Forget(id.clone()));
            self.out.tasks.push((id, Work::Remove));
        }
        self.out.wake_by(self.kept.values().min().copied());
    }

    fn advance_runs(&mut self, now: Timestamp) {
        let context = self.context(now);
        self.runs.retain(|id, run| {
            let stays = run.advance(&context, &mut self.out);
            self.kept.extend(run.kept_until().map(|until| (id.clone(), until)));
            match stays {
                true => self.link.set(NodeFact::Rank(run.status().clone().into())),
                false => self.link.remove(NodeKey::Rank(id.clone())),
            }
            match stays && !self.link.is_synced() && run.is_adoptable() {
                true => self.link.set(NodeFact::Order(run.order().clone().into())),
                false => self.link.remove(NodeKey::Order(id.clone())),
            }
            stays
        });
    }
}

impl Machine for Node {
    type Event = Event;
    type Record = Record;
    type Task = (AttemptId, Work);

    fn handle(&mut self, now: Timestamp, input: Input<Self::Event>) -> Effects<Record, Self::Task> {
        match input {
            Input::Message(from, Message::NodeOrders(frame)) if from == self.cluster => {
                self.follow_orders(now, frame)
            }
            Input::Event(event) => self.hear(now, event),
            Input::Policy(policy) => {
                self.heartbeat = policy.timing.heartbeat;
                self.checkpoint_every = policy.jobs.checkpoint_every;
                self.keep_unstored = policy.jobs.keep_unstored;
            }
            Input::Message(..) | Input::Tick => {}
        }
        self.runs.values_mut().for_each(|run| run.renew_permit(now, self.session, &mut self.out));
        self.launch_where_free(now);
        self.advance_runs(now);
        self.remove_expired_folders(now);
        self.watch_for_stuck_runs(now);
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
