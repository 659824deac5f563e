//! Handles a cluster's reports of its nodes and their ranks, and stops the work on a node that has gone or is
//! failing. A job whose node has been removed from the topology is held.

use sunward_domain::reason::{Note, Refusal, Stop};
use sunward_domain::{Attempt, Duration, JobId, NodeName, Outcome, Purchase};
use sunward_protocol::agent::{GpuFault, Hardware, NodeState, RankStatus};

use super::leasing;
use crate::allocation::{AllocationId, RankAllocation};
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::state::{Attempts, Capacity, Estimates, Jobs, Leases, LiveAttempt, Queue};

pub struct NodeController<'a> {
    pub env: &'a Env,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub attempts: &'a mut Attempts,
    pub capacity: &'a mut Capacity,
    pub leases: &'a mut Leases,
    pub estimates: &'a mut Estimates,
    pub queue: &'a Queue,
}

impl NodeController<'_> {
    pub fn on_rank(&mut self, status: RankStatus) {
        let id = status.attempt.job.clone();
        if self.jobs.is_live(&status.attempt)
            && self.attempts.get_mut(&id).is_some_and(|live| live.on_status(status, self.env.now))
        {
            self.out.enqueue(&id);
        }
    }

    pub fn on_node(&mut self, cluster: ClusterId, node: &NodeName, state: NodeState) {
        self.leases[cluster].review_by(self.env.now);
        match state {
            NodeState::Booting => self.leases[cluster].on_created(self.env.now, node),
            NodeState::Refused(why) => {
                self.lose_node(cluster, node, &Stop::node_lost(node.clone()));
                leasing::on_refused(self.env, self.out, self.leases, self.capacity, cluster, node, why);
                self.allow_for_outage(cluster);
            }
            NodeState::Ready(hardware) if hardware.has_notice => self.on_notice(cluster, node),
            NodeState::Ready(hardware) => {
                self.leases[cluster].on_created(self.env.now, node);
                if self.leases[cluster].on_ready(node) {
                    self.capacity.open_node(cluster, node, &hardware);
                }
                if hardware.unhealthy.is_some() {
                    self.capacity.close_node(cluster, node);
                    self.evict(cluster, node, |rank| matches!(rank.id, AllocationId::Claim(_)));
                }
                self.evacuate_bad_gpus(cluster, node, &hardware);
            }
            NodeState::Silent => {
                self.lose_node(cluster, node, &Stop::node_lost(node.clone()));
                let never_came_up = self.leases[cluster].booting().any(|booting| booting == node);
                leasing::release(self.env, self.out, self.leases, self.capacity, cluster, node);
                if never_came_up {
                    self.leases[cluster].on_refusal(self.env.now, Refusal::Fault, Duration::ZERO);
                }
            }
            NodeState::Gone => {
                self.lose_node(cluster, node, &Stop::Reclaimed { node: node.clone() });
                leasing::end(self.env, self.out, self.leases, self.capacity, cluster, node);
            }
        }
    }

    /// Learns how long an on-demand cluster has been sold out. The waiting jobs are reconciled, because
    /// they may now be due earlier, or have to preempt where they would have rented.
    fn allow_for_outage(&mut self, cluster: ClusterId) {
        if self.env.cluster(cluster).purchase == Purchase::OnDemand
            && let Some(shortage) = self.leases[cluster].shortage(self.env.now)
            && shortage.why == Refusal::SoldOut
        {
            self.estimates.on_demand_outages.record(self.env.now, shortage.until - shortage.since);
            self.out.enqueue_all(self.queue.head().entries.keys());
        }
    }

    /// Stops the attempts on GPUs that have disappeared or have a fatal fault, and drops the claims on any
    /// faulty GPU.
    fn evacuate_bad_gpus(&mut self, cluster: ClusterId, node: &NodeName, hardware: &Hardware) {
        let has_missing_gpu = |rank: &RankAllocation| rank.gpus().iter().any(|gpu| *gpu >= hardware.gpus);
        self.stop_ranks(cluster, node, has_missing_gpu, &Stop::node_lost(node.clone()));
        for fault in &hardware.faults {
            let is_affected = |rank: &RankAllocation| {
                rank.gpus().contains(&fault.gpu)
                    && (fault.is_fatal || matches!(rank.id, AllocationId::Claim(_)))
            };
            let GpuFault { gpu, why, is_quarantine, .. } = fault.clone();
            let why = Stop::GpuFault { node: node.clone(), gpu, why, is_quarantine };
            self.stop_ranks(cluster, node, is_affected, &why);
        }
    }

    /// Handles the provider's notice of a reclaim. The node's jobs save while they can, and its lease is
    /// released after.
    fn on_notice(&mut self, cluster: ClusterId, node: &NodeName) {
        if self.leases[cluster].on_notice(self.env.now, node) {
            leasing::count_reclaim(self.env, self.out, self.leases, self.capacity, cluster);
        }
        self.capacity.close_node(cluster, node);
        self.stop_ranks(cluster, node, |_| true, &Stop::Notice { node: node.clone() });
    }

    fn lose_node(&mut self, cluster: ClusterId, node: &NodeName, why: &Stop) {
        self.capacity.close_node(cluster, node);
        for (id, rank) in self.evict(cluster, node, |_| true) {
            if self.attempts.get_mut(&id).is_some_and(|live| live.lose(rank, self.env.now)) {
                self.jobs.stop_attempt(self.env, self.out, &id, why.clone());
            }
        }
    }

    fn stop_ranks(
        &mut self,
        cluster: ClusterId,
        node: &NodeName,
        is_affected: impl Fn(&RankAllocation) -> bool,
        why: &Stop,
    ) {
        for (id, _) in self.evict(cluster, node, is_affected) {
            self.jobs.stop_attempt(self.env, self.out, &id, why.clone());
        }
    }

    /// Drops every claim that has an affected rank on the node, and returns the affected ranks of attempts.
    fn evict(
        &mut self,
        cluster: ClusterId,
        node: &NodeName,
        is_affected: impl Fn(&RankAllocation) -> bool,
    ) -> Vec<(JobId, u16)> {
        let ranks =
            self.capacity.table(cluster).node(node).map(|node| node.ranks.clone()).unwrap_or_default();
        let mut running = Vec::new();
        for RankAllocation { id, rank, .. } in ranks.into_iter().filter(is_affected) {
            self.out.enqueue(id.job());
            match id {
                AllocationId::Attempt(job) => running.push((job, rank as u16)),
                AllocationId::Claim(job) => self.capacity.drop_claim(self.env, &job),
            }
        }
        running
    }
}

