//! Jobs that run on any number of nodes in a range, and change it by checkpoint and restart.

use sunward_domain::reason::Stop;
use sunward_domain::{JobId, SchedulingRequest, Shape};

use super::Region;
use super::pool::PoolId;
use super::restarts::can_stop_without_loss;
use crate::allocation::AllocationId;

impl Region {
    /// A job that shrinks keeps the nodes that were not taken from it, so nothing can slip in meanwhile.
    pub(super) fn keep_remaining_nodes(&mut self, pool: PoolId, id: &JobId) {
        let table = &self.pools[pool].table;
        let Some(allocation) =
            table.allocation(&AllocationId::Attempt(id.clone())).filter(|_| !self.moves.contains_key(id))
        else {
            return;
        };
        let one_rank = Shape { nodes: 1, ..allocation.shape };
        let kept: Vec<_> = allocation
            .slots
            .iter()
            .filter(|slot| table.can_claim(one_rank, std::slice::from_ref(slot)))
            .cloned()
            .collect();
        let request = self.queue_terms(self.job(id), self.now).request;
        if kept.len() >= request.needs.shape.nodes.into() {
            self.claim(pool, id, &request, kept.into());
            self.hold_local_move(id, pool);
        }
    }

    /// A job grows only into room that no waiting job could want.
    pub(super) fn reason_to_grow(&mut self, id: &JobId, pool: PoolId) -> Option<Stop> {
        let job = self.job(id);
        let (from, stays_until) = (job.shape().nodes, job.progress.settled_at + self.policy.planner.min_stay);
        if from >= job.spec.nodes.most
            || self.pools[pool].is_rented()
            || !self.is_preemptible(job)
            || self.moves.contains_key(id)
        {
            return None;
        }
        if !self.is_time(id, stays_until) {
            return None;
        }
        self.alarms.set(id, self.now + self.policy.timing.plan_every);
        let is_wanted = self.queue.lanes.keys().any(|lane| lane.pools.contains(&pool));
        if is_wanted || !can_stop_without_loss(self.job(id), self.now) {
            return None;
        }
        let (table, request) = (&self.pools[pool].table, self.queue_terms(self.job(id), self.now).request);
        let own = &table.allocation(&AllocationId::Attempt(id.clone()))?.slots;
        let free = table
            .nodes_that_fit(request.needs.shape)
            .filter(|node| table.is_open(node, self.now, request.least_run));
        let extra = (free.filter(|node| own.iter().all(|slot| slot.node != **node)).count() as u16)
            .min(request.most_nodes - from);
        if extra == 0 {
            return None;
        }
        let mut more = SchedulingRequest { most_nodes: extra, ..request };
        more.needs.shape.nodes = 1;
        self.allowance(&more, false).ok().map(|allowed| Stop::Growing { from, to: from + allowed.most_nodes })
    }
}
