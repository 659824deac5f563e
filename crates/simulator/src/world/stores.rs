//! Each region's store, and copies between stores. A simulated file set has no content, only a size and the
//! amount of work that it holds.

use std::collections::{BTreeSet, HashMap};

use sunward_domain::{Digest, Duration, FileSet, RegionName, TeamName, Topology};
use sunward_scheduler::gc::{Condemned, Marks, Object};
use sunward_scheduler::region::{self, CommitFiles, Committed, CopyFiles, Fetch};

use super::events::{Delivery, Event, EventQueue, round_up_to_second};
use super::network::Network;
use super::observer::TraceEvent;
use super::outputs::Outputs;
use super::transfer::Transfer;

/// The time between attempts to reach a store that is unreachable.
pub(super) const RETRY_INTERVAL: Duration = Duration::seconds(2);

/// The error of a commit whose part was deleted by garbage collection before the region learned of the upload.
pub const PART_COLLECTED: &str = "an uploaded part has been garbage-collected";

#[derive(Default)]
pub(super) struct Stores {
    regions: HashMap<RegionName, Store>,
    checkpoints_made: u64,
}

#[derive(Default)]
struct Store {
    /// The root of each file set, and its team.
    file_sets: BTreeSet<(Digest, TeamName)>,
    /// The file sets that the next sweep may delete. This is in the memory of the region's process.
    condemned: Condemned,
}

impl Stores {
    /// Makes a checkpoint that shares no chunk with any other. Its digest encodes `work`, for [`work_in`].
    pub fn new_checkpoint(&mut self, work: Duration, bytes: u64) -> FileSet {
        self.checkpoints_made += 1;
        let mut root = [0xcc; 32];
        root[..8].copy_from_slice(&work.millis().to_le_bytes());
        root[8..16].copy_from_slice(&self.checkpoints_made.to_le_bytes());
        FileSet { root: Digest(root), bytes }
    }

    /// Looks a file set up, and returns whether the store has it. Like any access, this spares the file set from the
    /// next sweep.
    pub fn access(&mut self, region: &RegionName, team: &TeamName, files: FileSet) -> bool {
        let Some(store) = self.regions.get_mut(region) else { return false };
        let path = (files.root, team.clone());
        store.condemned.spare(&path);
        store.file_sets.contains(&path)
    }

    pub fn put(&mut self, region: &RegionName, team: &TeamName, files: FileSet, out: &mut Outputs) {
        out.trace(TraceEvent::Stored(region, files));
        let store = self.regions.entry(region.clone()).or_default();
        let path = (files.root, team.clone());
        store.condemned.spare(&path);
        store.file_sets.insert(path);
    }

    pub fn sweep(&mut self, region: &RegionName, marks: &Marks, out: &mut Outputs) {
        let Some(Store { file_sets, condemned }) = self.regions.get_mut(region) else { return };
        file_sets.retain(|path @ (root, team)| {
            let object = Object::Chunk { team: team.as_str(), digest: &root.to_string() };
            let is_deleted = condemned.should_delete(path, object, marks);
            if is_deleted {
                out.trace(TraceEvent::Deleted(region, *root));
            }
            !is_deleted
        });
    }

    /// Forgets which file sets were condemned, as a restart of the region's process does.
    pub fn forget_condemned(&mut self, region: &RegionName) {
        if let Some(store) = self.regions.get_mut(region) {
            store.condemned = Condemned::default();
        }
    }

    /// Commits the ranks' parts of a checkpoint. Each part holds the same work, so the first represents them all.
    pub fn commit(&mut self, region: &RegionName, task: CommitFiles, events: &mut EventQueue) {
        let CommitFiles { attempt, kind, team, parts, .. } = task;
        let (_, files) = parts[0];
        assert!(
            parts.iter().all(|(_, part)| work_in(*part) == work_in(files)),
            "{attempt} committed parts that do not match"
        );
        let result = if parts.iter().all(|(_, part)| self.access(region, &team, *part)) {
            Ok(Committed { files, results: None, has_checkpoint: false })
        } else {
            Err(PART_COLLECTED.into())
        };
        events.deliver_now(Delivery::Region(
            region.clone(),
            region::Event::Committed { attempt, kind, result },
        ));
    }

    pub fn start_copy(
        &mut self,
        to: &RegionName,
        task: CopyFiles,
        topology: &Topology,
        network: &Network,
        out: &mut Outputs,
    ) {
        assert!(
            self.access(&task.from, &task.team, task.files),
            "{to} was asked to copy files of {} that {} does not have",
            task.job,
            task.from
        );
        let estimate = topology.transfer(&task.from, to, task.files.bytes);
        out.ledger.egress.0 += estimate.cost.0;
        let transfer = Transfer::new(task, estimate.time * network.copy_slowdown(), out.now());
        schedule_next_step(to.clone(), transfer.into(), &mut out.events);
    }

    /// Completes one step of a copy, and reports the progress or the result to the receiving region.
    pub fn advance_copy(&mut self, to: RegionName, mut transfer: Box<Transfer>, out: &mut Outputs) {
        let CopyFiles { job, team, from, files, .. } = transfer.task().clone();
        transfer.complete_step(out.now());
        let report = if !self.access(&from, &team, files) {
            region::Event::Copied { job, files, result: Err(format!("{from} no longer has them")) }
        } else if transfer.is_complete() {
            self.put(&to, &team, files, out);
            region::Event::Copied { job, files, result: Ok(()) }
        } else {
            let bytes = transfer.bytes_copied();
            schedule_next_step(to.clone(), transfer, &mut out.events);
            region::Event::Copying { job, bytes }
        };
        out.events.deliver_now(Delivery::Region(to, report));
    }
}

fn schedule_next_step(to: RegionName, transfer: Box<Transfer>, events: &mut EventQueue) {
    events.schedule(round_up_to_second(events.now() + transfer.next_step()), Event::Copy(to, transfer));
}

/// Retries a copy whose source is unreachable, or fails it once it has timed out.
pub(super) fn retry_copy(to: RegionName, transfer: Box<Transfer>, events: &mut EventQueue) {
    if transfer.has_timed_out(events.now()) {
        let CopyFiles { job, files, .. } = transfer.task().clone();
        let result = Err("they did not arrive in time".into());
        events.deliver_now(Delivery::Region(to, region::Event::Copied { job, files, result }));
    } else {
        events.schedule_in(RETRY_INTERVAL, Event::Copy(to, transfer));
    }
}

/// Prefetches a dataset into a region. The prefetch fails if the hub is down when it starts.
pub(super) fn fetch_dataset(
    to: &RegionName,
    Fetch { dataset, .. }: Fetch,
    topology: &Topology,
    network: &Network,
    out: &mut Outputs,
) {
    let (_, estimate) = topology.dataset(&dataset).expect("a known dataset").source_for(to, topology);
    out.ledger.egress.0 += estimate.cost.0;
    let result = if network.is_hub_down() { Err("the network is down".into()) } else { Ok(()) };
    let fetched = Delivery::Region(to.clone(), region::Event::Fetched { dataset, result });
    out.events.deliver_at(round_up_to_second(out.now() + estimate.time), fetched);
}

/// The work that a checkpoint from [`Stores::new_checkpoint`] holds.
pub(super) fn work_in(checkpoint: FileSet) -> Duration {
    Duration::from_millis(i64::from_le_bytes(
        *checkpoint.root.0.first_chunk().expect("a digest has 32 bytes"),
    ))
}
