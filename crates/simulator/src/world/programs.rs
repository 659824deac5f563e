//! Users' programs. Only these know how much work a job really has.

use std::collections::BTreeMap;

use sunward_domain::{AttemptId, ClusterName, Duration, FileSet, JobId, RegionName, Timestamp};
use sunward_protocol::agent::{Address, Exit, RankOrder, Save, Saves, Settled};
use sunward_scheduler::node::{Collected, FinalFiles, News, Work};

use super::agenda::Happening;
use super::stores::{RETRY_EVERY, work_in};
use super::{Actor, Delivery, Sighting, World};
use crate::ledger::{AttemptRow, Fate};

const KILLED: i32 = 137;

#[derive(Debug, Clone, Copy)]
pub struct Program {
    pub work: Duration,
    pub on_signal: OnSignal,
    pub restore: Duration,
    /// It asks for a checkpoint, at no cost, after each stretch of this much work.
    pub saves_every: Option<Duration>,
    /// It does not ask, and its node finds that those saves have settled.
    pub saves_unannounced: bool,
    pub checkpoint_bytes: u64,
    /// At the end of the work, this rank exits with this code while the others hang.
    pub failure: Option<(u16, i32)>,
}

#[derive(Debug, Clone, Copy)]
pub enum OnSignal {
    /// It spends this long saving, and exits cleanly.
    Saves(Duration),
    Ignores,
    /// It has no handler, and dies at once.
    Dies,
    /// It cannot be killed either.
    Hangs,
}

pub(super) enum Step {
    Finish,
    Save,
    ExitSaved,
    GraceEnds,
    /// A permit that this node's supervisor was given ends.
    Lapse(Address),
    Dies(Address),
}

/// One attempt's processes. A gang works only while all its ranks are alive.
pub(super) struct Process {
    program: Program,
    region: RegionName,
    cluster: ClusterName,
    nodes: u16,
    grace: Duration,
    ranks: BTreeMap<u16, Rank>,
    /// Work in the checkpoint that it resumed from.
    done_before: Duration,
    /// When the last rank started.
    start: Option<Timestamp>,
    /// All the work that its files hold.
    saved: Duration,
    /// How its ranks' files stand, if it saves unannounced.
    files: Settled,
    is_signalled: bool,
    is_in_ledger: bool,
}

struct Rank {
    host: Address,
    /// Thousandths of each device.
    share: u64,
    gpus: Vec<u16>,
    exit: Option<Exit>,
    is_signalled: bool,
    is_watched: bool,
    is_removed: bool,
    snapshots: BTreeMap<u32, Duration>,
}

impl Process {
    fn working_from(&self) -> Option<Timestamp> {
        let restore = if self.done_before > Duration::ZERO { self.program.restore } else { Duration::ZERO };
        self.start.map(|start| start + restore)
    }

    fn finish_at(&self) -> Option<Timestamp> {
        self.working_from().map(|from| from + (self.program.work - self.done_before))
    }

    fn rank_on(&mut self, host: &Address) -> Option<&mut Rank> {
        self.ranks.values_mut().find(|rank| rank.host == *host)
    }

    fn note_save(&mut self, after: Duration) {
        let (version, bytes) = (self.files.version + 1, self.program.checkpoint_bytes);
        let period = self.files.last.map(|last| after - last.after);
        let save = Save { after, bytes, count: version as u32, period, is_recent: true };
        self.files = Settled { version, last: Some(save) };
    }

    fn is_working(&self) -> bool {
        self.start.is_some() && !self.is_in_ledger
    }
}

/// The job that was submitted with the program: an array for its tasks, and the first for one that was resubmitted.
fn first_job(order: &RankOrder) -> JobId {
    order.run.continues.as_ref().unwrap_or(&order.run.attempt.job).with_task(None)
}

impl World {
    /// How many ranks are alive, anywhere.
    pub fn live_ranks(&self) -> usize {
        self.processes
            .values()
            .flat_map(|process| process.ranks.values())
            .filter(|rank| rank.exit.is_none())
            .count()
    }

