//! The users' programs on all nodes. This module carries out the node machine's tasks, in place of the executor.

use std::collections::{BTreeMap, HashMap};

use sunward_domain::{AttemptId, ClusterName, Duration, FileSet, JobId, RegionName, Timestamp};
use sunward_protocol::agent::{Address, Exit, RankOrder};
use sunward_scheduler::node::{self, AttemptEvent, Collected, FinalFiles, Work};

use super::events::{Delivery, Event, EventQueue, ProgramStep};
use super::gang::{Gang, Program};
use super::observer::TraceEvent;
use super::outputs::Outputs;
use super::stores::{STORE_FULL, Stores};

/// The node on which a task runs.
pub(super) struct NodeView<'a> {
    pub address: &'a Address,
    pub region: &'a RegionName,
    pub cluster: &'a ClusterName,
    pub disk: &'a node::Stored,
    /// How far the node's clock is ahead of true time.
    pub clock_skew: Duration,
    /// The time that a process takes to die after it is killed.
    pub kill_lag: Duration,
}

#[derive(Default)]
pub(super) struct Programs {
    /// Each program, by the job that it was submitted with.
    submitted: HashMap<JobId, Program>,
    gangs: BTreeMap<AttemptId, Gang>,
    /// The time at which the permit of each rank of an exclusive job expires, and its supervisor kills it.
    permits: BTreeMap<(AttemptId, Address), Timestamp>,
    completed: usize,
    checkpoints_wanted: usize,
}

pub(super) fn needs_store(work: &Work) -> bool {
    matches!(work, Work::Prepare(_) | Work::Upload { .. } | Work::Collect(_) | Work::Discard)
}

pub(super) fn writes_to_store(work: &Work) -> bool {
    matches!(work, Work::Upload { .. } | Work::Collect(_))
}

/// The job that a rank's program was submitted with: the array for a task, and the original for a resubmitted job.
fn submitted_job(order: &RankOrder) -> JobId {
    order.run.continues.as_ref().unwrap_or(&order.run.attempt.job).with_task(None)
}

impl Programs {
    pub fn register(&mut self, job: JobId, program: Program) {
        self.submitted.insert(job, program);
    }

    pub fn completed(&self) -> usize {
        self.completed
    }

    pub fn checkpoints_wanted(&self) -> usize {
        self.checkpoints_wanted
    }

    pub fn live_ranks(&self) -> usize {
        self.gangs.values().map(Gang::live_rank_count).sum()
    }

    pub fn milli_gpus_in_use(&self) -> u64 {
        self.gangs.values().map(Gang::milli_gpus_in_use).sum()
    }

    /// Carries out one task of a node machine, and reports any immediate result to that machine.
    pub fn do_work(
        &mut self,
        node: &NodeView,
        attempt: AttemptId,
        work: Work,
        stores: &mut Stores,
        out: &mut Outputs,
    ) {
        let host = node.address;
        if matches!(work, Work::Signal | Work::Kill) {
            out.trace(TraceEvent::Stopped(host, &attempt));
        }
        let gang = self.gangs.get_mut(&attempt);
        let event = match work {
            Work::Prepare(order) => Some(prepare(node.region, &order, stores, out)),
            Work::Permit { until } => return self.renew_permit(node, attempt, until, &mut out.events),
            Work::Launch(order) => return self.launch(node, &order, out),
            Work::Adopt(_) => {
                gang.map_or(Some(Exit::Vanished), |gang| gang.exit_on(host)).map(AttemptEvent::Exited)
            }
            Work::Watch { .. } => gang.and_then(|gang| gang.watch(host)),
            Work::Signal => {
                if let Some(gang) = gang {
                    gang.signal(host, &mut out.events);
                }
                None
            }
            Work::Kill => return self.kill(node, attempt, out),
            Work::Snapshot { serial, version } => gang.and_then(|gang| gang.snapshot(host, serial, version)),
            Work::Upload { serial } => {
                let work = gang.and_then(|gang| gang.take_snapshot(host, serial));
                let files = work.and_then(|work| self.upload(node.region, &attempt, work, stores, out));
                Some(AttemptEvent::Uploaded { serial, files })
            }
            Work::Collect(wanted) => {
                let work =
                    if wanted == FinalFiles::Everything { gang.map(|gang| gang.saved_work()) } else { None };
                let final_files = work.and_then(|work| self.upload(node.region, &attempt, work, stores, out));
                Some(AttemptEvent::Collected(Collected {
                    final_files,
                    is_whole: true,
                    ..Collected::default()
                }))
            }
            Work::Discard => Some(AttemptEvent::Collected(Collected::default())),
            Work::AbandonUploads => {
                out.events.cancel_work(host, |waiting| *waiting == attempt);
                Some(AttemptEvent::Collected(Collected {
                    unstored: Some(STORE_FULL.into()),
                    ..Collected::default()
                }))
            }
            Work::Keep | Work::Remove => return self.remove(host, &attempt, &mut out.events),
            Work::WantCheckpoint => {
                self.checkpoints_wanted += 1;
                None
            }
            Work::Release | Work::CheckLog | Work::Unwatch | Work::DropSnapshot { .. } => None,
        };
        if let Some(event) = event {
            out.events.deliver_now(Delivery::Node(host.clone(), attempt, event));
        }
    }

