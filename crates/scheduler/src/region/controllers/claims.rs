//! Handles a cluster's answer for a candidate. A valid proposal becomes a claim, and its victims are told to
//! stop.

use std::sync::Arc;

use sunward_domain::reason::{Rule, Stop};
use sunward_domain::{JobId, SchedulingRequest, Shape, Slot};
use sunward_protocol::agent::{Admission, Proposal, Verdict, Within};

use super::candidates;
use crate::allocation::{AllocationId, AllocationState, AllocationTable, Claimant};
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::fair_share::FairShareSnapshot;
use crate::region::rules::terms::QueueTerms;
use crate::region::state::{Capacity, Estimates, Jobs, Outbound, Peers, Queue, QueueEntry};

pub struct ClaimController<'a> {
    pub env: &'a Env,
    pub peers: &'a Peers,
    pub estimates: &'a Estimates,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub queue: &'a mut Queue,
    pub capacity: &'a mut Capacity,
    pub outbound: &'a mut Outbound,
}

impl ClaimController<'_> {
    pub fn on_answer(&mut self, cluster: ClusterId, id: &JobId, ticket: u64, verdict: Verdict) {
        let is_current = |entry: &&QueueEntry| {
            entry.ticket == ticket
                && (entry.renting_in == Some(cluster) || entry.sub_queue.clusters.contains(&cluster))
        };
        let Some(entry) = self.queue.get(id).filter(is_current) else { return };
        if let Verdict::Proposal(proposal) = verdict {
            let entry = entry.clone();
            if !self.commit(cluster, &entry, proposal) {
                let ticket = self.out.next_ticket();
                candidates::put(self.env, self.queue, self.capacity, QueueEntry { ticket, ..entry });
            }
            self.out.enqueue(id);
        } else if self.queue.add_refusal(id, cluster, verdict) {
            // Only a cluster's first refusal advances the job's search for capacity. A later one changes only
            // what `explain` shows.
            self.out.enqueue(id);
        }
    }

    /// Takes a proposal whole or not at all, and returns whether it did. The cluster made the proposal from
    /// an older view, so the quotas, the right to preempt and the free GPUs are all checked again.
    fn commit(
        &mut self,
        cluster: ClusterId,
        entry: &QueueEntry,
        Proposal { slots, victims }: Proposal,
    ) -> bool {
        let request = &*entry.request;
        let Some(admission) = self.admission(cluster, entry, slots.len()) else { return false };
        let Some((victims, rules)) = self.justify(cluster, request, admission.within, victims) else {
            return false;
        };
        let fits = |table: &AllocationTable| {
            table.can_claim(Shape { nodes: slots.len() as u16, ..request.needs.shape }, &slots)
                && (usize::from(request.needs.shape.nodes)..=admission.most_nodes.into())
                    .contains(&slots.len())
                && slots.iter().all(|slot| table.is_open(&slot.node, self.env.now, request.least_run))
        };
        if !self.capacity.evict_if(cluster, &victims, fits) {
            return false;
        }
        self.claim(cluster, entry.job(), request, slots);
        for (victim, rule) in victims.iter().zip(rules) {
            if rule == Rule::Shrink {
                self.keep_remaining_nodes(cluster, victim);
            }
            self.jobs.stop_attempt(
                self.env,
                self.out,
                victim,
                Stop::Preempted { by: entry.job().clone(), rule },
            );
        }
        true
    }

    /// What the latest ranking allows the job. `None` if the job is not in the ranked part of the queue, or
    /// if the quotas no longer allow it `nodes` nodes in this cluster.
    fn admission(&self, cluster: ClusterId, entry: &QueueEntry, nodes: usize) -> Option<Admission> {
        let is_renting = entry.renting_in == Some(cluster);
        let place = self
            .queue
            .head()
            .entries
            .get(entry.job())
            .filter(|place| is_renting || place.paid_blocker.is_none())?;
        if self.env.policy.has_quotas() {
            let shares = FairShareSnapshot::new(self.env, self.capacity, self.queue, self.peers);
            let allowance = shares.allowance(&entry.request, entry.sub_queue.is_running).ok()?;
            if (allowance.paid_blocker.is_some() && !is_renting) || nodes > allowance.most_nodes.into() {
                return None;
            }
        }
        Some(place.admission)
    }

    /// The victims that still run, and the rule that lets the job preempt each. `None` if no rule covers one
    /// of them.
    fn justify(
        &self,
        cluster: ClusterId,
        request: &SchedulingRequest,
        within: Within,
        victims: Vec<JobId>,
    ) -> Option<(Vec<JobId>, Vec<Rule>)> {
        let claimant = Claimant { request, within, surplus: &self.queue.head().surplus };
        let table = self.capacity.table(cluster);
        let allocations = victims
            .into_iter()
            .filter_map(|job| Some((table.allocation(&AllocationId::Attempt(job.clone()))?, job)));
        let running = allocations.filter(|(allocation, _)| allocation.state == AllocationState::Running);
        running.map(|(allocation, job)| Some((job, claimant.rule_against(allocation)?))).collect()
    }

    fn claim(&mut self, cluster: ClusterId, id: &JobId, request: &SchedulingRequest, slots: Arc<[Slot]>) {
        self.capacity.claim(self.env, cluster, id, request, slots);
        candidates::remove(self.env, self.queue, self.capacity, id);
    }

    /// Gives an elastic job that must shrink a claim on the nodes that are not taken from it, so that no
    /// other job gets them while it restarts.
    fn keep_remaining_nodes(&mut self, cluster: ClusterId, id: &JobId) {
        let table = self.capacity.table(cluster);
        let Some(allocation) = table.allocation(&AllocationId::Attempt(id.clone())) else { return };
        let one_rank = Shape { nodes: 1, ..allocation.shape };
        let is_free = |slot: &&Slot| table.can_claim(one_rank, std::slice::from_ref(slot));
        let remaining: Arc<[Slot]> = allocation.slots.iter().filter(is_free).cloned().collect();
        let request = QueueTerms::new(self.env, self.estimates, &self.jobs[id], self.env.now).request;
        if remaining.len() >= request.needs.shape.nodes.into() && !self.outbound.is_moving(id) {
            self.claim(cluster, id, &request, remaining);
            self.outbound.begin_local(self.env, self.out, &self.jobs[id], cluster);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    /// Whether a proposal of these GPUs of `owned-0` gives a two-GPU job a claim, while another job has GPU
    /// 0.
    fn is_accepted(gpus: Vec<u16>, ticket: u64) -> bool {
        let env = &env("");
        let waiting = job(env, 1, "gpus: 2");
        let out = &mut outbox();
        let capacity = &mut capacity(env);
        let queue = &mut Queue::new(env);
        let peers = &Peers::new(env, 1);
        claim(env, capacity, &job(env, 2, ""), 0);
        queue.put(entry(env, &waiting));
        candidates::rerank(env, out, queue, capacity, peers);
        let proposal = Proposal { slots: [Slot { node: name("owned-0"), gpus }].into(), victims: Vec::new() };

        let jobs = &mut jobs_with(env, &waiting);
        ClaimController {
            env,
            peers,
            estimates: &estimates(),
            out,
            jobs,
            queue,
            capacity,
            outbound: &mut Outbound::default(),
        }
        .on_answer(owned(env), &waiting.id, ticket, Verdict::Proposal(proposal));

        let has_claim = capacity.claim_of(&waiting.id).is_some();
        assert_eq!(queue.get(&waiting.id).is_none(), has_claim);
        has_claim
    }

    #[test]
    fn a_proposal_of_free_gpus_becomes_a_claim() {
        assert!(is_accepted(vec![1, 2], 1));
    }

    #[test]
    fn a_proposal_that_is_taken_malformed_or_stale_is_refused() {
        assert!(!is_accepted(vec![0, 1], 1));
        assert!(!is_accepted(vec![1, 1], 1));
        assert!(!is_accepted(vec![1, 2], 7));
    }
}
