//! The target's side of a handoff: it claims capacity, copies the job's files, and then answers the offer
//! once.

use sunward_domain::{DatasetName, Job, JobId, RegionName};
use sunward_protocol::agent::{PeerEntry, PeerKey, Prepare, Reply};

use super::candidates;
use crate::region::env::Env;
use crate::region::interface::{CopyFiles, Receipt, Record, Task};
use crate::region::outbox::Outbox;
use crate::region::rules::scale_up::RentedCluster;
use crate::region::state::{
    Billing, Capacity, Datasets, Inbound, Incoming, Jobs, Leases, Ownership, Peers, Queue,
};

pub struct InboundController<'a> {
    pub env: &'a Env,
    pub leases: &'a Leases,
    pub out: &'a mut Outbox,
    pub inbound: &'a mut Inbound,
    pub peers: &'a mut Peers,
    pub queue: &'a mut Queue,
    pub capacity: &'a mut Capacity,
    pub billing: &'a mut Billing,
}

impl InboundController<'_> {
    /// Handles a holder's request to prepare for a job. A new ticket starts the preparation again.
    pub fn on_prepare(&mut self, from: &RegionName, prepare: Prepare) {
        let id = prepare.job.clone();
        match self.inbound.get_mut(&id) {
            Some(known) if known.holder() == from && known.prepare().ticket == prepare.ticket => {
                known.update(self.env.now, prepare)
            }
            _ => {
                self.cancel(&id);
                candidates::withdraw(self.env, self.queue, self.capacity, &id);
                self.inbound.insert(Incoming::new(self.env, from.clone(), prepare));
            }
        }
        self.out.enqueue(&id);
    }

    /// Refuses the job if it cannot be placed in time, and otherwise starts its copies. Returns the datasets
    /// that the job needs, or nothing if it has been refused.
    pub fn reconcile(&mut self, id: &JobId) -> Vec<DatasetName> {
        let Some(incoming) = self.inbound.get_mut(id).filter(|incoming| !incoming.is_refused()) else {
            return Vec::new();
        };
        let is_unschedulable = self.queue.is_unschedulable(id);
        if self.out.is_due_else_wait(self.env, id, incoming.expires_at()) {
            incoming.refuse(
                if is_unschedulable {
                    "the target had no free capacity"
                } else {
                    "the target was not ready in time"
                }
                .into(),
            );
            return Vec::new();
        }
        // The capacity that the planner saw has gone. A move that a user asked for waits for capacity
        // instead.
        if is_unschedulable && let Some(cluster) = &incoming.prepare().cluster {
            let cluster = self.env.cluster_named(cluster);
            if cluster.is_some_and(|cluster| self.leases[cluster].shortage(self.env.now).is_some()) {
                incoming.refuse_as_sold_out();
            } else {
                incoming.refuse("the free capacity had been taken".into());
            }
            return Vec::new();
        }
        // Egress costs money, so nothing is copied until the job has a claim or the provider has created its
        // nodes.
        let (env, capacity, leases, queue) = (self.env, &*self.capacity, self.leases, &*self.queue);
        let renting_in = queue.get(id).and_then(|entry| entry.renting_in);
        let has_capacity = capacity.claim_of(id).is_some()
            || renting_in
                .is_some_and(|cluster| RentedCluster { env, capacity, leases, queue, cluster }.is_supplied());
        if has_capacity || !incoming.prepare().needs_claim {
            for (files, from) in incoming.take_unrequested() {
                let Prepare { request, timeout, .. } = incoming.prepare();
                let egress = self.env.topology.transfer(&from, &self.env.name, files.bytes).cost;
                self.billing.charge_egress(self.env, Some(request.account.clone()), egress);
                let team = request.account.team.clone();
                self.out.start(Task::Copy(CopyFiles {
                    job: id.clone(),
                    team,
                    from,
                    files,
                    timeout: *timeout,
                }));
            }
        }
        incoming.prepare().request.needs.datasets.clone()
    }

    /// Stops preparing for a job.
    pub fn cancel(&mut self, id: &JobId) {
        let Some(incoming) = self.inbound.remove(id) else { return };
        self.peers.withdraw(incoming.holder(), PeerKey::Reply(id.clone()));
        if incoming.is_copying() {
            self.out.start(Task::DropCopies(id.clone()));
        }
        self.out.enqueue(id);
    }

    /// Stops preparing for a job, if it was `from` that asked.
    pub fn cancel_from(&mut self, from: &RegionName, id: &JobId) {
        if self.inbound.get(id).is_some_and(|incoming| incoming.holder() == from) {
            self.cancel(id);
        }
    }

    /// Stores the answer to an offer, and sends it.
    pub fn answer(&mut self, receipt: Receipt) {
        self.out.store(Record::Receipt(receipt.clone()));
        self.load_answer(receipt);
    }

    /// Sends an answer that is already stored.
    pub fn load_answer(&mut self, receipt: Receipt) {
        let reply = Reply::Answer { epoch: receipt.epoch, accepted: receipt.accepted };
        self.peers.publish(&receipt.from, PeerEntry::Reply { job: receipt.job.clone(), reply });
        self.inbound.add_receipt(receipt);
    }

    /// Deletes the answers to offers that `peer` has withdrawn. A sender withdraws an offer only after it has
    /// stored the answer, so it can never ask again.
    pub fn drop_read_answers(&mut self, peer: &RegionName) {
        if !self.peers.link(peer).is_synced() {
            return;
        }
        let is_offered = |receipt: &Receipt| {
            let offer = self.peers.row(peer, &PeerKey::Handoff(receipt.job.clone()));
            matches!(offer, Some(PeerEntry::Offer(job)) if job.progress.epoch == receipt.epoch)
        };
        for Receipt { from, job, .. } in
            self.inbound.take_receipts(|receipt| receipt.from == *peer && !is_offered(receipt))
        {
            self.peers.withdraw(peer, PeerKey::Reply(job.clone()));
            self.out.store(Record::ForgetReceipt(from, job));
        }
    }
}

