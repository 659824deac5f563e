//! Each region's store, and copies between them. A file set here is only its size and the work it holds.

use std::collections::HashSet;

use sunward_domain::{Digest, Duration, FileSet, JobId, RegionName, Timestamp};
use sunward_protocol::agent::Address;
use sunward_scheduler::region::{CommitFiles, Committed, CopyFiles, Event, Fetch};

use super::agenda::{Happening, on_the_second};
use super::{Delivery, Sighting, World};

/// For a transfer that cannot get through.
pub(super) const RETRY_EVERY: Duration = Duration::seconds(2);

pub(super) struct Transfer {
    copy: CopyFiles,
    time: Duration,
    done: Duration,
    moved_at: Timestamp,
}

impl Transfer {
    /// Until it ends, or says how far it has come.
    fn step(&self) -> Duration {
        (self.time - self.done).min(Duration::minutes(1))
    }
}

#[derive(Default)]
pub(super) struct Stores {
    present: HashSet<(RegionName, Digest)>,
    made: u64,
}

impl Stores {
    /// A new checkpoint. It shares no chunk with any other.
    pub fn checkpoint(&mut self, work: Duration, bytes: u64) -> FileSet {
        self.made += 1;
        let mut root = [0xcc; 32];
        root[..8].copy_from_slice(&work.millis().to_le_bytes());
        root[8..16].copy_from_slice(&self.made.to_le_bytes());
        FileSet { root: Digest(root), bytes }
    }

    pub fn has(&self, region: &RegionName, files: FileSet) -> bool {
        self.present.contains(&(region.clone(), files.root))
    }
}

pub(super) fn work_in(checkpoint: FileSet) -> Duration {
    Duration::from_millis(i64::from_le_bytes(
        *checkpoint.root.0.first_chunk().expect("a digest has 32 bytes"),
    ))
}

impl World {
    pub(super) fn seal(
        &mut self,
        region: &RegionName,
        CommitFiles { attempt, kind, parts, .. }: CommitFiles,
    ) {
        let (_, files) = parts[0];
        assert!(
            parts.iter().all(|(_, part)| work_in(*part) == work_in(files)),
            "{attempt} committed parts that do not match"
        );
        let result = Ok(Committed { files, results: None, has_checkpoint: false });
        self.inbox.push_back(Delivery::Region(region.clone(), Event::Committed { attempt, kind, result }));
    }

    pub(super) fn fetch(&mut self, region: &RegionName, Fetch { dataset, .. }: Fetch) {
        let (_, transfer) =
            self.topology.dataset(&dataset).expect("a known dataset").source_for(region, &self.topology);
        self.ledger.egress.0 += transfer.cost.0;
        let result = if self.network.is_hub_down() { Err("the network is down".into()) } else { Ok(()) };
        let fetched = Delivery::Region(region.clone(), Event::Fetched { dataset, result });
        self.agenda.add(on_the_second(self.now + transfer.time), Happening::Arrival(fetched.into()));
    }

    pub(super) fn put(&mut self, region: &RegionName, files: FileSet) {
        self.onlooker.see(self.now, Sighting::Stored(region, files));
        self.stores.present.insert((region.clone(), files.root));
    }

    pub(super) fn copy(&mut self, region: &RegionName, copy: CopyFiles) {
        assert!(
            self.stores.has(&copy.from, copy.files),
            "{region} was told to copy files of {} that {} does not have",
            copy.job,
            copy.from
        );
        let transfer = self.topology.transfer(&copy.from, region, copy.files.bytes);
        self.ledger.egress.0 += transfer.cost.0;
        let time = transfer.time * self.network.copy_slowdown();
        let transfer = Transfer { copy, time, done: Duration::ZERO, moved_at: self.now };
        self.agenda
            .add(on_the_second(self.now + transfer.step()), Happening::Copy(region.clone(), transfer.into()));
    }

    pub(super) fn step_copy(&mut self, region: RegionName, mut transfer: Box<Transfer>) {
        let (own, CopyFiles { job, from, files, timeout, .. }) =
            (Address::Region(region.clone()), transfer.copy.clone());
        if !self.can_call(&own, &from) || self.mishaps.is_down(&own) {
            if self.now < transfer.moved_at + timeout {
                return self.agenda.add(self.now + RETRY_EVERY, Happening::Copy(region, transfer));
            }
            let result = Err("they did not arrive in time".into());
            return self.inbox.push_back(Delivery::Region(region, Event::Copied { job, files, result }));
        }
        (transfer.done, transfer.moved_at) = (transfer.done + transfer.step(), self.now);
        let event = if transfer.done < transfer.time {
            let bytes = (files.bytes as f64 * transfer.done.per(transfer.time)) as u64;
            self.agenda
                .add(on_the_second(self.now + transfer.step()), Happening::Copy(region.clone(), transfer));
            Event::Copying { job, bytes }
        } else {
            self.put(&region, files);
            Event::Copied { job, files, result: Ok(()) }
        };
        self.inbox.push_back(Delivery::Region(region, event));
    }

    pub(super) fn drop_copies(&mut self, region: &RegionName, job: &JobId) {
        self.agenda.retain(|happening| !matches!(happening, Happening::Copy(to, transfer) if (to, &transfer.copy.job) == (region, job)));
    }
}