    pub fn step(&mut self, attempt: &AttemptId, step: ProgramStep, out: &mut Outputs) {
        if let ProgramStep::PermitExpires(host) = &step
            && !self.take_expired_permit(attempt, host, out.now())
        {
            return;
        }
        let Some(gang) = self.gangs.get_mut(attempt) else { return };
        match step {
            ProgramStep::Finish => self.completed += usize::from(gang.finish(out)),
            ProgramStep::Save => gang.save(&mut out.events),
            ProgramStep::ExitSaved => gang.exit_saved(out),
            ProgramStep::GraceEnds => gang.end_grace(out),
            ProgramStep::PermitExpires(host) if gang.is_alive_on(&host) => gang.kill(&host, out),
            ProgramStep::PermitExpires(_) => {}
            ProgramStep::Dies(host) => gang.kill(&host, out),
        }
    }

    /// Loses every rank on a machine that has failed.
    pub fn lose_ranks(&mut self, host: &Address, disk: &node::Stored, out: &mut Outputs) {
        for attempt in disk.runs.keys() {
            if let Some(gang) = self.gangs.get_mut(attempt) {
                gang.lose_rank(host, out);
            }
        }
    }

    /// Abandons a node's work on an attempt. The gang is forgotten once every node has done so.
    pub fn remove(&mut self, host: &Address, attempt: &AttemptId, events: &mut EventQueue) {
        events.cancel_work(host, |waiting| waiting == attempt);
        let Some(gang) = self.gangs.get_mut(attempt) else { return };
        gang.remove_rank(host);
        if gang.is_removed_everywhere() {
            self.gangs.remove(attempt);
        }
    }

    fn launch(&mut self, node: &NodeView, order: &RankOrder, out: &mut Outputs) {
        out.trace(TraceEvent::Launched(node.address, order));
        self.assert_gpus_free(node, order);
        let gang = self.gangs.entry(order.run.attempt.clone()).or_insert_with(|| {
            Gang::new(self.submitted[&submitted_job(order)], node.region.clone(), node.cluster.clone(), order)
        });
        gang.launch(node.address, order, &mut out.events);
    }

    fn assert_gpus_free(&self, node: &NodeView, order: &RankOrder) {
        let host = node.address;
        let gangs: Vec<_> = node.disk.runs.keys().filter_map(|attempt| self.gangs.get(attempt)).collect();
        for gpu in &order.gpus {
            let used: u64 = gangs.iter().map(|gang| gang.share_of_gpu(host, *gpu)).sum();
            assert!(used + order.run.shape.gpus.share() <= 1000, "GPU {gpu} of {host} was handed out twice");
        }
    }

    fn kill(&mut self, node: &NodeView, attempt: AttemptId, out: &mut Outputs) {
        let dies = ProgramStep::Dies(node.address.clone());
        if node.kill_lag > Duration::ZERO {
            out.events.schedule_in(node.kill_lag, Event::Program(attempt, dies));
        } else {
            self.step(&attempt, dies, out);
        }
    }

    /// Sets the expiry of a rank's permit. `until` is by the node's clock.
    fn renew_permit(
        &mut self,
        node: &NodeView,
        attempt: AttemptId,
        until: Timestamp,
        events: &mut EventQueue,
    ) {
        let expiry = (until - node.clock_skew).max(events.now());
        self.permits.insert((attempt.clone(), node.address.clone()), expiry);
        events.schedule(expiry, Event::Program(attempt, ProgramStep::PermitExpires(node.address.clone())));
    }

    /// Removes a rank's permit if it has expired, and returns whether it had.
    fn take_expired_permit(&mut self, attempt: &AttemptId, host: &Address, now: Timestamp) -> bool {
        let key = (attempt.clone(), host.clone());
        let has_expired = self.permits.get(&key).is_some_and(|expiry| *expiry <= now);
        if has_expired {
            self.permits.remove(&key);
        }
        has_expired
    }

    /// Uploads a file set that holds `work`. With no work saved, there is nothing to upload.
    fn upload(
        &self,
        region: &RegionName,
        attempt: &AttemptId,
        work: Duration,
        stores: &mut Stores,
        out: &mut Outputs,
    ) -> Option<FileSet> {
        if work <= Duration::ZERO {
            return None;
        }
        let gang = &self.gangs[attempt];
        let files = stores.new_checkpoint(work, gang.checkpoint_bytes());
        out.trace(TraceEvent::Saved(attempt, files));
        stores.put(region, gang.team(), files, out);
        Some(files)
    }
}

/// Reads the checkpoint and the inputs that a rank starts from.
fn prepare(region: &RegionName, order: &RankOrder, stores: &mut Stores, out: &mut Outputs) -> AttemptEvent {
    out.trace(TraceEvent::Restoring(region, order));
    for files in order.run.resume.into_iter().chain(order.run.spec.inputs()) {
        let is_present = stores.access(region, &order.run.owner.team, files);
        assert!(is_present, "{} lacks its files in {region}", order.run.attempt);
    }
    AttemptEvent::Prepared { image: None }
}