    /// Thousandths of a GPU that live ranks hold, anywhere.
    pub fn milli_gpus_in_use(&self) -> u64 {
        let ranks = self.processes.values().flat_map(|process| process.ranks.values());
        ranks.filter(|rank| rank.exit.is_none()).map(|rank| rank.share * rank.gpus.len() as u64).sum()
    }

    pub(super) fn do_work(&mut self, host: &Address, cluster: &ClusterName, attempt: AttemptId, work: Work) {
        let Address::Node(region, _) = host else { return };
        let needs_the_store =
            matches!(work, Work::Prepare(_) | Work::Upload { .. } | Work::Collect(_) | Work::Discard);
        if needs_the_store && (!self.can_call(host, region) || self.mishaps.is_down(host)) {
            self.has_waiting_work = true;
            return self.agenda.add(
                self.now + RETRY_EVERY,
                Happening::Work(host.clone(), cluster.clone(), attempt, work.into()),
            );
        }
        if matches!(work, Work::Signal | Work::Kill) {
            self.onlooker.see(self.now, Sighting::Stopped(host, &attempt));
        }
        let news = match work {
            Work::Prepare(order) => {
                self.onlooker.see(self.now, Sighting::Restoring(region, &order));
                let mut needed = order.run.resume.into_iter().chain(order.run.spec.inputs());
                assert!(
                    needed.all(|files| self.stores.has(region, files)),
                    "{attempt} lacks its files in {region}"
                );
                Some(News::Prepared)
            }
            Work::Permit { until } => {
                let until = (until - self.mishaps.skew(host)).max(self.now);
                self.permits.insert((attempt.clone(), host.clone()), until);
                return self.agenda.add(until, Happening::Program(attempt, Step::Lapse(host.clone())));
            }
            Work::Launch(order) => return self.launch(host, region, cluster, &order),
            Work::Adopt(_) => self
                .rank(&attempt, host)
                .map_or(Some(Exit::Vanished), |rank| rank.exit.clone())
                .map(News::Exited),
            Work::Watch { .. } => self.processes.get_mut(&attempt).and_then(|process| {
                process.rank_on(host)?.is_watched = true;
                Some(News::Saves(Saves::Settled(process.files)))
            }),
            Work::Signal => return self.signal(&attempt, host),
            Work::Kill if self.network.kill_lag() > Duration::ZERO => {
                return self.agenda.add(
                    self.now + self.network.kill_lag(),
                    Happening::Program(attempt, Step::Dies(host.clone())),
                );
            }
            Work::Kill => return self.kill(&attempt, host),
            Work::Snapshot { serial, version } => self.snapshot(&attempt, host, serial, version),
            Work::Upload { serial } => {
                let work = self.rank(&attempt, host).and_then(|rank| rank.snapshots.remove(&serial));
                Some(News::Uploaded {
                    serial,
                    files: work.and_then(|work| self.upload(&attempt, region, work)),
                })
            }
            Work::Collect(final_files) => {
                let process = self.processes.get(&attempt).filter(|_| final_files == FinalFiles::Everything);
                let final_files =
                    process.map(|process| process.saved).and_then(|work| self.upload(&attempt, region, work));
                Some(News::Collected(Collected { final_files, is_whole: true, ..Collected::default() }))
            }
            Work::Discard => Some(News::Collected(Collected::default())),
            Work::Keep | Work::Remove => return self.remove(&attempt, host),
            Work::WantCheckpoint => {
                self.checkpoints_wanted += 1;
                None
            }
            Work::Release | Work::Unwatch | Work::DropSnapshot { .. } => None,
        };
        self.inbox.extend(news.map(|news| Delivery::Node(host.clone(), attempt, news)));
    }

    fn rank(&mut self, attempt: &AttemptId, host: &Address) -> Option<&mut Rank> {
        self.processes.get_mut(attempt)?.rank_on(host)
    }

