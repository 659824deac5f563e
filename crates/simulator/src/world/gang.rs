//! How a user's program behaves, and the running ranks of one attempt. Only the program knows how much work a
//! job really has.

use std::collections::BTreeMap;

use sunward_domain::{AttemptId, ClusterName, Duration, RegionName, TeamName, Timestamp};
use sunward_protocol::agent::{Address, Exit, RankOrder, Save, Saves, Settled};
use sunward_scheduler::node::AttemptEvent;

use super::events::{Delivery, Event, EventQueue, ProgramStep};
use super::observer::TraceEvent;
use super::outputs::Outputs;
use super::stores::work_in;
use crate::ledger::{AttemptEnd, AttemptRow};

/// The exit code of a process that died of SIGKILL.
const KILLED: i32 = 137;

/// The behaviour of a job's program.
#[derive(Debug, Clone, Copy)]
pub struct Program {
    /// The running time that the program needs in total.
    pub work: Duration,
    pub on_signal: OnSignal,
    /// The time that the program takes to load a checkpoint.
    pub restore: Duration,
    /// The amount of work between periodic saves, which take no time.
    pub saves_every: Option<Duration>,
    /// Whether the node agent has to detect the periodic saves. Otherwise the program requests a commit of each.
    pub saves_unannounced: bool,
    pub checkpoint_bytes: u64,
    /// A rank and an exit code. At the end of the work that rank exits with the code, and the other ranks hang.
    pub failure: Option<(u16, i32)>,
}

/// What a program does when it receives the checkpoint signal.
#[derive(Debug, Clone, Copy)]
pub enum OnSignal {
    /// The program saves for this long, and exits cleanly.
    Saves(Duration),
    /// The program keeps running until the grace period ends.
    Ignores,
    /// The program has no signal handler, and dies immediately.
    Dies,
    /// The program ignores the signal, and cannot be killed either.
    Hangs,
}

/// The ranks of one attempt. The gang makes progress only while all of them are alive.
pub(super) struct Gang {
    attempt: AttemptId,
    team: TeamName,
    program: Program,
    region: RegionName,
    cluster: ClusterName,
    nodes: u16,
    grace: Duration,
    ranks: BTreeMap<u16, Rank>,
    /// The work in the checkpoint that the attempt resumed from.
    resumed_work: Duration,
    /// The time at which the last rank started.
    started_at: Option<Timestamp>,
    /// The work that the attempt's files hold, including `resumed_work`.
    saved_work: Duration,
    /// The saves that a node agent would have detected, if the program does not announce them.
    detected: Settled,
    is_signalled: bool,
    is_in_ledger: bool,
}

struct Rank {
    host: Address,
    gpus: Vec<u16>,
    /// The share of each of `gpus` that the rank uses, in thousandths.
    milli_share: u64,
    exit: Option<Exit>,
    is_signalled: bool,
    /// Whether the node agent watches the rank's files for saves.
    is_watched: bool,
    /// Whether the node agent has finished with the rank.
    is_removed: bool,
    /// The work in each snapshot that is not yet uploaded, by serial.
    snapshots: BTreeMap<u32, Duration>,
}

impl Gang {
    /// A gang with no rank yet, for the attempt that `order` belongs to.
    pub fn new(program: Program, region: RegionName, cluster: ClusterName, order: &RankOrder) -> Self {
        let resumed_work = order.run.resume.map_or(Duration::ZERO, work_in);
        Self {
            attempt: order.run.attempt.clone(),
            team: order.run.owner.team.clone(),
            program,
            region,
            cluster,
            nodes: order.run.shape.nodes,
            grace: order.run.grace,
            ranks: BTreeMap::new(),
            resumed_work,
            started_at: None,
            saved_work: resumed_work,
            detected: Settled::default(),
            is_signalled: false,
            is_in_ledger: false,
        }
    }

    pub fn team(&self) -> &TeamName {
        &self.team
    }

    pub fn saved_work(&self) -> Duration {
        self.saved_work
    }

    pub fn checkpoint_bytes(&self) -> u64 {
        self.program.checkpoint_bytes
    }

