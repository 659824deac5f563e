//! Each region's store, and copies between stores. A simulated file set has no content, only a size and the
//! amount of work that it holds.

use std::collections::{BTreeSet, HashMap};

use sunward_domain::{Digest, Duration, FileSet, RegionName, TeamName, Timestamp, Topology};
use sunward_scheduler::gc::{Condemned, Marks, Object, Released};
use sunward_scheduler::region::{
    self, CommitFiles, Committed, Copied, CopyFiles, CopyPart, Fetch, OffSiteCopy,
};

use super::events::{Delivery, Event, EventQueue, round_up_to_second};
use super::network::Network;
use super::observer::TraceEvent;
use super::outputs::Outputs;
use super::transfer::Transfer;

/// The time between attempts to reach a store that is unreachable.
pub(super) const RETRY_INTERVAL: Duration = Duration::seconds(2);

/// The error of a commit whose part was deleted by garbage collection before the region learned of the upload.
pub const PART_COLLECTED: &str = "an uploaded part has been garbage-collected";

pub const STORE_FULL: &str = "the store is full";

#[derive(Default)]
pub(super) struct Stores {
    regions: HashMap<RegionName, Store>,
    checkpoints_made: u64,
    /// The size of the outputs that each job leaves. With 0 it leaves none.
    pub output_bytes: u64,
}

#[derive(Default)]
struct Store {
    /// The root of each file set, and its team.
    file_sets: BTreeSet<(Digest, TeamName)>,
    /// The file sets that the next sweep may delete. This is in the memory of the region's process.
    condemned: Condemned,
    /// The time until which the store refuses every upload.
    full_until: Timestamp,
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

    pub fn fill(&mut self, region: &RegionName, until: Timestamp) {
        self.regions.entry(region.clone()).or_default().full_until = until;
    }

    pub fn make_room_in_all(&mut self) {
        self.regions.values_mut().for_each(|store| store.full_until = Timestamp::default());
    }

    pub fn is_full(&self, region: &RegionName, now: Timestamp) -> bool {
        self.regions.get(region).is_some_and(|store| now < store.full_until)
    }

    pub fn sweep(&mut self, region: &RegionName, marks: &Marks, out: &mut Outputs) {
        self.delete_where(region, out, |condemned, path, object| {
            condemned.should_delete(path, object, marks)
        });
    }

    pub fn condemn(&mut self, region: &RegionName, released: &[Released]) {
        let condemned = &mut self.regions.entry(region.clone()).or_default().condemned;
        for Released { team, chunks, .. } in released {
            chunks.iter().for_each(|root| condemned.release((*root, team.clone())));
        }
    }

    pub fn delete_released(
        &mut self,
        region: &RegionName,
        released: &[Released],
        marks: &Marks,
        out: &mut Outputs,
    ) {
        self.delete_where(region, out, |condemned, path @ (root, team), object| {
            released.iter().any(|released| released.team == *team && released.chunks.contains(root))
                && condemned.should_delete_released(path, object, marks)
        });
    }

    fn delete_where(
        &mut self,
        region: &RegionName,
        out: &mut Outputs,
        should_delete: impl Fn(&mut Condemned, &(Digest, TeamName), Object) -> bool,
    ) {
        let Some(Store { file_sets, condemned, .. }) = self.regions.get_mut(region) else { return };
        file_sets.retain(|path @ (root, team)| {
            let is_deleted = should_delete(
                condemned,
                path,
                Object::Chunk { team: team.as_str(), digest: &root.to_string() },
            );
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
    pub fn commit(&mut self, region: &RegionName, task: CommitFiles, out: &mut Outputs) {
        let CommitFiles { attempt, kind, team, parts, .. } = task;
        let (_, files) = parts[0];
        assert!(
            parts.iter().all(|(_, part)| work_in(*part) == work_in(files)),
            "{attempt} committed parts that do not match"
        );
        let result = if parts.iter().all(|(_, part)| self.access(region, &team, *part)) {
            let results = (kind.is_last && self.output_bytes > 0).then(|| {
                let results = self.new_checkpoint(Duration::ZERO, self.output_bytes);
                out.trace(TraceEvent::Saved(&attempt, results));
                self.put(region, &team, results, out);
                results
            });
            Ok(Committed { files, results, has_checkpoint: false })
        } else {
            Err(PART_COLLECTED.into())
        };
        out.events.deliver_now(Delivery::Region(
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

    /// Completes a copy to a second place, as far as its parts' regions are `reachable`. Logs have no size here.
    pub fn finish_off_site_copy(
        &mut self,
        copy: OffSiteCopy,
        reachable: Vec<bool>,
        topology: &Topology,
        out: &mut Outputs,
    ) -> region::Event {
        let (mut bytes, mut is_complete) = (Vec::new(), true);
        for (CopyPart { from, to, what }, is_reachable) in copy.parts.iter().zip(reachable) {
            let mut sent = 0;
            match what {
                _ if !is_reachable || self.is_full(to, out.now()) => is_complete = false,
                Copied::Files(files) if !self.access(from, &copy.team, *files) => is_complete = false,
                Copied::Files(files) if !self.access(to, &copy.team, *files) => {
                    self.put(to, &copy.team, *files, out);
                    sent = files.bytes;
                }
                Copied::Files(_) | Copied::Logs(..) => {}
            }
            out.ledger.egress.0 += topology.transfer(from, to, sent).cost.0;
            bytes.push(sent);
        }
        region::Event::CopiedOffSite { job: copy.job, bytes, is_complete }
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

pub(super) fn start_off_site_copy(
    region: &RegionName,
    copy: OffSiteCopy,
    topology: &Topology,
    events: &mut EventQueue,
) {
    let time = |CopyPart { from, to, what }: &CopyPart| match what {
        Copied::Files(files) => topology.transfer(from, to, files.bytes).time,
        Copied::Logs(..) => Duration::ZERO,
    };
    let ends_at = copy.parts.iter().map(time).fold(events.now(), |end, time| end + time);
    events.schedule(round_up_to_second(ends_at), Event::OffSiteCopy(region.clone(), copy.into()));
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