/// A node of an attempt that has been lost, if that node is no longer in the topology.
pub fn lost_by_removal(
    env: &Env,
    attempt: &Attempt,
    live: &LiveAttempt,
    outcome: Outcome,
) -> Option<NodeName> {
    if outcome != Outcome::Lost && live.last_lost_at().is_none() {
        return None;
    }
    let mut nodes = attempt.placement.as_ref()?.slots.iter().map(|slot| &slot.node);
    let removed = match env.cluster_named(&attempt.cluster) {
        None => nodes.next(),
        Some(cluster) if env.is_rented(cluster) => None,
        Some(cluster) => {
            let members = env.cluster(cluster).fixed_nodes();
            nodes.find(|node| !members.contains(node))
        }
    };
    removed.cloned()
}

/// Holds a job whose node has been removed. Such a node is silent because its login is revoked, so it probably
/// still runs the job, and can never be told to stop.
pub fn hold_for_removed_node(env: &Env, out: &mut Outbox, jobs: &mut Jobs, id: &JobId, node: &NodeName) {
    if jobs[id].progress.cancelled {
        return;
    }
    jobs.edit(env, id).is_held = true;
    jobs.note(env, out, id, Note::NodeRemoved { node: node.clone() });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    #[test]
    fn a_silent_node_loses_its_claims_and_takes_no_new_ones() {
        let env = &env("");
        let claimant = job(env, 1, "");
        let out = &mut outbox();
        let capacity = &mut capacity(env);
        claim(env, capacity, &claimant, 0);

        NodeController {
            env,
            out,
            jobs: &mut jobs_with(env, &claimant),
            attempts: &mut Attempts::default(),
            capacity,
            leases: &mut leases(env, 0),
            estimates: &mut estimates(),
            queue: &Queue::new(env),
        }
        .on_node(owned(env), &name("owned-0"), NodeState::Silent);

        assert!(capacity.claim_of(&claimant.id).is_none());
        assert_eq!(capacity.table(owned(env)).ready_nodes().count(), 1);
        assert_eq!(out.next_job(), Some(claimant.id));
    }
}
