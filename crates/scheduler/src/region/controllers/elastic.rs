//! Grows an elastic job onto idle nodes. The job changes its size by saving and restarting.

use sunward_domain::Job;
use sunward_domain::reason::Stop;

use crate::allocation::AllocationId;
use crate::region::env::{ClusterId, Env};
use crate::region::outbox::Outbox;
use crate::region::rules::fair_share::FairShareSnapshot;
use crate::region::rules::preemptibility;
use crate::region::rules::terms::QueueTerms;
use crate::region::state::{Capacity, Estimates, Outbound, Peers, Queue};

pub struct ElasticController<'a> {
    pub env: &'a Env,
    pub capacity: &'a Capacity,
    pub queue: &'a Queue,
    pub peers: &'a Peers,
    pub estimates: &'a Estimates,
    pub outbound: &'a Outbound,
    pub out: &'a mut Outbox,
}

impl ElasticController<'_> {
    /// Returns the reason to stop a running job so that it can grow, or `None` if it cannot grow now. A job
    /// grows only onto owned or reserved nodes that no waiting job could use, and only after the cool-down
    /// between moves. Sets the job's timer for the end of the cool-down, and after that for another check
    /// every `timing.plan_every`.
    pub fn reason_to_grow(&mut self, job: &Job, cluster: ClusterId) -> Option<Stop> {
        let env = self.env;
        let from = job.shape().nodes;
        let could_grow = from < job.spec.nodes.most
            && !env.is_rented(cluster)
            && preemptibility::is_preemptible(env, job)
            && !self.outbound.is_moving(&job.id);
        if !could_grow
            || !self.out.is_due_else_wait(env, &job.id, job.progress.settled_at + env.policy.planner.min_stay)
        {
            return None;
        }
        self.out.enqueue_at(&job.id, env.now + env.policy.timing.plan_every);
        if self.queue.is_wanted(cluster) || !preemptibility::can_stop_without_loss(job, env.now) {
            return None;
        }
        Some(Stop::Growing { from, to: from + self.extra_nodes(job, cluster)? })
    }

    /// The idle nodes that the job could add within its range and its quotas. `None` if there are none.
    fn extra_nodes(&self, job: &Job, cluster: ClusterId) -> Option<u16> {
        let table = self.capacity.table(cluster);
        let own = &table.allocation(&AllocationId::Attempt(job.id.clone()))?.slots;
        let mut request = QueueTerms::new(self.env, self.estimates, job, self.env.now).request;
        let idle = table.nodes_that_fit(request.needs.shape).filter(|node| {
            table.is_open(node, self.env.now, request.least_run) && own.iter().all(|slot| slot.node != **node)
        });
        request.most_nodes = (idle.count() as u16).min(request.most_nodes - job.shape().nodes);
        if request.most_nodes == 0 {
            return None;
        }
        request.needs.shape.nodes = 1;
        let shares = FairShareSnapshot::new(self.env, self.capacity, self.queue, self.peers);
        shares.allowance(&request, false).ok().map(|allowance| allowance.most_nodes)
    }
}
