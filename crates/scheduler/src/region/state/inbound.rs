//! The jobs that other regions are handing to this one, and the stored answers to their offers.

use std::collections::BTreeMap;

use sunward_domain::{FileSet, Job, JobId, RegionName, TeamName, Timestamp};
use sunward_protocol::agent::{Preparation, Prepare};

use crate::region::env::Env;
use crate::region::interface::Receipt;
use crate::region::outbox::Outbox;

/// A job that another region holds, and has asked this region to prepare for.
pub struct Incoming {
    from: RegionName,
    prepare: Prepare,
    /// When the holder first asked. It orders the job in the queue.
    asked_at: Timestamp,
    expires_at: Timestamp,
    /// The file sets whose copy has been started.
    requested: Vec<FileSet>,
    copied: Vec<FileSet>,
    /// The progress of the copy that is under way.
    bytes_copied: u64,
    refusal: Option<String>,
    /// Whether the refusal is because a provider had no nodes.
    is_sold_out: bool,
}

impl Incoming {
    pub fn new(env: &Env, from: RegionName, prepare: Prepare) -> Self {
        let obstacles = prepare.request.needs.obstacles(&env.topology, &prepare.job.home, env.spec());
        Self {
            from,
            asked_at: env.now,
            expires_at: env.now + prepare.timeout,
            prepare,
            requested: Vec::new(),
            copied: Vec::new(),
            bytes_copied: 0,
            refusal: obstacles.first().map(|(place, why)| format!("{place}: {why}")),
            is_sold_out: false,
        }
    }

    pub fn holder(&self) -> &RegionName {
        &self.from
    }

    pub fn prepare(&self) -> &Prepare {
        &self.prepare
    }

    pub fn asked_at(&self) -> Timestamp {
        self.asked_at
    }

    pub fn expires_at(&self) -> Timestamp {
        self.expires_at
    }

    /// Takes the holder's new version of the same request, which restarts the timeout.
    pub fn update(&mut self, now: Timestamp, prepare: Prepare) {
        self.expires_at = now + prepare.timeout;
        self.prepare = prepare;
    }

    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Refuses the job. The first reason is kept.
    pub fn refuse(&mut self, message: String) {
        self.refusal.get_or_insert(message);
    }

    pub fn refuse_as_sold_out(&mut self) {
        self.is_sold_out = true;
        self.refuse("the provider had too few nodes".into());
    }

    /// The file sets that must be copied here, each with the region that has it.
    pub fn files(&self) -> impl Iterator<Item = (FileSet, &RegionName)> {
        let inputs = self.prepare.inputs.map(|files| (files, &self.prepare.job.home));
        let checkpoint = self.prepare.checkpoint.map(|files| (files, &self.from));
        inputs.into_iter().chain(checkpoint)
    }

    /// Whether the job's inputs and this checkpoint have been verified in this region's store.
    pub fn has_copied(&self, checkpoint: Option<FileSet>) -> bool {
        self.prepare.inputs.into_iter().chain(checkpoint).all(|files| self.copied.contains(&files))
    }

    /// Returns the file sets whose copy has not been started, and counts them as started.
    pub fn take_unrequested(&mut self) -> Vec<(FileSet, RegionName)> {
        let unrequested = self.files().filter(|(files, _)| !self.requested.contains(files));
        let unrequested: Vec<_> = unrequested.map(|(files, from)| (files, from.clone())).collect();
        self.requested.extend(unrequested.iter().map(|(files, _)| *files));
        unrequested
    }

    pub fn is_copying(&self) -> bool {
        self.copied.len() < self.requested.len()
    }

    /// The reply for the holder, or `None` if there is no progress to report yet. `is_ready` is whether the
    /// job could start here now.
    pub fn preparation(&self, is_ready: bool) -> Option<Preparation> {
        match &self.refusal {
            Some(message) => {
                Some(Preparation::Refused { message: message.clone(), is_sold_out: self.is_sold_out })
            }
            None if is_ready => Some(Preparation::Ready { checkpoint: self.prepare.checkpoint }),
            None => (self.bytes_copied > 0).then_some(Preparation::Copying { bytes: self.bytes_copied }),
        }
    }
}

#[derive(Default)]
pub struct Inbound {
    incoming: BTreeMap<JobId, Incoming>,
    /// The answer to each offer, by its sender and job.
    receipts: BTreeMap<(RegionName, JobId), Receipt>,
}

impl Inbound {
    pub fn get(&self, id: &JobId) -> Option<&Incoming> {
        self.incoming.get(id)
    }

    pub fn get_mut(&mut self, id: &JobId) -> Option<&mut Incoming> {
        self.incoming.get_mut(id)
    }

    pub fn ids(&self) -> impl Iterator<Item = &JobId> {
        self.incoming.keys()
    }

    pub fn insert(&mut self, incoming: Incoming) {
        self.incoming.insert(incoming.prepare.job.clone(), incoming);
    }

    pub fn remove(&mut self, id: &JobId) -> Option<Incoming> {
        self.incoming.remove(id)
    }

    /// Records the progress of a copy, which restarts the timeout. The link may be slower than the topology
    /// states, and it is the holder that decides whether to keep waiting.
    pub fn on_copy_progress(&mut self, env: &Env, out: &mut Outbox, id: &JobId, bytes: u64) {
        if let Some(incoming) = self.incoming.get_mut(id) {
            incoming.bytes_copied = bytes;
            incoming.expires_at = env.now + incoming.prepare.timeout;
            out.enqueue(id);
        }
    }

    pub fn on_copied(&mut self, out: &mut Outbox, id: &JobId, files: FileSet, result: Result<(), String>) {
        let Some(incoming) = self.incoming.get_mut(id).filter(|incoming| incoming.requested.contains(&files))
        else {
            return;
        };
        match result {
            Ok(()) => incoming.copied.push(files),
            Err(message) => incoming.refuse(format!("its files could not be copied: {message}")),
        }
        out.enqueue(id);
    }

    /// Every file set of an incoming job, with the team that owns it.
    pub fn files(&self) -> impl Iterator<Item = (TeamName, FileSet)> {
        self.incoming.values().flat_map(|incoming| {
            incoming.files().map(|(files, _)| (incoming.prepare.request.account.team.clone(), files))
        })
    }

    /// The bytes that have yet to be copied here, by the region that they come from.
    pub fn pending_bytes(&self) -> BTreeMap<RegionName, u64> {
        let mut bytes = BTreeMap::new();
        for incoming in self.incoming.values().filter(|incoming| !incoming.is_refused()) {
            for (files, from) in incoming.files().filter(|(files, _)| !incoming.copied.contains(files)) {
                *bytes.entry(from.clone()).or_default() += files.bytes;
            }
        }
        bytes
    }

    pub fn has_answered(&self, from: &RegionName, job: &Job) -> bool {
        let receipt = self.receipts.get(&(from.clone(), job.id.clone()));
        receipt.is_some_and(|receipt| receipt.epoch == job.progress.epoch)
    }

    pub fn add_receipt(&mut self, receipt: Receipt) {
        self.receipts.insert((receipt.from.clone(), receipt.job.clone()), receipt);
    }

    /// Removes the receipts that `is_obsolete` picks, and returns them.
    pub fn take_receipts(&mut self, is_obsolete: impl Fn(&Receipt) -> bool) -> Vec<Receipt> {
        self.receipts.extract_if(.., |_, receipt| is_obsolete(receipt)).map(|(_, receipt)| receipt).collect()
    }
}