    pub fn live_rank_count(&self) -> usize {
        self.live_ranks().count()
    }

    pub fn milli_gpus_in_use(&self) -> u64 {
        self.live_ranks().map(|rank| rank.milli_share * rank.gpus.len() as u64).sum()
    }

    /// The thousandths of one GPU of `host` that this gang's live ranks use.
    pub fn share_of_gpu(&self, host: &Address, gpu: u16) -> u64 {
        let users = self.live_ranks().filter(|rank| rank.host == *host && rank.gpus.contains(&gpu));
        users.map(|rank| rank.milli_share).sum()
    }

    pub fn is_alive_on(&self, host: &Address) -> bool {
        self.exit_on(host).is_none()
    }

    /// How the rank on `host` exited, or `None` while it runs. A rank that was never launched has vanished.
    pub fn exit_on(&self, host: &Address) -> Option<Exit> {
        let rank = self.ranks.values().find(|rank| rank.host == *host);
        rank.map_or(Some(Exit::Vanished), |rank| rank.exit.clone())
    }

    /// Starts one rank. The work begins when the last rank has started.
    pub fn launch(&mut self, host: &Address, order: &RankOrder, events: &mut EventQueue) {
        let rank = Rank {
            host: host.clone(),
            gpus: order.gpus.clone(),
            milli_share: order.run.shape.gpus.share(),
            exit: None,
            is_signalled: false,
            is_watched: false,
            is_removed: false,
            snapshots: BTreeMap::new(),
        };
        let earlier = self.ranks.insert(order.rank, rank);
        assert!(earlier.is_none(), "rank {} of {} started twice", order.rank, self.attempt);
        if self.live_rank_count() != usize::from(self.nodes) || self.is_signalled {
            return;
        }
        self.started_at = Some(events.now());
        self.schedule(self.finish_at().expect("the gang has started"), ProgramStep::Finish, events);
        if let Some(interval) = self.program.saves_every {
            self.schedule(
                self.working_from().expect("the gang has started") + interval,
                ProgramStep::Save,
                events,
            );
        }
    }

    /// Starts to watch a rank's files, and returns the saves so far.
    pub fn watch(&mut self, host: &Address) -> Option<AttemptEvent> {
        self.rank_on(host)?.is_watched = true;
        Some(AttemptEvent::Saves(Saves::Settled(self.detected)))
    }

    /// Sends the checkpoint signal to one rank. The whole gang starts to save at the first signal to any rank.
    pub fn signal(&mut self, host: &Address, events: &mut EventQueue) {
        let now = events.now();
        let Some(rank) = self.rank_on(host) else { return };
        if rank.exit.is_some() || rank.is_signalled {
            return;
        }
        rank.is_signalled = true;
        if let OnSignal::Saves(save_time) = self.program.on_signal
            && !self.is_signalled
        {
            let saved_at = self.finish_at().map_or(now, |finish_at| finish_at.min(now + save_time));
            self.schedule(saved_at.max(now), ProgramStep::ExitSaved, events);
        }
        self.is_signalled = true;
        let killed_at = if matches!(self.program.on_signal, OnSignal::Dies) { now } else { now + self.grace };
        self.schedule(killed_at, ProgramStep::GraceEnds, events);
    }

    /// Takes a snapshot of one rank's files. With a `version`, it fails if the program has saved again since.
    pub fn snapshot(&mut self, host: &Address, serial: u32, version: Option<u64>) -> Option<AttemptEvent> {
        let work = match version {
            Some(version) if version != self.detected.version => {
                return Some(AttemptEvent::Snapshotted { serial, is_whole: false });
            }
            Some(_) => self.saved_work,
            // The program pauses from rank 0's request until every rank has its snapshot, so all hold the same work.
            None => {
                let earlier = self.ranks.values().find_map(|rank| rank.snapshots.get(&serial).copied());
                earlier.unwrap_or(self.saved_work)
            }
        };
        self.rank_on(host)?.snapshots.insert(serial, work);
        Some(AttemptEvent::Snapshotted { serial, is_whole: true })
    }