/// Tells the holder how far the preparation for its job has come.
pub fn publish_progress(
    env: &Env,
    peers: &mut Peers,
    capacity: &Capacity,
    datasets: &Datasets,
    incoming: &Incoming,
) {
    let Prepare { job, ticket, request, checkpoint, needs_claim, .. } = incoming.prepare();
    let is_ready = incoming.has_copied(*checkpoint)
        && datasets.has_all(env, &request.needs.datasets)
        && (!needs_claim || capacity.has_vacant_claim(job));
    match incoming.preparation(is_ready) {
        Some(state) => {
            let reply = Reply::Preparation { ticket: *ticket, state };
            peers.publish(incoming.holder(), PeerEntry::Reply { job: job.clone(), reply });
        }
        None => peers.withdraw(incoming.holder(), PeerKey::Reply(job.clone())),
    }
}

/// Whether to accept an offer: its files are here, it is newer than any known copy, and no ownership sync
/// forbids it.
pub fn accepts(
    env: &Env,
    jobs: &Jobs,
    inbound: &Inbound,
    ownership: &Ownership,
    from: &RegionName,
    job: &Job,
) -> bool {
    // A restored region may have accepted this offer before, and passed the job on. So it accepts again, and
    // the home's ownership sync finds out who holds the job.
    if ownership.is_recovering() {
        return true;
    }
    let Job { id, progress, .. } = job;
    let is_prepared = inbound.get(id).is_some_and(|incoming| {
        incoming.holder() == from
            && !incoming.is_refused()
            && incoming.has_copied(progress.checkpoint.map(|checkpoint| checkpoint.files))
    });
    let is_newer = jobs.get(id).is_none_or(|known| known.progress.epoch < progress.epoch);
    let is_allowed =
        progress.sync_number == ownership.of(&id.home).number && ownership.why_no_handoff(id, from).is_none();
    // A holder stops a job before it offers it. A live attempt would name another region's nodes.
    let is_well_formed = progress.holder == env.name && progress.live().is_none();
    is_prepared && is_newer && is_allowed && is_well_formed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    use sunward_domain::reason::WhyMove;
    use sunward_domain::{Attempt, Placement};

    use crate::region::rules::relocation::{self, Destination};

    #[test]
    fn an_offer_is_accepted_only_if_it_was_prepared_for_and_the_job_has_stopped() {
        let env = &env("");
        let mut offered = job(env, 1, "");
        let away = name("away");
        let accepts = |inbound: &Inbound, job: &Job| {
            let ownership = Ownership::new(env.name.clone(), Default::default());
            accepts(env, &no_jobs(env), inbound, &ownership, &away, job)
        };
        let mut inbound = Inbound::default();
        assert!(!accepts(&inbound, &offered));

        let here = Destination { region: env.name.clone(), cluster: None, why: WhyMove::CannotRunHere };
        inbound.insert(Incoming::new(
            env,
            away.clone(),
            relocation::prepare(env, &offered, request(env, &offered), &here, 1),
        ));
        assert!(accepts(&inbound, &offered));

        let placement = Placement {
            slots: [].into(),
            priority: 0,
            safe_from: Vec::new(),
            master_addr: String::new(),
            master_port: 0,
        };
        offered.progress.add_attempt(Attempt::new(1, away.clone(), name("elsewhere"), placement, env.now));
        assert!(!accepts(&inbound, &offered));
    }
}