    fn launch(&mut self, host: &Address, region: &RegionName, cluster: &ClusterName, order: &RankOrder) {
        let (attempt, share) = (&order.run.attempt, order.run.shape.gpus.share());
        self.onlooker.see(self.now, Sighting::Launched(host, order));
        self.assert_gpus_free(host, order);
        let done_before = order.run.resume.map_or(Duration::ZERO, work_in);
        let process = self.processes.entry(attempt.clone()).or_insert_with(|| Process {
            program: self.programs[&first_job(order)],
            region: region.clone(),
            cluster: cluster.clone(),
            nodes: order.run.shape.nodes,
            grace: order.run.grace,
            ranks: BTreeMap::new(),
            done_before,
            start: None,
            saved: done_before,
            files: Settled::default(),
            is_signalled: false,
            is_in_ledger: false,
        });
        let (host, gpus, snapshots) = (host.clone(), order.gpus.clone(), BTreeMap::new());
        let rank = Rank {
            host,
            share,
            gpus,
            exit: None,
            is_signalled: false,
            is_watched: false,
            is_removed: false,
            snapshots,
        };
        assert!(
            process.ranks.insert(order.rank, rank).is_none(),
            "rank {} of {attempt} started twice",
            order.rank
        );
        let is_whole =
            process.ranks.values().filter(|rank| rank.exit.is_none()).count() == usize::from(process.nodes);
        if is_whole && !process.is_signalled {
            process.start = Some(self.now);
            let (finish_at, working_from) =
                process.finish_at().zip(process.working_from()).expect("it has started");
            let first_save = process.program.saves_every.map(|every| working_from + every);
            self.agenda.add(finish_at, Happening::Program(attempt.clone(), Step::Finish));
            first_save
                .into_iter()
                .for_each(|time| self.agenda.add(time, Happening::Program(attempt.clone(), Step::Save)));
        }
    }

    fn assert_gpus_free(&self, host: &Address, order: &RankOrder) {
        let Actor::Node(_, stored, _) = &self.hosts[host].actor else { return };
        let neighbours = stored.runs.keys().filter_map(|attempt| self.processes.get(attempt));
        let alive: Vec<_> = neighbours
            .flat_map(|process| process.ranks.values())
            .filter(|rank| rank.host == *host && rank.exit.is_none())
            .collect();
        for gpu in &order.gpus {
            let used: u64 = alive.iter().filter(|rank| rank.gpus.contains(gpu)).map(|rank| rank.share).sum();
            assert!(used + order.run.shape.gpus.share() <= 1000, "GPU {gpu} of {host} was handed out twice");
        }
    }

    fn signal(&mut self, attempt: &AttemptId, host: &Address) {
        let Some(process) = self.processes.get_mut(attempt) else { return };
        let Some(rank) = process.rank_on(host).filter(|rank| rank.exit.is_none() && !rank.is_signalled)
        else {
            return;
        };
        rank.is_signalled = true;
        let dies = matches!(process.program.on_signal, OnSignal::Dies);
        let grace_ends = if dies { self.now } else { self.now + process.grace };
        if let (false, OnSignal::Saves(save)) =
            (std::mem::replace(&mut process.is_signalled, true), process.program.on_signal)
        {
            let saved_at = process.finish_at().map_or(self.now, |finish_at| finish_at.min(self.now + save));
            self.agenda.add(saved_at.max(self.now), Happening::Program(attempt.clone(), Step::ExitSaved));
        }
        self.agenda.add(grace_ends, Happening::Program(attempt.clone(), Step::GraceEnds));
    }

    fn snapshot(
        &mut self,
        attempt: &AttemptId,
        host: &Address,
        serial: u32,
        version: Option<u64>,
    ) -> Option<News> {
        let process = self.processes.get_mut(attempt)?;
        if version.is_some_and(|version| version != process.files.version) {
            return Some(News::Snapshotted { serial, is_whole: false });
        }
        // The job stands still from rank 0's request until every rank has its part.
        let work = process
            .ranks
            .values()
            .find_map(|rank| rank.snapshots.get(&serial).copied().filter(|_| version.is_none()))
            .unwrap_or(process.saved);
        process.rank_on(host)?.snapshots.insert(serial, work);
        Some(News::Snapshotted { serial, is_whole: true })
    }