    /// Removes a rank's snapshot, and returns the work that it holds.
    pub fn take_snapshot(&mut self, host: &Address, serial: u32) -> Option<Duration> {
        self.rank_on(host)?.snapshots.remove(&serial)
    }

    /// Makes a periodic save, and schedules the next one.
    pub fn save(&mut self, events: &mut EventQueue) {
        let now = events.now();
        if !self.is_working() || self.finish_at() <= Some(now) {
            return;
        }
        self.saved_work = self.resumed_work + self.worked(now);
        if self.program.saves_unannounced {
            self.record_detected_save(self.elapsed(now));
            for rank in self.ranks.values() {
                let event = AttemptEvent::Saves(Saves::Settled(self.detected));
                events.deliver_now(Delivery::Node(rank.host.clone(), self.attempt.clone(), event));
            }
        } else {
            let first = self.ranks[&0].host.clone();
            events.deliver_now(Delivery::Node(first, self.attempt.clone(), AttemptEvent::CheckpointAsked));
        }
        self.schedule(now + self.program.saves_every.unwrap_or_default(), ProgramStep::Save, events);
    }

    /// Ends the program at the end of its work. Returns false if it has stopped earlier, or is saving on the signal.
    pub fn finish(&mut self, out: &mut Outputs) -> bool {
        let is_saving = self.is_signalled && matches!(self.program.on_signal, OnSignal::Saves(_));
        if !self.is_working() || is_saving {
            return false;
        }
        let failure = self.program.failure;
        if failure.is_none() || !self.program.saves_unannounced {
            self.saved_work = self.program.work;
        }
        out.trace(TraceEvent::Completed(&self.attempt));
        self.exit_ranks(AttemptEnd::Completed, out, |index, rank| match failure {
            Some((failing, code)) => (index == failing).then_some(Exit::with_code(code)),
            None if rank.is_signalled => {
                Some(Exit::Stopped { code: 0, saved: false, elapsed: Duration::ZERO })
            }
            None => Some(Exit::SUCCESS),
        });
        true
    }

    /// Ends the save that the signal started. Ranks that were not signalled crash, because their peers are gone.
    pub fn exit_saved(&mut self, out: &mut Outputs) {
        let save_time = match self.program.on_signal {
            OnSignal::Saves(save_time) if self.is_working() => save_time,
            _ => return self.end_grace(out),
        };
        let elapsed = self.elapsed(out.now());
        self.saved_work = self.resumed_work + (self.worked(out.now()) - save_time).at_least_zero();
        self.exit_ranks(AttemptEnd::Preempted, out, |_, rank| {
            Some(if rank.is_signalled {
                Exit::Stopped { code: 0, saved: true, elapsed }
            } else {
                Exit::with_code(1)
            })
        });
    }

    /// Kills the ranks that were signalled.
    pub fn end_grace(&mut self, out: &mut Outputs) {
        if self.can_be_killed() {
            let killed = Exit::Stopped { code: KILLED, saved: false, elapsed: self.elapsed(out.now()) };
            self.exit_ranks(AttemptEnd::Preempted, out, |_, rank| rank.is_signalled.then(|| killed.clone()));
        }
    }

    pub fn kill(&mut self, host: &Address, out: &mut Outputs) {
        if self.can_be_killed() {
            let killed = Exit::Stopped { code: KILLED, saved: false, elapsed: Duration::ZERO };
            self.exit_ranks(AttemptEnd::Reclaimed, out, |_, rank| {
                (rank.host == *host).then(|| killed.clone())
            });
        }
    }

    /// Loses the rank on a machine that has failed. The other ranks crash, as real ones do.
    pub fn lose_rank(&mut self, host: &Address, out: &mut Outputs) {
        if self.is_alive_on(host) {
            self.exit_ranks(AttemptEnd::Reclaimed, out, |_, rank| {
                Some(if rank.host == *host { Exit::Vanished } else { Exit::with_code(1) })
            });
        }
    }

    /// Records that the node agent has finished with its rank, which must have exited.
    pub fn remove_rank(&mut self, host: &Address) {
        assert!(!self.is_alive_on(host), "{} was forgotten on {host} while it ran", self.attempt);
        if let Some(rank) = self.rank_on(host) {
            rank.is_removed = true;
        }
    }

