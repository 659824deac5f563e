//! Leases nodes for the jobs that rent in each cluster, and releases the nodes that stay idle.

use std::collections::BTreeSet;

use sunward_domain::reason::Note;
use sunward_domain::{Duration, NodeName};

use super::billing::BillingController;
use super::{candidates, leasing};
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::scale_up::RentedCluster;
use crate::region::state::{Billing, Capacity, Creation, Inbound, Jobs, Leases, Queue, QueueEntry};

pub struct Autoscaler<'a> {
    pub env: &'a Env,
    pub inbound: &'a Inbound,
    pub out: &'a mut Outbox,
    pub jobs: &'a mut Jobs,
    pub leases: &'a mut Leases,
    pub capacity: &'a mut Capacity,
    pub queue: &'a mut Queue,
    pub billing: &'a mut Billing,
}

impl Autoscaler<'_> {
    pub fn reconcile(&mut self) {
        for cluster in self.env.clusters() {
            if self.leases[cluster].take_due_review(self.env.now) {
                let needed = self.scale_up(cluster);
                self.scale_down(cluster, &needed);
                self.wake_waiters(cluster);
            }
        }
    }

    /// Enqueues the jobs that wait for the cluster to have room again, and the incoming jobs whose copies
    /// wait for their nodes to be created.
    fn wake_waiters(&mut self, cluster: ClusterId) {
        let leases = &mut self.leases[cluster];
        if let Some(shortage) = leases.shortage(self.env.now) {
            leases.review_by(shortage.until);
        }
        if leases.leasable(self.env.now) > 0 {
            self.out.enqueue_all(self.queue.unsupplied());
        } else {
            let Self { env, capacity, leases, queue, .. } = self;
            self.out
                .enqueue_all(&RentedCluster { env, capacity, leases, queue, cluster }.unsupplied_that_fit());
        }
        if self.leases[cluster].are_all_created() {
            let renters = self.queue.renters(cluster).map(QueueEntry::job);
            self.out.enqueue_all(renters.filter(|id| self.inbound.get(id).is_some()));
        }
    }

    /// Leases the nodes that the renting jobs and the warm pool still lack, and stops renting for the jobs
    /// that the cluster cannot supply. Returns the nodes that must be kept for those jobs and the pool, which
    /// include the new ones.
    fn scale_up(&mut self, cluster: ClusterId) -> BTreeSet<NodeName> {
        let env = self.env;
        let warm_pool = self.leases.warm_pool(env.now).filter(|pool| pool.cluster == cluster);
        if self.queue.count_renters(cluster) == 0 && warm_pool.is_none() {
            return BTreeSet::new();
        }
        let mut simulation =
            RentedCluster { env, capacity: self.capacity, leases: self.leases, queue: self.queue, cluster }
                .simulate(None);
        for id in simulation.unplaced() {
            candidates::set_rental(env, self.out, self.queue, self.capacity, id, None);
            if let Some(shortage) = self.leases[cluster].shortage(env.now)
                && self.jobs.holds(id)
            {
                let note = Note::Refused { cluster: env.cluster(cluster).name.clone(), why: shortage.why };
                self.jobs.note(env, self.out, id, note);
            }
        }
        if let Some(pool) = warm_pool
            && self.capacity.stays_open(env, cluster, Duration::ZERO)
        {
            simulation.keep_empty(pool.nodes);
            self.leases[cluster].review_by(pool.until);
        }
        let mut needed = self.lease(cluster, simulation.nodes_to_lease());
        needed.extend(simulation.into_needed_nodes());
        needed
    }

    /// Leases `count` nodes, and returns their names.
    fn lease(&mut self, cluster: ClusterId, count: usize) -> BTreeSet<NodeName> {
        let mut leased = BTreeSet::new();
        for _ in 0..count {
            self.billing().before_new_lease();
            let node = self.env.cluster(cluster).name.node(self.out.next_lease_number());
            leased.insert(node.clone());
            let creation = Creation::Requested(self.env.now);
            leasing::add(self.env, self.out, self.leases, self.capacity, cluster, node, creation);
        }
        leased
    }

    fn scale_down(&mut self, cluster: ClusterId, needed: &BTreeSet<NodeName>) {
        let table = self.capacity.table(cluster);
        let is_idle = |node: &NodeName| {
            !needed.contains(node) && table.node(node).is_none_or(|node| node.ranks.is_empty())
        };
        for node in self.leases[cluster].take_idle(self.env, is_idle) {
            leasing::release(self.env, self.out, self.leases, self.capacity, cluster, &node);
        }
    }

    /// Takes a lease for a node that the provider has and the region's restored state does not.
    pub fn adopt(&mut self, cluster: ClusterId, node: NodeName) {
        if !self.leases[cluster].contains(&node) {
            self.billing().before_new_lease();
            leasing::add(self.env, self.out, self.leases, self.capacity, cluster, node, Creation::Unknown);
        }
    }

    fn billing(&mut self) -> BillingController<'_> {
        let Self { env, out, leases, capacity, queue, billing, .. } = self;
        BillingController { env, leases, queue, out, capacity, billing }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region::testing::*;

    use crate::region::interface::Record;

    #[test]
    fn a_gang_gets_a_stored_lease_for_each_rank_and_keeps_them_while_they_boot() {
        let env = &env("renting.idle_release = '0s'");
        let out = &mut outbox();
        let leases = &mut leases(env, 4);
        let queue = &mut Queue::new(env);
        queue
            .put(QueueEntry { renting_in: Some(spot(env)), ..entry(env, &job(env, 1, "gpus: 8, nodes: 2")) });

        for _ in 0..2 {
            leases[spot(env)].review_by(env.now);
            Autoscaler {
                env,
                inbound: &Inbound::default(),
                out,
                jobs: &mut jobs_with(env, &job(env, 1, "")),
                leases,
                capacity: &mut capacity(env),
                queue,
                billing: &mut billing(env),
            }
            .reconcile();
        }

        let stored = out.take_effects().records.into_iter().filter_map(|record| match record {
            Record::Lease(node, lease) => Some(format!("{node} {}", lease.is_wanted)),
            _ => None,
        });
        assert_eq!(stored.collect::<Vec<_>>(), ["spot-1 true", "spot-2 true"]);
    }
}