    /// An attempt that kept nothing leaves nothing to restore.
    fn upload(&mut self, attempt: &AttemptId, region: &RegionName, work: Duration) -> Option<FileSet> {
        let files = (work > Duration::ZERO)
            .then(|| self.stores.checkpoint(work, self.processes[attempt].program.checkpoint_bytes))?;
        self.onlooker.see(self.now, Sighting::Saved(attempt, files));
        self.put(region, files);
        Some(files)
    }

    pub(super) fn step_program(&mut self, attempt: &AttemptId, step: Step) {
        if let Step::Lapse(host) = &step {
            let key = (attempt.clone(), host.clone());
            let has_lapsed = self.permits.get(&key).is_some_and(|until| *until <= self.now);
            if has_lapsed
                && self.permits.remove(&key).is_some()
                && self.rank(attempt, host).is_some_and(|rank| rank.exit.is_none())
            {
                self.kill(attempt, host);
            }
        }
        if let Step::Dies(host) = &step {
            self.kill(attempt, host);
        }
        let Some(process) = self.processes.get_mut(attempt) else { return };
        let (program, now) = (process.program, self.now);
        let worked = process.working_from().map_or(Duration::ZERO, |from| (now - from).at_least_zero());
        let elapsed = process.start.map_or(Duration::ZERO, |start| now - start);
        let is_saving = process.is_signalled && matches!(program.on_signal, OnSignal::Saves(_));
        match (step, program.on_signal) {
            (Step::GraceEnds, OnSignal::Hangs) => {}
            (Step::Finish, _) if process.is_working() && !is_saving => self.finish(attempt),
            (Step::Save, _) if process.is_working() && process.finish_at() > Some(now) => {
                process.saved = process.done_before + worked;
                let tell = |rank: &Rank, news| Delivery::Node(rank.host.clone(), attempt.clone(), news);
                if program.saves_unannounced {
                    process.note_save(elapsed);
                    let news = || News::Saves(Saves::Settled(process.files));
                    self.inbox.extend(process.ranks.values().map(|rank| tell(rank, news())));
                } else {
                    self.inbox.push_back(tell(&process.ranks[&0], News::CheckpointAsked));
                }
                self.agenda.add(
                    now + program.saves_every.unwrap_or_default(),
                    Happening::Program(attempt.clone(), Step::Save),
                );
            }
            (Step::ExitSaved, OnSignal::Saves(save)) if process.is_working() => {
                process.saved = process.done_before + (worked - save).at_least_zero();
                self.enter_in_ledger(attempt, Fate::Preempted);
                self.exit_ranks(attempt, |_, rank| match rank.is_signalled {
                    true => Some(Exit::Stopped { code: 0, saved: true, elapsed }),
                    false => Some(Exit::with_code(1)),
                });
            }
            (Step::ExitSaved | Step::GraceEnds, _) => {
                self.enter_in_ledger(attempt, Fate::Preempted);
                self.exit_ranks(attempt, |_, rank| {
                    rank.is_signalled.then_some(Exit::Stopped { code: KILLED, saved: false, elapsed })
                });
            }
            (Step::Finish | Step::Save | Step::Lapse(_) | Step::Dies(_), _) => {}
        }
    }

    fn finish(&mut self, attempt: &AttemptId) {
        let process = self.processes.get_mut(attempt).expect("it is working");
        let failure = process.program.failure;
        if failure.is_none() || !process.program.saves_unannounced {
            process.saved = process.program.work;
        }
        self.completed += 1;
        self.onlooker.see(self.now, Sighting::Completed(attempt));
        self.enter_in_ledger(attempt, Fate::Completed);
        self.exit_ranks(attempt, |index, rank| match failure {
            Some((failing, code)) => (index == failing).then_some(Exit::with_code(code)),
            None if rank.is_signalled => {
                Some(Exit::Stopped { code: 0, saved: false, elapsed: Duration::ZERO })
            }
            None => Some(Exit::SUCCESS),
        });
    }

