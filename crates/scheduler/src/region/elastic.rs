//! Jobs that run on any number of nodes in a range, and change it by checkpoint and restart.

use sunward_domain::reason::Stop;
use sunward_domain::{Bid, JobId, Shape};

use super::Region;
use super::pool::PoolId;
use super::restarts::can_stop_without_loss;
use crate::floor::TenantId;

impl Region {
    /// A job that shrinks keeps the nodes that were not taken from it, so nothing can slip in meanwhile.
    pub(super) fn keep_remaining_nodes(&mut self, pool: PoolId, id: &JobId) {
        let floor = &self.pools[pool].floor;
        let Some(tenant) =
            floor.tenant(&TenantId::Attempt(id.clone())).filter(|_| !self.moves.contains_key(id))
        else {
            return;
        };
        let one_rank = Shape { nodes: 1, ..tenant.shape };
        let kept: Vec<_> = tenant
            .slots
            .iter()
            .filter(|slot| floor.can_claim(one_rank, std::slice::from_ref(slot)))
            .cloned()
            .collect();
        let bid = self.urgency(self.job(id), self.now).bid;
        if kept.len() >= bid.needs.shape.nodes.into() {
            self.claim(pool, id, &bid, kept.into());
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
        let (floor, bid) = (&self.pools[pool].floor, self.urgency(self.job(id), self.now).bid);
        let own = &floor.tenant(&TenantId::Attempt(id.clone()))?.slots;
        let free = floor
            .nodes_with_room(bid.needs.shape)
            .filter(|node| floor.is_open(node, self.now, bid.least_run));
        let extra = (free.filter(|node| own.iter().all(|slot| slot.node != **node)).count() as u16)
            .min(bid.most_nodes - from);
        if extra == 0 {
            return None;
        }
        let mut more = Bid { most_nodes: extra, ..bid };
        more.needs.shape.nodes = 1;
        self.allowance(&more, false).ok().map(|allowed| Stop::Growing { from, to: from + allowed.most_nodes })
    }
}