    pub fn is_removed_everywhere(&self) -> bool {
        self.ranks.values().all(|rank| rank.is_removed)
    }

    fn live_ranks(&self) -> impl Iterator<Item = &Rank> {
        self.ranks.values().filter(|rank| rank.exit.is_none())
    }

    fn rank_on(&mut self, host: &Address) -> Option<&mut Rank> {
        self.ranks.values_mut().find(|rank| rank.host == *host)
    }

    fn can_be_killed(&self) -> bool {
        !matches!(self.program.on_signal, OnSignal::Hangs)
    }

    fn is_working(&self) -> bool {
        self.started_at.is_some() && !self.is_in_ledger
    }

    /// The time at which the program has loaded its checkpoint and begins to work.
    fn working_from(&self) -> Option<Timestamp> {
        let restore = if self.resumed_work > Duration::ZERO { self.program.restore } else { Duration::ZERO };
        self.started_at.map(|start| start + restore)
    }

    fn finish_at(&self) -> Option<Timestamp> {
        self.working_from().map(|from| from + (self.program.work - self.resumed_work))
    }

    /// The time since the gang started, including the restore.
    fn elapsed(&self, now: Timestamp) -> Duration {
        self.started_at.map_or(Duration::ZERO, |start| now - start)
    }

    /// The work done in this attempt.
    fn worked(&self, now: Timestamp) -> Duration {
        self.working_from().map_or(Duration::ZERO, |from| (now - from).at_least_zero())
    }

    fn schedule(&self, time: Timestamp, step: ProgramStep, events: &mut EventQueue) {
        events.schedule(time, Event::Program(self.attempt.clone(), step));
    }

    fn record_detected_save(&mut self, after: Duration) {
        let version = self.detected.version + 1;
        let period = self.detected.last.map(|last| after - last.after);
        let bytes = self.program.checkpoint_bytes;
        let save = Save { after, bytes, count: version as u32, period, is_recent: true };
        self.detected = Settled { version, last: Some(save) };
    }

    /// Ends the gang's work, and makes each live rank exit as `exit_of` decides. A rank that gets `None` stays alive.
    fn exit_ranks(
        &mut self,
        end: AttemptEnd,
        out: &mut Outputs,
        exit_of: impl Fn(u16, &Rank) -> Option<Exit>,
    ) {
        self.enter_in_ledger(end, out);
        for (index, rank) in self.ranks.iter_mut().filter(|(_, rank)| rank.exit.is_none()) {
            let Some(exit) = exit_of(*index, rank) else { continue };
            rank.exit = Some(exit.clone());
            out.trace(TraceEvent::Exited(&rank.host, &self.attempt));
            let mut report = |event| {
                out.events.deliver_now(Delivery::Node(rank.host.clone(), self.attempt.clone(), event))
            };
            if rank.is_watched {
                let has_saved_on_signal = matches!(exit, Exit::Stopped { saved: true, .. });
                let is_settled = self.program.saves_unannounced && !has_saved_on_signal;
                let saves = if is_settled { Saves::Settled(self.detected) } else { Saves::Changing };
                report(AttemptEvent::LastSaves { saves, has_saved_on_signal });
            }
            report(AttemptEvent::Exited(exit));
        }
    }

    fn enter_in_ledger(&mut self, outcome: AttemptEnd, out: &mut Outputs) {
        if !self.is_working() {
            return;
        }
        self.is_in_ledger = true;
        let node_of =
            |rank: &Rank| if let Address::Node(_, node) = &rank.host { Some(node.clone()) } else { None };
        let row = AttemptRow {
            job: self.attempt.job.clone(),
            region: self.region.clone(),
            cluster: self.cluster.clone(),
            nodes: self.ranks.values().filter_map(node_of).collect(),
            start: self.started_at.expect("the gang has started"),
            end: out.now(),
            outcome,
            working_from: self.working_from().expect("the gang has started"),
            kept: self.saved_work - self.resumed_work,
        };
        out.ledger.attempts.push(row);
    }
}