    fn kill(&mut self, attempt: &AttemptId, host: &Address) {
        if self
            .processes
            .get(attempt)
            .is_some_and(|process| matches!(process.program.on_signal, OnSignal::Hangs))
        {
            return;
        }
        self.enter_in_ledger(attempt, Fate::Reclaimed);
        let killed = Exit::Stopped { code: KILLED, saved: false, elapsed: Duration::ZERO };
        self.exit_ranks(attempt, |_, rank| (rank.host == *host).then(|| killed.clone()));
    }

    /// The machine is gone with all on it.
    pub fn destroy_node(&mut self, host: &Address) {
        self.lose_ranks(host);
        if self.has_waiting_work {
            self.agenda.retain(|happening| !matches!(happening, Happening::Work(node, ..) if node == host));
        }
        if let Some(Actor::Node(_, stored, _)) = self.hosts.remove(host).map(|host| host.actor) {
            stored.runs.keys().for_each(|attempt| self.remove(attempt, host));
        }
    }

    /// The other ranks of its gangs crash, as real ones do.
    pub(super) fn lose_ranks(&mut self, host: &Address) {
        let Some(Actor::Node(_, stored, _)) = self.hosts.get(host).map(|host| &host.actor) else { return };
        for attempt in stored.runs.keys().cloned().collect::<Vec<_>>() {
            if self.rank(&attempt, host).is_some_and(|rank| rank.exit.is_none()) {
                self.enter_in_ledger(&attempt, Fate::Reclaimed);
                self.exit_ranks(&attempt, |_, rank| {
                    Some(if rank.host == *host { Exit::Vanished } else { Exit::with_code(1) })
                });
            }
        }
    }

    fn exit_ranks(&mut self, attempt: &AttemptId, exit: impl Fn(u16, &Rank) -> Option<Exit>) {
        let Some(process) = self.processes.get_mut(attempt) else { return };
        for (index, rank) in process.ranks.iter_mut().filter(|(_, rank)| rank.exit.is_none()) {
            rank.exit = exit(*index, rank);
            let Some(exit) = rank.exit.clone() else { continue };
            self.onlooker.see(self.now, Sighting::Exited(&rank.host, attempt));
            let has_saved_on_signal = matches!(exit, Exit::Stopped { saved: true, .. });
            let is_settled = process.program.saves_unannounced && !has_saved_on_signal;
            let saves = if is_settled { Saves::Settled(process.files) } else { Saves::Changing };
            let last_look = rank.is_watched.then_some(News::LastSaves { saves, has_saved_on_signal });
            let news = last_look.into_iter().chain([News::Exited(exit)]);
            self.inbox.extend(news.map(|news| Delivery::Node(rank.host.clone(), attempt.clone(), news)));
        }
    }

    fn remove(&mut self, attempt: &AttemptId, host: &Address) {
        if self.has_waiting_work {
            self.agenda.retain(|happening| !matches!(happening, Happening::Work(node, _, own, _) if (node, own) == (host, attempt)));
        }
        let Some(process) = self.processes.get_mut(attempt) else { return };
        if let Some(rank) = process.rank_on(host) {
            assert!(rank.exit.is_some(), "{attempt} was forgotten on {host} while it ran");
            rank.is_removed = true;
        }
        if process.ranks.values().all(|rank| rank.is_removed) {
            self.processes.remove(attempt);
        }
    }

    fn enter_in_ledger(&mut self, attempt: &AttemptId, fate: Fate) {
        let Some(process) = self.processes.get_mut(attempt).filter(|process| process.is_working()) else {
            return;
        };
        process.is_in_ledger = true;
        let node =
            |rank: &Rank| if let Address::Node(_, node) = &rank.host { Some(node.clone()) } else { None };
        self.ledger.attempts.push(AttemptRow {
            job: attempt.job.clone(),
            region: process.region.clone(),
            cluster: process.cluster.clone(),
            nodes: process.ranks.values().filter_map(node).collect(),
            start: process.start.expect("it is working"),
            end: self.now,
            fate,
            working_from: process.working_from().expect("it is working"),
            kept: process.saved - process.done_before,
        });
    }
}
